//! Which packets belong to which service, and that all others reach the host.

use std::net::IpAddr;

use etherparse::IpNumber;

use crate::rig::*;

#[test]
fn other_traffic_reaches_the_host() {
    let config = "[service.web]\nlisten = ['203.0.113.10:80/tcp', '[2001:db8::10]:80/tcp']\n";
    let rig = Rig::new(&format!("{config}pool = 'web'\n{}", pool("web", &[1], "")));
    for family in Family::BOTH {
        let syn = tcp(family, 1, 80, SYN);
        let other = |protocol| Packet {
            transport: Transport::Other(protocol),
            payload: [[0, 80, 0, 80], [0; 4], [0; 4]].concat(),
            ..syn.clone()
        };
        for (case, packet) in [
            ("another port", tcp(family, 1, 81, SYN)),
            ("the port with its bytes swapped", tcp(family, 1, 80 << 8, SYN)),
            ("port 0", tcp(family, 1, 0, SYN)),
            ("another protocol", udp(family, 1, 80)),
            ("another address", syn.to_address(BALANCER.of(family))),
            ("options", syn.to_address(BALANCER.of(family)).with_options()),
            ("a jumbo frame", tcp(family, 1, 22, ACK).sized(9000)),
            ("from the service", syn.reversed()),
            ("SCTP", other(IpNumber::SCTP)),
            ("ESP", other(IpNumber::ENCAPSULATING_SECURITY_PAYLOAD)),
        ] {
            rig.ends(case, &packet.frame(), Reason::NotForService);
        }
        let broken = syn.to_address(BALANCER.of(family)).frame();
        (14..broken.len()).for_each(|end| rig.ends("cut", &broken[..end], Reason::NotForService));
    }
    // These share the VIP's first, or last, bytes.
    for address in ["cb00:710a::", "::ffff:203.0.113.10", "2001:db8::11", "2001:db9::10"] {
        let packet = tcp(V6, 1, 80, SYN).to_address(address.parse().unwrap());
        rig.ends(address, &packet.frame(), Reason::NotForService);
    }
    for ether_type in [0x0806_u16, 0x8809, 0x88cc, 0x8847, 0x0026] {
        let mut frame = tcp(V4, 1, 80, SYN).frame();
        frame[12..14].copy_from_slice(&ether_type.to_be_bytes());
        rig.ends("another EtherType", &frame, Reason::NotForService);
    }
}

#[test]
fn the_most_specific_listen_wins() {
    let service = |number: u8, ports: &str, more: &str| {
        let listen = ["203.0.113.10", "[2001:db8::10]"].map(|vip| format!("{vip}:{ports}"));
        format!("[service.s{number}]\nlisten = {listen:?}\npool = 'p{number}'\n{more}\n")
            + &pool(&format!("p{number}"), &[number], "")
    };
    let rig = Rig::new(
        &[
            service(1, "*/tcp", "except_ports = [22, '100-200']"),
            service(2, "8000-8099/tcp", "flow_table = false"),
            service(3, "8080/tcp", ""),
            service(4, "5000-5255/udp", "except_ports = [5001]"),
        ]
        .concat(),
    );
    let tcp_ports = [
        (None, &[0, 22, 100, 150, 200][..]),
        (Some(1), &[1, 21, 23, 99, 201, 256, 5000, 7999, 8100, 65_535]),
        (Some(2), &[8000, 8001, 8079, 8081, 8099]),
        (Some(3), &[8080]),
    ];
    let udp_ports = [(None, &[1, 4999, 5001, 5256, 8080][..]), (Some(4), &[5000, 5002, 5255])];
    for family in Family::BOTH {
        for (table, is_tcp) in [(&tcp_ports[..], true), (&udp_ports, false)] {
            for &(backend, ports) in table {
                for &port in ports {
                    let packet =
                        if is_tcp { tcp(family, 1, port, SYN) } else { udp(family, 1, port) };
                    let Some(backend) = backend else {
                        rig.ends(&format!("{packet:?}"), &packet.frame(), Reason::NotForService);
                        continue;
                    };
                    let error = packet.reversed().too_big(client(family, 9), 1400, 100);
                    rig.assert_kept(&port.to_string(), &[(packet, backend), (error, backend)]);
                }
            }
        }
    }
}

