//! Packets at and past the MTU of the way to their backend.

use std::time::{Duration, Instant};

use lb_common::maps::Spending;
use lb_tests::LOOPBACK;
use lodestone::{dataplane::PuntKind, plan::NextHop};

use crate::{
    modes::{self, Mode, all_modes},
    rig::*,
};

/// The longest inner packet, worked out from a frame that etherparse built.
fn room(mode: Mode, mtu: usize) -> usize {
    let packet = udp(V4, 1, 80);
    mtu + packet.frame().len() - wrapped(mode.forward, mode.backend, &packet.ip()).len()
}

/// A fast machine sends too-big packets faster than the balancer answers them.
fn send_until_told(rig: &Rig, frame: &[u8]) -> Fate {
    lb_tests::wait_for("the rate limit allows an error", || {
        Some(rig.send(frame)).filter(|fate| fate.reason != Reason::TooBigUntold)
    })
}

#[track_caller]
pub fn assert_too_big(rig: &Rig, case: &str, frame: &[u8], expected: &[u8]) {
    let fate = send_until_told(rig, frame);
    assert_eq!((fate.reason, fate.action), (Reason::TooBig, Action::Transmit), "{case}");
    assert_same(case, &fate.frame, expected);
}

#[track_caller]
fn assert_dropped_in_a_flood(rig: &Rig, spent: Spending, frame: &[u8], reason: Reason) {
    let before = rig.dataplane().counters().reason(reason);
    assert_eq!(rig.wire().while_flooded(&[spent], || rig.wire().run(frame).0), Action::Drop);
    assert!(rig.dataplane().counters().reason(reason) > before);
}

fn set_mtu(rig: &mut Rig, mtu: usize) {
    for backend in Family::BOTH.map(|family| backend(family, 1)) {
        rig.set_hop(backend, NextHop { mtu: mtu as u32, ..next_hop(backend) });
    }
}

#[test]
fn ipip_takes_1480_bytes_and_refuses_1481() {
    let rig = Rig::new(&(service(80, "web", "forward = 'ipip'") + &pool("web", &[1], "")));
    let [fits, too_big] = [1480, 1481].map(|length| tcp(V4, 1, 80, ACK).sized(length));
    let expected = wrapped(Forward::Ipip, backend(V4, 1), &fits.ip());
    rig.sends("1480", &fits.frame(), Reason::Forwarded, &expected);
    assert_too_big(&rig, "1481", &too_big.frame(), &returning(&told_too_big(&too_big, 1480)));
}

/// Frames of 9000 bytes lie in several buffers.
#[test]
fn every_mode_fills_the_mtu_and_tells_the_client_of_more() {
    let mut rig = Rig::new(&modes::config());
    for mtu in [1400, 1500, 9000] {
        set_mtu(&mut rig, mtu);
        for mode in all_modes() {
            for family in Family::BOTH {
                let (case, room) = (format!("{mode:?}, {family:?}, {mtu}"), room(mode, mtu));
                let packet = tcp(family, 1, mode.port, ACK).sized(room);
                let expected = wrapped(mode.forward, mode.backend, &packet.ip());
                assert_eq!(expected.len(), 14 + mtu);
                rig.sends(&case, &packet.frame(), Reason::Forwarded, &expected);

                let packet = Packet { class: 0xb9, ..packet.sized(room + 1) };
                let error = returning(&told_too_big(&packet, room as u32));
                assert_too_big(&rig, &case, &packet.frame(), &error);
            }
        }
    }
}

#[test]
fn a_jumbo_frame_is_too_big_for_a_small_road_or_cut_off() {
    let rig = Rig::new(&web(&[1]));
    for family in Family::BOTH {
        let packet = udp(family, 1, 80).with_options().sized(8000);
        assert_too_big(&rig, "jumbo", &packet.frame(), &returning(&told_too_big(&packet, 1468)));
        rig.ends("cut off", &packet.frame()[..8013], Reason::Malformed);
    }
}

#[test]
fn padding_never_makes_a_frame_too_long() {
    let rig = Rig::new(&modes::config());
    for mode in all_modes() {
        let packet = udp(V4, 1, mode.port).sized(room(mode, 1500) - 1);
        let frame = [packet.frame(), vec![0xaa; 2]].concat();
        let expected = wrapped(mode.forward, mode.backend, &packet.ip());
        rig.sends(&format!("{mode:?}"), &frame, Reason::Forwarded, &expected);
    }
}

