//! Commands for a daemon that runs.

use super::*;

#[test]
fn status_and_explain_tell_what_happens_and_why() {
    let (site, servers, _daemon) = serving(3);
    let lb = site.balancer();
    let mut held = http::Connection::open(&site.client, VIP.port(V4, 80)).unwrap();
    let holder = held.backend().unwrap();
    let client = held.stream().local_addr().unwrap();
    let explained = parse(&lb.lodestone(&format!("explain {client} {}:80/tcp --json", VIP.v4)));
    assert_eq!(explained["backend"], holder.replace('b', "10.0.1.10"));
    let stray = lb.lodestone(&format!("explain {} {}:81/tcp", client.ip(), VIP.v4));
    assert!(stray.contains("no service listens"), "{stray}");
    assert_fails(&lb.try_lodestone(&format!("explain ::1 {}:80/tcp", VIP.v4)), 1, "same family");

    lb.lodestone(&format!("backend weight web {B1} 3"));
    servers[2].set_healthy(false);
    lb.wait_for_state("web", B3, "down");
    lb.wait_for_status("the flow is counted", |status| status.0["flows"].as_u64() >= Some(1));
    let status = lb.status();
    assert_eq!(status.backend("web", B1).unwrap()["share"], 0.75);
    assert!(status.0["services"][0]["traffic"]["packets"].as_u64() > Some(0));
    let text = lb.lodestone("");
    println!("{text}\n{}", lb.lodestone(&format!("explain {client} {}:80/tcp", VIP.v4)));
    for words in ["2 of 3 up", "[override: weight]", "HTTP 500", "75.0%", "forwarded"] {
        assert!(text.contains(words), "{words} is not in\n{text}");
    }

    lb.lodestone(&format!("backend drain web {B2}"));
    servers.iter().for_each(|server| server.set_healthy(false));
    lb.wait_for_status("it fails open", |status| status.0["pools"][0]["fail_open"] == true);
    assert!(lb.lodestone("status").contains("failing open"));
    assert_eq!(reached(&site), ["b1", "b3"]);
    lb.lodestone("ready web");
    assert_fails(&lb.try_lodestone("ready shop"), 1, "no service \"shop\"");
}

#[test]
fn drain_and_remove_wait_for_connections_and_force_cuts_them() {
    let (site, _servers, _daemon) = serving(2);
    let lb = site.balancer();
    let mut held = hold(&site, "b1");
    let late = lb.try_lodestone(&format!("backend drain web {B1} --wait --timeout 1s"));
    assert_fails(&late, 1, "still holds flows: 1");
    assert_eq!(reached(&site), ["b2"]);
    assert_eq!(held.backend().unwrap(), "b1");

    let mut wait = lb.spawn_lodestone(&format!("backend drain --all-pools {B1} --wait"));
    wait.wait_for_log("1 flow left");
    assert!(wait.log().contains("nothing to change"));
    drop(held);
    assert!(wait.wait().success());
    assert_eq!(lb.status().state("web", B1), Some("drained"));

    lb.lodestone(&format!("backend enable web {B1} --wait"));
    let mut held = hold(&site, "b1");
    lb.lodestone(&format!("backend remove web {B1}"));
    assert_eq!(lb.lodestone(&format!("backend remove web {B1}")).trim(), "nothing to change");
    assert_eq!(lb.status().backend("web", B1).unwrap()["removed"], true);
    assert_eq!(held.backend().unwrap(), "b1");
    assert!(lb.lodestone(&format!("backend remove web {B1} --force --wait")).contains("cut"));
    assert_eq!(lb.status().backend("web", B1), None);
    held.stream().set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    assert!(held.backend().is_err());

    lb.lodestone(&format!("backend reset web {B1}"));
    lb.wait_for_state("web", B1, "up");
    let absent = lb.try_lodestone("backend add web 10.0.1.199 --wait --timeout 500ms");
    assert_fails(&absent, 1, "10.0.1.199 is");
}

