//! The Debian package, installed by dpkg over a throwaway copy of this machine's files.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

use lb_tests::{
    DEADLINE,
    Family::V4,
    Host, Lab, Nginx, Process, Site, UdpEcho, VIP,
    http::{self, Connection},
    lodestone_binary, wait_until,
};

fn package(lab: &Lab) -> PathBuf {
    xtask::deb::build(&lodestone_binary(), lab.dir(), "none").unwrap()
}

/// Gives `host` folders of its own wherever the package writes, and installs it there.
fn install(host: &Host, package: &Path) {
    host.sh(&format!(
        "mkdir layers; mount -t tmpfs tmpfs layers; mount -t tmpfs tmpfs /run
         test -L /lib
         for folder in usr etc var; do
             mkdir layers/$folder layers/$folder-work
             mount -t overlay overlay /$folder \
                 -o lowerdir=/$folder,upperdir=$PWD/layers/$folder,workdir=$PWD/layers/$folder-work
         done
         dpkg --no-triggers -i {}",
        package.display()
    ));
}

/// A command with none of the lab's variables, so that the default paths apply.
fn plain(line: &str) -> String {
    format!("env -i PATH=/usr/bin:/usr/sbin {line}")
}

fn setting(host: &Host, unit: &str, key: &str) -> String {
    host.sh(&format!("sed -n 's/^{key}=//p' /lib/systemd/system/{unit}.service")).trim().into()
}

/// Runs a unit's command with only the unit's capabilities, and waits until it says it is ready.
fn start(host: &Host, unit: &str) -> Process {
    let allowed = setting(host, unit, "CapabilityBoundingSet").to_lowercase().replace("cap_", ",+");
    let socket = host.dir().join(format!("{unit}.notify"));
    let notices = std::os::unix::net::UnixDatagram::bind(&socket).unwrap();
    notices.set_read_timeout(Some(DEADLINE)).unwrap();
    let line = format!(
        "NOTIFY_SOCKET={} setpriv --no-new-privs --bounding-set -all{} {}",
        socket.display(),
        allowed.replace(' ', ""),
        setting(host, unit, "ExecStart")
    );
    let process = host.spawn_sh(unit, &plain(&line));
    let mut notice = [0; 64];
    let length = notices.recv(&mut notice).unwrap();
    assert_eq!(notice[..length].trim_ascii(), b"READY=1");
    process
}

