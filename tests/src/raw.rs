//! IP packets that no ordinary socket would send.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, PacketBuilder,
    PacketBuilderStep,
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::Host;

/// Sends whole IP packets from a host towards one address.
pub struct RawSender {
    socket: Socket,
    to: SocketAddr,
}

impl RawSender {
    pub fn new(host: &Host, to: IpAddr) -> Self {
        let (to, whole_packets) = (SocketAddr::new(to, 0), Protocol::from(libc::IPPROTO_RAW));
        let open = || Socket::new(Domain::for_address(to), Type::RAW, Some(whole_packets));
        Self { socket: host.run(open).expect("a raw socket"), to }
    }

    pub fn send(&self, packet: &[u8]) {
        self.socket.send_to(packet, &self.to.into()).expect("a route for the packet");
    }
}

pub fn syn(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let (builder, mut packet) = (ip(from, to).tcp(from.port(), to.port(), 1, 1024), Vec::new());
    builder.syn().write(&mut packet, &[]).expect("a small packet");
    packet
}

pub fn ack(from: SocketAddr, to: SocketAddr, number: u32) -> Vec<u8> {
    let (builder, mut packet) = (ip(from, to).tcp(from.port(), to.port(), 1, 1024), Vec::new());
    builder.ack(number).write(&mut packet, &[]).expect("a small packet");
    packet
}

/// A UDP datagram, in fragments that are as big as an MTU of 1500 allows.
pub fn fragments(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<Vec<u8>> {
    const PIECE: usize = 1448;
    let mut whole = Vec::new();
    let builder = ip(from, to).udp(from.port(), to.port());
    builder.write(&mut whole, payload).expect("a datagram's worth");
    let (header, datagram) = whole.split_at(whole.len() - payload.len() - 8);
    let pieces = datagram.chunks(PIECE).zip((0..).step_by(PIECE)).map(|(data, start)| {
        let offset = IpFragOffset::try_new(start / 8).expect("an offset within a datagram");
        let more = usize::from(start) + data.len() < datagram.len();
        if let Ok((mut header, _)) = Ipv4Header::from_slice(header) {
            // The kernel fills in the length and the checksum.
            (header.identification, header.dont_fragment) = (from.port(), false);
            (header.fragment_offset, header.more_fragments) = (offset, more);
            return [&header.to_bytes()[..], data].concat();
        }
        let (mut header, _) = Ipv6Header::from_slice(header).expect("an IPv6 header");
        header.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
        header.payload_length = data.len() as u16 + 8;
        let fragment = Ipv6FragmentHeader::new(IpNumber::UDP, offset, more, from.port().into());
        [&header.to_bytes()[..], &fragment.to_bytes(), data].concat()
    });
    pieces.collect()
}

fn ip(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} differ in family"),
    }
}