#[test]
fn apply_and_sighup_change_all_or_nothing() {
    let (site, _servers, mut daemon) = serving(3);
    let lb = site.balancer();
    let mut held = hold(&site, "b3");
    lb.lodestone(&format!("backend drain web {B2}"));
    lb.write("next.toml", config(&site, &[B1, B2], "slow_start = \"1s\""));

    let difference = lb.lodestone("apply next.toml --dry-run");
    assert!(difference.contains(B3) && difference.contains("slow_start"), "{difference}");
    assert_eq!(reached(&site), ["b1", "b3"]);
    lb.write("bad.toml", config(&site, &[B1], "").replace("eth0", "eth9"));
    assert_fails(&lb.try_lodestone("apply bad.toml"), 1, "eth9");
    assert_eq!(reached(&site), ["b1", "b3"]);

    lb.lodestone("apply next.toml");
    assert_eq!(lb.status().state("web", B1), Some("up"));
    assert_eq!(reached(&site), ["b1"]);
    assert_eq!(lb.lodestone("apply next.toml").trim(), "nothing to change");
    assert!(lb.lodestone("apply next.toml --prune").contains("drain"));
    assert_eq!(lb.status().state("web", B2), Some("up"));

    for (bad, place) in
        [(String::new(), "lodestone.toml"), (config(&site, &[B1], "wieght = 1"), "wieght")]
    {
        let refusals = daemon.log().matches("reload refused").count();
        lb.write("lodestone.toml", bad);
        daemon.signal(Signal::SIGHUP);
        wait_until("it refuses", || daemon.log().matches("reload refused").count() > refusals);
        assert!(daemon.log().contains(place));
        assert_eq!(lb.status().state("web", B2), Some("up"));
    }
    lb.write("lodestone.toml", config(&site, &[B2], "").replace("100000", "200000"));
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_log("reloaded");
    assert_eq!(reached(&site), ["b2"]);
    assert_eq!(held.backend().unwrap(), "b3");
}

#[test]
fn a_change_that_the_kernel_or_the_disk_refuses_is_undone() {
    let (site, _servers, _daemon) = serving(2);
    let lb = site.balancer();
    lb.wire("eth1", &site.router, "spare", 1500);
    lb.write("other.toml", config(&site, &[B1], "").replace("eth0", "eth1"));
    let apart = "--state-dir other --socket other.sock --pin-dir /sys/fs/bpf/other";
    let mut other = lb.spawn_lodestone(&format!("run --config other.toml {apart}"));
    other.wait_for_log("attached to eth1");

    lb.write("both.toml", config(&site, &[B1], "").replace("\"eth0\"", "\"eth0\", \"eth1\""));
    assert_fails(&lb.try_lodestone("apply both.toml"), 1, "already has an XDP program");
    assert_eq!(lb.status().0["interfaces"], json!(["eth0"]));
    assert_eq!(lb.status().state("web", B2), Some("up"));
    lb.lodestone("ready");
    assert_eq!(reached(&site), ["b1", "b2"]);

    fs::rename(lb.state_dir(), lb.dir().join("moved")).unwrap();
    assert_fails(&lb.try_lodestone(&format!("backend drain web {B2}")), 1, "state.json");
    assert_eq!(lb.status().backend("web", B2).unwrap()["overrides"], json!([]));
    assert_eq!(reached(&site), ["b1", "b2"]);
}

#[test]
fn a_pool_that_leaves_the_config_stays_until_its_flows_finish() {
    let site = Site::builder().backends(2).build();
    let lb = site.balancer();
    let config = |backend: &str| site.config(&[backend.parse().unwrap()], "", "");
    let start =
        |backend: &lb_tests::Machine| (Nginx::start(backend), backend.start_agent(&config(B1)));
    let _backends: Vec<_> = site.backends.iter().map(start).collect();
    let mut daemon = lb.start_balancer(&config(B1));
    lb.wait_until_all_up();
    let mut held = hold(&site, "b1");
    let renamed = config(B2).replace("pool.web", "pool.new").replace("\"web\"", "\"new\"");
    lb.write("next.toml", renamed);
    lb.lodestone("apply next.toml");
    lb.wait_for_state("new", B2, "up");
    assert_eq!(reached(&site), ["b2"]);
    assert_eq!(held.backend().unwrap(), "b1");

    daemon.stop(Signal::SIGTERM);
    let _daemon = lb.start_balancer(&config(B1));
    lb.wait_for_status("its flow is counted", |status| {
        status.0["pools"][1]["backends"][0]["flows"] == 1
    });
    assert_eq!(held.backend().unwrap(), "b1");
    assert_eq!(lb.status().state("web", B1), Some("draining"));
    lb.lodestone(&format!("backend remove web {B1} --force"));
    assert_eq!(lb.status().0["pools"].as_array().unwrap().len(), 1);
}

