//! Which backend of a pool a request goes to.

use std::collections::BTreeSet;

use lb_tests::{Signal, wait_until};

use crate::rig::*;

#[test]
fn one_key_has_one_backend() {
    let routes = r#"routes = [
        { path = "/header", hash = { header = "x-user" }, pool = "web" },
        { path = "/cookie", hash = { cookie = "user" }, pool = "web" },
        { hash = "path", pool = "web" },
    ]"#;
    let rig = Rig::start(3, &config(routes, &pool("web", &[9001, 9002, 9003], "")));
    for form in [
        "/header HTTP/1.0\r\nx-user: KEY",
        "/cookie HTTP/1.0\r\ncookie: a=b; user=KEY",
        "/KEY HTTP/1.0",
    ] {
        let port = |key: u32| {
            rig.raw(&format!("GET {}\r\n\r\n", form.replace("KEY", &key.to_string()))).port()
        };
        let first: Vec<_> = (0..20).map(port).collect();
        assert_eq!(first, (0..20).map(port).collect::<Vec<_>>());
        assert_eq!(BTreeSet::from_iter(first).len(), 3);
    }
    for key in 0..20 {
        assert_eq!(rig.get(&format!("/a:{key}")).port(), rig.get(&format!("/a%3a{key}")).port());
    }
}

#[test]
fn a_sticky_cookie_keeps_its_backend_until_that_is_drained() {
    let rig = Rig::web(3, "sticky = { cookie = \"srv\" }", "scheduler = \"round-robin\"");
    let visit = || rig.curl(&format!("-b jar -c jar {URL}/"));
    let first = visit();
    let cookie = first.header("set-cookie").unwrap();
    assert!(cookie.starts_with("srv=") && cookie.contains("HttpOnly"), "{cookie}");
    assert!(!cookie.contains("127.0") && !cookie.contains("7f000001"), "{cookie}");
    rig.host.lodestone("upgrade");
    for _ in 0..4 {
        let again = visit();
        assert_eq!((again.port(), again.header("set-cookie")), (first.port(), None));
    }

    rig.host.lodestone(&format!("backend drain web 127.0.0.1:{}", first.port()));
    let moved = visit().port();
    rig.host.lodestone(&format!("backend enable web 127.0.0.1:{}", first.port()));
    assert_ne!(moved, first.port());
    assert_eq!([visit().port(), visit().port()], [moved; 2]);
    assert_eq!(rig.curl(&format!("-b srv=1.zz {URL}/")).status, 200);
}

#[test]
fn a_proxy_with_another_key_keeps_the_cookie_on_the_same_backend() {
    let [one, other] = [(); 2].map(|()| Rig::web(3, "sticky = true", ""));
    for _ in 0..8 {
        let first = one.get("/");
        let cookie = first.header("set-cookie").unwrap().split(';').next().unwrap();
        let second = other.raw(&format!("GET / HTTP/1.0\r\ncookie: {cookie}\r\n\r\n"));
        assert_eq!(second.port(), first.port());
        assert!(second.header("set-cookie").is_some(), "its tokens are its own");
    }
}

#[test]
fn least_connections_counts_requests_in_flight() {
    let rig = Rig::web(2, "", "scheduler = \"least-connections\"");
    let _held = rig.hold();
    let idle = if rig.requests()[0] == 0 { 9001 } else { 9002 };
    assert_eq!(rig.spread("/", 20), [(idle, 20)].into());
}

#[test]
fn least_latency_follows_real_requests() {
    let rig = Rig::web(2, "", "scheduler = \"least-latency\"\ncheck = \"none\"");
    rig.apps[0].delay_millis.set(200);
    rig.host.wait_for_status("the slow backend has less", |status| {
        rig.spread("/", 4);
        status.backend("web", "127.0.0.1:9001").unwrap()["share"].as_f64().unwrap() < 0.42
    });
}

#[test]
fn a_sidecar_follows_another_instance_and_outlasts_it() {
    let mut source = Rig::web(2, "", "scheduler = \"round-robin\"");
    let host = &source.host;
    let follow = format!("[pool.web]\nfollow = {:?}", host.socket());
    host.write("sidecar.toml", config(TO_WEB, &follow).replace("8080", "8081"));
    let sidecar = "--socket sidecar.sock --state-dir sidecar";
    let mut process = host.spawn_lodestone(&format!("proxy --config sidecar.toml {sidecar}"));
    process.wait_for_log("9002 is up");
    let curl =
        "curl -sf -o /dev/null -w '%header{x-app} ' 'http://127.0.0.1:8081/[1-4]' -o /dev/null";
    let ports = || -> BTreeSet<_> {
        let report = host.sh(curl);
        ["9001", "9002"].into_iter().filter(|port| report.contains(port)).collect()
    };
    assert_eq!(ports().len(), 2);

    host.lodestone("backend drain web 127.0.0.1:9001");
    wait_until("the sidecar hears of the drain", || ports() == ["9002"].into());
    host.lodestone(&format!("apply sidecar.toml {sidecar}"));
    host.lodestone(&format!("upgrade {sidecar}"));
    assert_eq!(ports(), ["9002"].into());
    let refusal = host.try_lodestone(&format!("backend add web 127.0.0.1:9003 {sidecar}"));
    assert!(refusal.stderr.contains("follows another instance"), "{refusal:?}");

    source.proxy.stop(Signal::SIGTERM);
    let status = || host.lodestone(&format!("status {sidecar}"));
    wait_until("the sidecar misses its source", || status().contains("last known backends"));
    assert_eq!(ports(), ["9002"].into());
}
