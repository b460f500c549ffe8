//! `lodestone capture`.

use std::net::{Ipv4Addr, SocketAddr};

use lb_tests::{Family, Host, Process, Signal, VIP, http, wait_until};
use serde_json::Value;

use crate::Rig;

/// UDP services with no backend, and with one that is never asked.
const UDP: &str = r#"
[service.void]
listen = ["203.0.113.10:53/udp"]
pool = "void"
[pool.void]
backends = []

[service.sink]
listen = ["203.0.113.10:54/udp"]
pool = "sink"
[pool.sink]
backends = ["10.0.1.101"]
check = "none"
"#;

fn begin(host: &Host, arguments: &str) -> Process {
    let mut capture = host.spawn_lodestone(&format!("capture {arguments}"));
    capture.wait_for_log("capturing");
    capture
}

#[track_caller]
fn finish(mut capture: Process) -> String {
    assert!(capture.wait().success(), "{}", capture.log());
    println!("{}", capture.log());
    capture.log()
}

fn send(rig: &Rig, port: u16, datagrams: usize) -> SocketAddr {
    let socket = rig.site.client.udp((rig.site.client.ip.v4, 0).into());
    for _ in 0..datagrams {
        socket.send_to(b"hello", (VIP.v4, port)).unwrap();
    }
    socket.local_addr().unwrap()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[test]
fn capture_shows_packets_as_they_came_and_leaves_nothing_behind() {
    let mut rig = Rig::start(UDP);
    let lb = rig.site.balancer().clone();
    let plain = lb.xdp_program("eth0");
    let is_plain = || lb.xdp_program("eth0") == plain;

    filters_pick_their_packets(&rig);
    tshark_reads_the_file(&rig);
    what_the_rate_leaves_out_is_counted(&rig);
    bad_requests_are_refused(&rig);
    an_agent_shows_the_tunnel(&rig);
    wait_until("the plain program is back", is_plain);

    let capture = begin(&lb, "--duration 1h");
    assert!(!is_plain());
    assert_has(&lb.try_lodestone("capture").stderr, &["another capture is running"]);
    drop(capture);
    wait_until("the plain program is back after its client was killed", is_plain);

    let mut capture = begin(&lb, "--duration 1h");
    rig.daemon.stop(Signal::SIGKILL);
    assert!(!capture.wait().success());
    wait_until("the lease of the killed daemon ends", || {
        http::get(&rig.site.client, VIP.port(Family::V4, 80)).unwrap();
        is_off(&lb, &format!("id {}", orders_map(&lb)))
    });
    http::get(&rig.site.client, VIP.port(Family::V6, 80)).unwrap();
}

fn filters_pick_their_packets(rig: &Rig) {
    let (lb, client) = (rig.site.balancer(), &rig.site.client);
    for filter in ["--reason dropped", "--service void", "--to 203.0.113.10:53"] {
        let capture = begin(lb, &format!("{filter} -c 1"));
        send(rig, 54, 1);
        let from = send(rig, 53, 1);
        let line =
            format!("{from} > {}:53 udp, 47 bytes: dropped (no_backend), service void", VIP.v4);
        assert_has(&finish(capture), &[&line, "captured 1 packet;", "None was missed"]);
    }

    let capture = begin(lb, "--client 2001:db8:c::/64 -c 1");
    send(rig, 53, 1);
    http::get(client, VIP.port(Family::V6, 80)).unwrap();
    assert_has(&finish(capture), &["> [2001:db8::10]:80 tcp SYN,", ": forwarded, service web"]);

    let capture = begin(lb, "--backend 10.0.2.102 -c 3");
    send(rig, 54, 1);
    wait_until("b2 answers", || {
        http::get(client, VIP.port(Family::V4, 80)).unwrap().backend == "b2"
    });
    assert_eq!(finish(capture).matches("backend 10.0.2.102").count(), 3);

    let capture = begin(lb, &format!("--client {} --reason passed -c 1", client.ip.v4));
    send(rig, 54, 1);
    send(rig, 55, 1);
    assert_has(&finish(capture), &[":55 udp, 47 bytes: passed (not_for_service)\n"]);

    let capture = begin(lb, "--reason nat_exhausted --duration 50ms");
    assert_has(&finish(capture), &["captured 0 packets; the time is up"]);
}

fn tshark_reads_the_file(rig: &Rig) {
    let lb = rig.site.balancer();
    let file = lb.dir().join("sink.pcapng");
    let capture = begin(lb, &format!("--service sink -c 2 -w {}", file.display()));
    send(rig, 54, 2);
    finish(capture);
    let fields = "-e frame.protocols -e ip.src -e ip.dst -e udp.payload -e frame.comment";
    let line = format!(
        "eth:ethertype:ip:udp:data\t{}\t{}\t68656c6c6f\tforwarded, service sink, backend 10.0.1.101\n",
        rig.site.client.ip.v4, VIP.v4
    );
    // The client's port is random, and may be one that tshark knows.
    let tshark = format!("tshark -n -d udp.port==54,data -r {} -T fields {fields}", file.display());
    assert_eq!(lb.sh(&tshark), line.repeat(2));
}

fn what_the_rate_leaves_out_is_counted(rig: &Rig) {
    let lb = rig.site.balancer();
    let dropped = || {
        let reasons = lb.status().0["packets"].as_array().unwrap().clone();
        reasons.iter().find(|it| it["reason"] == "no_backend").unwrap()["packets"].as_u64().unwrap()
    };
    let before = dropped();
    let mut capture = begin(lb, "--service void --rate 1 --duration 1h --json");
    send(rig, 53, 100);
    wait_until("all have arrived", || dropped() == before + 100);
    capture.signal(Signal::SIGINT);
    let log = finish(capture);
    let end: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    let [shown, missed] = ["packets", "over_rate"].map(|key| end["end"][key].as_u64().unwrap());
    assert!(shown > 0 && missed > 0 && shown + missed == 100, "{log}");
    assert_eq!(log.matches("\"reason\":\"no_backend\"").count() as u64, shown);
}

fn bad_requests_are_refused(rig: &Rig) {
    for (arguments, code, cause) in [
        ("--reason lost", 2, "no_backend"),
        ("--client 10.0.0", 2, "an address and port, or a prefix"),
        ("--rate 0", 2, "give 1 to 100000"),
        ("--duration 2h", 2, "out of range"),
        ("--service shop", 1, "there is no service \"shop\""),
        ("--backend 10.9.9.9", 1, "there is no backend 10.9.9.9"),
        ("--agent", 1, "no agent is set up here"),
    ] {
        let output = rig.site.balancer().try_lodestone(&format!("capture {arguments}"));
        assert!(output.code == Some(code) && output.stderr.contains(cause), "{output:?}");
    }
}

fn an_agent_shows_the_tunnel(rig: &Rig) {
    let backend = &rig.site.backends[0];
    let capture =
        begin(backend, &format!("--client {} --to {}:54 -c 1", rig.site.client.ip.v4, VIP.v4));
    let from = send(rig, 54, 1);
    let line = format!(
        "{from} > {}:54 udp in gue 10.0.1.11 > 10.0.1.101, 79 bytes: passed (unwrapped)",
        VIP.v4
    );
    assert_has(&finish(capture), &[&line]);

    let orders = format!("pinned {}/agent/v1/TAP_ORDERS", backend.pin_dir().display());
    let capture = begin(backend, "--duration 1h");
    assert_has(&backend.try_lodestone("capture").stderr, &["another capture is running"]);
    wait_until("the tap is on", || !is_off(backend, &orders));
    drop(capture);
    wait_until("the lease of the killed capture ends", || {
        let socket = rig.site.client.udp((Ipv4Addr::UNSPECIFIED, 0).into());
        socket.send_to(b"hello", (backend.ip.v4, 9)).unwrap();
        is_off(backend, &orders)
    });
}

fn orders_map(lb: &Host) -> u64 {
    let show = |what: String| -> Value {
        serde_json::from_str(&lb.sh(&format!("bpftool -j {what}"))).unwrap()
    };
    let program = show(format!("prog show id {}", lb.xdp_program("eth0").unwrap()));
    let mut maps = program["map_ids"].as_array().unwrap().iter().filter_map(Value::as_u64);
    maps.find(|id| show(format!("map show id {id}"))["name"] == "TAP_ORDERS").unwrap()
}

/// The lease is the map's first word.
fn is_off(host: &Host, map: &str) -> bool {
    let value = host.sh(&format!("bpftool map lookup {map} key 0 0 0 0"));
    let bytes = value.split_once("value:").unwrap().1.split_whitespace();
    bytes.take(8).all(|byte| byte == "00")
}
