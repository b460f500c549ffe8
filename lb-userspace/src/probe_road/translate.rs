//! Swaps a stand-in address for the VIP in a probe's packets, and back in its replies.

use std::net::IpAddr;

use etherparse::{checksum::Sum16BitWords, icmpv4, icmpv6};
use lb_common::wire::protocol::{ICMP, ICMPV6, TCP, UDP};

use crate::net::packet::{Layout, read_u16, write_u16};

const ECHO_IDENTIFIER: usize = 4;
const IPV4_CHECKSUM: usize = 10;

/// What a probe looks like on one side of the TUN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub remote: IpAddr,
    /// Our port, or the echo identifier.
    pub local_port: u16,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Out,
    Back,
}

/// The probe that a packet belongs to. An ICMP error belongs to the probe that it quotes.
pub fn ends_of(packet: &[u8], way: Way) -> Option<Ends> {
    let layout = Layout::of(packet).filter(|layout| !layout.is_fragment)?;
    match layout.quote(packet) {
        Some(start) if way == Way::Back => ends_of(&packet[start..layout.end], Way::Out),
        _ => Some(Ends {
            remote: if way == Way::Out { layout.destination } else { layout.source },
            local_port: read_u16(packet, port_offset(packet, &layout, way)?)?,
        }),
    }
}

/// Gives a packet other ends, and new checksums.
pub fn translate(packet: &mut [u8], way: Way, ends: Ends) -> Option<()> {
    let layout = Layout::of(packet)?;
    match layout.quote(packet) {
        Some(start) if way == Way::Back => {
            set_ends(&mut packet[start..layout.end], Way::Out, ends)?;
            // A router's own address would fail the TUN's reverse-path filter.
            set_remote(packet, way, ends.remote)?;
        }
        _ => set_ends(packet, way, ends)?,
    }
    set_transport_checksum(packet)
}

/// Fills a SYN or a ping with zeros up to `length`. A server answers the SYN, and drops its data.
pub fn pad(packet: &[u8], length: u16) -> Option<Vec<u8>> {
    const TCP_FLAGS: usize = 13;
    const SYN: u8 = 2;
    let layout = Layout::of(packet).filter(|_| packet.len() <= length.into())?;
    let is_syn = layout.protocol == TCP && packet.get(layout.transport + TCP_FLAGS)? & SYN != 0;
    if !is_syn && !matches!(layout.protocol, ICMP | ICMPV6) {
        return None;
    }
    let mut padded = packet.to_vec();
    padded.resize(length.into(), 0);
    match layout.source {
        IpAddr::V4(_) => write_u16(&mut padded, 2, length),
        IpAddr::V6(_) => write_u16(&mut padded, 4, length - 40),
    }?;
    set_remote(&mut padded, Way::Out, layout.destination)?;
    set_transport_checksum(&mut padded).map(|()| padded)
}

fn set_ends(packet: &mut [u8], way: Way, ends: Ends) -> Option<()> {
    let offset = port_offset(packet, &Layout::of(packet)?, way)?;
    write_u16(packet, offset, ends.local_port)?;
    set_remote(packet, way, ends.remote)
}

fn port_offset(packet: &[u8], layout: &Layout, way: Way) -> Option<usize> {
    let offset = match (layout.protocol, *packet.get(layout.transport)?, way) {
        (TCP | UDP, _, Way::Out) => 0,
        (TCP | UDP, _, Way::Back) => 2,
        (ICMP, icmpv4::TYPE_ECHO_REQUEST, Way::Out)
        | (ICMP, icmpv4::TYPE_ECHO_REPLY, Way::Back)
        | (ICMPV6, icmpv6::TYPE_ECHO_REQUEST, Way::Out)
        | (ICMPV6, icmpv6::TYPE_ECHO_REPLY, Way::Back) => ECHO_IDENTIFIER,
        _ => return None,
    };
    Some(layout.transport + offset)
}

fn set_remote(packet: &mut [u8], way: Way, remote: IpAddr) -> Option<()> {
    match (remote, packet[0] >> 4) {
        (IpAddr::V4(remote), 4) => {
            let offset = if way == Way::Out { 16 } else { 12 };
            packet[offset..][..4].copy_from_slice(&remote.octets());
            let length = usize::from(packet[0] & 0xf) * 4;
            seal(&mut packet[..length], IPV4_CHECKSUM, Sum16BitWords::new())
        }
        (IpAddr::V6(remote), 6) => {
            let offset = if way == Way::Out { 24 } else { 8 };
            packet[offset..][..16].copy_from_slice(&remote.octets());
            Some(())
        }
        _ => None,
    }
}

/// Computed afresh, because a reply from a guest on the same hypervisor may carry only a partial one.
fn set_transport_checksum(packet: &mut [u8]) -> Option<()> {
    let layout = Layout::of(packet)?;
    let addresses = if layout.source.is_ipv4() { &packet[12..20] } else { &packet[8..40] };
    let pseudo_header = Sum16BitWords::new()
        .add_slice(addresses)
        .add_2bytes([0, layout.protocol])
        .add_2bytes(((layout.end - layout.transport) as u16).to_be_bytes());
    let (offset, start) = match layout.protocol {
        TCP => (16, pseudo_header),
        UDP => (6, pseudo_header),
        ICMPV6 => (2, pseudo_header),
        _ => (2, Sum16BitWords::new()),
    };
    seal(&mut packet[layout.transport..layout.end], offset, start)
}

fn seal(bytes: &mut [u8], offset: usize, start: Sum16BitWords) -> Option<()> {
    write_u16(bytes, offset, 0)?;
    let checksum = start.add_slice(bytes).to_ones_complement_with_no_zero();
    write_u16(bytes, offset, checksum.to_be())
}

