//! Packets that an agent hands back, because it holds no connection for them.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use lb_common::hash::Flow;
use lb_tests::wait_for;
use lodestone::plan::{Holdings, NextHop, Road};

use crate::rig::*;

const RETRY: u16 = 0x8000;
const HANDED_BACK: u16 = 0x4000;
const LAST: u16 = 0x2000;

pub fn handed_back(sender: IpAddr, tries: u16, inner: &Packet) -> Vec<u8> {
    let balancer = BALANCER.of(family_of(sender));
    tunnel(Forward::Gue, (sender, HANDED_BACK | tries).into(), balancer, &inner.ip()).frame()
}

/// Hands `packet` back from each backend that it reaches, and returns them after `first`.
fn search(rig: &Rig, first: IpAddr, packet: &Packet) -> Vec<u8> {
    search_until(rig, first, packet, 0)
}

fn search_until(rig: &Rig, first: IpAddr, packet: &Packet, holder: u8) -> Vec<u8> {
    let (mut sender, mut tries, mut visited) = (first, 0, Vec::new());
    while visited.last() != Some(&holder) {
        let fate = rig.send(&handed_back(sender, tries, packet));
        let (from, to) = outer_addresses(&fate.frame);
        // An earlier search may have missed long enough ago for a last try.
        if fate.reason == Reason::NoHolder || from.port() == LAST {
            break;
        }
        assert_eq!(fate.reason, Reason::HandedOn);
        assert!(from.port() & 0xe000 == RETRY && from.port() - RETRY > tries, "{from}");
        let expected =
            wrapped_via(next_hop(to.ip()), Forward::Gue, to.ip(), from.port(), &packet.ip());
        assert_eq!(fate.frame, expected);
        (sender, tries) = (to.ip(), from.port() - RETRY);
        visited.push(last_byte(sender));
    }
    visited
}

fn slot(packet: &Packet) -> u16 {
    (Flow::new(packet.from, packet.to, 6).hash() >> 16) as u16
}

/// Backend 1 owns every slot; the others, up to `last`, have weight 0.
fn one_owner(family: Family, last: u8, settings: &str) -> String {
    let backends = (1..=last).map(|number| {
        format!("{{ address = '{}', weight = {} }}", backend(family, number), u8::from(number == 1))
    });
    service(80, "web", settings) + &pool_of("web", backends, "")
}

fn report(rig: &mut Rig, family: Family, holdings: impl IntoIterator<Item = Holdings>) {
    rig.holdings = (1..).map(|number| backend(family, number)).zip(holdings).collect();
    rig.apply();
}

fn holds(slots: &[u16]) -> Holdings {
    Holdings::Reported(slots.into())
}

#[test]
fn candidates_are_tried_in_order() {
    for (outer, settings) in [(V4, ""), (V6, "flow_table = false")] {
        let mut rig = Rig::new(&one_owner(outer, 7, settings));
        for inner in Family::BOTH {
            let ack = Packet { class: 0xba, ..tcp(inner, 1, 80, ACK) };
            let (here, elsewhere) = (slot(&ack), slot(&ack) ^ 1);
            let holdings = [
                holds(&[here]),
                Holdings::Silent([here].into()),
                Holdings::Unreported,
                holds(&[elsewhere]),
                holds(&[here]),
                Holdings::Nothing,
                holds(&[here.min(elsewhere), here.max(elsewhere)]),
            ];
            report(&mut rig, outer, holdings);
            let error = ack.reversed().too_big(client(inner, 9), 1400, 100);
            for packet in [&ack, &error] {
                // The holders, all that report, then those that may end the search: a backend
                // without an agent, which resets what it does not know, and a silent holder.
                assert_eq!(search(&rig, backend(outer, 1), packet), [5, 7, 4, 5, 7, 3, 2]);
                assert_eq!(search(&rig, backend(outer, 4), packet), [1, 5, 7, 4, 5, 7, 3, 2]);
            }
        }
    }
}

#[test]
fn backends_that_may_have_an_agent_come_before_one_that_has_none() {
    let mut rig = Rig::new(&one_owner(V4, 4, ""));
    report(&mut rig, V4, [holds(&[]), Holdings::Unreported, Holdings::Unheard, Holdings::Anywhere]);
    assert_eq!(search(&rig, backend(V4, 1), &tcp(V4, 1, 80, ACK)), [4, 3, 2]);
}

