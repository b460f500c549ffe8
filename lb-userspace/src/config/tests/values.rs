//! What is accepted, and what it means.

use std::{net::IpAddr, time::Duration};

use proptest::prelude::*;

use super::*;

pub const EVERYTHING: &str = r#"
[node]
interfaces = ["eth0", "eth1.3"]
xdp_mode = "generic"
max_flows = 1_000
max_nat_flows = 500
nat_ports = "2000-9000"
tcp_timeout = "3h"
udp_timeout = "30s"
route_table = 254
resolvers = ["10.0.0.53", "[2001:db8::53]:5353"]
metrics = "127.0.0.1:9464"

[fleet]
balancers = ["10.0.1.1", "2001:db8:1::/64"]

[service.web]
listen = ["192.0.2.10:*/tcp", "[2001:db8::10]:80/tcp"]
except_ports = [22, "6000-6100"]
pool = { stable = 90, canary = 10 }
forward = "ipip"
affinity = "source"
affinity_timeout = "1m"
announce = "route"

[service.h3]
listen = ["192.0.2.10:443/udp"]
pool = "h3"
affinity = "quic"
flow_table = false

[pool.stable]
backends = ["10.0.2.1", { address = "web.example.com", weight = 0, backup = true }]
scheduler = "ring"
virtual_nodes = 20
table_size = 251
passive = { eject_for = "10s", max_ejected_percent = 10 }
slow_start = "1.5s"
drain_timeout = "1h 30m"
all_down = "drop"

[[pool.stable.check]]
type = "https"
port = 8443
method = "POST"
path = "/ready?deep=1"
host = "www.example.com"
status = [200, "300-302"]
expect = "ok "
load_field = "queue"
ca = "/etc/ca.pem"
interval = "5s"
timeout = "3s"
rise = 1
fall = 4

[pool.canary]
backends = ["_web._tcp.example.com"]
scheduler = "least-connections"
passive = false
check = [{ type = "grpc", service = "a.B", tls = true }, { type = "dns", query = "a.test" }, "ping"]

[pool.h3]
backends = [{ address = "10.0.2.1", quic_id = "0a01" }]
check = { interval = "200ms" }
"#;

#[test]
fn a_short_config_gets_the_defaults() {
    let config = accept(&web("", "backends = [\"10.0.2.1\"]"));
    let node = &config.node;
    assert_eq!((node.max_flows, node.max_nat_flows), (4_000_000, 262_144));
    assert_eq!((node.tcp_timeout.as_secs(), node.udp_timeout.as_secs()), (3600, 120));
    let service = &config.services["web"];
    assert_eq!((service.forward, service.flow_table), (Forward::Gue, true));
    let pool = &config.pools["web"];
    assert_eq!((pool.table_size, pool.drain_timeout.as_secs()), (65_537, 300));
    assert_eq!((pool.backends[0].weight, &pool.checks), (1, &None));
    assert!(pool.passive.is_some());
}

#[test]
fn every_key_reaches_the_model() {
    let Config { node, fleet, services, pools, .. } = accept(EVERYTHING);
    let seconds = Duration::from_secs;
    let expected = Node {
        interfaces: vec!["eth0".into(), "eth1.3".into()],
        xdp_mode: XdpMode::Generic,
        max_flows: 1000,
        max_nat_flows: 500,
        nat_ports: Some(2000..=9000),
        tcp_timeout: seconds(10_800),
        udp_timeout: seconds(30),
        route_table: 254,
        resolvers: ["10.0.0.53:53", "[2001:db8::53]:5353"].map(|it| it.parse().unwrap()).into(),
        api: None,
        metrics: [(Role::Balancer, "127.0.0.1:9464".parse().unwrap())].into(),
    };
    assert_eq!(node, expected);
    assert_eq!(fleet.balancers, ["10.0.1.1/32", "2001:db8:1::/64"].map(|it| it.parse().unwrap()));

    let expected = Service {
        listen: ["192.0.2.10:1-65535/tcp", "[2001:db8::10]:80/tcp"]
            .map(|it| it.parse().unwrap())
            .into(),
        except_ports: vec![22..=22, 6000..=6100],
        pools: [("stable".into(), 90), ("canary".into(), 10)].into(),
        forward: Forward::Ipip,
        affinity: Affinity::Source { timeout: seconds(60) },
        flow_table: true,
        hand_off: true,
        announce: Announce::Route,
    };
    assert_eq!(services["web"], expected);
    assert_eq!((services["h3"].affinity, services["h3"].flow_table), (Affinity::Quic, false));

    let name = BackendAddress::Name { name: "web.example.com".into(), port: None };
    let kind = CheckKind::Http(HttpCheck {
        method: "POST".into(),
        path: "/ready?deep=1".into(),
        host: Some("www.example.com".into()),
        status: vec![200..=200, 300..=302],
        expect: Some("ok ".into()),
        load_field: "queue".into(),
        tls: Some(Tls { ca: Some("/etc/ca.pem".into()) }),
    });
    let (interval, timeout) = (seconds(5), seconds(3));
    let expected = Pool {
        backends: vec![
            Backend::new(Endpoint::from(IpAddr::from([10, 0, 2, 1]))),
            Backend { weight: 0, backup: true, ..Backend::new(name) },
        ],
        scheduler: Scheduler::Ring { virtual_nodes: 20 },
        table_size: 251,
        checks: Some(vec![Check { kind, port: Some(8443), interval, timeout, rise: 1, fall: 4 }]),
        passive: Some(Passive { eject_for: seconds(10), max_ejected_percent: 10 }),
        slow_start: Duration::from_millis(1500),
        drain_timeout: seconds(5400),
        all_down: AllDown::Drop,
        ..Pool::default()
    };
    assert_eq!(pools["stable"], expected);

    let kinds = [
        CheckKind::Grpc { service: "a.B".into(), host: None, tls: Some(Tls { ca: None }) },
        CheckKind::Dns { query: "a.test".into(), expect: None },
        CheckKind::Ping,
    ];
    assert_eq!(pools["canary"].checks, Some(kinds.map(Check::new).into()));
    assert_eq!(pools["canary"].passive, None);

    assert_eq!(pools["h3"].backends[0].quic_id, Some(vec![10, 1]));
    let brief = Duration::from_millis(200);
    let check = Check { interval: brief, timeout: brief, ..Check::new(CheckKind::Udp) };
    assert_eq!(pools["h3"].checks, Some(vec![check]));
}

