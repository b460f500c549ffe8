//! Fragments in any order. Only the first has ports.

use lb_tests::LOOPBACK;
use lodestone::dataplane::PuntKind;

use crate::{
    modes::{self, all_modes},
    rig::*,
};

const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

/// Sends fragments in `order`, then replays those that were held, as the daemon does.
/// Returns what became of each, in the datagram's order.
pub fn deliver(rig: &mut Rig, fragments: &[Vec<u8>], order: [usize; 3]) -> Vec<(Reason, Vec<u8>)> {
    let mut results = vec![(Reason::EarlyFragment, Vec::new()); fragments.len()];
    let early: Vec<_> = order.into_iter().take_while(|&number| number != 0).collect();
    let punts = rig.punts_of(|rig| {
        for number in order {
            let fate = rig.send(&arriving(&fragments[number]));
            assert_eq!(fate.reason == Reason::EarlyFragment, early.contains(&number), "{fate:?}");
            results[number] = (fate.reason, fate.frame);
        }
    });
    assert_eq!(punts.len(), early.len());
    for (punt, number) in punts.into_iter().zip(early) {
        assert_eq!(punt.kind, PuntKind::EarlyFragment);
        assert_eq!(punt.frame, arriving(&fragments[number]));
        let outcome = rig.dataplane().replay().run(&punt.frame, punt.ingress).unwrap();
        let is_sent = outcome.reason.verdict() != Verdict::Passed;
        assert_eq!(outcome.device, is_sent.then_some(LOOPBACK));
        results[number] = (outcome.reason, outcome.frame);
    }
    results
}

#[test]
fn a_datagram_reaches_its_flows_backend_in_any_order() {
    let mut rig = Rig::new(&web(&[1, 2, 3, 4]));
    for family in Family::BOTH {
        for (flow, order) in (0..).zip(ORDERS) {
            let datagram = udp(family, flow, 80).sized(3000);
            let segment = tcp(family, flow, 80, ACK).with_options().sized(3000);
            for packet in [datagram, segment] {
                let backend = backend(V4, rig.backend_of(&packet.clone().sized(200)));
                let fragments = packet.fragments(1200);
                let results = deliver(&mut rig, &fragments, order);
                for ((reason, frame), fragment) in results.into_iter().zip(&fragments) {
                    assert_eq!(reason, Reason::Forwarded, "{order:?}");
                    assert_same("a fragment", &frame, &wrapped(Forward::Gue, backend, fragment));
                }
            }
        }
    }
}

#[test]
fn later_fragments_take_their_services_mode() {
    let rig = Rig::new(&modes::config());
    for mode in all_modes() {
        for family in Family::BOTH {
            // The last carries one byte.
            let datagram = Packet { payload: vec![7; 1993], ..udp(family, 1, mode.port) };
            for fragment in datagram.fragments(1000) {
                let expected = wrapped(mode.forward, mode.backend, &fragment);
                rig.sends(&format!("{mode:?}"), &arriving(&fragment), Reason::Forwarded, &expected);
            }
        }
    }
}

#[test]
fn datagrams_are_told_apart_by_sender_identification_and_protocol() {
    let rig = Rig::new(&web(&[1]));
    let packet = udp(V4, 1, 80).sized(2000);
    rig.ends("the first", &arriving(&packet.fragments(1000)[0]), Reason::Forwarded);
    for (case, other) in [
        ("sender", Packet { id: packet.id, ..udp(V4, 2, 80).sized(2000) }),
        ("identification", udp(V4, 1, 80).sized(2000)),
        ("protocol", packet.flags(ACK)),
    ] {
        let frame = arriving(&other.fragments(1000)[1]);
        rig.ends(case, &frame, Reason::EarlyFragment);
        let replayed = rig.dataplane().replay().run(&frame, LOOPBACK).unwrap();
        assert_eq!((replayed.reason, replayed.device), (Reason::EarlyFragment, None), "{case}");
    }
}

#[test]
fn an_atomic_fragment_is_a_whole_packet() {
    let rig = Rig::new(&web(&[1]));
    let [whole] = &udp(V6, 1, 80).fragments(1000)[..] else { unreachable!() };
    let expected = wrapped(Forward::Gue, backend(V4, 1), whole);
    rig.sends("atomic", &arriving(whole), Reason::Forwarded, &expected);
}

#[test]
fn the_host_gets_its_fragments_at_once_in_any_order() {
    let mut rig = Rig::new(&web(&[1]));
    rig.planner.host.addresses.extend(VIP.both());
    // A NAT reply is addressed to the host too.
    let nat = service_in(&[V4], 81, "web", "forward = 'nat'");
    for config in [web(&[1]), web(&[1]) + &nat] {
        rig.configure(&config);
        for address in [BALANCER.both(), VIP.both()].concat() {
            for order in ORDERS {
                let datagram = udp(family_of(address), 1, 53).to_address(address).sized(3000);
                let frames: Vec<_> =
                    datagram.fragments(1200).iter().map(|it| arriving(it)).collect();
                let punts = rig.punts_of(|rig| {
                    for number in order {
                        assert_eq!(rig.send(&frames[number]).action, Action::Pass, "{address}");
                    }
                });
                for punt in punts {
                    let outcome = rig.dataplane().replay().run(&punt.frame, punt.ingress).unwrap();
                    assert_eq!((outcome.reason, outcome.device), (Reason::NotForService, None));
                }
            }
        }
    }
}

#[test]
fn a_fragmented_ping_is_answered_in_any_order() {
    let mut rig = Rig::new(&web(&[1]));
    for family in Family::BOTH {
        for order in ORDERS {
            let request = ping(client(family, 1), VIP.of(family)).sized(3000);
            let results = deliver(&mut rig, &request.fragments(1200), order);
            for ((reason, frame), reply) in results.into_iter().zip(request.pong().fragments(1200))
            {
                assert_eq!(reason, Reason::Ping);
                assert_same("an echo reply", &frame, &returning(&reply));
            }
        }
    }
}

#[test]
fn the_pieces_of_a_split_packet_follow_it() {
    let rig = Rig::new(&web(&[1, 2, 3, 4]));
    for flow in 0..10 {
        let packet = udp(V4, flow, 80).fragmentable().sized(1500);
        rig.ends("whole", &packet.frame(), Reason::Oversize);
        let backend = backend(V4, rig.backend_of(&udp(V4, flow, 80)));
        for piece in packet.fragments(1448) {
            let outcome = rig.dataplane().replay().run(&arriving(&piece), LOOPBACK).unwrap();
            assert_same("a piece", &outcome.frame, &wrapped(Forward::Gue, backend, &piece));
        }
    }
}