#[test]
fn ipv6_clients_are_never_told_less_than_1280() {
    let mut rig = Rig::new(&web(&[1]));
    set_mtu(&mut rig, 1300);
    for (family, mtu) in [(V4, 1268), (V6, 1280)] {
        let packet = tcp(family, 1, 80, ACK).sized(1400);
        assert_too_big(&rig, "1300", &packet.frame(), &returning(&told_too_big(&packet, mtu)));
    }
}

#[test]
fn no_error_answers_an_error_or_a_source_that_is_no_host() {
    let mut rig = Rig::new(&web(&[1]));
    set_mtu(&mut rig, 1280);
    for source in ["0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255", "::", "ff02::1"] {
        let address = source.parse().unwrap();
        let packet = udp(family_of(address), 1, 80).sized(1400);
        let packet = packet.between((address, 5000).into(), packet.to);
        rig.ends(source, &packet.frame(), Reason::TooBigUntold);
    }
    let error = udp(V6, 1, 80).reversed().sized(1400).too_big(client(V6, 9), 1300, 1232);
    rig.ends("an error", &error.frame(), Reason::TooBigUntold);
}

#[test]
fn errors_are_rate_limited() {
    const PER_SECOND: f64 = 10_000.0;
    let rig = Rig::new(&web(&[1]));
    let frame = udp(V4, 1, 80).sized(1500).frame();
    assert_dropped_in_a_flood(&rig, Spending::TooBig, &frame, Reason::TooBigUntold);

    let start = Instant::now();
    let answered = (0..2000).filter(|_| rig.wire().run(&frame).0 == Action::Transmit).count();
    // A busy machine's jiffies may lag, and then catch up.
    let allowed = (start.elapsed() + Duration::from_millis(50)).as_secs_f64() * PER_SECOND;
    assert!(answered > 0 && answered as f64 <= allowed, "{answered} of {allowed}");
}

#[test]
fn a_packet_that_may_be_split_goes_to_the_daemon() {
    let mut rig = Rig::new(&web(&[1]));
    let frames = [
        udp(V4, 1, 80).fragmentable().sized(1500).frame(),
        udp(V4, 1, 80).fragmentable().sized(9000).frame(),
        arriving(&udp(V4, 1, 80).sized(3000).fragments(1480)[0]),
        arriving(&udp(V6, 1, 80).sized(3000).fragments(1448)[0]),
    ];
    let punts =
        rig.punts_of(|rig| frames.iter().for_each(|it| rig.ends("split", it, Reason::Oversize)));
    assert_eq!(punts.len(), frames.len());
    for (punt, frame) in punts.iter().zip(&frames) {
        assert_eq!((punt.kind, punt.mtu, punt.ingress), (PuntKind::Oversize, 1468, LOOPBACK));
        assert_eq!(punt.frame, frame);
    }
}

#[test]
fn the_slow_path_is_bounded_and_keeps_room_for_probes() {
    let mut rig = Rig::new(&web(&[1]));
    let frame = udp(V4, 1, 80).fragmentable().sized(9000).frame();
    assert_dropped_in_a_flood(&rig, Spending::SlowPath, &frame, Reason::SlowPathFull);

    let _claim = rig.dataplane().replay().claim_port(50_000, VIP.of(V4));
    let reply = tcp(V4, 1, 80, SYN | ACK).between(VIP.port(V4, 80), BALANCER.port(V4, 50_000));
    let punts = rig.punts_of(|rig| {
        (0..1000).for_each(|_| drop(rig.wire().run(&frame)));
        rig.ends("nobody reads", &frame, Reason::SlowPathFull);
        rig.ends("a probe", &reply.frame(), Reason::ProbeReply);
    });
    assert!(punts.len() < 500);
    assert_eq!(punts.last().unwrap().kind, PuntKind::ProbeReply);
}

#[test]
fn an_error_about_a_tunnel_reaches_both_host_and_daemon() {
    let mut rig = Rig::new(&web(&[1]));
    for forward in TUNNELS {
        for family in Family::BOTH {
            let (from, inner) = (BALANCER.port(family, FIRST_TRY), udp(V4, 1, 80).ip());
            let outer = tunnel(forward, from, backend(family, 1), &inner);
            let frame = outer.too_big(client(family, 9), 1400, 64).frame();
            let punts = rig.punts_of(|rig| rig.ends("too big", &frame, Reason::NotForService));
            let punts: Vec<_> = punts.iter().map(|punt| (punt.kind, &punt.frame[..])).collect();
            assert_eq!(punts, [(PuntKind::TunnelTooBig, &frame[..])]);
        }
    }
}
