//! Every forwarding mode but NAT, in every pair of families, on both of the program's paths.

use std::{collections::HashSet, net::IpAddr};

use lb_common::maps::Spending;
use lodestone::{
    config::Keyword,
    plan::{NextHop, Road},
};

use crate::rig::*;

/// One service, with the single backend number 1.
#[derive(Clone, Copy, Debug)]
pub struct Mode {
    pub port: u16,
    pub forward: Forward,
    pub backend: IpAddr,
    pub flow_table: bool,
}

/// Each tunnel to each family of backend, with and without the flow table.
pub fn tunnel_modes() -> Vec<Mode> {
    let mut modes = Vec::new();
    for forward in TUNNELS {
        for family in Family::BOTH {
            for flow_table in [true, false] {
                let port = 100 + modes.len() as u16;
                modes.push(Mode { port, forward, backend: backend(family, 1), flow_table });
            }
        }
    }
    modes
}

pub fn all_modes() -> Vec<Mode> {
    let l2 = [(200, true), (201, false)].map(|(port, flow_table)| Mode {
        port,
        forward: Forward::L2,
        backend: backend(V4, 1),
        flow_table,
    });
    [tunnel_modes(), l2.into()].concat()
}

pub fn config() -> String {
    let services = all_modes().into_iter().map(|mode| {
        let settings =
            format!("forward = '{}'\nflow_table = {}", mode.forward.name(), mode.flow_table);
        service(mode.port, if mode.backend.is_ipv4() { "v4" } else { "v6" }, &settings)
    });
    services.collect::<String>() + &pool_in(V4, "v4", &[1], "") + &pool_in(V6, "v6", &[1], "")
}

/// Packets that the fast path takes.
pub fn ordinary_packets(family: Family, port: u16) -> Vec<(&'static str, Packet)> {
    let (syn, datagram) = (tcp(family, 1, port, SYN), udp(family, 2, port));
    vec![
        ("SYN", Packet { payload: Vec::new(), ..syn.clone() }),
        ("data", syn.flags(ACK).sized(1200)),
        ("FIN", syn.flags(FIN | ACK)),
        ("RST", syn.flags(RST)),
        ("UDP", datagram.clone()),
        ("empty UDP", Packet { payload: Vec::new(), ..datagram.clone() }),
        ("no DF", datagram.clone().fragmentable()),
        ("last hop", Packet { hop_limit: 1, ..datagram.clone() }),
        ("DSCP EF", Packet { class: 0xb8, ..datagram.clone() }),
        ("ECT(1)", Packet { class: 0x01, ..datagram.clone() }),
        ("every class bit", Packet { class: 0xff, ..datagram }),
    ]
}

#[test]
fn every_mode_sends_the_same_exact_frame_on_both_paths() {
    let rig = Rig::new(&config());
    let replay = rig.dataplane().replay();
    for mode in all_modes() {
        for (name, packet) in
            Family::BOTH.into_iter().flat_map(|it| ordinary_packets(it, mode.port))
        {
            let case = format!("{name} to {}, {mode:?}", packet.to);
            let expected = wrapped(mode.forward, mode.backend, &packet.ip());
            let is_fast = rig.wire().stays_fast(|| {
                let fate = rig.sends(&case, &packet.frame(), Reason::Forwarded, &expected);
                assert_eq!(fate.action, Action::Transmit, "{case}");
                assert_eq!(fate.frame, replay.explain(&packet.frame()).unwrap().frame, "{case}");
            });
            // With the flow table, a SYN is written there, which only the general path does.
            assert!(is_fast || mode.flow_table, "{case}");
            assert!(!is_fast || !mode.flow_table || name != "SYN", "{case}");
        }
    }
}

#[test]
fn a_settled_slot_takes_the_fast_path_once_the_budget_is_spent() {
    let mut rig = Rig::new(&config());
    rig.sweep();
    let budgets = [Spending::Open, Spending::Close, Spending::Refresh];
    let mut flow = 0;
    for mode in all_modes() {
        for (family, flags) in [(V4, SYN), (V4, ACK), (V6, ACK), (V6, RST)] {
            let (packet, frame) = rig.wire().while_flooded(&budgets, || {
                flow += 1;
                let packet = tcp(family, flow, mode.port, flags);
                let frame = rig.wire().run(&packet.frame()).1;
                (packet, frame)
            });
            let case = format!("{packet:?}, {mode:?}");
            assert_same(&case, &frame, &wrapped(mode.forward, mode.backend, &packet.ip()));
            let explained = rig.dataplane().replay().explain(&packet.frame()).unwrap();
            assert!(!explained.is_recorded, "{case}");
            assert_eq!(frame, explained.frame, "{case}");
        }
    }
}

#[test]
fn options_and_extension_headers_travel_along() {
    let rig = Rig::new(&config());
    for mode in all_modes() {
        for family in Family::BOTH {
            for packet in [tcp(family, 1, mode.port, SYN), udp(family, 1, mode.port)] {
                let packet = Packet { class: 0x2e, ..packet.with_options() };
                let expected = wrapped(mode.forward, mode.backend, &packet.ip());
                rig.sends(&format!("{mode:?}"), &packet.frame(), Reason::Forwarded, &expected);
            }
        }
    }
}

#[test]
fn options_do_not_change_a_flows_backend() {
    let rig = Rig::new(&(service(80, "web", "flow_table = false") + &pool("web", &[1, 2, 3], "")));
    for family in Family::BOTH {
        for packet in (0..30).map(|flow| tcp(family, flow, 80, ACK)) {
            assert_eq!(rig.backend_of(&packet), rig.backend_of(&packet.with_options()));
        }
    }
}

