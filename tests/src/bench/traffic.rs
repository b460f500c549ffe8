//! The packets of each row, and the services that a program must have to be timed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{PacketBuilder, TcpOptionElement};
use lb_common::driver::FRAME_LENGTH;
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

pub const PORT: u16 = 80;
pub const MANY_VIPS: u16 = 256;
pub const BACKENDS: u8 = 100;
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
    ManyVips,
    NoVip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Syn,
    Ack,
    Udp,
}

impl Traffic {
    /// Whether its flows are opened before they are timed.
    pub fn is_established(self) -> bool {
        self.packet != Packet::Syn && self.target != Target::NoVip
    }

    /// The first packet of each of its flows.
    pub fn opening(self) -> Self {
        Self { packet: if self.packet == Packet::Udp { Packet::Udp } else { Packet::Syn }, ..self }
    }

    /// A frame to the first VIP, with the client's part of the address and its port left zero.
    pub fn template(self) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2(ROUTER_MAC, BALANCER_MAC);
        let (ip, ip_length) = match self.target.vip(0) {
            IpAddr::V4(vip) => (ethernet.ipv4([0; 4], vip.octets(), 64), 20),
            IpAddr::V6(vip) => (ethernet.ipv6(IPV6_CLIENTS.octets(), vip.octets(), 64), 40),
        };
        let room = FRAME_LENGTH - 14 - ip_length;
        let mut frame = Vec::new();
        match self.packet {
            Packet::Udp => ip.udp(0, PORT).write(&mut frame, &vec![0; room - 8]),
            Packet::Ack => ip.tcp(0, PORT, 1, 512).ack(1).write(&mut frame, &vec![0; room - 20]),
            Packet::Syn => {
                let mut options = vec![TcpOptionElement::MaximumSegmentSize(1400)];
                options.extend(vec![TcpOptionElement::Noop; room - 24]);
                let syn = ip.tcp(0, PORT, 0, 512).syn().options(&options).expect("options fit");
                syn.write(&mut frame, &[])
            }
        }
        .expect("a small frame");
        frame
    }
}

impl Target {
    pub fn vips(self) -> u16 {
        if self == Self::ManyVips { MANY_VIPS } else { 1 }
    }

    pub fn vip(self, number: u8) -> IpAddr {
        match self {
            Self::Vip(family) => VIP.of(family),
            Self::ManyVips => [198, 18, 0, number].into(),
            Self::NoVip => [203, 0, 113, 99].into(),
        }
    }

    /// The backends of one of its VIPs.
    pub fn backends(self, vip: u8) -> impl Iterator<Item = IpAddr> {
        (1..=BACKENDS).map(move |number| match self {
            Self::Vip(Family::V6) => format!("fd00:1::{number}").parse().expect("an address"),
            Self::ManyVips => Ipv4Addr::new(10, 2, vip, number).into(),
            _ => Ipv4Addr::new(10, 1, 0, number).into(),
        })
    }
}

const IPV6_CLIENTS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 0);