#[test]
fn a_removed_service_gives_its_port_back() {
    let mut rig = Rig::new(&(web(&[1]) + &service(81, "web", "")));
    let flows = rig.connect(81, 0..3);
    rig.configure(&web(&[1]));
    rig.ends("removed", &flows[0].0.frame(), Reason::NotForService);
    rig.connect(80, 0..3);
    rig.configure("");
    rig.ends("no VIP", &ping(client(V4, 1), VIP.of(V4)).frame(), Reason::NotForService);
}

/// 16,384 listens, 1,024 pools, 4,096 backends in one pool and 32,000 in all.
#[test]
fn no_listen_outlives_an_index_that_shrinks() {
    let config = |ports: std::ops::Range<u16>| {
        ports.map(|port| service(port, "web", "")).collect::<String>() + &pool("web", &[1], "")
    };
    let mut rig = Rig::new(&config(100..130));
    rig.configure(&config(101..130));
    for kept in 80..84 {
        rig.configure(&config(kept..kept + 1));
        for (port, family) in (100..130).flat_map(|port| Family::BOTH.map(|family| (port, family)))
        {
            rig.ends("removed", &tcp(family, 1, port, SYN).frame(), Reason::NotForService);
        }
    }
}

#[test]
fn the_stated_limits_fit_and_growing_to_them_keeps_flows_and_counts() {
    let mut rig = Rig::new(&web(&[1, 2]));
    let forwarded = rig.dataplane().counters().reason(Reason::Forwarded);
    let flows = rig.connect(80, 0..50);
    let small_program = rig.dataplane().program_id().unwrap();

    // `web` has 4 listens and, with those that it is losing, 3 backends.
    let vip = |pool: u16| IpAddr::from([100, 64, (pool >> 8) as u8, pool as u8]);
    let ports = |pool: u16| 1..=if pool == 1 { 28 } else { 16 };
    let size = |pool: u16| match pool {
        1 => 4096,
        2..=308 => 28,
        _ => 27,
    };
    assert_eq!((1..1024).map(|pool| ports(pool).count()).sum::<usize>() + 4, 16_384);
    assert_eq!((1..1024).map(size).sum::<u16>() + 3, 32_000);
    let mut config = web(&[3]);
    for pool in 1..1024 {
        let listen: Vec<_> = ports(pool).map(|port| format!("{}:{port}/tcp", vip(pool))).collect();
        config += &format!("[service.v{pool}]\nlisten = {listen:?}\npool = 'p{pool}'\n");
        let backends = (1..=size(pool)).map(|number| format!("'fd00:3:{pool:x}::{number:x}'"));
        let table_size = if pool == 1 { 8209 } else { 59 };
        config += &pool_of(&format!("p{pool}"), backends, &format!("table_size = {table_size}"));
    }
    rig.configure(&config);
    assert_ne!(rig.dataplane().program_id().unwrap(), small_program);

    let counters = rig.dataplane().counters();
    assert_eq!(counters.reason(Reason::Forwarded), forwarded + 100);
    assert_eq!(counters.service("s80").packets, 100);
    let sent = [1, 2].map(|number| counters.backend("web", endpoint(number)).traffic.packets);
    assert_eq!(sent[0] + sent[1], 100);
    rig.assert_kept("after growing", &flows);

    for pool in 1..1024 {
        let mut frame = tcp(V4, pool, 0, SYN).to_address(vip(pool)).frame();
        for port in ports(pool) {
            frame[37] = port;
            let IpAddr::V6(backend) = outer_addresses(&rig.wire().run(&frame).1).1.ip() else {
                panic!("{}:{port} was not forwarded", vip(pool));
            };
            assert_eq!(backend.segments()[2], pool);
        }
        frame[37] += 1;
        assert_eq!(rig.wire().run(&frame).0, Action::Pass);
    }
}