#[test]
fn overrides_health_and_flows_survive_a_crash() {
    let site = Site::builder().backends(3).build();
    let lb = site.balancer();
    let servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let config = config(&site, &[B1, B2], "");
    let mut daemon = lb.start_balancer(&config);
    lb.lodestone(&format!("backend add web {B3} --weight 2 --wait"));
    lb.wait_until_all_up();
    let (mut drained, mut removed) = (hold(&site, "b1"), hold(&site, "b2"));
    lb.lodestone(&format!("backend drain web {B1}"));
    lb.lodestone(&format!("backend remove web {B2}"));
    wait_until("the removal is remembered", || {
        fs::read_to_string(lb.state_dir().join("memory.json"))
            .is_ok_and(|it| it.contains("removal"))
    });

    let _daemon = under_load(&site, || {
        daemon.stop(Signal::SIGKILL);
        // A daemon that forgot its health would wait for a pass that never comes.
        servers[2].set_healthy(false);
        let mut daemon = lb.start_balancer(&config);
        daemon.wait_for_log("took over");
        daemon
    });
    let status = lb.status();
    assert_eq!(status.state("web", B1), Some("draining"));
    assert_eq!(status.backend("web", B3).unwrap()["weight"], 2);
    assert_eq!(status.0["pools"][0]["removed_by_override"], json!([B2]));
    assert_eq!(
        (drained.backend().unwrap(), removed.backend().unwrap()),
        ("b1".into(), "b2".into())
    );
    assert_eq!(reached(&site), ["b3"]);
}

#[test]
fn upgrade_loses_nothing_and_a_failed_one_leaves_the_old_running() {
    let site = Site::builder().backends(2).build();
    let lb = site.balancer();
    let _servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let installed = lb.dir().join("installed");
    let install = |binary: &std::path::Path| {
        symlink(binary, lb.dir().join("new")).unwrap();
        fs::rename(lb.dir().join("new"), &installed).unwrap();
    };
    install(&lodestone_binary());
    let config = config(&site, &[B1, B2], "");
    lb.write("lodestone.toml", &config);
    let mut daemon = lb.spawn_sh("run", "./installed run --config lodestone.toml");
    daemon.wait_for_log("attached");
    lb.wait_until_all_up();
    let mut held = hold(&site, "b1");
    let (before, program) = (lb.status().0, lb.xdp_program("eth0"));

    for (binary, words) in [("/bin/false", "cannot start"), ("/bin/true", "is not Lodestone")] {
        install(binary.as_ref());
        assert_fails(&lb.try_lodestone("upgrade"), 1, words);
    }
    install(&lodestone_binary());
    lb.write("lodestone.toml", "[node");
    assert_fails(&lb.try_lodestone("upgrade"), 1, "lodestone.toml");
    assert_eq!(lb.status().0["started_unix_ms"], before["started_unix_ms"]);

    lb.write("lodestone.toml", &config);
    under_load(&site, || lb.lodestone("upgrade"));
    let after = lb.status().0;
    assert_eq!(after["pid"], before["pid"]);
    assert_ne!(after["started_unix_ms"], before["started_unix_ms"]);
    assert_ne!(lb.xdp_program("eth0"), program);
    assert_eq!(held.backend().unwrap(), "b1");
}

#[test]
fn log_packets_names_each_drop() {
    let site = Site::builder().build();
    let (lb, vip) = (site.balancer(), VIP.port(V4, 53));
    let mut daemon = lb.spawn_lodestone(&format!(
        "run --interface eth0 --listen {vip}/udp --log-packets --xdp-mode native"
    ));
    daemon.wait_for_log("attached");
    site.client.udp(site.client.ip.port(V4, 0)).send_to(b"hello", vip).unwrap();
    assert!(daemon.wait_for_log("no_backend").contains(&site.client.ip.v4.to_string()));
}
