//! The packets of each row, and the services that a program must have to be timed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Result;
use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TcpOptionElement, TransportSlice};
use lb_common::{
    driver::FRAME_LENGTH,
    reason::Reason,
    wire::{GUE_PORT, Try, protocol},
};
use lb_tests::{Family, VIP};

/// Shown by `--help`; [`Target`] holds the same facts.
pub const PEER_SET_UP: &str = "\
A peer must be loaded, need not be attached, and must forward these with XDP_TX, by any tunnel:
  203.0.113.10:80, TCP and UDP        to 10.1.0.1 to 10.1.0.100
  [2001:db8::10]:80, TCP              to fd00:1::1 to fd00:1::100 (the digits of 1 to 100)
  198.18.0.N:80, TCP, N = 0 to 255    to 10.2.N.1 to 10.2.N.100, with a table for each N
It must pass 203.0.113.99:80 to the host, and give forwarded frames another destination MAC than
02:00:00:00:00:fe. Give it tables of 65537 slots, room for 4 million flows on each CPU, and a
fresh start before each run. Flows are opened at 100,000 a second.";

pub const ETHERNET: usize = 14;
pub const PORT: u16 = 80;
pub const BACKENDS: u8 = 100;
pub const BALANCER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
pub const BALANCER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xfe];
pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub target: Target,
    pub packet: Packet,
    pub flows: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Vip(Family),
    /// Each VIP has a pool.
    ManyVips,
    /// The same, with more and smaller pools.
    ManyPools,
    /// Each VIP has a service, and all share a pool.
    ManyListens,
    NoVip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Syn,
    Ack,
    Udp,
    /// A backend's answer to an ACK that NAT sent it.
    NatReply,
    /// An ACK that its slot's owner has sent back.
    HandedBack,
}

impl Traffic {
    /// Whether its flows are opened before they are timed.
    pub fn is_established(self) -> bool {
        self.packet != Packet::Syn && self.target != Target::NoVip
    }

    /// Whether its packets come from the backends that its flows were given to.
    pub fn is_from_backends(self) -> bool {
        matches!(self.packet, Packet::NatReply | Packet::HandedBack)
    }

    /// The two packets that open each of its flows.
    pub fn opening(self) -> [Self; 2] {
        let is_udp = self.packet == Packet::Udp;
        let packets = if is_udp { [Packet::Udp; 2] } else { [Packet::Syn, Packet::Ack] };
        packets.map(|packet| Self { packet, ..self })
    }

    /// What Lodestone must count each of its packets as.
    pub fn reason(self) -> Reason {
        match (self.target, self.packet) {
            (Target::NoVip, _) => Reason::NotForService,
            (_, Packet::NatReply) => Reason::NatReply,
            (_, Packet::HandedBack) => Reason::HandedOn,
            _ => Reason::Forwarded,
        }
    }

    /// A frame of the first VIP, with all that differs between its flows left zero.
    pub fn template(self) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2(ROUTER_MAC, BALANCER_MAC);
        let (ip, ip_length) = match self.target.vip(0) {
            _ if self.packet == Packet::NatReply => {
                (ethernet.ipv4([0; 4], BALANCER.octets(), 64), 20)
            }
            IpAddr::V4(vip) => (ethernet.ipv4([0; 4], vip.octets(), 64), 20),
            IpAddr::V6(vip) => (ethernet.ipv6(IPV6_CLIENTS.octets(), vip.octets(), 64), 40),
        };
        let room = FRAME_LENGTH - ETHERNET - ip_length;
        let mut frame = Vec::new();
        match self.packet {
            Packet::Udp => ip.udp(0, PORT).write(&mut frame, &vec![0; room - 8]),
            Packet::Ack | Packet::NatReply | Packet::HandedBack => {
                ip.tcp(0, PORT, 1, 512).ack(1).write(&mut frame, &vec![0; room - 20])
            }
            Packet::Syn => {
                let mut options = vec![TcpOptionElement::MaximumSegmentSize(1400)];
                options.extend(vec![TcpOptionElement::Noop; room - 24]);
                let syn = ip.tcp(0, PORT, 0, 512).syn().options(&options).expect("options fit");
                syn.write(&mut frame, &[])
            }
        }
        .expect("a small frame");
        if self.packet == Packet::HandedBack {
            return wrap(&frame, Ipv4Addr::UNSPECIFIED, BALANCER, Try::first(0).handed_back());
        }
        frame
    }
}

impl Target {
    pub fn vips(self) -> u16 {
        match self {
            Self::Vip(_) | Self::NoVip => 1,
            Self::ManyVips => 256,
            Self::ManyPools => 1_000,
            Self::ManyListens => 16_000,
        }
    }

    pub fn vip(self, number: u16) -> IpAddr {
        let [high, low] = number.to_be_bytes();
        match self {
            Self::Vip(family) => VIP.of(family),
            Self::ManyVips | Self::ManyPools | Self::ManyListens => [198, 18, high, low].into(),
            Self::NoVip => [203, 0, 113, 99].into(),
        }
    }

    pub fn has_a_pool_for_each_vip(self) -> bool {
        matches!(self, Self::ManyVips | Self::ManyPools)
    }

    /// The backends of one of its VIPs.
    pub fn backends(self, vip: u16) -> impl Iterator<Item = IpAddr> {
        let [high, low] = vip.to_be_bytes();
        // A config holds at most 32,000 backends.
        let count = if self == Self::ManyPools { 30 } else { BACKENDS };
        (1..=count).map(move |number| match self {
            Self::Vip(Family::V6) => format!("fd00:1::{number}").parse().expect("an address"),
            Self::ManyVips => [10, 2, low, number].into(),
            Self::ManyPools => [10, 4 + high, low, number].into(),
            _ => [10, 1, 0, number].into(),
        })
    }
}

/// Puts a frame's IPv4 packet in GUE, as balancers and agents do.
pub fn wrap(frame: &[u8], from: Ipv4Addr, to: Ipv4Addr, attempt: Try) -> Vec<u8> {
    const UDP_CHECKSUM: usize = 40;
    let (ethernet, packet) = frame.split_at(ETHERNET);
    let mut wrapped = ethernet.to_vec();
    let outer = PacketBuilder::ipv4(from.octets(), to.octets(), 64);
    let payload = [&[0, protocol::IPV4, 0, 0], packet].concat();
    let udp = outer.udp(u16::from_be(attempt.port()), GUE_PORT);
    udp.write(&mut wrapped, &payload).expect("a small frame");
    wrapped[UDP_CHECKSUM..][..2].fill(0);
    wrapped
}

/// The source and destination of an IP packet. The ports are zero unless it is TCP or UDP.
pub fn ends(packet: &[u8]) -> Result<[SocketAddr; 2]> {
    let packet = LaxSlicedPacket::from_ip(packet)?;
    let [from, to]: [IpAddr; 2] = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            [ip.header().source_addr().into(), ip.header().destination_addr().into()]
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            [ip.header().source_addr().into(), ip.header().destination_addr().into()]
        }
        _ => anyhow::bail!("a forwarded frame holds no IP packet"),
    };
    let ports = match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) => [tcp.source_port(), tcp.destination_port()],
        Some(TransportSlice::Udp(udp)) => [udp.source_port(), udp.destination_port()],
        _ => [0; 2],
    };
    Ok([(from, ports[0]).into(), (to, ports[1]).into()])
}

/// The packet inside any tunnel of one of the driver's frames.
pub fn innermost(frame: &[u8]) -> &[u8] {
    &frame[frame.len().saturating_sub(FRAME_LENGTH - ETHERNET)..]
}

const IPV6_CLIENTS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 0);
