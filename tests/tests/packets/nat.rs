//! Full NAT, in both directions.

use std::{collections::HashSet, net::SocketAddr};

use lb_tests::{LOOPBACK, wait_until};
use lodestone::plan::{Interface, NextHop};

use crate::{
    fragments::deliver,
    interfaces::{OTHER_DEVICE, interface},
    mtu::assert_too_big,
    rig::*,
};

/// Port 80 of each VIP leads to port 8080 of that family's backend 1; port 81 keeps its number.
pub fn config() -> String {
    let for_family = |family: Family| {
        let address = backend(family, 1);
        let section = |port: u16, backend: String| {
            let name = format!("nat{port}{family:?}").to_lowercase();
            service_in(&[family], port, &name, "forward = 'nat'")
                .replace(&format!("service.s{port}"), &format!("service.{name}"))
                + &pool_of(&name, [format!("'{backend}'")], "")
        };
        section(80, SocketAddr::new(address, 8080).to_string()) + &section(81, address.to_string())
    };
    Family::BOTH.map(for_family).concat()
}

/// Sends a client's packet, and returns it as the backend sees it.
#[track_caller]
pub fn to_backend(rig: &Rig, packet: &Packet) -> Packet {
    let fate = rig.send(&packet.frame());
    assert_eq!(fate.reason, Reason::Forwarded, "{packet:?}");
    let port = outer_addresses(&fate.frame).0.port();
    assert!(rig.planner.host.nat_ports.contains(&port), "{port} is not NAT's");
    let family = family_of(packet.to.ip());
    let to_port = if packet.to.port() == 80 { 8080 } else { packet.to.port() };
    let inside = packet.between(BALANCER.port(family, port), (backend(family, 1), to_port).into());
    assert_same(
        "to the backend",
        &fate.frame,
        &wrapped(Forward::Nat, inside.to.ip(), &inside.ip()),
    );
    inside
}

/// Sends the backend's reply to `inside`, which must reach the sender of `outside`.
#[track_caller]
pub fn to_client(rig: &Rig, outside: &Packet, inside: &Packet) {
    let expected = returning(&inside.between(outside.to, outside.from).ip());
    let mut frame = inside.reversed().frame();
    frame[6..12].copy_from_slice(&next_hop(inside.to.ip()).destination_mac);
    rig.sends("to the client", &frame, Reason::NatReply, &expected);
}

/// Completes a handshake, and returns the last ACK outside and inside.
pub fn connect(rig: &Rig, family: Family, flow: u16) -> (Packet, Packet) {
    let ack = tcp(family, flow, 80, ACK);
    let inside = to_backend(rig, &ack.flags(SYN));
    to_client(rig, &ack, &inside.flags(SYN | ACK));
    assert_eq!(to_backend(rig, &ack).from, inside.from);
    (ack, inside.flags(ACK))
}

#[test]
fn addresses_ports_and_checksums_are_rewritten_both_ways() {
    let rig = Rig::new(&config());
    for family in Family::BOTH {
        for port in [80, 81] {
            let mut packets = crate::modes::ordinary_packets(family, port);
            packets.push(("options", udp(family, 3, port).with_options()));
            packets.push(("full size", tcp(family, 3, port, ACK).sized(1500)));
            for (_, packet) in packets {
                to_client(&rig, &packet, &to_backend(&rig, &packet));
            }
        }
    }
}

#[test]
fn a_udp_checksum_is_zero_only_if_it_was() {
    let rig = Rig::new(&config());
    let bare = Packet { transport: Transport::UdpWithoutChecksum, ..udp(V4, 1, 80) };
    to_client(&rig, &bare, &to_backend(&rig, &bare));
    for family in Family::BOTH {
        // A payload that equals the checksum without it makes the sum come out as zero.
        let packet = Packet { payload: vec![0, 0], ..udp(family, 1, 80) };
        let inside = to_backend(&rig, &packet).ip();
        let packet = Packet { payload: inside[inside.len() - 4..][..2].into(), ..packet };
        let inside = to_backend(&rig, &packet).ip();
        assert_eq!(inside[inside.len() - 4..][..2], [0xff, 0xff]);
    }
}

#[test]
fn each_flow_keeps_a_port_of_its_own() {
    let rig = Rig::new(&config());
    let flows: Vec<_> = (100..400).map(|flow| connect(&rig, V4, flow)).collect();
    assert_eq!(flows.iter().map(|(_, inside)| inside.from).collect::<HashSet<_>>().len(), 300);
    for (outside, inside) in &flows {
        assert_eq!(to_backend(&rig, outside).from, inside.from);
        to_client(&rig, outside, inside);
    }
}

#[test]
fn what_matches_no_flow_is_the_hosts_or_dropped() {
    let rig = Rig::new(&config());
    for family in Family::BOTH {
        let reply = connect(&rig, family, 4).1.reversed();
        for (case, packet) in [
            ("another sender", reply.between((backend(family, 2), 8080).into(), reply.to)),
            ("another port", reply.between((reply.from.ip(), 8081).into(), reply.to)),
            ("another port of the host", reply.between(reply.from, BALANCER.port(family, 22))),
            ("another address", reply.to_address(client(family, 7))),
        ] {
            rig.ends(case, &packet.frame(), Reason::NotForService);
        }
        let stray = tcp(family, 5, 80, RST);
        rig.ends("a stray reset", &stray.frame(), Reason::NatUnknown);
        let error = stray.reversed().too_big(client(family, 9), 1400, 100);
        rig.ends("a stray error", &error.frame(), Reason::NatUnknown);
    }
}

