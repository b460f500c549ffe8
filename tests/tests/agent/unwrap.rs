//! Packet in, exact packet and verdict out.

use std::net::SocketAddr;

use lb_tests::{Family, Site, UdpEcho, VIP};

use crate::{
    craft::{self, ACK, FIRST_TRY, SYN, UDP, Wrap, frame},
    rig::{self, Fate, Rig},
};

fn every_tunnel() -> impl Iterator<Item = (Wrap, Family, Family)> {
    let families =
        Family::BOTH.into_iter().flat_map(|outer| Family::BOTH.map(|inner| (outer, inner)));
    families.flat_map(|(outer, inner)| Wrap::ALL.map(|wrap| (wrap, outer, inner)))
}

fn client(rig: &Rig, family: Family) -> SocketAddr {
    rig.site.client.ip.port(family, 40_000)
}

/// One of each kind that a balancer forwards.
fn admitted(rig: &Rig, family: Family) -> Vec<Vec<u8>> {
    let (client, vip) = (client(rig, family), |port| VIP.port(family, port));
    let syn = craft::tcp(client, vip(80), SYN, 1, 0);
    let probe = craft::tcp(rig.site.balancer().ip.port(family, 40_000), vip(81), ACK, 1, 1);
    let ping = craft::icmp(client.ip(), VIP.of(family), [8, 128], &[7; 100]);
    let reply = craft::udp(vip(5000), client, &[7; 100]);
    let mut packets = vec![
        craft::with_options(&syn, 1),
        craft::with_options(&syn, 100),
        craft::udp(client, vip(5000), &[]),
        craft::udp(client, vip(5099), &[7; 1400]),
        craft::icmp(rig.site.router.ip.of(family), VIP.of(family), [3, 2], &reply),
    ];
    packets.extend(craft::fragments(&craft::udp(client, vip(5049), &[7; 3000]), 1200));
    packets.extend(craft::fragments(&ping, 64));
    packets.extend([syn, probe, ping]);
    packets
}

#[test]
fn every_tunnel_unwraps_to_the_exact_packet() {
    let rig = Rig::new();
    let program = rig.program("ingress");
    let mut count = 0;
    rig.backend().run(|| {
        for (wrap, outer, family) in every_tunnel() {
            for inner in admitted(&rig, family) {
                let fate = program.run(&frame(&rig.wrapped(wrap, outer, &inner)));
                assert_eq!(fate, Fate::Passed(frame(&inner)), "{family:?} in {outer:?} {wrap:?}");
                count += 1;
            }
        }
    });
    assert_eq!(rig.counters()["unwrapped"], count);
}

#[test]
fn jumbo_packets_and_fragments_reach_the_application() {
    let site = Site::builder().backends(1).mtu(9000).build();
    site.backends[0].sysctl("net.ipv4.conf.all.rp_filter", 1);
    site.router.sysctl("net.ipv4.conf.all.rp_filter", 0);
    let config = rig::config(&site);
    let rig = Rig::with(site, &config);
    let _servers = Family::BOTH.map(|family| UdpEcho::start(rig.backend(), VIP.port(family, 5000)));
    let payload: Vec<u8> = (0..8000).map(|at| (at % 251) as u8).collect();
    for (wrap, outer, family) in every_tunnel() {
        let socket = rig.site.client.udp(client(&rig, family));
        let whole = craft::udp(client(&rig, family), VIP.port(family, 5000), &payload);
        let pieces = craft::fragments(&whole, 3000).into_iter().rev().collect();
        for packets in [vec![craft::with_options(&whole, 30)], vec![whole], pieces] {
            packets.iter().for_each(|packet| rig.send(wrap, outer, packet));
            let mut reply = vec![0; 9000];
            let length = socket.recv(&mut reply).unwrap();
            assert_eq!(reply[3..length], payload, "{family:?} in {outer:?} {wrap:?}");
        }
    }
}

#[test]
fn a_tunnel_reaches_nothing_but_listens_and_checks() {
    let mut rig = Rig::new();
    let program = rig.program("ingress");
    rig.backend().run(|| {
        for (wrap, outer, family) in every_tunnel() {
            let (client, vip) = (client(&rig, family), |port| VIP.port(family, port));
            let about_ssh = craft::tcp(vip(22), client, ACK, 1, 1);
            let own = rig.backend().ip.port(family, 80);
            for inner in [
                craft::tcp(client, vip(22), SYN, 1, 0),
                craft::tcp(client, vip(5000), SYN, 1, 0),
                craft::udp(client, vip(80), b"x"),
                craft::udp(client, vip(4999), b"x"),
                craft::udp(client, vip(5050), b"x"),
                craft::udp(client, vip(5100), b"x"),
                craft::fragments(&craft::udp(client, vip(53), &[0; 100]), 64).remove(0),
                craft::icmp(client.ip(), VIP.of(family), [5, 135], &[0; 48]),
                craft::icmp(client.ip(), VIP.of(family), [3, 2], &about_ssh),
                craft::icmp(client.ip(), VIP.of(family), [3, 2], &craft::udp(own, client, b"x")),
                Wrap::Ipip.around(&about_ssh, client.ip(), VIP.of(family)),
            ] {
                let fate = program.run(&frame(&rig.wrapped(wrap, outer, &inner)));
                assert_eq!(fate, Fate::Dropped, "{inner:02x?} in {outer:?} {wrap:?}");
            }
        }
    });
    assert_eq!(rig.counters()["not_for_service"], 16 * 11);
    rig.agent.wait_for_log("10.0.1.11 sent a packet for ");
}

