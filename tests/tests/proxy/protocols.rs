//! HTTP/1.1, HTTP/2, gRPC, WebSocket, and bodies of any size.

use std::fs;

use lb_tests::Nginx;

use crate::rig::*;

#[test]
fn either_version_of_http_reaches_either() {
    // Each worker and check needs one connection. After a pause, so does a POST in HTTP/1.1.
    for (protocol, version, most) in [("auto", "HTTP/1.1", 6), ("http2", "HTTP/2.0", 4)] {
        let rig = Rig::web(1, "", &format!("http.protocol = \"{protocol}\""));
        for client in ["--http1.0", "--http1.1", "--http2-prior-knowledge"] {
            let seen = rig.curl(&format!("{client} -d hello '{URL}/a?b=c'")).seen();
            assert_eq!(seen["version"], version);
            assert_eq!((&seen["method"], &seen["body"]), (&"POST".into(), &"hello".into()));
            assert!(seen["uri"].as_str().unwrap().ends_with("/a?b=c"), "{seen}");

            let head = rig.curl(&format!("{client} -I {URL}/"));
            assert_eq!((head.status, head.body.as_str()), (200, ""));
            assert_eq!(rig.curl(&format!("{client} -I {URL}/%00")).status, 400);
        }
        assert!(rig.apps[0].connections.get() <= most, "connections are kept");
    }
}

#[test]
fn http2_requests_become_valid_http1() {
    let rig = Rig::web(1, "", "");
    let cookies = "-H 'cookie: a=1' -H 'cookie: b=2'";
    let seen = rig.curl(&format!("--http2-prior-knowledge {cookies} {URL}/")).seen();
    assert_eq!(seen["headers"]["cookie"], "a=1; b=2");
    assert_eq!((&seen["headers"]["host"], &seen["uri"]), (&"127.0.0.1:8080".into(), &"/".into()));

    let sent =
        rig.host.sh(&format!("echo text | curl -sSi --http2-prior-knowledge -X GET -T - {URL}/"));
    assert_eq!(Reply::parse(&sent).seen()["body"], "text\n");
}

#[test]
fn one_http2_connection_is_balanced_request_by_request() {
    let rig = Rig::web(2, "", "scheduler = \"round-robin\"");
    let report = rig.host.sh(&format!("h2load -n 600 -c 1 -m 50 {URL}/"));
    assert!(report.contains("600 succeeded") && report.contains("600 2xx"), "{report}");
    assert_eq!(rig.requests(), [300, 300]);
}

#[test]
fn grpc_is_balanced_call_by_call_with_its_streams_and_trailers() {
    let rig = Rig::web(2, "", "scheduler = \"round-robin\"");
    let call = "grpcurl -plaintext 127.0.0.1:8080 grpc.health.v1.Health";
    assert!(rig.host.sh(&format!("{call}/Check")).contains("SERVING"));
    assert!(rig.requests().iter().all(|requests| *requests > 0), "one connection, two backends");

    let unknown = call.replace("-plaintext", r#"-plaintext -d '{"service":"none"}'"#);
    assert!(rig.host.try_sh(&format!("{unknown}/Check")).stderr.contains("NotFound"));
    rig.host.spawn_sh("watch", &format!("{call}/Watch")).wait_for_log("SERVING");
}

#[test]
fn a_websocket_carries_bytes_both_ways_and_no_other_upgrade_does() {
    let rig = Rig::web(1, "", "http.protocol = \"http2\"");
    let mut socket = rig.websocket();
    (0..3).for_each(|_| assert_echoes(&mut socket));

    let seen = rig.curl(&format!("-H 'connection: upgrade' -H 'upgrade: h2c' {URL}/socket")).seen();
    assert!(seen["headers"]["upgrade"].is_null());
}

#[test]
fn large_bodies_arrive_whole_and_are_never_held_in_memory() {
    let host = host();
    let _nginx = Nginx::start(&host);
    let rig = Rig::on(host, 0, &config(TO_WEB, "[pool.web]\nbackends = [\"127.0.0.1\"]"));
    let peak_megabytes = || {
        let status = fs::read_to_string(format!("/proc/{}/status", rig.proxy.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    };
    let before = peak_megabytes();
    rig.host.sh(&format!(
        "head -c 64M /dev/urandom > big
         for version in --http1.1 --http2-prior-knowledge; do
             cat big | curl -sSf $version -T - {URL}/files/big
             curl -sSf $version {URL}/files/big | cmp - big
         done"
    ));
    assert!(peak_megabytes() - before < 24, "from {before} to {} MB", peak_megabytes());
}