#[test]
fn in_a_flood_only_a_retransmission_goes_to_backends_that_report_no_claim() {
    let mut rig = Rig::new(&one_owner(V4, 2, ""));
    report(&mut rig, V4, [holds(&[]), holds(&[])]);
    let mut flow = 7000;
    let actions = rig.wire().while_flooded(&[Spending::Canvass], || {
        flow += 1;
        let frame = handed_back(backend(V4, 1), 0, &tcp(V4, flow, 80, ACK));
        [(); 2].map(|()| rig.wire().run(&frame).0)
    });
    assert_eq!(actions, [Action::Drop, Action::Transmit]);
}

#[test]
fn a_connection_is_found_while_no_backend_takes_new_ones() {
    let drained = [1, 2].map(|n| format!("{{ address = '{}', weight = 0 }}", backend(V4, n)));
    let mut rig = Rig::new(&(service(80, "web", "") + &pool_of("web", drained, "")));
    let ack = tcp(V4, 1, 80, ACK);
    report(&mut rig, V4, [holds(&[]), holds(&[slot(&ack)])]);
    let fate = rig.send(&ack.frame());
    assert_eq!(fate.reason, Reason::HandedOn);
    assert_eq!(outer_addresses(&fate.frame).1.ip(), backend(V4, 2));
    rig.ends("a new one", &tcp(V4, 2, 80, SYN).frame(), Reason::NoBackend);
}

#[test]
fn a_full_size_segment_gets_past_a_candidate_on_a_narrower_path() {
    let (owner, narrow) = (backend(V4, 1), backend(V4, 2));
    let full = tcp(V4, 1, 80, ACK).sized(1468);
    let mut rig = Rig::new(&one_owner(V4, 3, "flow_table = false"));
    rig.set_hop(narrow, NextHop { mtu: 1400, ..next_hop(narrow) });
    assert_eq!(search(&rig, owner, &full), [1, 3]);

    // With a flow table its retransmission goes there directly, and can be answered.
    rig.configure(&one_owner(V4, 3, ""));
    rig.ends("handed back", &handed_back(owner, 0, &full), Reason::TooBigUntold);
    wait_for("it is answered", || (rig.send(&full.frame()).reason == Reason::TooBig).then_some(()));
}

#[test]
fn with_hand_off_turned_off_an_agent_is_told_to_deliver() {
    let rig = Rig::new(&one_owner(V4, 2, "hand_off = false"));
    let (ack, sender) = (tcp(V4, 1, 80, ACK), backend(V4, 1));
    let insisted = wrapped_via(next_hop(sender), Forward::Gue, sender, LAST, &ack.ip());
    rig.sends("off", &handed_back(sender, 0, &ack), Reason::HandedOn, &insisted);
}

#[test]
fn a_slots_former_owner_is_tried_before_it_has_reported() {
    let config = |backend| service(80, "web", "flow_table = false") + &pool("web", &[backend], "");
    let mut rig = Rig::new(&config(1));
    report(&mut rig, V4, [holds(&[]), holds(&[])]);
    rig.configure(&config(2));
    for flow in 0..20 {
        let frame = handed_back(backend(V4, 2), 0, &tcp(V4, flow, 80, ACK));
        let flood = [Spending::Canvass, Spending::CanvassAgain];
        let sent = rig.wire().while_flooded(&flood, || rig.wire().run(&frame).1);
        assert_eq!(outer_addresses(&sent).1.ip(), backend(V4, 1));
    }
}

#[test]
fn the_holders_in_a_services_other_pools_are_tried() {
    let mut rig = Rig::new(&web(&[1]));
    let ack = tcp(V4, 1, 80, ACK);
    let pools = pool("stable", &[2], "") + &pool("canary", &[3], "");
    report(&mut rig, V4, [(); 3].map(|()| holds(&[slot(&ack)])));
    rig.configure(&(service(80, "{ stable = 1, canary = 0 }", "") + &pools));
    rig.sweep();
    assert_eq!(search_until(&rig, backend(V4, 2), &ack, 1), [3, 1]);
}