#[test]
fn a_config_reads_the_same_as_people_save_it() {
    let variants = [
        EVERYTHING.replace('\n', "\r\n"),
        format!("\u{feff}{EVERYTHING}"),
        EVERYTHING.replace('\n', " \t\n  "),
        EVERYTHING.replace("/tcp", "/TCP").replace("ipip", "IPIP").replace("\"1m", "\"1M"),
        EVERYTHING
            .replace("example.com", "Example.COM")
            .replace("db8", "DB8")
            .replace("0a01", "0x0A01"),
        EVERYTHING.replace("least-connections", "Least_Connections").replace("POST", "post"),
        EVERYTHING.replace("= \"", "= \" ").replace("\" ok", "\"ok").replace("[\"", "[\"\u{a0}"),
        EVERYTHING.replace(":80/tcp", " : 80 / tcp ").replace("6000-6100", "6000 - 6100"),
        EVERYTHING
            .replace("\"10.0.2.1\"", "\"::ffff:10.0.2.1\"")
            .replace("web.example.com", "web.example.com."),
    ];
    for variant in variants {
        assert_eq!(accept(&variant), accept(EVERYTHING), "{variant}");
    }
}

#[test]
fn settings_that_only_look_wrong_are_accepted() {
    assert_eq!(accept(&web("", "check = { type = 'none' }")).pools["web"].checks, Some(vec![]));
    let nat = accept(&web("forward = 'nat'", "backends = ['10.0.2.1:81', '10.0.2.1:82']"));
    assert_eq!(nat.pools["web"].backends[1].address.port(), Some(82));
    accept(&web("", "backends = ['2001:db8::1', '10.0.2.1']"));
    accept(&web("flow_table = false", "scheduler = 'least-latency'"));
    accept(&web("", "table_size = 655373"));
    accept(&format!("{NODE}[pool.local]\nbackends = ['127.0.0.1:8080']"));
}

#[test]
fn flags_give_the_config_that_a_file_would() {
    let flags = Flags {
        interfaces: vec!["eth0".into()],
        listen: vec!["192.0.2.10:80/tcp".into()],
        backends: vec!["10.0.2.1".into()],
        forward: Some("GRE".into()),
        ..Flags::default()
    };
    let file = web("forward = 'gre'", "backends = ['10.0.2.1']").replace("web", Flags::NAME);
    assert_eq!(flags.source().unwrap().parse().unwrap(), accept(&file));

    let one = |text: &str| vec![text.to_owned()];
    let wrong = [
        ("--interface: no interface", Flags { interfaces: vec![], ..flags.clone() }),
        ("--listen: the service listens on nothing", Flags { listen: vec![], ..flags.clone() }),
        (
            "--listen: `192.0.2.10:80` has no protocol",
            Flags { listen: one("192.0.2.10:80"), ..flags.clone() },
        ),
        ("--backend: 192.0.2.10 is a VIP", Flags { backends: one("192.0.2.10"), ..flags.clone() }),
        (
            "--backend: `a\\\"]\\n[node]` is neither",
            Flags { backends: one("a\"]\n[node]"), ..flags.clone() },
        ),
        ("--balancers: `0.0.0.0/0`", Flags { balancers: one("0.0.0.0/0"), ..flags.clone() }),
        ("--forward: unknown", Flags { forward: Some("ip".into()), ..flags.clone() }),
        ("--xdp-mode: unknown", Flags { xdp_mode: Some("skb".into()), ..flags.clone() }),
    ];
    for (start, flags) in wrong {
        let report = flags.source().unwrap_err().to_string();
        assert!(report.starts_with(start), "{report}");
    }
}

#[test]
fn flags_announce_only_the_held_vips() {
    let announced = |held: &[&str]| {
        let flags = Flags {
            interfaces: vec!["eth0".into()],
            listen: vec!["192.0.2.10:80/tcp".into(), "192.0.2.11:80/tcp".into()],
            held: held.iter().map(|vip| vip.parse().unwrap()).collect(),
            ..Flags::default()
        };
        let services = flags.source().unwrap().parse().unwrap().services.into_values();
        services.map(|it| format!("{} {}", it.listen[0].address, it.announce)).collect::<Vec<_>>()
    };
    assert_eq!(announced(&["192.0.2.10"]), ["192.0.2.11 none", "192.0.2.10 address"]);
    assert_eq!(announced(&["192.0.2.10", "192.0.2.11"]), ["192.0.2.10 address"]);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn addresses_read_back_from_their_text(ip: IpAddr, port in 1..=u16::MAX, more: u16, has_port: bool) {
        let ip = ip.to_canonical();
        let endpoint = Endpoint { ip, port: has_port.then_some(port) };
        prop_assert_eq!(endpoint.to_string().parse(), Ok(BackendAddress::Ip(endpoint)));
        let last_port = port.saturating_add(more);
        let listen = Listen { address: ip, protocol: Protocol::Udp, first_port: port, last_port };
        prop_assert_eq!(listen.to_string().parse(), Ok(listen));
    }
}