/// The program keeps fewer answers than this asks for, so they displace one another.
#[test]
fn each_of_many_senders_and_ports_gets_its_own_verdict() {
    let rig = Rig::new();
    let (program, mut random) = (rig.program("ingress"), fastrand::Rng::with_seed(1));
    let (balancer, own) = (rig.site.balancer().ip.v4, rig.backend().ip.v4);
    rig.backend().run(|| {
        for _ in 0..3000 {
            let (family, port) = (Family::BOTH[random.usize(..2)], random.u16(4900..5200));
            let [from, to] = [balancer, own].map(|usual| match random.u8(..4) {
                0 => [10, 0, 1, random.u8(..)].into(),
                _ => usual,
            });
            let inner = craft::udp(client(&rig, family), VIP.port(family, port), b"x");
            let wrapped = frame(&Wrap::Gue(FIRST_TRY).around(&inner, from.into(), to.into()));
            let expected = if to != own {
                Fate::Passed(wrapped.clone())
            } else if from == balancer && (5000..5100).contains(&port) && port != 5050 {
                Fate::Passed(frame(&inner))
            } else {
                Fate::Dropped
            };
            assert_eq!(program.run(&wrapped), expected, "{from} to {to}, {family:?} port {port}");
        }
    });
}

#[test]
fn the_hosts_own_traffic_and_tunnels_are_untouched() {
    let rig = Rig::new();
    let program = rig.program("ingress");
    rig.backend().run(|| {
        for (wrap, outer, family) in every_tunnel() {
            let to_vip = craft::tcp(client(&rig, family), VIP.port(family, 80), ACK, 1, 1);
            let to_host =
                craft::tcp(client(&rig, family), rig.backend().ip.port(family, 80), SYN, 1, 0);
            let [balancer, router] =
                [rig.site.balancer(), &rig.site.router].map(|it| it.ip.of(outer));
            let mut overheard = frame(&rig.wrapped(wrap, outer, &to_vip));
            overheard[0] = 2;
            for frame in [
                frame(&rig.wrapped(wrap, outer, &to_host)),
                frame(&wrap.around(&to_vip, balancer, router)),
                frame(&craft::fragments(&rig.wrapped(wrap, outer, &to_vip), 32)[0]),
                frame(&to_vip),
                overheard,
            ] {
                assert_eq!(program.run(&frame), Fate::Passed(frame));
            }
        }
    });
    assert_eq!(rig.counters()["not_for_vip"], 16);
}

#[test]
fn a_stranger_is_refused_and_named_once() {
    let mut rig = Rig::new();
    for (wrap, outer, family) in every_tunnel() {
        let inner = craft::tcp(client(&rig, family), VIP.port(family, 80), SYN, 1, 0);
        let packet = wrap.around(&inner, rig.site.router.ip.of(outer), rig.backend().ip.of(outer));
        assert_eq!(rig.run(&packet), Fate::Dropped);
    }
    assert_eq!(rig.counters()["stranger"], 16);
    rig.agent.wait_for_log("refused a tunnel from fd00:1::1 ");
    rig.agent.wait_for_log("refused a tunnel from 10.0.1.1 ");
    assert_eq!(rig.agent.log().matches("add it to fleet.balancers").count(), 2);
}

#[test]
fn by_default_only_the_attached_subnets_may_send_tunnels() {
    let site = Site::builder().backends(1).build();
    let config = rig::config(&site);
    let lines = config.lines().filter(|line| !line.starts_with("balancers"));
    let rig = Rig::with(site, &lines.collect::<Vec<_>>().join("\n"));
    assert!(rig.agent.log().contains("attached subnets: 10.0.1.0/24, fd00:1::/64."));
    let inner = craft::tcp(client(&rig, Family::V4), VIP.port(Family::V4, 80), SYN, 1, 0);
    for outer in Family::BOTH {
        let from = |source| rig.run(&Wrap::Ipip.around(&inner, source, rig.backend().ip.of(outer)));
        assert_eq!(from(rig.site.router.ip.of(outer)), Fate::Passed(frame(&inner)));
        assert_eq!(from(rig.site.client.ip.of(outer)), Fate::Dropped);
        assert_eq!(from(VIP.of(outer)), Fate::Dropped);
    }
}

