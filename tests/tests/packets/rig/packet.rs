//! Builds IP packets, with etherparse's headers and checksums.

use std::{
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicU16, Ordering},
};

use etherparse::{
    Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpFragOffset, IpNumber, Ipv4Header,
    Ipv6FlowLabel, Ipv6FragmentHeader, Ipv6Header, TcpHeader, UdpHeader,
};
use lb_tests::Family;

use super::{VIP, arriving, client};

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub transport: Transport,
    pub payload: Vec<u8>,
    /// DSCP and ECN.
    pub class: u8,
    pub hop_limit: u8,
    pub id: u16,
    pub flow_label: u32,
    pub dont_fragment: bool,
    /// Adds IPv4 options, or three IPv6 extension headers.
    pub has_options: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp { flags: u8, sequence: u32 },
    Udp,
    UdpWithoutChecksum,
    Icmp { kind: u8, code: u8, rest: [u8; 4] },
    Other(IpNumber),
}

/// A segment of the flow with this number, to a port of the VIP.
pub fn tcp(family: Family, flow: u16, port: u16, flags: u8) -> Packet {
    udp(family, flow, port).flags(flags)
}

pub fn udp(family: Family, flow: u16, port: u16) -> Packet {
    let from = SocketAddr::new(client(family, flow), 40_000 + flow % 1000);
    Packet::new(from, VIP.port(family, port), Transport::Udp, b"hello, backend!".to_vec())
}

pub fn ping(from: IpAddr, to: IpAddr) -> Packet {
    let kind = if to.is_ipv4() { 8 } else { 128 };
    icmp(from, to, kind, 0, [0x12, 0x34, 0, 1], b"are you there".to_vec())
}

pub fn icmp(from: IpAddr, to: IpAddr, kind: u8, code: u8, rest: [u8; 4], data: Vec<u8>) -> Packet {
    Packet::new((from, 0).into(), (to, 0).into(), Transport::Icmp { kind, code, rest }, data)
}

impl Packet {
    /// Each gets an identification of its own, so that no test meets another's fragments.
    pub fn new(from: SocketAddr, to: SocketAddr, transport: Transport, payload: Vec<u8>) -> Self {
        static NEXT_ID: AtomicU16 = AtomicU16::new(1);
        Self {
            from,
            to,
            transport,
            payload,
            class: 0,
            hop_limit: 57,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            flow_label: 0x1_2345,
            dont_fragment: true,
            has_options: false,
        }
    }

    pub fn flags(&self, flags: u8) -> Self {
        Self { transport: Transport::Tcp { flags, sequence: 0x0102_0304 }, ..self.clone() }
    }

    pub fn between(&self, from: SocketAddr, to: SocketAddr) -> Self {
        Self { from, to, ..self.clone() }
    }

    pub fn to_address(&self, address: IpAddr) -> Self {
        self.between(self.from, (address, self.to.port()).into())
    }

    pub fn reversed(&self) -> Self {
        self.between(self.to, self.from)
    }

    pub fn with_options(self) -> Self {
        Self { has_options: true, ..self }
    }

    pub fn fragmentable(self) -> Self {
        Self { dont_fragment: false, ..self }
    }

    /// Fills the payload until the IP packet has `length` bytes.
    pub fn sized(mut self, length: usize) -> Self {
        self.payload.clear();
        self.payload = (self.ip().len()..length).map(|at| (at % 251) as u8).collect();
        self
    }

    /// The answer to an echo request.
    pub fn pong(&self) -> Self {
        let Transport::Icmp { code, rest, .. } = self.transport else { panic!("no echo request") };
        let kind = if self.to.is_ipv4() { 0 } else { 129 };
        Self { transport: Transport::Icmp { kind, code, rest }, hop_limit: 64, ..self.reversed() }
    }

    /// What `router` tells this packet's sender, quoting at most `quoted` bytes.
    pub fn too_big(&self, router: IpAddr, mtu: u32, quoted: usize) -> Self {
        let (kind, code) = if self.to.is_ipv4() { (3, 4) } else { (2, 0) };
        let mut quote = self.ip();
        quote.truncate(quoted);
        icmp(router, self.from.ip(), kind, code, mtu.to_be_bytes(), quote)
    }

    /// As it arrives from the router.
    pub fn frame(&self) -> Vec<u8> {
        arriving(&self.ip())
    }

    pub fn ip(&self) -> Vec<u8> {
        let (protocol, body) = self.body();
        self.with_ip_header(protocol, &body, None)
    }

    /// IP packets that each carry `size` bytes of this one, in order.
    pub fn fragments(&self, size: usize) -> Vec<Vec<u8>> {
        let (protocol, body) = self.body();
        let fragment = |(number, piece): (usize, &[u8])| {
            let offset = IpFragOffset::try_new((number * size / 8) as u16).unwrap();
            self.with_ip_header(protocol, piece, Some((offset, (number + 1) * size < body.len())))
        };
        body.chunks(size).enumerate().map(fragment).collect()
    }