#[test]
fn the_package_serves_traffic_and_upgrades_without_losing_a_packet() {
    let site = Site::builder().backends(1).build();
    let (balancer, backend) = (site.balancer(), &site.backends[0]);
    let package = package(balancer.lab());
    let echo = VIP.port(V4, 7);
    let config = site.config(&site.backend_ips(V4), "", "")
        + &format!("[service.echo]\nlisten = ['{echo}/udp']\npool = 'web'\n");
    for host in [balancer, backend] {
        install(host, &package);
        host.write("config.toml", &config);
        host.sh("cp config.toml /etc/lodestone/lodestone.toml");
    }
    let _nginx = Nginx::start(backend);
    let _agent = start(backend, "lodestone-agent");
    let _echo = UdpEcho::start(backend, echo);
    let mut daemon = start(balancer, "lodestone");
    wait_until("it is ready", || balancer.try_sh(&plain("lodestone ready")).succeeded());
    let mut held = Connection::open(&site.client, VIP.port(V4, 80)).unwrap();
    assert_eq!(held.backend().unwrap(), backend.name());

    let program = balancer.xdp_program("eth0");
    let (is_done, began) = (AtomicBool::new(false), Instant::now());
    let socket = site.client.udp("0.0.0.0:0".parse().unwrap());
    thread::scope(|scope| {
        // Each datagram waits for its answer, so a single loss fails the test.
        scope.spawn(|| {
            while !is_done.load(Relaxed) && began.elapsed() < 3 * DEADLINE {
                socket.send_to(b"hello", echo).unwrap();
                socket.recv(&mut [0; 256]).expect("no datagram is lost");
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        // There is no systemd here, so this does what postinst would ask of it.
        balancer.sh(&format!("dpkg --no-triggers -i {}", package.display()));
        balancer.sh(&plain(&setting(balancer, "lodestone", "ExecReload")));
        is_done.store(true, Relaxed);
    });
    assert_ne!(balancer.xdp_program("eth0"), program);
    assert_eq!(held.backend().unwrap(), backend.name());
    assert_eq!(http::get(&site.client, VIP.port(V4, 80)).unwrap().backend, backend.name());

    balancer.sh(&plain("dpkg --no-triggers --purge lodestone"));
    assert!(daemon.wait().success());
    assert_eq!(balancer.xdp_program("eth0"), None);
    balancer.sh("test ! -e /usr/bin/lodestone -a ! -e /var/lib/lodestone");
}

#[test]
fn the_package_holds_sound_units_manuals_completions_and_examples() {
    let lab = Lab::new();
    let host = lab.host("host");
    install(&host, &package(&lab));

    let units = host.sh("ls /lib/systemd/system/lodestone*.service");
    assert!(units.lines().count() >= 3, "{units}");
    for unit in units.lines() {
        let verified = host.try_sh(&format!("systemd-analyze verify --man=no {unit}"));
        assert!(verified.succeeded() && !verified.stderr.contains("lodestone"), "{verified:?}");
        // Exposure runs from 0 to 100, and a unit with no hardening has 96.
        host.sh(&format!("systemd-analyze security --offline=true --threshold=35 {unit}"));
    }
    assert!(host.sh("zcat /usr/share/man/man1/lodestone-backend-drain.1.gz").contains("wait"));
    let complete = ". /usr/share/bash-completion/completions/lodestone
        COMP_WORDS=(lodestone det) COMP_CWORD=1; _lodestone lodestone det lodestone; echo $COMPREPLY";
    assert_eq!(host.output(Command::new("bash").args(["-c", complete])).stdout, "detach\n");
    host.sh(&plain("lodestone check /usr/share/doc/lodestone/examples/lodestone.toml"));
}

#[test]
fn the_schema_takes_every_config_in_the_docs_and_refuses_a_wrong_key() {
    let host = Lab::new().host("host");
    host.write("schema.json", host.lodestone("generate schema"));
    let validate = |texts: &[String]| {
        let mut command = Command::new("jsonschema");
        for (number, text) in texts.iter().enumerate() {
            let config: toml::Table = text.parse().unwrap();
            let json = serde_json::to_string(&config).unwrap();
            command.arg("-i").arg(host.write(&format!("{number}.json"), json));
        }
        host.output(command.arg("schema.json"))
    };
    let docs = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs")).unwrap();
    let mut configs = vec![include_str!("../../packaging/lodestone.toml").to_owned()];
    for page in docs.filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok()) {
        let blocks = page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
        configs.extend(blocks.filter(|block| block.starts_with('[')).map(String::from));
    }
    assert!(configs.len() > 5);
    let output = validate(&configs);
    assert!(output.succeeded(), "{}", output.stderr);
    assert!(validate(&["[pool.web]\nbackend = []".into()]).stderr.contains("'backend'"));
}

#[test]
fn root_keeps_only_the_capabilities_that_it_needs() {
    let site = Site::builder().backends(1).build();
    let config = site.config(&site.backend_ips(V4), "", "");
    let _nginx = Nginx::start(&site.backends[0]);
    let agent = site.backends[0].start_agent(&config);
    let daemon = site.balancer().start_balancer(&config);
    site.balancer().wait_until_all_up();
    site.balancer().lodestone("upgrade");

    // A checkout in a user's home needs DAC_OVERRIDE.
    let [dac_override, bind_service, net_admin, net_raw, perfmon, bpf] =
        [1, 10, 12, 13, 38, 39].map(|bit| 1_u64 << bit);
    let both = net_admin | perfmon | bpf;
    for (process, needed) in [(&agent, both), (&daemon, both | net_raw | bind_service)] {
        let mut held = BTreeSet::new();
        for task in fs::read_dir(format!("/proc/{}/task", process.id())).unwrap() {
            let status =
                fs::read_to_string(task.unwrap().path().join("status")).unwrap_or_default();
            let sets = status
                .lines()
                .filter(|line| line.starts_with("CapPrm") || line.starts_with("CapBnd"));
            held.extend(
                sets.map(|line| u64::from_str_radix(&line[8..], 16).unwrap() & !dac_override),
            );
        }
        assert_eq!(held, [needed].into());
    }
}
