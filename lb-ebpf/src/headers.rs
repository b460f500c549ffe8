//! Reads and writes IP headers, and reads the start of TCP, UDP and ICMP.

use lb_common::{
    hash::{Address, Flow},
    packet::Headers,
    wire::protocol,
};

use crate::frame::{Frame, Window};

pub mod tcp {
    pub const FIN: u8 = 1;
    pub const SYN: u8 = 2;
    pub const RST: u8 = 4;
    pub const ACK: u8 = 16;

    #[inline(always)]
    pub fn opens(flags: u8) -> bool {
        flags & (SYN | ACK | RST) == SYN
    }
}

pub mod icmp {
    use lb_common::{packet::Headers, wire::protocol};

    #[inline(always)]
    pub const fn protocol(ipv6: bool) -> u8 {
        if ipv6 { protocol::ICMPV6 } else { protocol::ICMP }
    }

    #[inline(always)]
    pub const fn echo_request(ipv6: bool) -> u8 {
        if ipv6 { 128 } else { 8 }
    }

    #[inline(always)]
    pub const fn echo_reply(ipv6: bool) -> u8 {
        if ipv6 { 129 } else { 0 }
    }

    /// IPv6's "packet too big", or the "unreachable" of which IPv4's is one code.
    #[inline(always)]
    pub const fn too_big(ipv6: bool) -> u8 {
        if ipv6 { 2 } else { 3 }
    }

    #[inline(always)]
    pub fn is_icmp(ip: &Headers) -> bool {
        ip.flow.protocol == protocol(ip.is_ipv6()).into()
    }

    /// Unreachable, too big, time exceeded or parameter problem.
    #[inline(always)]
    pub fn is_error(ip: &Headers) -> bool {
        let error_types: u32 = if ip.is_ipv6() { 0b1_1110 } else { 1 << 3 | 1 << 11 | 1 << 12 };
        is_icmp(ip) && ip.control < 32 && error_types >> ip.control & 1 != 0
    }
}

pub const IPV4: u32 = 20;
pub const IPV6: u32 = 40;
const MAX_EXTENSION_HEADERS: usize = 8;

/// Reads the packet at `start` as far as its ports. False if it has no whole IP header.
#[inline(always)]
pub fn parse(frame: Frame, start: u32, is_ipv6: bool, ip: &mut Headers) -> bool {
    if is_ipv6 {
        let Some(header) = frame.window(start) else { return false };
        *ip = ipv6(header, start);
        skip_extension_headers(frame, ip);
    } else {
        let Some(header) = frame.window(start) else { return false };
        *ip = ipv4(header, start);
    }
    if !ip.has(Headers::LATER_FRAGMENT | Headers::MALFORMED)
        && let Some(transport) = frame.window(ip.transport)
    {
        read_ports(transport, ip);
    }
    true
}

#[inline(always)]
pub fn ipv4(header: Window<20>, start: u32) -> Headers {
    let version_and_words = header.get::<u8>(0);
    let fragment = header.get::<u16>(6);
    let mut flags = 0;
    if !(0x45..=0x4f).contains(&version_and_words) {
        flags |= Headers::MALFORMED;
    }
    if fragment & 0x1fff_u16.to_be() != 0 {
        flags |= Headers::LATER_FRAGMENT;
    } else if fragment & 0x2000_u16.to_be() != 0 {
        flags |= Headers::FIRST_FRAGMENT;
    }
    if fragment & 0x4000_u16.to_be() == 0 {
        flags |= Headers::MAY_FRAGMENT;
    }
    let protocol = header.get::<u8>(9);
    Headers {
        flow: Flow {
            source: [header.get::<u32>(12).into(), 0],
            destination: [header.get::<u32>(16).into(), 0],
            ports: 0,
            protocol: protocol.into(),
            ipv6: 0,
        },
        start,
        transport: start + u32::from(version_and_words & 15) * 4,
        length: u16::from_be(header.get(2)).into(),
        // IPv4 numbers each protocol's datagrams apart.
        fragment_id: u32::from(header.get::<u16>(4)) | u32::from(protocol) << 16,
        flags,
        traffic_class: header.get(1),
        control: 0,
        padding: 0,
    }
}

/// No options, and no fragment.
#[inline(always)]
pub fn is_plain_ipv4(header: Window<20>) -> bool {
    header.get::<u8>(0) == 0x45 && header.get::<u16>(6) & 0x3fff_u16.to_be() == 0
}