#[test]
fn the_flow_table_learns_the_holder_even_in_a_settled_slot() {
    let mut rig = Rig::new(&one_owner(V4, 3, ""));
    rig.sweep();
    let (known, unknown) = (tcp(V4, 1, 80, ACK), tcp(V6, 2, 80, ACK));
    assert_eq!(rig.backend_of(&known), 1);
    for ack in [known, unknown] {
        assert_eq!(search_until(&rig, backend(V4, 1), &ack, 3), [2, 3]);
        for _ in 0..3 {
            let frame = ack.frame();
            let sent = rig.wire().while_flooded(&[Spending::Refresh], || rig.wire().run(&frame).1);
            assert_same("learnt", &sent, &wrapped(Forward::Gue, backend(V4, 3), &ack.ip()));
            rig.sweep();
        }
    }
}

#[test]
fn only_a_services_own_backends_may_hand_back() {
    let others = service(81, "api", "") + &service(82, "web", "forward = 'ipip'");
    let rig = Rig::new(&(web(&[1, 2]) + &others + &pool("api", &[3], "")));
    let (ack, member) = (tcp(V4, 1, 80, ACK), backend(V4, 1));
    let mut cut_off = handed_back(member, 0, &ack);
    cut_off.pop();
    let mut with_flags = handed_back(member, 0, &ack);
    with_flags[44] = 0x80;
    let same_bytes = "a00:201::".parse().unwrap();
    for (case, frame, reason) in [
        ("a stranger", handed_back(client(V4, 9), 0, &ack), Reason::Stranger),
        ("another pool's backend", handed_back(backend(V4, 3), 0, &ack), Reason::Stranger),
        ("a backend's bytes in IPv6", handed_back(same_bytes, 0, &ack), Reason::Stranger),
        ("no service", handed_back(member, 0, &tcp(V4, 1, 22, ACK)), Reason::NotForService),
        ("another mode", handed_back(member, 0, &tcp(V4, 1, 82, ACK)), Reason::NotForService),
        ("UDP", handed_back(member, 0, &udp(V4, 1, 80)), Reason::NotForService),
        ("a ping", handed_back(member, 0, &ping(ack.from.ip(), VIP.of(V4))), Reason::NotForService),
        ("cut off", cut_off, Reason::NotForService),
        ("unknown GUE flags", with_flags, Reason::NotForService),
        ("too many tries", handed_back(member, 0x1fff, &tcp(V4, 5555, 80, ACK)), Reason::NoHolder),
    ] {
        rig.ends(case, &frame, reason);
    }
}

#[test]
fn a_holder_on_this_host_gets_the_packet_unwrapped() {
    let mut rig = Rig::new(&one_owner(V4, 2, ""));
    rig.roads.insert(backend(V4, 2), Some(Road::Local));
    rig.apply();
    for ack in Family::BOTH.map(|family| tcp(family, 1, 80, ACK)) {
        let frame = handed_back(backend(V4, 1), 0, &ack);
        rig.sends("local", &frame, Reason::LocalBackend, &ack.frame());
    }
}

#[test]
fn a_hand_off_is_not_counted_as_the_clients_traffic() {
    let rig = Rig::new(&one_owner(V4, 3, ""));
    let ack = tcp(V4, 1, 80, ACK);
    assert_eq!(search(&rig, backend(V4, rig.backend_of(&ack)), &ack), [2, 3]);
    assert_eq!(rig.dataplane().counters().service("s80").packets, 1);
}

#[test]
fn after_six_seconds_of_misses_a_segment_is_delivered_anyway() {
    let rig = Rig::new(&web(&[1]));
    // Misses outlast a test, so no other uses this flow.
    let (ack, sender) = (tcp(V4, 6666, 80, ACK), backend(V4, 1));
    let start = Instant::now();
    let fate = wait_for("the balancer gives up", || {
        Some(rig.send(&handed_back(sender, 0, &ack))).filter(|it| it.reason != Reason::NoHolder)
    });
    // The program's clock counts whole seconds. A slow machine can only add to this.
    assert!(start.elapsed() > Duration::from_millis(4500));
    assert_eq!(fate.reason, Reason::HandedOn);
    assert_eq!(fate.frame, wrapped_via(next_hop(sender), Forward::Gue, sender, LAST, &ack.ip()));

    let later = Packet { transport: Transport::Tcp { flags: ACK, sequence: 7 }, ..ack };
    rig.ends("a later segment", &handed_back(sender, 0, &later), Reason::NoHolder);
}
