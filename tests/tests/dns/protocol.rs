//! What any authoritative server must get right.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use hickory_proto::op::{Message, ResponseCode};
use lb_tests::wait_until;

use crate::rig::*;

fn one_backend(settings: &str) -> Rig {
    Rig::start(&config(settings, &[pool("web", &["10.0.0.1"], UNCHECKED)]))
}

#[test]
fn two_lines_make_a_whole_zone() {
    let host = host();
    let _backend = backend(&host, "127.0.0.2");
    let rig = Rig::on(
        host,
        r#"node.metrics = "127.0.0.1:9464"
        [dns.public]
        listen = ["0.0.0.0:53"]
        names = [{ name = "www.example.com", pool = "sites", ttl = "30s" }]
        [pool.sites]
        backends = ["127.0.0.2", "127.0.0.3"]"#,
    );
    rig.host.wait_for_state("sites", "127.0.0.2", "up");
    for transport in ["+notcp", "+tcp"] {
        let reply = rig.dig(&format!("{transport} wWw.ExamPLE.com"));
        reply.has("flags: qr aa rd; QUERY: 1, ANSWER: 1").has("wWw.ExamPLE.com. 30 IN A 127.0.0.2");
    }
    rig.dig("www.example.com SOA").has("IN SOA ns.www.example.com. hostmaster.www.example.com. 1 ");
    let servers = rig.dig("@127.0.0.53 www.example.com NS");
    servers.has("IN NS ns.www.example.com.").has("ns.www.example.com. 3600 IN A 127.0.0.53");
    rig.dig("www.example.com AAAA").denies("NOERROR", WWW).has(" 30 IN SOA");
    rig.dig("a.www.example.com").denies("NXDOMAIN", WWW).has(" 60 IN SOA");
    for outside in ["example.com", "mail.example.com", ". NS", "www.example.com -c CH"] {
        rig.dig(outside).has("status: REFUSED").has("flags: qr rd; QUERY: 1, ANSWER: 0");
    }

    let status = rig.server_status();
    assert_eq!((&status["responses"]["REFUSED"], &status["tcp_queries"]), (&4.into(), &1.into()));
    assert_eq!(rig.host.status().backend("sites", "127.0.0.2").unwrap()["answers"], 2);
    let text = rig.host.lodestone("status");
    assert!(text.contains("dns server public on 0.0.0.0:53") && text.contains("ANSWERS"), "{text}");
    rig.host.lodestone("ready");

    let scrape = rig.host.sh("curl -sf --noproxy '*' http://127.0.0.1:9464/metrics | tee scrape");
    assert!(
        scrape.contains(r#"dns_responses_total{server="public",rcode="REFUSED"} 4"#),
        "{scrape}"
    );
    assert!(scrape.contains(r#"backend_answers_total{pool="sites",backend="127.0.0.2"} 2"#));
    rig.host.sh("promtool check metrics < scrape");
}

#[test]
fn names_exist_or_not_as_the_rfcs_say() {
    let rig = one_backend(
        r#"zones = ["example.com", "sub.deep.example.com"]
        name_servers = [{ name = "ns1.example.com", addresses = ["192.0.2.53", "2001:db8::53"] }, "ns2.example.net"]
        hostmaster = "dns.team@example.net"
        negative_ttl = "5m"
        names = [
            { name = "example.com", pool = "web" },
            { name = "a.b.example.com", pool = "web" },
            { name = "*.apps.example.com", pool = "web" },
            { name = "x.own.apps.example.com", pool = "web" },
        ]"#,
    );
    for name in
        ["example.com", "a.b.example.com", "p.apps.example.com", "p.q.r.s.t.apps.example.com"]
    {
        rig.dig(name).has(&format!("{name}. 30 IN A 10.0.0.1"));
    }
    for empty in ["b", "apps", "own.apps", "deep"] {
        rig.dig(&format!("{empty}.example.com")).denies("NOERROR", "example.com");
    }
    for kind in ["MX", "NS", "SOA", "HTTPS"] {
        rig.dig(&format!("a.b.example.com {kind}")).denies("NOERROR", "example.com");
    }
    for absent in ["c", "c.b", "c.a.b", "y.own.apps", "ns", "'a\\.b'"] {
        let reply = rig.dig(&format!("{absent}.example.com"));
        reply
            .denies("NXDOMAIN", "example.com")
            .has("300 IN SOA ns1.example.com. dns\\.team.example.net.");
    }
    rig.dig("x.sub.deep.example.com").denies("NXDOMAIN", "sub.deep.example.com");

    let servers = rig.dig("example.com NS");
    servers.has("NS ns1.example.com.").has("NS ns2.example.net.").has("IN AAAA 2001:db8::53");
    assert_eq!(rig.short("ns1.example.com"), ["192.0.2.53"]);
    assert_eq!(rig.short("a.b.example.com ANY"), ["\"RFC8482\" \"\""]);
    rig.dig("b.example.com ANY").denies("NOERROR", "example.com");
    rig.dig("example.com AXFR").has("Transfer failed");
    rig.dig("+opcode=update example.com SOA").has("status: NOTIMP");
}

#[test]
fn edns_sets_the_size_and_what_does_not_fit_goes_to_tcp() {
    let addresses = (1..=64).flat_map(|it| [format!("10.0.0.{it}"), format!("fd00::{it}")]);
    let addresses: Vec<_> = addresses.collect();
    let backends = Vec::from_iter(addresses.iter().map(String::as_str));
    let rig = Rig::start(&config(&www("answers = 64"), &[pool("web", &backends, UNCHECKED)]));
    let dig = |options: &str| rig.dig(&format!("{WWW} {options}"));

    dig("+ignore").has("flags: qr aa rd; QUERY: 1, ANSWER: 64").has("flags:; udp: 1232");
    dig("+ignore +noedns").has("flags: qr aa tc rd; QUERY: 1, ANSWER: 0").lacks("EDNS");
    dig("+ignore +bufsize=600").has(" tc ").has("udp: 1232");
    dig("+ignore +bufsize=4096 AAAA").has(" tc ");
    dig("+ignore +bufsize=1 SOA").lacks(" tc ");
    dig("AAAA").has("Truncated, retrying in TCP").has("ANSWER: 64");

    dig("+edns=1 +noednsnegotiation").has("status: BADVERS").has("version: 0").has("ANSWER: 0");
    dig("+dnssec +adflag").has("flags: do;").has("flags: qr aa rd;");
    dig("+ednsopt=100 +ednsflags=0x80").has("status: NOERROR").lacks("OPT=100").lacks("MBZ");
    dig("+ednsopt=8:0001").has("status: FORMERR").has("version: 0");
    dig("+header-only").has("status: FORMERR");
}

#[test]
fn a_response_comes_from_the_address_that_was_asked() {
    let rig = one_backend(&www(""));
    rig.host.sh("ip address add fd00::53/128 dev lo; ip -6 route add local fd00:a::/64 dev lo");
    // dig takes no response from any other address.
    for ends in ["@127.0.0.53 -b 127.0.0.1", "@fd00::53 -b ::1", "@fd00:a::53 -b ::1"] {
        assert_eq!(rig.short(&format!("{ends} {WWW}")), ["10.0.0.1"]);
    }
}

#[test]
fn responses_and_scraps_get_no_response() {
    let rig = one_backend(&www(""));
    let client = rig.client();
    client.send(&query(1).into_response().to_vec().unwrap()).unwrap();
    client.send(b"scrap").unwrap();
    wait_until("both are counted", || rig.server_status()["ignored"] == 2);
    client.send(&query(2).to_vec().unwrap()[..20]).unwrap();
    let first = receive(&client);
    assert_eq!((first.id, first.response_code), (2, ResponseCode::FormErr));
}

#[test]
fn tcp_takes_pipelined_queries_and_idle_clients_make_room() {
    let rig = one_backend(&format!("max_tcp_clients = 2\n{}", www("")));
    let connect = || rig.host.connect("127.0.0.1:53".parse().unwrap()).unwrap();
    let (mut busy, mut idle) = (connect(), connect());
    assert_eq!(exchange(&mut idle, &[1]), [1]);
    assert_eq!(exchange(&mut busy, &[2, 3, 4]), [2, 3, 4]);

    assert_eq!(exchange(&mut connect(), &[5]), [5]);
    assert_eq!(exchange(&mut busy, &[6]), [6]);
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    assert_eq!(rig.server_status()["tcp_evictions"], 1);
}

/// Sends all the queries at once, and returns the ids of the responses.
fn exchange(stream: &mut TcpStream, ids: &[u16]) -> Vec<u16> {
    let frames = ids.iter().map(|id| query(*id).to_vec().unwrap());
    let frames = frames.flat_map(|it| [(it.len() as u16).to_be_bytes().to_vec(), it].concat());
    stream.write_all(&Vec::from_iter(frames)).unwrap();
    let read = |_| {
        let mut length = [0; 2];
        stream.read_exact(&mut length).unwrap();
        let mut response = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut response).unwrap();
        Message::from_vec(&response).unwrap().id
    };
    ids.iter().map(read).collect()
}
