use lb_tests::{Signal, wait_until};
use serde_json::Value;

use super::*;

fn parse(output: &str) -> Vec<Value> {
    output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[test]
fn events_say_what_why_and_by_whom_and_outlive_the_daemon() {
    let mut rig = Rig::start("", "");
    let lb = rig.site.balancer();
    let mut follower = lb.spawn_lodestone("events --follow --since 1h --json");
    follower.wait_for_log("starting the balancer");
    lb.lodestone(&format!("backend drain web {B1}"));
    rig.servers[1].set_healthy(false);
    follower.wait_for_log("fails open");
    lb.lodestone("withdraw");
    lb.write("lodestone.toml", rig.config.replace("fall = 2", "fall = 4"));
    rig.daemon.signal(Signal::SIGHUP);
    follower.wait_for_log("reloaded");
    lb.lodestone("upgrade");
    follower.wait_for_log("took over");

    let events = parse(&lb.lodestone("events --json"));
    let log = rig.daemon.log();
    assert!(events.iter().all(|it| log.contains(it["message"].as_str().unwrap())));
    let mut rest = events.iter();
    for (kind, message, reason, by) in [
        ("daemon", "attached to eth0", "", ""),
        ("announce", "web is ready, and announced by route", "", ""),
        ("change", "draining 10.0.1.101", "", "user root"),
        ("health", "10.0.1.102 is down", "500", ""),
        ("announce", "no longer announced", "withdrawn", ""),
        ("change", "pool.web.check", "", "signal"),
        ("change", "told to upgrade", "", "user root"),
        ("daemon", "upgrading", "", ""),
        ("daemon", "took over", "", ""),
    ] {
        let has = |event: &Value, key: &str, text| event[key].as_str().unwrap().contains(text);
        let event = rest.find(|it| has(it, "message", message) && has(it, "reason", reason));
        let event = event.unwrap_or_else(|| panic!("no {message:?} in its place: {events:#?}"));
        assert!(event["kind"] == kind && event["by"] == by, "{event}");
    }
    assert!(events.iter().any(|it| it["kind"] == "drain" && it["backend"] == B1));
    wait_until("the follower has each event once", || parse(&follower.log()).starts_with(&events));
    assert_eq!(lb.lodestone("events --since 2999-01-01"), "");
    assert_eq!(lb.lodestone("events -n 2").lines().count(), 2);
    assert_eq!(lb.try_lodestone("events --since yesterweek").code, Some(2));

    lb.lodestone(&format!("backend weight web {B2} 7"));
    let file = lb.state_dir().join("events.v1.jsonl");
    wait_until("it is stored", || std::fs::read_to_string(&file).unwrap().contains("weight 7"));
    rig.daemon.stop(Signal::SIGKILL);
    let last_words = "10.0.1.102 now has weight 7 (by user root)";
    let orphaned = lb.try_lodestone("events");
    assert!(orphaned.stdout.contains(last_words) && orphaned.stderr.contains("no daemon"));
    assert_eq!(orphaned.code, Some(1));
    let _daemon = lb.start_balancer(&rig.config);
    assert!(lb.lodestone("events").contains(last_words));
}

#[test]
fn a_frozen_reader_holds_up_no_change() {
    let host = lb_tests::Lab::new().host("proxy");
    let config = |round: u32| {
        let backends: Vec<_> =
            (1..2000).map(|it| format!("127.{round}.{}.{}", it / 250, it % 250 + 1)).collect();
        let text = format!(
            "[pool.web]\nbackends = {backends:?}\ncheck = 'none'\nscheduler = 'round-robin'\n\
             [http.shop]\nlisten = '127.0.0.1:8080'\nroutes = [{{ pool = 'web' }}]"
        );
        host.write("lodestone.toml", text).display().to_string()
    };
    let mut proxy = host.spawn_lodestone(&format!("proxy --config {}", config(0)));
    proxy.wait_for_log("listens on");
    let mut follower = host.spawn_lodestone("events --follow");
    follower.wait_for_log("info");
    follower.signal(Signal::SIGSTOP);
    (1..=5).for_each(|round| drop(host.lodestone(&format!("apply {}", config(round)))));
    host.lodestone("withdraw");
    follower.signal(Signal::SIGCONT);
    follower.wait_for_log("withdrawn");
    assert!(follower.log().contains("no longer held"));
}
