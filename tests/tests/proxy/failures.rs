//! Backends that fail: retries, ejection, and the circuit breaker.

use lb_tests::wait_until;

use crate::{app::HANG_UP, rig::*};

/// Leaves finding the fault to the requests.
const UNCHECKED: &str = "scheduler = \"round-robin\"\ncheck = \"none\"\n";

#[test]
fn a_dead_backend_fails_no_request_and_is_ejected() {
    let mut rig = Rig::web(2, "", UNCHECKED);
    drop(rig.apps.remove(0));
    for _ in 0..10 {
        assert_eq!(rig.curl(&format!("-d hello {URL}/")).seen()["body"], "hello");
    }
    rig.host.wait_for_state("web", "127.0.0.1:9001", "down");
    let shown = rig.host.lodestone("status");
    for words in ["its requests keep failing", "Connection refused", "retries: 5,"] {
        assert!(shown.contains(words), "{shown}");
    }
}

#[test]
fn only_an_idempotent_request_is_sent_twice() {
    for (fault, status) in [(HANG_UP, 502), (503, 503)] {
        let rig = Rig::web(2, "", &format!("{UNCHECKED}passive = false"));
        rig.apps[0].status.set(fault);
        let statuses = |options: &str| -> Vec<_> {
            (0..2).map(|_| rig.curl(&format!("{options} {URL}/x")).status).collect()
        };
        assert_eq!(statuses("-d hello"), [status, 200]);
        assert_eq!(rig.requests(), [1, 1]);
        assert_eq!(statuses(""), [200, 200]);
        for _ in 0..2 {
            assert_eq!(rig.curl(&format!("-X PUT -d hello {URL}/")).seen()["body"], "hello");
        }
        rig.host.write("long", "x".repeat(100_000));
        assert_eq!(statuses("-T long"), [status, 200], "too long to have been kept");
    }
}

#[test]
fn server_errors_eject_but_never_the_whole_pool() {
    let rig = Rig::web(2, "", UNCHECKED);
    rig.apps.iter().for_each(|app| app.status.set(500));
    let ejected = || rig.host.lodestone("status").matches("ejected").count();
    wait_until("one is ejected", || rig.get("/").status == 500 && ejected() == 1);
    assert!((0..30).all(|_| rig.get("/").status == 500));
    assert_eq!(ejected(), 1);
}

#[test]
fn retries_stay_within_their_budget() {
    let rig = Rig::web(3, "", &format!("{UNCHECKED}passive = false"));
    rig.apps.iter().for_each(|app| app.status.set(503));
    rig.host.sh(&format!("curl -s '{URL}/[1-1000]'"));
    let counts = &rig.host.status().0["pools"][0]["requests"];
    let retries = counts["retries"].as_u64().unwrap();
    assert!((200..1000).contains(&retries), "2,000 without a budget: {counts}");
    assert_ne!(counts["retries_denied"], 0);
    assert_eq!(rig.requests().iter().sum::<u64>(), 1000 + retries);
}

#[test]
fn the_breaker_spares_a_failing_pool_and_closes_when_it_recovers() {
    let breaker = |rest| format!("http.breaker = {{ min_requests = 4, open_for = \"{rest}\" }}");
    let rig = Rig::web(1, "", &breaker("1h"));
    rig.apps[0].status.set(500);
    let statuses: Vec<_> = (0..6).map(|_| rig.get("/").status).collect();
    assert_eq!(statuses, [500, 500, 500, 500, 503, 503]);
    assert_eq!((rig.requests(), rig.rejections("breaker-open")), (vec![4], 2));
    assert!(rig.host.lodestone("status").contains("circuit breaker is open"));

    let rig = Rig::web(1, "", &breaker("200ms"));
    rig.apps[0].status.set(500);
    assert!((0..4).all(|_| rig.get("/").status == 500));
    assert!(rig.host.lodestone("status").contains("circuit breaker is open"));
    rig.apps[0].status.set(0);
    wait_until("a trial passes", || rig.get("/").status == 200);
    assert_eq!(rig.spread("/", 5)[&9001], 5);
}

#[test]
fn a_full_pool_refuses_at_once() {
    let rig = Rig::web(1, "", "http.max_requests = 1");
    let mut held = rig.hold();
    assert_eq!((rig.get("/").status, rig.rejections("pool-full")), (503, 1));
    rig.apps[0].released.set(1);
    assert_eq!(Reply::parse(&read_to_close(&mut held)).status, 200);
    assert_eq!(rig.get("/").status, 200);
}

#[test]
fn each_way_of_getting_no_response_has_its_status() {
    let mut rig = Rig::web(1, "timeout = \"200ms\"", UNCHECKED);
    assert_eq!(rig.get("/hold").status, 504);
    rig.apps.clear();
    let reply = rig.get("/");
    assert_eq!(reply.status, 502);
    assert!(!reply.body.contains("127.0"), "{reply:?}");
    rig.host.lodestone("backend drain web 127.0.0.1:9001");
    assert_eq!((rig.get("/").status, rig.rejections("no-backend")), (503, 1));
    rig.host.lodestone("backend enable web 127.0.0.1 --wait");
}

#[test]
fn a_quiet_grpc_call_ends_by_the_stream_timeout_unless_its_route_has_a_timeout() {
    let call = "GET /hold HTTP/1.0\r\ncontent-type: application/grpc\r\n\r\n";
    let rig = Rig::web(1, "limits.stream_timeout = \"500ms\"", UNCHECKED);
    assert_eq!(read_to_close(&mut rig.send(call)), "");
    wait_until("it counts as quiet", || rig.rejections("quiet-stream") == 1);
    assert_eq!(rig.host.status().0["pools"][0]["requests"]["errors"], 0);

    let rig = Rig::web(1, "timeout = \"200ms\"", UNCHECKED);
    assert_eq!(rig.raw(call).status, 504);
}

#[test]
fn a_pool_that_only_fails_still_answers_every_request() {
    let rig = Rig::web(2, "", UNCHECKED);
    rig.apps.iter().for_each(|app| app.status.set(503));
    for version in ["--h1", "--h1 -m 8", "-m 8"] {
        let report = rig.host.sh(&format!("h2load {version} -n 400 -c 8 {URL}/"));
        assert!(report.contains("400 done") && report.contains("400 5xx"), "{report}");
    }
}

#[test]
fn a_stream_that_its_backend_cuts_counts_against_it_and_one_that_its_client_ends_does_not() {
    let mut rig = Rig::web(1, "", UNCHECKED);
    let watch = "grpcurl -plaintext 127.0.0.1:8080 grpc.health.v1.Health/Watch";
    rig.host.spawn_sh("left", watch).wait_for_log("SERVING");
    rig.host.wait_for_status("its streams have ended", |it| it.0["flows"] == 0);
    assert_eq!(rig.host.status().0["pools"][0]["requests"]["errors"], 0);

    let mut watching = rig.host.spawn_sh("watch", watch);
    watching.wait_for_log("SERVING");
    rig.apps.clear();
    wait_until("it is blamed", || rig.host.lodestone("status").contains("was cut short"));
}
