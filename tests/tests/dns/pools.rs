//! How a pool's state becomes answers.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use lb_tests::{Host, wait_until};

use crate::rig::*;

#[test]
fn addresses_rotate_for_each_name_and_family() {
    let names = r#"names = [{ name = "a.test", pool = "web" }, { name = "b.test", pool = "web" }]"#;
    let backends = ["10.0.0.1:81", "10.0.0.2:81", "fd00::1", "fd00::2"];
    let rig = Rig::start(&config(names, &[pool("web", &backends, UNCHECKED)]));
    let round = || rig.short("a.test a.test AAAA b.test").join(" ");
    assert_eq!(round(), "10.0.0.1 10.0.0.2 fd00::1 fd00::2 10.0.0.1 10.0.0.2");
    assert_eq!(round(), "10.0.0.2 10.0.0.1 fd00::2 fd00::1 10.0.0.2 10.0.0.1");

    rig.host.lodestone("backend add web 10.0.0.1:82");
    rig.wait_for_answer("a.test", &["10.0.0.1", "10.0.0.2"]);
}

#[test]
fn weighted_answers_follow_the_weights_exactly() {
    let backends = ["10.0.0.1, weight = 3", "10.0.0.2", "10.0.0.3, weight = 0"];
    let rig =
        Rig::start(&config(&www("policy = \"weighted\""), &[pool("web", &backends, UNCHECKED)]));
    assert_eq!(rig.tally(20), [("10.0.0.1".into(), 15), ("10.0.0.2".into(), 5)]);
    rig.host.lodestone("backend weight web 10.0.0.2 7");
    assert_eq!(rig.tally(20), [("10.0.0.1".into(), 6), ("10.0.0.2".into(), 14)]);
}

#[test]
fn answers_follow_health_to_the_backups_and_back() {
    let host = host();
    let [one, two, three, four] =
        ["127.0.0.2", "127.0.0.3", "127.0.0.9", "::1"].map(|it| backend(&host, it));
    let backends = ["127.0.0.2", "127.0.0.3", "127.0.0.9, backup = true", "::1, backup = true"];
    let open = config(&www(""), &[pool("web", &backends, CHECK)]);
    let rig = Rig::on(host, &open);
    rig.wait_for_answer(WWW, &["127.0.0.2", "127.0.0.3"]);
    rig.wait_for_answer("www.example.com AAAA", &[]);
    drop(one);
    rig.wait_for_answer(WWW, &["127.0.0.3"]);
    drop(two);
    rig.wait_for_answer(WWW, &["127.0.0.9"]);
    rig.wait_for_answer("www.example.com AAAA", &["::1"]);
    drop((three, four));
    rig.wait_for_answer(WWW, &["127.0.0.2", "127.0.0.3"]);

    rig.host.write("closed.toml", open + "all_down = \"drop\"");
    rig.host.lodestone("apply closed.toml");
    rig.dig(WWW).has("status: SERVFAIL").lacks(" aa ");
    let _back = backend(&rig.host, "127.0.0.3");
    rig.wait_for_answer(WWW, &["127.0.0.3"]);
}

#[test]
fn a_drain_leaves_answers_at_once_and_ends_after_the_ttl() {
    let names = r#"names = [
        { name = "www.example.com", pool = "web", ttl = "1s" },
        { name = "slow.example.com", pool = "slow", ttl = "1h" },
        { name = "was.example.com", pool = "was", ttl = "2h" },
    ]"#;
    let pools = ["web", "slow", "was"].map(|it| pool(it, &["10.0.0.1", "10.0.0.2"], UNCHECKED));
    let rig = Rig::start(&config(names, &pools));
    // Answers with the former TTL are still out there.
    rig.host.write("lowered.toml", config(&names.replace("2h", "0s"), &pools));
    rig.host.lodestone("apply lowered.toml");
    rig.host.lodestone("backend drain was 10.0.0.1");
    rig.host.lodestone("backend drain slow 10.0.0.1");
    assert_eq!(rig.short("slow.example.com"), ["10.0.0.2"]);
    rig.host.lodestone("backend drain web 10.0.0.1 --wait");
    let status = rig.host.status();
    let states = ["web", "slow", "was"].map(|pool| status.state(pool, "10.0.0.1").unwrap());
    assert_eq!(states, ["drained", "draining", "draining"]);
    rig.host.lodestone("backend enable web 10.0.0.1");
    assert_eq!(rig.short(WWW).len(), 2);
}

#[test]
fn a_client_network_keeps_its_backend() {
    let backends = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
    let rig =
        Rig::start(&config(&www("policy = \"client\""), &[pool("web", &backends, UNCHECKED)]));
    let ask = |last: u8| {
        let queries = (0..30).map(|it| format!("{WWW} +subnet=198.18.{it}.{last}/32 "));
        rig.short(&queries.collect::<String>())
    };
    let before = ask(1);
    assert_eq!((BTreeSet::from_iter(&before).len(), &ask(200)), (3, &before));
    rig.dig("www.example.com +subnet=198.18.0.1/32").has("CLIENT-SUBNET: 198.18.0.1/32/24");

    rig.host.lodestone("backend drain web 10.0.0.3");
    for (old, new) in before.iter().zip(ask(1)) {
        assert_eq!(*old == new, old != "10.0.0.3");
    }
}

#[test]
fn the_lowest_latency_wins_until_it_rises() {
    let host = host();
    let [first, second] = ["127.0.0.2", "127.0.0.3"].map(|it| sluggish_server(&host, it));
    first.store(true, Relaxed);
    let check = r#"check = { type = "http", interval = "1s", timeout = "1s", rise = 1, fall = 9 }"#;
    let backends = pool("web", &["127.0.0.2", "127.0.0.3"], check);
    let rig = Rig::on(host, &config(&www("policy = \"latency\""), &[backends]));
    rig.host.wait_until_all_up();
    wait_until("the second wins", || rig.tally(4) == [("127.0.0.3".into(), 4)]);
    first.store(false, Relaxed);
    second.store(true, Relaxed);
    wait_until("the first wins", || rig.tally(4) == [("127.0.0.2".into(), 4)]);
}

/// Answers HTTP, slowly while the flag is set.
fn sluggish_server(host: &Host, address: &str) -> Arc<AtomicBool> {
    let (listener, is_slow) = (backend(host, address), Arc::<AtomicBool>::default());
    let flag = is_slow.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            // A probe that gives up resets its connection.
            let _ = stream.read(&mut [0; 1024]);
            thread::sleep(Duration::from_millis(if flag.load(Relaxed) { 400 } else { 0 }));
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n");
        }
    });
    is_slow
}
