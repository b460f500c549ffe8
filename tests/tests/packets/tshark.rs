//! A second opinion on every kind of frame that the balancer sends.

use lodestone::plan::NextHop;

use crate::{
    hand_back::handed_back,
    modes::{self, all_modes, ordinary_packets},
    nat,
    rig::*,
};

/// Wireshark knows neither FOU's ports nor GUE, which it checks as far as its UDP header.
const TSHARK: &str = "tshark -n -r sent.pcap -d udp.port==6082,ip -d udp.port==6083,ipv6 \
    -d udp.port==6080,data -d udp.port==80-201,data -d udp.port==8080,data \
    -d tcp.port==80-201,data -d tcp.port==8080,data \
    -o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE -o udp.check_checksum:TRUE \
    -o udp.ignore_ipv6_zero_checksum:TRUE -o tcp.analyze_sequence_numbers:FALSE";
const FINDINGS: &str = "_ws.malformed or _ws.expert.severity == error \
    or _ws.expert.group == Malformed or ip.checksum.status == 0 or tcp.checksum.status == 0 \
    or udp.checksum.status == 0 or icmp.checksum.status == 0 or icmpv6.checksum.status == 0";

#[test]
fn tshark_finds_no_fault() {
    let mut rig = Rig::new(
        &(modes::config() + &nat::config() + &service(90, "two", "") + &pool("two", &[1, 2], "")),
    );
    let mut sent = Vec::new();
    let mut send = |rig: &Rig, frame: Vec<u8>| {
        let frame = lb_tests::wait_for("the rate limit allows it", || {
            let fate = Some(rig.send(&frame)).filter(|it| it.reason != Reason::TooBigUntold)?;
            assert_eq!(fate.action, Action::Transmit, "{fate:?}");
            Some(fate.frame)
        });
        sent.push(frame.clone());
        frame
    };
    for family in Family::BOTH {
        let router = client(family, 9);
        for port in all_modes().iter().map(|mode| mode.port).chain([80, 81]) {
            let datagram = udp(family, 2, port);
            let packets = ordinary_packets(family, port).into_iter().map(|(_, packet)| packet);
            for packet in packets.chain([
                datagram.clone().with_options(),
                datagram.clone().sized(1501),
                datagram.reversed().too_big(router, 1400, 200),
            ]) {
                send(&rig, packet.frame());
            }
            for fragment in udp(family, 2, port).sized(2000).fragments(1200) {
                send(&rig, arriving(&fragment));
            }
        }
        for outside in [tcp(family, 2, 80, ACK), udp(family, 2, 80)] {
            let (from, to) = outer_addresses(&send(&rig, outside.frame()));
            send(&rig, outside.between(to, from).frame());
            send(&rig, outside.between(from, to).too_big(router, 1400, 200).frame());
        }
        send(&rig, ping(router, VIP.of(family)).frame());
        send(&rig, handed_back(backend(V4, 1), 0, &tcp(family, 1, 90, ACK)));
    }
    rig.set_hop(backend(V4, 1), NextHop { vlan: Some(3), ..next_hop(backend(V4, 1)) });
    for mode in all_modes() {
        send(&rig, udp(V4, 1, mode.port).frame());
    }

    // One frame is damaged on purpose, to show that a fault would be found.
    let mut control = sent[0].clone();
    control[24] ^= 1;
    sent.push(control);
    rig.host().write("sent.pcap", pcap(&sent));
    let host = rig.host().clone();
    drop(rig);
    let found = host.sh(&format!(
        "{TSHARK} -Y '{FINDINGS}' -T fields -e frame.number -e frame.protocols -e _ws.expert.message"
    ));
    let numbers: Vec<_> = found.lines().filter_map(|line| line.split('\t').next()).collect();
    assert_eq!(numbers, [sent.len().to_string()], "{found}");
}

fn pcap(frames: &[Vec<u8>]) -> Vec<u8> {
    const MAGIC: u32 = 0xa1b2_c3d4;
    const VERSION: u32 = 4 << 16 | 2;
    const ETHERNET: u32 = 1;
    let mut file = [MAGIC, VERSION, 0, 0, 65_535, ETHERNET].map(u32::to_le_bytes).concat();
    for frame in frames {
        let length = frame.len() as u32;
        file.extend([0, 0, length, length].map(u32::to_le_bytes).concat());
        file.extend(frame);
    }
    file
}
