use std::{fs, net::Ipv4Addr, path::Path};

use lb_tests::{Host, Lab, Process, Signal, wait_for, wait_until};

use super::*;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/prometheus");

/// A balancer that needs no backend to be ready.
fn lone_config(metrics: &str) -> String {
    format!(
        "[node]\ninterfaces = 'eth0'\nmax_flows = 1000\nmetrics = '{metrics}'\n\
         [pool.web]\nbackends = '10.0.1.101'\ncheck = 'none'\n"
    )
}

/// Waits for a scrape with a line that starts with each of `samples`, and returns it.
#[track_caller]
fn wait_for_samples(host: &Host, port: u16, samples: &[&str]) -> String {
    wait_for(&format!("a scrape has {samples:#?}"), || {
        let scrape = get(host, port, "/metrics").ok()?.body;
        let has = |sample| scrape.contains(&format!("\nlodestone_{sample}"));
        samples.iter().all(has).then_some(scrape)
    })
}

fn value(scrape: &str, series: &str) -> u64 {
    let name = format!("lodestone_{series} ");
    scrape.lines().find_map(|line| line.strip_prefix(&name)).expect(series).parse().unwrap()
}

fn start_proxy(host: &Host, config: &Path) -> Process {
    let dir = host.dir().display();
    let places = format!("--socket {dir}/proxy.sock --state-dir {dir}/proxy");
    host.spawn_lodestone(&format!("proxy --config {} {places}", config.display()))
}