#[test]
fn padding_stays_outside_the_outer_packet() {
    const PADDING: &[u8] = &[0xaa; 18];
    let rig = Rig::new(&config());
    for mode in all_modes() {
        for family in Family::BOTH {
            let packet = Packet { payload: Vec::new(), ..udp(family, 1, mode.port) };
            let frame = [&packet.frame(), PADDING].concat();
            let expected = [&wrapped(mode.forward, mode.backend, &packet.ip()), PADDING].concat();
            rig.sends(&format!("{mode:?}"), &frame, Reason::Forwarded, &expected);
        }
    }
}

#[test]
fn the_outer_source_port_and_flow_label_follow_the_flow() {
    let rig = Rig::new(&config());
    let gue = tunnel_modes().into_iter().filter(|mode| mode.forward == Forward::Gue);
    for mode in gue {
        let port_of = |packet: Packet| {
            let frame = rig.wire().run(&packet.frame()).1;
            let port = outer_addresses(&frame).0.port();
            assert!(port >= FIRST_TRY);
            assert!(mode.backend.is_ipv4() || frame[16..18] == port.to_be_bytes());
            port
        };
        let mut ports = HashSet::new();
        for flow in 0..100 {
            let port = port_of(tcp(V4, flow, mode.port, SYN));
            assert_eq!(port_of(tcp(V4, flow, mode.port, ACK).sized(900)), port);
            ports.insert(port);
        }
        assert!(ports.len() > 90, "{mode:?}: {} ports", ports.len());
    }
}

#[test]
fn packets_follow_their_backends_road() {
    let mut rig = Rig::new(&config());
    let address = backend(V4, 1);
    let routed = NextHop {
        destination_mac: ROUTER_MAC,
        source: [10, 0, 1, 12].into(),
        on_link: false,
        ..next_hop(address)
    };
    for road in [Some(Road::Via(routed)), None, Some(Road::Local), Some(Road::Via(routed))] {
        rig.roads.insert(address, road);
        rig.apply();
        for mode in all_modes().into_iter().filter(|mode| mode.backend == address) {
            let (case, packet) = (format!("{mode:?}, {road:?}"), tcp(V6, 1, mode.port, ACK));
            match road {
                Some(Road::Via(hop)) if mode.forward != Forward::L2 => {
                    let expected = wrapped_via(hop, mode.forward, address, FIRST_TRY, &packet.ip());
                    rig.sends(&case, &packet.frame(), Reason::Forwarded, &expected);
                }
                Some(Road::Local) => {
                    rig.sends(&case, &packet.frame(), Reason::LocalBackend, &packet.frame());
                }
                _ => rig.ends(&case, &packet.frame(), Reason::NoRoad),
            }
        }
    }
}

#[test]
fn a_tunnel_from_another_balancer_is_not_wrapped_again() {
    let rig = Rig::new(&web(&[1]));
    for forward in TUNNELS {
        let other = ([10, 0, 1, 12], FIRST_TRY).into();
        let outer = tunnel(forward, other, BALANCER.of(V4), &tcp(V4, 1, 80, SYN).ip());
        rig.ends(forward.name(), &outer.frame(), Reason::NotForService);
    }
}

#[test]
fn malformed_packets_are_counted_and_dropped() {
    let rig = Rig::new(&config());
    for mode in &all_modes()[..2] {
        let (syn4, syn6) = (tcp(V4, 1, mode.port, SYN), tcp(V6, 1, mode.port, SYN));
        let (udp4, udp6) = (udp(V4, 1, mode.port), udp(V6, 1, mode.port));
        let changed = |packet: &Packet, at: usize, bytes: &[u8]| {
            let mut frame = packet.frame();
            frame[14 + at..][..bytes.len()].copy_from_slice(bytes);
            frame
        };
        let cut = |packet: &Packet, length: usize| packet.frame()[..14 + length].to_vec();
        for (case, frame) in [
            ("IPv4 version 5", changed(&syn4, 0, &[0x55])),
            ("IPv4 header of 16 bytes", changed(&syn4, 0, &[0x44])),
            ("IPv4 header longer than the packet", changed(&syn4, 0, &[0x4f])),
            ("IPv4 length 0", changed(&syn4, 2, &[0, 0])),
            ("IPv4 length within the TCP header", changed(&syn4, 2, &[0, 39])),
            ("IPv4 length past the frame", changed(&syn4, 2, &[0, 56])),
            ("IPv6 version 4", changed(&syn6, 0, &[0x40])),
            ("IPv6 length 0", changed(&syn6, 4, &[0, 0])),
            ("IPv6 length past the frame", changed(&syn6, 4, &[0, 36])),
            ("TCP header of 16 bytes", changed(&syn4, 32, &[0x40])),
            ("TCP header past the packet", changed(&syn6, 52, &[0x90])),
            ("UDP length 7", changed(&udp4, 24, &[0, 7])),
            ("UDP length past the packet", changed(&udp6, 44, &[0, 24])),
            ("no ports", cut(&syn4, 22)),
            ("half a TCP header", cut(&syn6, 50)),
            ("one byte missing", cut(&udp4, 42)),
            ("a first fragment that ends in the TCP header", arriving(&syn4.fragments(8)[0])),
        ] {
            rig.ends(case, &frame, Reason::Malformed);
        }
    }
}

#[test]
fn the_verifier_stays_far_below_its_limit_of_a_million_steps() {
    let steps = Rig::new(&web(&[1])).wire().verifier_steps();
    assert!(steps < 400_000, "{steps}");
}