    fn body(&self) -> (IpNumber, Vec<u8>) {
        let (from, to, payload) = (self.from, self.to, &self.payload[..]);
        let (protocol, header) = match (self.transport, self.addresses()) {
            (Transport::Tcp { flags, sequence }, addresses) => {
                let mut header = TcpHeader::new(from.port(), to.port(), sequence, 4096);
                [header.fin, header.syn, header.rst, header.ack] =
                    [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0);
                header.checksum = match addresses {
                    Addresses::V4(from, to) => header.calc_checksum_ipv4_raw(from, to, payload),
                    Addresses::V6(from, to) => header.calc_checksum_ipv6_raw(from, to, payload),
                }
                .unwrap();
                (IpNumber::TCP, header.to_bytes().to_vec())
            }
            (Transport::Udp | Transport::UdpWithoutChecksum, addresses) => {
                let mut header =
                    UdpHeader::without_ipv4_checksum(from.port(), to.port(), payload.len())
                        .unwrap();
                if self.transport == Transport::Udp {
                    header.checksum = match addresses {
                        Addresses::V4(from, to) => header.calc_checksum_ipv4_raw(from, to, payload),
                        Addresses::V6(from, to) => header.calc_checksum_ipv6_raw(from, to, payload),
                    }
                    .unwrap();
                }
                (IpNumber::UDP, header.to_bytes().to_vec())
            }
            (Transport::Icmp { kind, code, rest }, Addresses::V4(..)) => {
                let kind = Icmpv4Type::Unknown { type_u8: kind, code_u8: code, bytes5to8: rest };
                (IpNumber::ICMP, Icmpv4Header::with_checksum(kind, payload).to_bytes().to_vec())
            }
            (Transport::Icmp { kind, code, rest }, Addresses::V6(from, to)) => {
                let kind = Icmpv6Type::Unknown { type_u8: kind, code_u8: code, bytes5to8: rest };
                let header = Icmpv6Header::with_checksum(kind, from, to, payload).unwrap();
                (IpNumber::IPV6_ICMP, header.to_bytes().to_vec())
            }
            (Transport::Other(protocol), _) => (protocol, Vec::new()),
        };
        (protocol, [&header, payload].concat())
    }

    fn with_ip_header(
        &self,
        protocol: IpNumber,
        body: &[u8],
        fragment: Option<(IpFragOffset, bool)>,
    ) -> Vec<u8> {
        match self.addresses() {
            Addresses::V4(from, to) => {
                const ROUTER_ALERT_AND_PADDING: [u8; 8] = [0x94, 4, 0, 0, 1, 1, 1, 0];
                let mut header = Ipv4Header::new(0, self.hop_limit, protocol, from, to).unwrap();
                if self.has_options {
                    header.options = ROUTER_ALERT_AND_PADDING.into();
                }
                header.set_payload_len(body.len()).unwrap();
                header.dscp = (self.class >> 2).try_into().unwrap();
                header.ecn = (self.class & 3).try_into().unwrap();
                header.identification = self.id;
                header.dont_fragment = self.dont_fragment && fragment.is_none();
                (header.fragment_offset, header.more_fragments) = fragment.unwrap_or_default();
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes()[..], body].concat()
            }
            Addresses::V6(source, destination) => {
                let (mut next_header, mut payload) = (protocol, body.to_vec());
                if let Some((offset, more)) = fragment {
                    let header = Ipv6FragmentHeader::new(protocol, offset, more, self.id.into());
                    payload.splice(..0, header.to_bytes());
                    next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
                }
                if self.has_options {
                    let hop_by_hop = [60, 0, 0, 0, 1, 2, 0, 0];
                    let options = [43, 1, 1, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
                    let finished_route = [next_header.0, 0, 253, 0, 0, 0, 0, 0];
                    payload.splice(..0, [&hop_by_hop[..], &options, &finished_route].concat());
                    next_header = IpNumber::IPV6_HEADER_HOP_BY_HOP;
                }
                let header = Ipv6Header {
                    traffic_class: self.class,
                    flow_label: Ipv6FlowLabel::try_new(self.flow_label).unwrap(),
                    payload_length: payload.len() as u16,
                    next_header,
                    hop_limit: self.hop_limit,
                    source,
                    destination,
                };
                [&header.to_bytes()[..], &payload].concat()
            }
        }
    }

    fn addresses(&self) -> Addresses {
        match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => Addresses::V4(from.octets(), to.octets()),
            (IpAddr::V6(from), IpAddr::V6(to)) => Addresses::V6(from.octets(), to.octets()),
            _ => panic!("a packet has one family"),
        }
    }
}

enum Addresses {
    V4([u8; 4], [u8; 4]),
    V6([u8; 16], [u8; 16]),
}