#[test]
fn two_tiers_of_one_file_give_what_promtool_and_the_rules_expect() {
    let site = r#"
        [http.shop]
        listen = "127.0.0.1:8080"
        routes = [{ name = "all", pool = "web" }]"#;
    let rig = Rig::start(site, "");
    let lb = rig.lb();
    let _proxy = start_proxy(lb, &lb.dir().join("lodestone.toml"));
    rig.send_requests();
    wait_until("the proxy serves", || get(lb, 8080, "/").is_ok_and(|it| it.status == 200));

    let reporting = r#"agent_state{pool="web",backend="10.0.1.101",state="reporting"} 1"#;
    let forwarded = r#"packets_total{verdict="forwarded",reason="forwarded"}"#;
    let announced = r#"service_announced{service="web"} 1"#;
    let balancer = wait_for_samples(lb, PORT, &["ready 1", announced, reporting, forwarded]);
    let sent =
        |it| value(&balancer, &format!(r#"backend_packets_total{{pool="web",backend="{it}"}}"#));
    assert!(value(&balancer, r#"service_packets_total{service="web"}"#) >= 30);
    assert!(sent(B1) + sent(B2) >= 30 && value(&balancer, forwarded) >= 30);
    let answered = r#"http_responses_total{site="shop",route="all",code="2xx"} 1"#;
    let proxy = wait_for_samples(lb, PORT + 1, &[answered]);
    assert!(!proxy.contains("packets_total") && !balancer.contains("lodestone_http"));

    for scrape in [&balancer, &proxy] {
        lb.sh(&format!("promtool check metrics < {}", lb.write("scrape", scrape).display()));
    }
    lb.sh(&format!(
        "cd '{RULES}' && promtool check rules alerts.yml && promtool test rules alerts.test.yml"
    ));
    let rules = fs::read_to_string(format!("{RULES}/alerts.yml")).unwrap();
    let words = rules.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    for name in words.filter(|it| it.starts_with("lodestone_") && !it.contains("_fleet_")) {
        let family = format!("# TYPE {name} ");
        assert!(balancer.contains(&family) || proxy.contains(&family), "no {name}");
    }
}

#[test]
fn trouble_shows_in_metrics_and_ready() {
    let rig = Rig::start("", "");
    let lb = rig.lb();
    let assert_ready_is = |status| {
        wait_until(&format!("/ready is {status}, in the words of `ready`"), || {
            let reply = get(lb, PORT, "/ready").unwrap();
            (reply.status, reply.body) == (status, lb.try_lodestone("ready").stdout)
        });
    };
    assert_ready_is(200);
    assert_eq!(get(lb, PORT, "/ready?any").unwrap().status, 200);
    assert_eq!(get(lb, PORT, "/ready/wbe").unwrap().status, 404);
    assert_eq!(get(lb, PORT, "/../state.json").unwrap().status, 404);
    assert_eq!(request(lb, PORT, "POST", "/ready").unwrap().status, 405);
    assert_eq!(request(lb, PORT, "HEAD", "/ready").unwrap().status, 200);

    lb.lodestone(&format!("backend drain web {B1}"));
    rig.servers[1].set_healthy(false);
    lb.lodestone("withdraw");
    assert_ready_is(503);
    wait_for_samples(
        lb,
        PORT,
        &[
            r#"pool_fail_open{pool="web"} 1"#,
            r#"pool_backends{pool="web",state="down"} 1"#,
            r#"backend_state{pool="web",backend="10.0.1.101",state="drained"} 1"#,
            r#"backend_up{pool="web",backend="10.0.1.102"} 0"#,
            "withdrawn 1",
            "ready 0",
        ],
    );
}

#[test]
fn the_address_follows_the_config_and_a_taken_one_is_refused() {
    let site = Site::builder().backends(0).build();
    let lb = site.balancer();
    let _taken = lb.listen((Ipv4Addr::LOCALHOST, 9000).into());
    let taken = lb.write("taken.toml", lone_config("127.0.0.1:9000"));
    let assert_refused = |command: &str| {
        let output = lb.try_lodestone(&format!("{command} {}", taken.display()));
        assert!(
            output.stderr.contains("node.metrics: cannot listen on 127.0.0.1:9000"),
            "{output:?}"
        );
    };
    assert_refused("run --config");
    assert_eq!(lb.xdp_program("eth0"), None);

    let mut daemon = lb.start_balancer(&lone_config("127.0.0.1:9464"));
    assert_refused("apply");
    let program = lb.xdp_program("eth0");
    lb.write("lodestone.toml", lone_config("127.0.0.1:9000"));
    daemon.signal(Signal::SIGHUP);
    wait_for_samples(lb, PORT, &["config_last_reload_successful 0"]);

    lb.write("lodestone.toml", lone_config("0.0.0.0:9464"));
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_log("are at http://0.0.0.0:9464/");
    wait_for_samples(lb, PORT, &["config_last_reload_successful 1"]);
    lb.lodestone(&format!("apply {}", lb.write("off.toml", lone_config("off")).display()));
    wait_until("the port closes", || get(lb, PORT, "/").is_err());
    assert_eq!(lb.xdp_program("eth0"), program);
}

#[test]
fn idle_clients_lock_nobody_out_and_a_stuck_daemon_shows() {
    let host = Lab::new().host("proxy");
    let config = host.write(
        "lodestone.toml",
        "[node]\nmetrics = '127.0.0.1:9464'\n[pool.web]\nbackends = '127.0.0.1'\ncheck = 'none'\n\
         [http.shop]\nlisten = '127.0.0.1:8080'\nroutes = [{ pool = 'web' }]",
    );
    let mut proxy = start_proxy(&host, &config);
    wait_for_samples(&host, PORT, &["responding 1"]);
    let connect = |_| host.connect((Ipv4Addr::LOCALHOST, PORT).into()).unwrap();
    let idle: Vec<_> = (0..100).map(connect).collect();
    assert_eq!(get(&host, PORT, "/ready").unwrap().status, 200);
    let is_closed = |mut stream: &std::net::TcpStream| {
        stream.set_nonblocking(true).unwrap();
        !stream.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    };
    wait_until("the oldest are closed", || idle[..36].iter().all(is_closed));

    // A pipe with no writer hangs the reload, as a dead disk would.
    host.sh(&format!("rm {0} && mkfifo {0}", config.display()));
    proxy.signal(Signal::SIGHUP);
    std::thread::scope(|scope| {
        scope.spawn(|| wait_for_samples(&host, PORT, &["responding 0", "backend_up{"]));
        wait_until("it is not ready", || get(&host, PORT, "/ready").unwrap().status == 503);
    });
    fs::write(&config, "").unwrap();
    wait_for_samples(&host, PORT, &["responding 1"]);
}
