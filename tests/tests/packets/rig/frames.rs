//! Frames as they reach the balancer, and as it must send them.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IpNumber, LaxNetSlice, LaxSlicedPacket, TransportSlice,
};
use lodestone::{config::Forward, plan::NextHop};

use super::{BALANCER_MAC, Packet, ROUTER_MAC, Transport, next_hop};

pub const TUNNELS: [Forward; 4] = [Forward::Gue, Forward::Ipip, Forward::Fou, Forward::Gre];
pub const GUE_PORT: u16 = 6080;
/// The lowest outer source port of a first try. The bits below vary with the flow.
pub const FIRST_TRY: u16 = 0xc000;
/// How much of a packet the balancer's own errors quote.
pub const QUOTED: usize = 504;

pub fn arriving(ip: &[u8]) -> Vec<u8> {
    ethernet(ROUTER_MAC, BALANCER_MAC, ip)
}

/// Sent back to the router.
pub fn returning(ip: &[u8]) -> Vec<u8> {
    ethernet(BALANCER_MAC, ROUTER_MAC, ip)
}

pub fn tagged(frame: &[u8], tag: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat()
}

/// The IP packet `inner` on the usual way to `backend`.
pub fn wrapped(forward: Forward, backend: IpAddr, inner: &[u8]) -> Vec<u8> {
    wrapped_via(next_hop(backend), forward, backend, FIRST_TRY, inner)
}

pub fn wrapped_via(
    hop: NextHop,
    forward: Forward,
    backend: IpAddr,
    source_port: u16,
    inner: &[u8],
) -> Vec<u8> {
    let ip = match forward {
        Forward::L2 | Forward::Nat => inner.to_vec(),
        _ => tunnel(forward, (hop.source, source_port).into(), backend, inner).ip(),
    };
    let frame = ethernet(hop.source_mac, hop.destination_mac, &ip);
    hop.vlan.map_or(frame.clone(), |vlan| tagged(&frame, vlan))
}

/// The outer packet: DF set, and the inner DSCP and ECN (RFC 6040).
pub fn tunnel(forward: Forward, from: SocketAddr, to: IpAddr, inner: &[u8]) -> Packet {
    let (protocol, fou_port, class) = match ether_type(inner) {
        EtherType::IPV4 => (IpNumber::IPV4, 6082, inner[1]),
        _ => (IpNumber::IPV6, 6083, inner[0] << 4 | inner[1] >> 4),
    };
    let (transport, port, header) = match forward {
        Forward::Gue => (Transport::UdpWithoutChecksum, GUE_PORT, vec![0, protocol.0, 0, 0]),
        Forward::Fou => (Transport::UdpWithoutChecksum, fou_port, Vec::new()),
        Forward::Ipip => (Transport::Other(protocol), 0, Vec::new()),
        Forward::Gre => {
            let header = [[0, 0], ether_type(inner).0.to_be_bytes()].concat();
            (Transport::Other(IpNumber::GRE), 0, header)
        }
        Forward::L2 | Forward::Nat => panic!("{forward:?} is no tunnel"),
    };
    let packet = Packet::new(from, (to, port).into(), transport, [&header, inner].concat());
    Packet { class, hop_limit: 64, id: 0, flow_label: from.port().into(), ..packet }
}

/// The balancer's own error about `packet`, as an IP packet.
pub fn told_too_big(packet: &Packet, mtu: u32) -> Vec<u8> {
    let error = packet.too_big(packet.to.ip(), mtu, QUOTED);
    Packet { hop_limit: 64, id: 0, flow_label: 0, ..error }.ip()
}

/// The outermost source and destination. Ports are zero where there are none.
pub fn outer_addresses(frame: &[u8]) -> (SocketAddr, SocketAddr) {
    let sliced = LaxSlicedPacket::from_ethernet(frame).unwrap();
    let (from, to): (IpAddr, IpAddr) = match &sliced.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        _ => panic!("no IP packet: {frame:02x?}"),
    };
    let (from_port, to_port) = match &sliced.transport {
        Some(TransportSlice::Tcp(tcp)) => (tcp.source_port(), tcp.destination_port()),
        Some(TransportSlice::Udp(udp)) => (udp.source_port(), udp.destination_port()),
        _ => (0, 0),
    };
    ((from, from_port).into(), (to, to_port).into())
}

/// Clears the bits of a tunnel's source port and flow label that vary with the flow.
pub fn without_entropy(frame: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    let start = if frame[12..14] == [0x81, 0] { 18 } else { 14 };
    let ip = &mut frame[start..];
    let clear = |field: &mut [u8]| {
        if u16::from_be_bytes([field[0], field[1]]) >= FIRST_TRY {
            field[..2].copy_from_slice(&FIRST_TRY.to_be_bytes());
        }
    };
    let (protocol, length) = if ip[0] >> 4 == 4 { (ip[9], 20) } else { (ip[6], 40) };
    let is_udp_tunnel = IpNumber(protocol) == IpNumber::UDP
        && [GUE_PORT, 6082, 6083]
            .iter()
            .any(|port| ip.get(length + 2..length + 4) == Some(&port.to_be_bytes()));
    if is_udp_tunnel {
        clear(&mut ip[length..]);
    }
    if length == 40 && (is_udp_tunnel || matches!(protocol, 4 | 41 | 47)) {
        clear(&mut ip[2..]);
    }
    frame
}

fn ethernet(source: [u8; 6], destination: [u8; 6], ip: &[u8]) -> Vec<u8> {
    let header = Ethernet2Header { source, destination, ether_type: ether_type(ip) };
    [&header.to_bytes()[..], ip].concat()
}

fn ether_type(ip: &[u8]) -> EtherType {
    if ip[0] >> 4 == 4 { EtherType::IPV4 } else { EtherType::IPV6 }
}