#[test]
fn congestion_marks_follow_rfc_6040() {
    const DSCP: u8 = 0xb8;
    // By inner, then outer, codepoint: not capable, ECT(1), ECT(0), congested.
    const RESULTS: [[Option<u8>; 4]; 4] = [
        [Some(0), Some(0), Some(0), None],
        [Some(1), Some(1), Some(1), Some(3)],
        [Some(2), Some(1), Some(2), Some(3)],
        [Some(3), Some(3), Some(3), Some(3)],
    ];
    let rig = Rig::new();
    let program = rig.program("ingress");
    rig.backend().run(|| {
        for (wrap, outer, family) in every_tunnel() {
            let plain = craft::udp(client(&rig, family), VIP.port(family, 5000), b"x");
            let marked = |mark| craft::with_class(plain.clone(), DSCP | mark);
            for (inside, outside) in (0..16).map(|both| (both / 4, both % 4)) {
                let packet = craft::with_class(rig.wrapped(wrap, outer, &marked(inside)), outside);
                let expected = RESULTS[usize::from(inside)][usize::from(outside)];
                let expected =
                    expected.map_or(Fate::Dropped, |it| Fate::Passed(frame(&marked(it))));
                assert_eq!(program.run(&frame(&packet)), expected);
            }
        }
    });
}

#[test]
fn a_packet_that_contradicts_itself_is_dropped() {
    let rig = Rig::new();
    let (client, vip) = (client(&rig, Family::V4), VIP.port(Family::V4, 5000));
    let sound = craft::udp(client, vip, &[0; 40]);
    let wrapped = |inner: &[u8]| rig.wrapped(Wrap::Gue(FIRST_TRY), Family::V4, inner);
    let mut bad_checksum = wrapped(&sound);
    bad_checksum[10] ^= 1;
    let packets = [
        bad_checksum,
        wrapped(&sound)[..90].to_vec(),
        wrapped(&sound[..60]),
        wrapped(&sound[..19]),
        wrapped(&craft::ip(client.ip(), vip.ip(), UDP, &sound[20..24])),
    ];
    packets.iter().for_each(|packet| assert_eq!(rig.run(packet), Fate::Dropped));
    assert_eq!(rig.counters()["malformed"], packets.len() as u64);
}

#[test]
fn damaged_frames_are_unwrapped_whole_or_left_alone_and_all_are_counted() {
    const ROUNDS: u64 = 20_000;
    let rig = Rig::new();
    rig.backend().sh("ip link set eth0 down");
    let program = rig.program("ingress");
    let mut samples = Vec::new();
    for (wrap, outer, family) in every_tunnel() {
        let inners = admitted(&rig, family);
        samples.extend(inners.iter().map(|inner| frame(&rig.wrapped(wrap, outer, inner))));
    }
    let before = rig.counters();
    let (mut random, mut unwrapped) = (fastrand::Rng::with_seed(1), 0);
    rig.backend().run(|| {
        for _ in 0..ROUNDS {
            let mut frame = random.choice(&samples).unwrap().clone();
            for _ in 0..random.usize(..3) {
                // A damaged congestion mark would rightly change the inner packet.
                let at = random.usize(16..frame.len().min(140));
                frame[at] = random.u8(..);
            }
            if random.u8(..4) == 0 {
                frame.truncate(random.usize(54..=frame.len()));
            }
            if let Fate::Passed(out) = program.run(&frame)
                && out != frame
            {
                assert!(frame.ends_with(&out[14..]) && out[..12] == frame[..12], "{frame:02x?}");
                unwrapped += 1;
            }
        }
    });
    let counted: Vec<_> =
        rig.counters().into_iter().map(|(name, n)| (name, n - before[name])).collect();
    assert_eq!(counted.iter().map(|(_, count)| count).sum::<u64>(), ROUNDS);
    let delivered = counted.iter().filter(|(name, _)| ["unwrapped", "last_try"].contains(name));
    assert_eq!(delivered.map(|(_, count)| count).sum::<u64>(), unwrapped);
    assert!(unwrapped > ROUNDS / 4);
}

#[test]
fn the_mss_falls_by_the_worst_overhead_of_its_service() {
    let site = Site::builder().backends(1).build();
    let mut config = rig::config(&site);
    let modes = [("ipip", 1001, 40), ("fou", 1002, 48), ("gre", 1003, 44), ("l2", 1004, 0)];
    for (mode, port, _) in modes {
        let listen = Family::BOTH.map(|family| format!("{}/tcp", VIP.port(family, port)));
        config += &format!(
            "[service.{mode}]\nlisten = {listen:?}\npool = \"web\"\nforward = \"{mode}\"\n"
        );
    }
    let rig = Rig::with(site, &config);
    let program = rig.program("egress");
    rig.backend().run(|| {
        for (_, port, overhead) in modes.into_iter().chain([("gue", 80, 52), ("no service", 22, 0)])
        {
            for (family, padding) in
                [(Family::V4, 0), (Family::V6, 0), (Family::V4, 1), (Family::V6, 3)]
            {
                let syn_ack = |mss: u16| {
                    let mut options = vec![1; 8];
                    options[padding..][..4].copy_from_slice(&[[2, 4], mss.to_be_bytes()].concat());
                    let (from, to) = (VIP.port(family, port), client(&rig, family));
                    frame(&craft::tcp_with_options(from, to, SYN | ACK, [1, 1], &options))
                };
                assert_eq!(program.run(&syn_ack(1440)), Fate::Passed(syn_ack(1440 - overhead)));
            }
        }
    });
}
