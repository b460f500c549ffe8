//! Puts a frame's headers in one line. It may be cut short, or wrong in any way.

use std::net::SocketAddr;

use lb_common::wire::{FOU_IPV4_PORT, FOU_IPV6_PORT, GUE_PORT, Try, protocol};

use crate::net::packet::{Layout, read_u16, split_frame};

/// A tunnel, then an ICMP error, then the packet that it quotes.
const DEEPEST: u8 = 2;
const TCP_FLAGS: [&str; 6] = ["FIN", "SYN", "RST", "PSH", "ACK", "URG"];

pub fn summarise(frame: &[u8]) -> String {
    let line = split_frame(frame).and_then(|(ethernet, packet)| {
        let kind = read_u16(ethernet, ethernet.len() - 2)?;
        match kind {
            0x0800 | 0x86dd => ip(packet, 0),
            0x0806 => Some("ARP".into()),
            _ => Some(format!("EtherType {kind:#06x}")),
        }
    });
    line.unwrap_or_else(|| "unreadable headers".into())
}

fn ip(packet: &[u8], depth: u8) -> Option<String> {
    let layout = Layout::of(packet).filter(|_| depth <= DEEPEST)?;
    let Layout { source, destination, protocol, .. } = layout;
    let ends = format!("{source} > {destination}");
    // Where a later IPv6 fragment starts is in its last extension header.
    let offset = match source.is_ipv4() {
        true => read_u16(packet, 6)? & 0x1fff,
        false => read_u16(packet, layout.transport - 6)? >> 3,
    };
    if layout.is_fragment && offset != 0 {
        return Some(format!("{ends} fragment at {}", u32::from(offset) * 8));
    }
    let payload = packet.get(layout.transport..)?;
    let inside = |start: usize| ip(payload.get(start..)?, depth + 1);
    let wrapped = |kind: &str, start| Some(format!("{} in {kind} {ends}", inside(start)?));
    let ports = || {
        let from = SocketAddr::new(source, read_u16(payload, 0)?);
        Some((from, SocketAddr::new(destination, read_u16(payload, 2)?)))
    };
    let line = match protocol {
        protocol::TCP => ports().map(|(from, to)| {
            let bits = payload.get(13).unwrap_or(&0);
            let set = (0..).zip(TCP_FLAGS).filter(|(bit, _)| bits >> bit & 1 != 0);
            let flags: Vec<_> = set.map(|(_, name)| name).collect();
            format!("{from} > {to} tcp {}", flags.join(",")).trim_end().into()
        }),
        protocol::UDP => ports().map(|(from, to)| {
            let tunnel = match to.port() {
                GUE_PORT => wrapped(&gue(Try::from_port(from.port().to_be())), 12),
                FOU_IPV4_PORT | FOU_IPV6_PORT => wrapped("fou", 8),
                _ => None,
            };
            tunnel.unwrap_or_else(|| format!("{from} > {to} udp"))
        }),
        protocol::IPV4 | protocol::IPV6 => wrapped("ipip", 0),
        protocol::GRE => wrapped("gre", 4),
        protocol::ICMP | protocol::ICMPV6 => payload.first_chunk().map(|[kind, code]| {
            let quoted = layout.quote(packet).and_then(|start| inside(start - layout.transport));
            let about = quoted.map(|quoted| format!(" about ({quoted})")).unwrap_or_default();
            format!("{ends} icmp {kind}/{code}{about}")
        }),
        _ => None,
    };
    let line = line.unwrap_or_else(|| format!("{ends} protocol {protocol}"));
    Some(if layout.is_fragment { line + " first fragment" } else { line })
}

fn gue(attempt: Try) -> String {
    match attempt.number() {
        number if attempt.is_handed_back() => format!("gue (handed back after try {number})"),
        _ if attempt.is_last() => "gue (last try)".into(),
        0 => "gue".into(),
        number => format!("gue (try {number})"),
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{PACKET, damaged, seeded};

    fn handed_back() -> Vec<u8> {
        let mut inner = vec![0, protocol::IPV6, 0, 0];
        let client = PacketBuilder::ipv6([1; 16], [2; 16], 64).tcp(4000, 80, 0, 0).fin().ack(1);
        client.write(&mut inner, &[]).unwrap();
        let mut frame = Vec::new();
        let outer = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
        outer.udp(0x4002, GUE_PORT).write(&mut frame, &inner).unwrap();
        frame
    }

    #[test]
    fn the_clients_packet_comes_first_and_its_tunnel_after() {
        assert_eq!(
            summarise(&handed_back()),
            "[101:101:101:101:101:101:101:101]:4000 > [202:202:202:202:202:202:202:202]:80 tcp \
             FIN,ACK in gue (handed back after try 2) 10.0.0.1 > 10.0.0.2"
        );
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn fuzz_frames(frame in damaged(&[handed_back()], PACKET)) {
            prop_assert_eq!(summarise(&frame).lines().count(), 1);
        }
    }
}