/// The fixed header alone; `flow.protocol` may name an extension header.
#[inline(always)]
pub fn ipv6(header: Window<40>, start: u32) -> Headers {
    let version_and_class = u16::from_be(header.get(0));
    Headers {
        flow: Flow {
            source: [header.get(8), header.get(16)],
            destination: [header.get(24), header.get(32)],
            ports: 0,
            protocol: header.get::<u8>(6).into(),
            ipv6: 1,
        },
        start,
        transport: start + IPV6,
        length: u32::from(u16::from_be(header.get(4))) + IPV6,
        fragment_id: 0,
        flags: if version_and_class >> 12 == 6 { 0 } else { Headers::MALFORMED },
        traffic_class: (version_and_class >> 4) as u8,
        control: 0,
        padding: 0,
    }
}

/// Checks that the TCP, UDP or ICMP header fits the stated length, and reads TCP's flags.
#[inline(always)]
pub fn check_transport(frame: Frame, ip: &mut Headers) -> bool {
    let end = ip.start + ip.length;
    if ip.flow.protocol == protocol::TCP.into() {
        let Some(tcp) = frame.window::<20>(ip.transport) else { return false };
        let length = u32::from(tcp.get::<u8>(12) >> 4) * 4;
        ip.control = tcp.get(13);
        return length >= 20 && ip.transport + length <= end;
    }
    let mut length = 8;
    if ip.flow.protocol == protocol::UDP.into() && !ip.has(Headers::FIRST_FRAGMENT) {
        let Some(udp) = frame.window::<8>(ip.transport) else { return false };
        length = u16::from_be(udp.get(4)).into();
    }
    length >= 8 && ip.transport + length <= end
}

/// The fields of an IP header that the balancer writes.
pub struct Outer<'a> {
    pub source: &'a Address,
    pub destination: &'a Address,
    pub protocol: u8,
    pub traffic_class: u8,
    pub payload_length: u32,
}

const HOP_LIMIT: u32 = 64;

impl Outer<'_> {
    /// Sets DF, and so may leave the identification zero (RFC 6864).
    #[inline(always)]
    pub fn write_ipv4(&self, header: Window<20>, address_sum: u16) {
        let first = 0x45 | u16::from(self.traffic_class) << 8;
        let length = ((self.payload_length + IPV4) as u16).to_be();
        let dont_fragment = u32::from(0x4000_u16.to_be());
        let third = HOP_LIMIT | u32::from(self.protocol) << 8;
        let sum = u32::from(first) + u32::from(length) + u32::from(address_sum);
        header.set(0, first);
        header.set(2, length);
        header.set(4, u64::from(dont_fragment << 16) | u64::from(third) << 32);
        header.set(10, !lb_common::checksum::fold32(sum + dont_fragment + third));
        header.set(12, self.source[0] as u32);
        header.set(16, self.destination[0] as u32);
    }

    #[inline(always)]
    pub fn write_ipv6(&self, header: Window<40>, flow_label: u16) {
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | u32::from(flow_label);
        header.set(0, first.to_be());
        header.set(4, (self.payload_length as u16).to_be());
        header.set(6, u16::from(self.protocol) | (HOP_LIMIT as u16) << 8);
        write_ipv6_addresses(header, self.source, self.destination);
    }
}

#[inline(always)]
pub fn write_ipv6_addresses(header: Window<40>, source: &Address, destination: &Address) {
    header.set(8, source[0]);
    header.set(16, source[1]);
    header.set(24, destination[0]);
    header.set(32, destination[1]);
}

#[inline(always)]
fn read_ports(transport: Window<8>, ip: &mut Headers) {
    ip.flags |= Headers::HAS_PORTS;
    if icmp::is_icmp(ip) {
        ip.control = transport.get(0);
        ip.flow.ports = u32::from(transport.get::<u16>(4)) * 0x1_0001;
    } else {
        ip.flow.ports = transport.get(0);
    }
}

/// A chain that is cut off or too long leaves an extension header as the protocol.
#[inline(always)]
fn skip_extension_headers(frame: Frame, ip: &mut Headers) {
    const HOP_BY_HOP: u16 = 0;
    const ROUTING: u16 = 43;
    const FRAGMENT: u16 = 44;
    const DESTINATION: u16 = 60;
    for _ in 0..MAX_EXTENSION_HEADERS {
        crate::verifier::forget();
        let kind = ip.flow.protocol;
        if !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION) {
            return;
        }
        let Some(header) = frame.window::<8>(ip.transport) else { return };
        ip.flow.protocol = header.get::<u8>(0).into();
        if kind != FRAGMENT {
            ip.transport += (u32::from(header.get::<u8>(1)) + 1) * 8;
            continue;
        }
        ip.transport += 8;
        ip.fragment_id = header.get(4);
        let offset_and_more = u16::from_be(header.get(2));
        if offset_and_more >> 3 != 0 {
            ip.flags |= Headers::LATER_FRAGMENT;
            return;
        }
        if offset_and_more & 1 != 0 {
            ip.flags |= Headers::FIRST_FRAGMENT;
        }
    }
}
