//! Properties that hold for any frame, shown on seeded, generated and damaged ones.

use std::collections::HashSet;

use etherparse::{IpNumber, NetSlice, SlicedPacket};
use fastrand::Rng;
use lodestone::dataplane::Traffic;

use crate::{
    hand_back::handed_back,
    modes::{self, all_modes},
    nat,
    rig::*,
};

/// Fewer under emulation, which is many times slower.
fn frames() -> u64 {
    if std::env::var_os("LAB_EMULATED").is_some() { 300 } else { 3000 }
}

/// A correct packet to a port of the VIP, or an ICMP message that concerns one.
fn generate(random: &mut Rng, port: u16) -> Packet {
    let (family, flow) = (random.choice(Family::BOTH).unwrap(), random.u16(1000..1100));
    let packet = match random.u8(..8) {
        0..=2 => tcp(family, flow, port, random.u8(..)),
        3..=5 => udp(family, flow, port),
        6 => ping(client(family, flow), VIP.of(family)),
        _ => {
            let reply = tcp(family, flow, port, ACK).reversed().sized(random.usize(60..300));
            return reply.too_big(client(family, 9), 1400, random.usize(48..300));
        }
    };
    let length = match random.u8(..12) {
        0 => random.usize(1440..1510),
        1 => random.usize(3400..4200),
        _ => random.usize(..200),
    };
    let (class, has_options, dont_fragment) = (random.u8(..), random.u8(..4) == 0, random.bool());
    Packet { class, has_options, dont_fragment, ..packet }.sized(length)
}

/// Whole, or one of its fragments.
fn frame_of(random: &mut Rng, packet: &Packet) -> Vec<u8> {
    if random.u8(..6) != 0 {
        return packet.frame();
    }
    let fragments = packet.fragments(8 * random.usize(1..20));
    random.choice(fragments.iter().take(2)).map_or_else(|| packet.frame(), |it| arriving(it))
}

fn damage(random: &mut Rng, mut frame: Vec<u8>) -> Vec<u8> {
    for _ in 0..random.u8(..3) {
        let at = random.usize(12..frame.len().min(130));
        match random.u8(..5) {
            0 => frame.truncate(at.max(14)),
            1 => frame.extend(std::iter::repeat_n(0xaa, random.usize(..40))),
            2 => frame[at] ^= 1 << random.u8(..8),
            3 => frame[at] = random.choice([0, 1, 6, 17, 43, 44, 58, 60, 255]).unwrap(),
            _ => frame[at] = random.u8(..),
        }
    }
    frame
}

/// The IP packet in a frame, if etherparse finds no fault with it.
fn sound_packet(frame: &[u8]) -> Option<&[u8]> {
    let length = match SlicedPacket::from_ethernet(frame) {
        Ok(SlicedPacket { net: Some(NetSlice::Ipv4(ip)), .. }) => ip.header().total_len(),
        Ok(SlicedPacket { net: Some(NetSlice::Ipv6(ip)), .. }) => ip.header().payload_length() + 40,
        _ => return None,
    };
    Some(&frame[14..][..length.into()])
}

#[test]
fn the_hosts_traffic_is_never_changed() {
    let mut rig = Rig::new(&modes::config());
    rig.planner.host.addresses.extend(VIP.both());
    for config in [modes::config(), modes::config() + &nat::config()] {
        rig.configure(&config);
        for seed in 0..frames() / 2 {
            let random = &mut Rng::with_seed(seed);
            let port = random.choice([22, 80, 100, 101, GUE_PORT]).unwrap();
            let mut packet = generate(random, port);
            packet = packet.to_address(BALANCER.of(family_of(packet.to.ip())));
            if random.u8(..8) == 0 {
                packet.transport = Transport::Other(IpNumber(random.u8(..)));
            }
            let frame = frame_of(random, &packet);
            let frame = damage(random, frame);
            assert_eq!(rig.wire().run(&frame), (Action::Pass, frame), "seed {seed}");
        }
    }
}