#[test]
fn icmp_errors_are_translated_with_their_quotes() {
    let rig = Rig::new(&config());
    for family in Family::BOTH {
        let router = client(family, 9);
        let shortest = if family == V4 { 28 } else { 48 };
        for (outside, quoted) in [
            (tcp(family, 6, 80, ACK), 200),
            (tcp(family, 6, 80, ACK), shortest),
            (tcp(family, 6, 80, ACK).with_options().sized(400), 201),
            (udp(family, 6, 80), 200),
            (udp(family, 6, 80), shortest),
        ] {
            let inside = to_backend(&rig, &outside);
            let translated = |error: &Packet, quote: &Packet| {
                Packet { id: error.id, ..quote.too_big(quote.to.ip(), 1400, quoted) }.ip()
            };
            let error = outside.reversed().too_big(router, 1400, quoted);
            let expected = translated(&error, &inside.reversed());
            let expected = wrapped(Forward::Nat, inside.to.ip(), &expected);
            rig.sends("about a reply", &error.frame(), Reason::IcmpError, &expected);

            let error = inside.too_big(router, 1400, quoted);
            let expected = returning(&translated(&error, &outside));
            rig.sends("about a request", &error.frame(), Reason::NatReply, &expected);
        }
    }
}

#[test]
fn fragments_are_translated_both_ways_in_any_order() {
    let mut rig = Rig::new(&config());
    for family in Family::BOTH {
        for order in [[0, 1, 2], [2, 1, 0]] {
            let outside = udp(family, 7, 80);
            let inside = to_backend(&rig, &outside).sized(3000);
            let outside = outside.sized(3000);
            let sent = deliver(&mut rig, &outside.fragments(1200), order);
            for ((reason, frame), piece) in sent.into_iter().zip(inside.fragments(1200)) {
                assert_eq!(reason, Reason::Forwarded);
                assert_same("a request", &frame, &wrapped(Forward::Nat, inside.to.ip(), &piece));
            }
            let sent = deliver(&mut rig, &inside.reversed().fragments(1200), order);
            for ((reason, frame), piece) in sent.into_iter().zip(outside.reversed().fragments(1200))
            {
                assert_eq!(reason, Reason::NatReply);
                assert_same("a reply", &frame, &returning(&piece));
            }
        }
    }
}

#[test]
fn replies_go_back_by_the_clients_device_vlan_and_mtu() {
    let mut rig = Rig::new(&config());
    rig.planner.host.interfaces = vec![
        Interface { mtu: 1400, ..interface(OTHER_DEVICE, &[OTHER_DEVICE], Some(3)) },
        interface(LOOPBACK, &[LOOPBACK], None),
    ];
    rig.apply();
    for family in Family::BOTH {
        let outside = udp(family, 8, 80);
        let replay = rig.dataplane().replay();
        let sent = replay.run(&tagged(&outside.frame(), 3), OTHER_DEVICE).unwrap();
        let (from, to) = outer_addresses(&sent.frame);
        let reply = outside.between(to, from).sized(1400);

        let expected = tagged(&returning(&outside.reversed().sized(1400).ip()), 3);
        let fate = rig.sends("a reply", &reply.frame(), Reason::NatReply, &expected);
        assert_eq!(fate.action, Action::Redirect);
        assert_eq!(replay.run(&reply.frame(), LOOPBACK).unwrap().device, Some(OTHER_DEVICE));
        let reply = reply.sized(1401);
        assert_too_big(&rig, "too big", &reply.frame(), &returning(&told_too_big(&reply, 1400)));
    }
}

#[test]
fn a_client_is_told_of_a_narrow_road_before_translation() {
    let mut rig = Rig::new(&config());
    rig.set_hop(backend(V4, 1), NextHop { mtu: 1400, ..next_hop(backend(V4, 1)) });
    let packet = tcp(V4, 9, 80, ACK).sized(1401);
    assert_too_big(&rig, "too big", &packet.frame(), &returning(&told_too_big(&packet, 1400)));
}

#[test]
fn ports_run_out_and_come_back_when_flows_end() {
    let mut rig = Rig::alone(&format!("{SMALL_NODE}\nudp_timeout = '1s'"), &config());
    // The host has taken 2001.
    rig.planner.host.nat_range = Some(2000..=2001);
    rig.planner.host.nat_ports = [2000].into();
    rig.apply();
    let is_served = |packet: Packet| rig.send(&packet.frame()).reason == Reason::Forwarded;

    let (open_outside, open_inside) = connect(&rig, V6, 1);
    let (outside, inside) = connect(&rig, V4, 1);
    for flow in 2..20 {
        rig.ends("taken", &tcp(V4, flow, 80, SYN).frame(), Reason::NatExhausted);
    }
    to_backend(&rig, &outside.flags(FIN | ACK));
    to_client(&rig, &outside, &inside.flags(FIN | ACK));

    let reply = to_backend(&rig, &udp(V4, 1, 80)).reversed();
    wait_until("the UDP flow expires", || is_served(udp(V4, 2, 80)));
    let answered = outer_addresses(&rig.send(&reply.frame()).frame).1;
    assert_ne!(answered, udp(V4, 1, 80).from);
    wait_until("the closed connection expires", || is_served(tcp(V4, 2, 80, SYN)));
    to_client(&rig, &open_outside, &open_inside);
}
