//! Usage, and starting and ending a daemon.

use super::*;

#[test]
fn wrong_usage_exits_2_and_names_the_flag() {
    let lab = Lab::new();
    let host = lab.host("a");
    for (arguments, words) in [
        ("stauts", "status"),
        ("run", "--config"),
        ("run --config a.toml --backend 10.0.0.1", "cannot be used with"),
        ("run --interface eth0", "--listen"),
        ("run --interface eth0 --listen 203.0.113.10/tcp", "--listen"),
        ("run --interface eth0 --listen 203.0.113.10:80/tcp --backend 10.0.0.256", "--backend"),
        ("run --interface eth0 --listen 203.0.113.10:80/tcp --forward gu", "gue"),
        ("agent --interface eth0 --listen 203.0.113.10:80/tcp --balancers x/y", "--balancers"),
        ("backend drain web", "ADDRESS"),
        ("backend drain web 10.0.0.1 --timeout 1s", "--wait"),
        ("backend drain web 10.0.0.1 --wait --timeout soon", "soon"),
        ("backend weight web 10.0.0.1 heavy", "not a weight"),
        ("backend weight web 10.0.0.1", "a pool, an address and a weight"),
    ] {
        assert_fails(&host.try_lodestone(arguments), 2, words);
    }
    assert!(!host.state_dir().exists());
}

#[test]
fn check_and_a_missing_daemon_need_no_privilege() {
    let site = Site::builder().backends(1).build();
    let lb = site.balancer();
    let config = site.config(&site.backend_ips(V4), "", "");
    lb.write("good.toml", &config);
    lb.write("bad.toml", config.replace("backends =", "backend ="));

    assert!(unprivileged(lb, "check good.toml").stdout.contains("1 service, 1 pool, 1 backend"));
    assert_fails(&unprivileged(lb, "check bad.toml"), 1, "bad.toml:");
    let report = parse(&unprivileged(lb, "check bad.toml --json").stdout);
    assert_eq!(report["valid"], false);
    assert!(report["fix"].as_str().unwrap().contains("backends"), "{report}");
    assert_fails(&lb.try_lodestone("check nowhere.toml"), 1, "nowhere.toml");

    assert_fails(&lb.try_lodestone(""), 1, "no daemon is running");
    assert_eq!(lb.try_lodestone("ready").code, Some(1));
    assert_eq!(lb.lodestone("detach").trim(), "nothing to change");
}

#[test]
fn a_failed_start_changes_nothing() {
    let site = Site::builder().backends(1).build();
    let lb = site.balancer();
    let config = site.config(&site.backend_ips(V4), "announce = \"address\"", "");
    lb.write("good.toml", &config);
    lb.write("empty.toml", "");
    lb.write("eth9.toml", config.replace("eth0", "eth9"));
    let snapshot = || lb.sh("ip -d link; ip -br address; find /sys/fs/bpf -type f");
    let before = snapshot();

    assert_fails(&unprivileged(lb, "run --config good.toml"), 1, "root");
    assert_fails(&lb.try_lodestone("run --config empty.toml"), 1, "empty.toml");
    assert!(!lb.state_dir().exists());
    assert_fails(&lb.try_lodestone("run --config eth9.toml"), 1, "eth9");
    assert_fails(&lb.try_lodestone("run --config good.toml --socket good.toml"), 1, "not a socket");
    assert_eq!(fs::read_to_string(lb.dir().join("good.toml")).unwrap(), config);
    assert_eq!(snapshot(), before);
    assert!(!lb.socket().exists());
}

#[test]
fn a_second_daemon_and_another_program_are_refused() {
    let (site, _servers, mut daemon) = serving(1);
    let lb = site.balancer();
    let program = lb.xdp_program("eth0");
    let run = |flags: &str| lb.try_lodestone(&format!("run --config lodestone.toml {flags}"));

    assert_fails(&run(""), 1, "another daemon");
    assert_fails(&run("--state-dir other"), 1, "another daemon is listening");
    assert_fails(&run("--state-dir other --socket other.sock"), 1, "--pin-dir");
    assert_fails(&lb.try_lodestone("detach --socket other.sock"), 1, "a running daemon");
    let apart = run("--state-dir other --socket other.sock --pin-dir /sys/fs/bpf/other");
    assert_fails(&apart, 1, "already has an XDP program");

    assert_eq!(lb.sh("find /sys/fs/bpf -path '*other*' -type f"), "");
    assert_eq!(lb.xdp_program("eth0"), program);
    daemon.assert_running();
    lb.lodestone("ready");
    assert_eq!(reached(&site), ["b1"]);
    assert_eq!(fs::metadata(lb.socket()).unwrap().permissions().mode() & 0o777, 0o660);
}

#[test]
fn flags_alone_hold_the_vip_and_print_a_working_agent_command() {
    let site = Site::builder().backends(2).build();
    let (lb, vip) = (site.balancer(), ON_LINK_VIP.port(V4, 80));
    let _servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let mut daemon = lb.spawn_lodestone(&format!(
        "run --interface eth0 --listen {vip}/tcp --backend {B1} --backend {B2}"
    ));
    let log = daemon.wait_for_log("sudo lodestone agent");
    let command = log.lines().find_map(|line| line.trim().strip_prefix("sudo ")).unwrap();
    let holds_vip = |host: &Host| host.sh("ip address").contains(&format!("{}/", ON_LINK_VIP.v4));
    assert!(!holds_vip(lb), "no backend answers yet");

    let _agents: Vec<_> = site.backends.iter().map(|it| it.spawn_sh("agent", command)).collect();
    lb.wait_until_all_up();
    wait_until("the VIP is held", || holds_vip(lb));
    assert_eq!(http::spread(&site.client, vip, 40).len(), 2);
    assert!(site.backends[0].lodestone("status").contains("agent"));

    lb.lodestone("withdraw");
    assert!(!holds_vip(lb));
    assert!(lb.try_lodestone("ready").stdout.contains("withdrawn"));
    lb.lodestone("upgrade");
    assert!(!holds_vip(lb));
    lb.lodestone("announce");
    assert!(holds_vip(lb));

    assert!(daemon.stop(Signal::SIGINT).success());
    assert!(!holds_vip(lb));
    assert_eq!(lb.xdp_program("eth0"), None);
    site.backends[0].lodestone("detach");
    assert!(!holds_vip(&site.backends[0]));
}

#[test]
fn forwarding_outlives_sigterm_and_ends_with_detach() {
    let (site, _servers, mut daemon) = serving(1);
    let lb = site.balancer();
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert_eq!(reached(&site), ["b1"]);
    assert_fails(&lb.try_lodestone("status"), 1, "forwarding goes on, but no daemon is watching");
    assert_eq!(parse(&lb.try_lodestone("status --json").stdout)["attached"], true);
    assert!(lb.lodestone("detach").contains("stopped forwarding"));
    assert_eq!(lb.xdp_program("eth0"), None);

    let mut daemon = lb.start_balancer(&config(&site, &[B1], ""));
    lb.wait_until_all_up();
    lb.lodestone("detach");
    assert!(daemon.wait().success());
    assert_eq!(lb.xdp_program("eth0"), None);
    assert_eq!(lb.sh("find /sys/fs/bpf -path '*lodestone*' -type f"), "");
}