#[test]
fn only_sound_packets_are_forwarded_whole_and_the_counters_add_up() {
    let rig = Rig::new(&modes::config());
    let (modes, replay) = (all_modes(), rig.dataplane().replay());
    let (mut forwarded, mut reasons) = (Traffic::default(), HashSet::new());
    for seed in 0..frames() {
        let random = &mut Rng::with_seed(seed);
        let port = random.choice(&modes).unwrap().port;
        let packet = generate(random, port);
        let frame = frame_of(random, &packet);
        let frame = damage(random, frame);
        let case = format!("seed {seed}: {:02x?}", &frame[..frame.len().min(140)]);
        let fate = rig.send(&frame);
        reasons.insert(fate.reason);
        if frame == packet.frame() {
            let is_lost = matches!(fate.reason, Reason::Malformed | Reason::NotForService);
            assert!(!is_lost, "{case}");
        }
        if fate.reason.verdict() != Verdict::Forwarded {
            continue;
        }
        let inner = sound_packet(&frame).unwrap_or_else(|| panic!("forwarded {case}"));
        // Damage may have changed the port.
        let explained = replay.explain(&frame).unwrap();
        assert_eq!(explained.frame, fate.frame, "the paths differ on {case}");
        let is_its_own = |mode: &&modes::Mode| explained.service == Some(format!("s{}", mode.port));
        let mode = modes.iter().find(is_its_own).unwrap();
        let expected = wrapped(mode.forward, mode.backend, inner);
        let (sent, trailer) = fate.frame.split_at(expected.len());
        assert_same(&case, sent, &expected);
        assert!(frame[14 + inner.len()..].starts_with(trailer), "{case}");
        assert!(fate.frame.len() <= 1514, "{case}");
        forwarded.packets += 1;
        forwarded.bytes += inner.len() as u64;
    }
    assert!(forwarded.packets > frames() / 4 && reasons.len() >= 6, "{forwarded:?}, {reasons:?}");

    let counters = rig.dataplane().counters();
    let sum = |parts: Vec<Traffic>| Traffic {
        packets: parts.iter().map(|part| part.packets).sum(),
        bytes: parts.iter().map(|part| part.bytes).sum(),
    };
    let services = modes.iter().map(|mode| counters.service(&format!("s{}", mode.port)));
    let backends = [("v4", V4), ("v6", V6)]
        .map(|(pool, family)| counters.backend(pool, backend(family, 1).into()).traffic);
    assert_eq!((sum(services.collect()), sum(backends.into())), (forwarded, forwarded));
}

#[test]
fn a_packet_cut_off_anywhere_is_never_sent_on() {
    let rig = Rig::new(&(modes::config() + &nat::config()));
    for family in Family::BOTH {
        let mut whole = vec![
            ping(client(family, 1), VIP.of(family)).frame(),
            nat::connect(&rig, family, 10).1.reversed().frame(),
            handed_back(backend(V4, 1), 0, &tcp(family, 1, 100, ACK)),
        ];
        for port in [80, 100, 101] {
            let (segment, datagram) = (tcp(family, 1, port, SYN), udp(family, 1, port));
            whole.push(segment.reversed().too_big(client(family, 9), 1400, 60).frame());
            whole.extend([segment.frame(), datagram.frame(), segment.with_options().frame()]);
        }
        for frame in whole {
            for length in 14..frame.len() {
                let (action, output) = rig.wire().run(&frame[..length]);
                let is_held_back =
                    action == Action::Drop || (action == Action::Pass && output == frame[..length]);
                assert!(is_held_back, "{action:?}: {length} bytes of {frame:02x?}");
            }
        }
    }
}

#[test]
fn nat_keeps_any_packet_whole_and_its_checksums_right() {
    let rig = Rig::new(&nat::config());
    for seed in 0..frames() / 4 {
        let random = &mut Rng::with_seed(seed);
        let mut packet = generate(random, 80 + (seed % 2) as u16);
        match &mut packet.transport {
            Transport::Tcp { flags, .. } => *flags &= !RST,
            Transport::Udp => {}
            _ => continue,
        }
        packet.payload.truncate(1000);
        random.fill(&mut packet.payload);
        nat::to_client(&rig, &packet, &nat::to_backend(&rig, &packet));
    }
}