#[cfg(test)]
mod tests {
    use etherparse::{
        Icmpv4Type, Icmpv6Type, IpHeaders, Ipv4Header, Ipv6Header, PacketBuilder,
        icmpv4::DestUnreachableHeader, icmpv6::DestUnreachableCode,
    };
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{PACKET, damaged, seeded};

    fn address(is_ipv6: bool, number: u8) -> IpAddr {
        if is_ipv6 { [number; 16].into() } else { [number; 4].into() }
    }

    fn headers(source: IpAddr, destination: IpAddr) -> IpHeaders {
        match (source, destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let (source, destination) = (source.octets(), destination.octets());
                IpHeaders::Ipv4(
                    Ipv4Header { source, destination, ..<_>::default() },
                    <_>::default(),
                )
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let (source, destination) = (source.octets(), destination.octets());
                IpHeaders::Ipv6(
                    Ipv6Header { source, destination, ..<_>::default() },
                    <_>::default(),
                )
            }
            _ => unreachable!("one family"),
        }
    }

    fn packet(protocol: u8, way: Way, ends: Ends, payload: &[u8]) -> Vec<u8> {
        let (local, port) = (address(ends.remote.is_ipv6(), 1), ends.local_port);
        let (ip, from, to) = match way {
            Way::Out => (PacketBuilder::ip(headers(local, ends.remote)), port, 80),
            Way::Back => (PacketBuilder::ip(headers(ends.remote, local)), 80, port),
        };
        let mut out = Vec::new();
        match (protocol, way, local.is_ipv6()) {
            (TCP, ..) => ip.tcp(from, to, 1, 2).write(&mut out, payload),
            (UDP, ..) => ip.udp(from, to).write(&mut out, payload),
            (_, Way::Out, false) => ip.icmpv4_echo_request(port, 1).write(&mut out, payload),
            (_, Way::Back, false) => ip.icmpv4_echo_reply(port, 1).write(&mut out, payload),
            (_, Way::Out, true) => ip.icmpv6_echo_request(port, 1).write(&mut out, payload),
            (_, Way::Back, true) => ip.icmpv6_echo_reply(port, 1).write(&mut out, payload),
        }
        .unwrap();
        out
    }

    fn unreachable(source: IpAddr, quote: &[u8]) -> Vec<u8> {
        let ip = PacketBuilder::ip(headers(source, address(source.is_ipv6(), 1)));
        let mut out = Vec::new();
        if source.is_ipv6() {
            ip.icmpv6(Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Port))
                .write(&mut out, quote)
        } else {
            ip.icmpv4(Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port))
                .write(&mut out, quote)
        }
        .unwrap();
        out
    }

    #[test]
    fn an_error_is_translated_with_the_packet_that_it_quotes() {
        for is_ipv6 in [false, true] {
            let wire = Ends { remote: address(is_ipv6, 2), local_port: 40000 };
            let inside = Ends { remote: address(is_ipv6, 3), local_port: 40001 };
            // The shortest quote, which ends before the TCP checksum.
            let quote =
                |ends| packet(TCP, Way::Out, ends, &[])[..if is_ipv6 { 48 } else { 28 }].to_vec();
            let mut error = unreachable(address(is_ipv6, 9), &quote(wire));
            assert_eq!(ends_of(&error, Way::Back), Some(wire));
            assert_eq!(ends_of(&error, Way::Out), None);
            translate(&mut error, Way::Back, inside).unwrap();
            assert_eq!(error, unreachable(inside.remote, &quote(inside)));
        }
    }

    fn replies() -> Vec<Vec<u8>> {
        let of_family = |is_ipv6| {
            let ends = Ends { remote: address(is_ipv6, 2), local_port: 40000 };
            [TCP, UDP, ICMP].into_iter().flat_map(move |protocol| {
                let error = unreachable(ends.remote, &packet(protocol, Way::Out, ends, &[7; 9]));
                [packet(protocol, Way::Back, ends, &[7; 9]), error]
            })
        };
        of_family(false).chain(of_family(true)).collect()
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_translated_packet_is_the_one_that_would_have_been_built(
            protocol in prop::sample::select(&[TCP, UDP, ICMP][..]),
            (is_ipv6, is_out, old_port, new_port) in any::<(bool, bool, u16, u16)>(),
            payload in prop::collection::vec(any::<u8>(), 0..100),
        ) {
            let way = if is_out { Way::Out } else { Way::Back };
            let old = Ends { remote: address(is_ipv6, 2), local_port: old_port };
            let new = Ends { remote: address(is_ipv6, 3), local_port: new_port };
            let mut bytes = packet(protocol, way, old, &payload);
            prop_assert_eq!(ends_of(&bytes, way), Some(old));
            translate(&mut bytes, way, new).unwrap();
            prop_assert_eq!(bytes, packet(protocol, way, new, &payload));
        }

        #[test]
        fn fuzz_replies(reply in damaged(&replies(), PACKET)) {
            let Some(wire) = ends_of(&reply, Way::Back) else { return Ok(()) };
            let inside = Ends { remote: address(wire.remote.is_ipv6(), 3), local_port: 1 };
            let (mut there, mut sealed) = (reply.clone(), reply);
            if translate(&mut there, Way::Back, inside).is_some() {
                prop_assert_eq!(ends_of(&there, Way::Back), Some(inside));
                translate(&mut there, Way::Back, wire).unwrap();
                translate(&mut sealed, Way::Back, wire).unwrap();
                prop_assert_eq!(there, sealed);
            }
        }
    }
}
