//! `lodestone explain`.

use lb_tests::{Family, VIP, http, wait_for};
use serde_json::{Value, json};

use crate::Rig;

#[test]
fn explain_shows_the_entry_and_the_holders_and_changes_nothing() {
    // With no checks, nothing but this test sends a packet to a service.
    let rig = Rig::start("check = \"none\"\nscheduler = \"round-robin\"");
    let (lb, web) = (rig.site.balancer(), VIP.port(Family::V4, 80));
    let explain = |client: &str| -> Value {
        serde_json::from_str(&lb.lodestone(&format!("explain {client} {web}/tcp --json"))).unwrap()
    };
    let mut connection = http::Connection::open(&rig.site.client, web).unwrap();
    let [holder, other] = match &*connection.backend().unwrap() {
        "b1" => ["10.0.1.101", "10.0.2.102"],
        _ => ["10.0.2.102", "10.0.1.101"],
    };
    let client = connection.stream().local_addr().unwrap().to_string();

    let known = wait_for("the other backend is a candidate", || {
        Some(explain(&client)).filter(|it| it["holders"] == json!([other]))
    });
    assert_eq!([&known["service"], &known["backend"]], ["web", holder], "{known}");
    assert_eq!([&known["entry"]["state"], &known["entry"]["backend"]], ["open", holder]);
    assert!((3000..4000).contains(&known["entry"]["seconds_left"].as_u64().unwrap()), "{known}");
    let text = lb.lodestone(&format!("explain {client} {web}/tcp"));
    println!("{text}");
    for part in
        ["owned by", &format!("open, with {holder}, "), "holders", "on eth0, from 10.0.1.11"]
    {
        assert!(text.contains(part), "no {part:?} in {text}");
    }

    let state = || {
        let flows = lb.sh(&format!(
            "bpftool map dump pinned {}/balancer/v1/FLOWS | cksum",
            lb.pin_dir().display()
        ));
        let status = lb.status().0;
        let counted = status["packets"].as_array().unwrap().iter();
        let counted: Vec<_> = counted.filter(|it| it["verdict"] != "passed").cloned().collect();
        (flows, counted, status["services"][0]["traffic"]["packets"].clone())
    };
    let turn = explain("192.0.2.1:1")["backend"].clone();
    // The client's delayed ACK may still be on its way; a change by `explain` would recur.
    lb_tests::wait_until("a round of explanations leaves everything as it was", || {
        let before = state();
        explain(&client);
        for _ in 0..3 {
            let new = explain("192.0.2.1:1");
            assert_eq!((&new["entry"], &new["backend"]), (&Value::Null, &turn), "{new}");
        }
        state() == before
    });
}
