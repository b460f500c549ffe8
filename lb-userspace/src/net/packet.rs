//! Finds the parts of the packets that reach the daemon.

use std::net::IpAddr;

use etherparse::{EtherType, Ethernet2Header, LaxIpSlice, icmpv4, icmpv6};
use lb_common::wire::protocol::{ICMP, ICMPV6};

pub const ICMP_HEADER: usize = 8;
const VLAN_TAG: usize = 4;

/// What the IP headers of a packet say. The packet may be cut short, as in an ICMP error.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// Where the transport header starts.
    pub transport: usize,
    /// Where the packet ends, and any padding starts.
    pub end: usize,
    pub is_fragment: bool,
}

/// Parts a frame into its Ethernet header, with any VLAN tag, and its IP packet.
pub fn split_frame(frame: &[u8]) -> Option<(&[u8], &[u8])> {
    let (ethernet, _) = Ethernet2Header::from_slice(frame).ok()?;
    let tag = if ethernet.ether_type == EtherType::VLAN_TAGGED_FRAME { VLAN_TAG } else { 0 };
    frame.split_at_checked(Ethernet2Header::LEN + tag)
}

pub fn read_u16(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub fn write_u16(bytes: &mut [u8], offset: usize, value: u16) -> Option<()> {
    *bytes.get_mut(offset..)?.first_chunk_mut()? = value.to_be_bytes();
    Some(())
}

impl Layout {
    pub fn of(packet: &[u8]) -> Option<Self> {
        let (ip, None) = LaxIpSlice::from_slice(packet).ok()? else { return None };
        let payload = ip.payload();
        let transport = match &ip {
            LaxIpSlice::Ipv4(ip) => {
                ip.header().slice().len() + ip.extensions().auth.map_or(0, |it| it.slice().len())
            }
            LaxIpSlice::Ipv6(ip) => ip.header().slice().len() + ip.extensions().slice().len(),
        };
        Some(Self {
            source: ip.source_addr(),
            destination: ip.destination_addr(),
            protocol: payload.ip_number.0,
            transport,
            end: transport + payload.payload.len(),
            is_fragment: payload.fragmented,
        })
    }

    /// Where the quoted packet starts, if this is an ICMP error.
    pub fn quote(&self, packet: &[u8]) -> Option<usize> {
        let is_error = match (self.protocol, *packet.get(self.transport)?) {
            (ICMP, kind) => matches!(
                kind,
                icmpv4::TYPE_DEST_UNREACH
                    | icmpv4::TYPE_TIME_EXCEEDED
                    | icmpv4::TYPE_PARAMETER_PROBLEM
            ),
            (ICMPV6, kind) => kind < icmpv6::TYPE_ECHO_REQUEST,
            _ => false,
        };
        let start = self.transport + ICMP_HEADER;
        (is_error && !self.is_fragment && start < self.end).then_some(start)
    }
}
