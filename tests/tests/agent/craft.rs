//! Builds packets, with none of the product's code.

use std::net::{IpAddr, SocketAddr};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;

pub const FIRST_TRY: u16 = 0xd234;
pub const LAST_TRY: u16 = 0x2000;

#[derive(Clone, Copy, Debug)]
pub enum Wrap {
    /// With this source port.
    Gue(u16),
    Fou,
    Ipip,
    Gre,
}

impl Wrap {
    pub const ALL: [Self; 4] = [Self::Gue(FIRST_TRY), Self::Fou, Self::Ipip, Self::Gre];

    pub fn around(self, inner: &[u8], from: IpAddr, to: IpAddr) -> Vec<u8> {
        let inner_protocol = if is_ipv6(inner) { 41 } else { 4 };
        let udp = |source: u16, port: u16, extra: &[u8]| {
            let length = (8 + extra.len() + inner.len()) as u16;
            [&[source, port, length, 0].map(u16::to_be_bytes).concat(), extra].concat()
        };
        let (protocol, header) = match self {
            Self::Gue(source) => (UDP, udp(source, 6080, &[0, inner_protocol, 0, 0])),
            Self::Fou => (UDP, udp(FIRST_TRY, if is_ipv6(inner) { 6083 } else { 6082 }, &[])),
            Self::Ipip => (inner_protocol, Vec::new()),
            Self::Gre => (47, [[0, 0], ether_type(inner)].concat()),
        };
        ip(from, to, protocol, &[&header, inner].concat())
    }
}

/// The kernel's test run takes a frame as the host's own if it goes to the all-zero address.
pub fn frame(packet: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 9][..], &ether_type(packet), packet].concat()
}

pub fn ip(from: IpAddr, to: IpAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let length = payload.len() as u16;
    let start = if from.is_ipv6() {
        [[0x60, 0], [0, 0], length.to_be_bytes(), [protocol, 64]].concat()
    } else {
        [[0x45, 0], (length + 20).to_be_bytes(), [0, 0], [0x40, 0], [64, protocol], [0, 0]].concat()
    };
    seal([&start, &octets(from), &octets(to), payload].concat())
}

pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8, sequence: u32, ack: u32) -> Vec<u8> {
    tcp_with_options(from, to, flags, [sequence, ack], &[])
}

pub fn tcp_with_options(
    from: SocketAddr,
    to: SocketAddr,
    flags: u8,
    numbers: [u32; 2],
    options: &[u8],
) -> Vec<u8> {
    let ports = [from.port(), to.port()].map(u16::to_be_bytes).concat();
    let rest = [((20 + options.len()) << 2) as u8, flags, 0xff, 0xff, 0, 0, 0, 0];
    let header = [&ports, &numbers.map(u32::to_be_bytes).concat(), &rest[..], options].concat();
    transport(from.ip(), to.ip(), TCP, header, 16)
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let header = [from.port(), to.port(), payload.len() as u16 + 8, 0].map(u16::to_be_bytes);
    transport(from.ip(), to.ip(), UDP, [&header.concat(), payload].concat(), 6)
}

/// `kinds` are the message's types in IPv4 and IPv6.
pub fn icmp(from: IpAddr, to: IpAddr, kinds: [u8; 2], payload: &[u8]) -> Vec<u8> {
    let (protocol, kind) = if from.is_ipv6() { (58, kinds[1]) } else { (1, kinds[0]) };
    transport(from, to, protocol, [&[kind, 0, 0, 0, 0, 0, 5, 0][..], payload].concat(), 2)
}

/// Adds an IPv4 option, or an IPv6 destination options header of `words` times eight bytes.
pub fn with_options(packet: &[u8], words: u8) -> Vec<u8> {
    let (header, payload) = split(packet);
    let mut packet = header.to_vec();
    if is_ipv6(header) {
        // An experimental option, which a receiver skips.
        packet.extend([header[6], words - 1, 0x1e, words.min(31) * 8 - 4]);
        packet.resize(40 + usize::from(words) * 8, 0);
        packet[6] = 60;
    } else {
        packet.extend([1; 8]);
        packet[0] += 2;
    }
    packet.extend(payload);
    seal(packet)
}

/// Splits a packet into fragments of `size` bytes of payload.
pub fn fragments(packet: &[u8], size: usize) -> Vec<Vec<u8>> {
    let (header, payload) = split(packet);
    let piece = |(index, piece): (usize, &[u8])| {
        let (offset, more) = ((index * size) as u16, u16::from((index + 1) * size < payload.len()));
        let mut packet = header.to_vec();
        if is_ipv6(header) {
            packet.extend([[header[6], 0], (offset | more).to_be_bytes(), [0, 0], [0, 7]].concat());
            packet[6] = 44;
        } else {
            packet[6..8].copy_from_slice(&((offset / 8) | more << 13).to_be_bytes());
        }
        seal([&packet, piece].concat())
    };
    payload.chunks(size).enumerate().map(piece).collect()
}

pub fn with_class(mut packet: Vec<u8>, class: u8) -> Vec<u8> {
    if is_ipv6(&packet) {
        packet[..2].copy_from_slice(&(0x6000 | u16::from(class) << 4).to_be_bytes());
    } else {
        packet[1] = class;
    }
    seal(packet)
}

/// Sets the IP header's length and checksum.
pub fn seal(mut packet: Vec<u8>) -> Vec<u8> {
    let length = packet.len() as u16;
    if is_ipv6(&packet) {
        packet[4..6].copy_from_slice(&(length - 40).to_be_bytes());
    } else {
        packet[2..4].copy_from_slice(&length.to_be_bytes());
        packet[10..12].fill(0);
        let sum = checksum(&packet[..usize::from(packet[0] & 15) * 4]);
        packet[10..12].copy_from_slice(&sum);
    }
    packet
}

fn transport(from: IpAddr, to: IpAddr, protocol: u8, mut body: Vec<u8>, sum_at: usize) -> Vec<u8> {
    let length = (body.len() as u16).to_be_bytes();
    let pseudo = [&octets(from), &octets(to), &[0, protocol][..], &length].concat();
    let sum = checksum(&[if protocol == 1 { &[][..] } else { &pseudo }, &body].concat());
    body[sum_at..sum_at + 2].copy_from_slice(&sum);
    ip(from, to, protocol, &body)
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    etherparse::checksum::Sum16BitWords::new().add_slice(bytes).ones_complement().to_ne_bytes()
}

fn split(packet: &[u8]) -> (&[u8], &[u8]) {
    packet.split_at(if is_ipv6(packet) { 40 } else { 20 })
}

fn is_ipv6(packet: &[u8]) -> bool {
    packet[0] >> 4 == 6
}

fn ether_type(packet: &[u8]) -> [u8; 2] {
    if is_ipv6(packet) { [0x86, 0xdd] } else { [8, 0] }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
