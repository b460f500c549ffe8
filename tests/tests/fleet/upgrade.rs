//! `lodestone upgrade`, for the daemon and the agent, under traffic.

use std::{fs, os::unix::fs::symlink, path::Path};

use lb_tests::{
    Host, Site, VIP,
    fleet::{self, Fleet, Held, Stream},
    lodestone_binary,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::Value;

use crate::{B1, assert_fails, with_max_flows};

/// Once past its checks, it finds the config broken. Whoever reads that next finds it whole.
const FAILS_AFTER_ITS_CHECKS: &str = r#"#!/bin/sh
if [ "$4" != --preflight ]; then
    mv "$3" whole && mkfifo "$3"
    { mv whole "$3"; echo broken; } >"$3" &
fi
exec REAL "$@"
"#;

/// A link that was once detached never works again, so while this stays the same and packets
/// flow, the interface has had a program at every instant.
fn link_id(balancer: &Host) -> u64 {
    let link = balancer.sh("bpftool --json link show pinned /sys/fs/bpf/lodestone/balancer/link-*");
    serde_json::from_str::<Value>(&link).unwrap()["id"].as_u64().unwrap()
}

fn filters(backend: &Host) -> String {
    backend.sh("tc filter show dev eth0 ingress")
}

fn install(host: &Host, binary: impl AsRef<Path>) {
    symlink(binary, host.dir().join("new")).unwrap();
    fs::rename(host.dir().join("new"), host.dir().join("installed")).unwrap();
}

#[test]
fn upgrades_under_a_thousand_connections_lose_no_packet() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let site = Site::builder().backends(2).build();
    let (lb, config) = (site.balancer(), fleet::config(&site, VIP, "none"));
    let mut fleet = Fleet::start(&site, &config);
    let (mut held, stream) = (Held::open(&site, VIP, 1000), Stream::careful(&site, VIP));
    // Now the table of slots alone would send half of them astray.
    lb.lodestone(&format!("backend drain web {B1}"));
    let link = link_id(lb);

    for max_flows in [250_000, 20_000] {
        let program = lb.xdp_program("eth0");
        lb.write("lodestone.toml", with_max_flows(&config, max_flows));
        lb.lodestone("upgrade");
        assert_ne!(lb.xdp_program("eth0"), program);
        held.assert_alive();
        stream.assert_none_lost("an upgrade of the daemon");
    }
    assert_eq!(link_id(lb), link);
    let table = lb.sh("bpftool map show pinned /sys/fs/bpf/lodestone/balancer/v1/FLOWS");
    assert!(table.contains("max_entries 2500 "), "{table}");
    // Hand-off would have hidden a flow table that was lost.
    for backend in &site.backends {
        let status: Value = serde_json::from_str(&backend.lodestone("status --json")).unwrap();
        assert_eq!(status["agent"]["packets"]["handed_back"], 0);
    }

    for (backend, agent) in site.backends.iter().zip(&mut fleet.agents) {
        let before = filters(backend);
        assert!(backend.lodestone("upgrade").contains("upgraded the agent"));
        assert_ne!(filters(backend), before);
        agent.assert_running();
    }
    held.assert_alive();
    stream.assert_none_lost("an upgrade of the agents");
}

#[test]
fn a_failed_upgrade_leaves_the_old_daemon_and_agent_running() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), &site.backends[0]);
    let config = fleet::config(&site, VIP, "none");
    let mut fleet = Fleet::start(&site, &config);
    let (mut held, stream) = (Held::open(&site, VIP, 4), Stream::careful(&site, VIP));
    fleet.agents.clear();
    install(backend, lodestone_binary());
    let mut agent = backend.spawn_sh("agent", "./installed agent --config agent.toml");
    agent.wait_for_log("this host is a backend");
    let running = || (lb.xdp_program("eth0"), filters(backend));
    let before = running();

    for (binary, words) in
        [("/bin/false", "cannot start"), ("/bin/true", "is not Lodestone"), ("/gone", "cannot run")]
    {
        install(backend, binary);
        assert_fails(&backend.try_lodestone("upgrade"), 1, words);
    }
    install(backend, lodestone_binary());
    for (host, file) in [(lb, "lodestone.toml"), (backend, "agent.toml")] {
        host.write(file, config.replace("eth0", "eth9"));
        assert_fails(&host.try_lodestone("upgrade"), 1, "eth9");
        host.write(file, &config);
    }
    // As after a rollback, when a later release has left its layout.
    lb.sh("mkdir /sys/fs/bpf/lodestone/balancer/v9");
    assert_fails(&lb.try_lodestone("upgrade"), 1, "layout 9");
    backend.sh(r#"cp state/agent.json good; echo '{"version":9,"layout":9}' >state/agent.json"#);
    assert_fails(&backend.try_lodestone("upgrade"), 1, "another release");
    assert_eq!(running(), before);
    lb.lodestone("ready");

    backend.sh("cp good state/agent.json");
    lb.sh("rmdir /sys/fs/bpf/lodestone/balancer/v9");
    fleet.daemons.clear();
    install(lb, lodestone_binary());
    let mut daemon = lb.spawn_sh("run", "./installed run --config lodestone.toml");
    daemon.wait_for_log("took over");
    for (host, process) in [(lb, &mut daemon), (backend, &mut agent)] {
        host.write(
            "script",
            FAILS_AFTER_ITS_CHECKS.replace("REAL", &lodestone_binary().to_string_lossy()),
        );
        // A file that this process wrote might still be open in a child, and could not be run.
        host.sh("install script failing");
        install(host, "failing");
        assert_fails(&host.try_lodestone("upgrade"), 1, "invalid TOML");
        process.wait_for_log("the old binary runs again");
        host.lodestone("upgrade");
    }
    agent.assert_running();
    held.assert_alive();
    stream.assert_none_lost("failed upgrades");
}

#[test]
fn one_command_upgrades_a_host_that_is_balancer_and_backend() {
    let site = Site::builder().backends(1).build();
    let (lb, config) = (site.balancer(), fleet::config(&site, VIP, "none"));
    assert_fails(&lb.try_lodestone("upgrade"), 1, "no daemon is running");
    assert_fails(&lb.try_lodestone("upgrade --only agent"), 1, "no agent is running");
    let (_daemon, mut agent) = (lb.start_balancer(&config), lb.start_agent(&config));
    agent.wait_for_log("this host is a backend");
    let report: Value = serde_json::from_str(&lb.lodestone("upgrade --json")).unwrap();
    assert_eq!(report["to"], env!("CARGO_PKG_VERSION"));
    assert_eq!(report["agent"]["to"], report["to"]);
    assert!(agent.log().contains("taking over from an earlier agent"));
}
