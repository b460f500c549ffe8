//! The ARP (RFC 5227) and neighbour discovery (RFC 4861) frames that claim an address or ask about one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{EtherType, Ethernet2Header, Icmpv6Type, NetSlice, PacketBuilder, SlicedPacket};

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
/// Ethernet, IPv4, the lengths of their addresses, and "request".
const ARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
/// The type of the target link-layer address option, and its length in units of 8 bytes.
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// Tells every neighbour that `vip` is at `mac`.
pub(super) fn advertisement(mac: [u8; 6], vip: IpAddr) -> Vec<u8> {
    match vip {
        IpAddr::V4(vip) => arp_request(mac, vip, vip),
        IpAddr::V6(vip) => {
            let body = [&vip.octets()[..], &TARGET_MAC_OPTION, &mac].concat();
            discovery(mac, vip, ALL_NODES, ADVERTISEMENT, OVERRIDE, &body)
        }
    }
}

/// Asks who has `vip`, from no address, so that no neighbour's cache changes.
pub(super) fn question(mac: [u8; 6], vip: IpAddr) -> Vec<u8> {
    match vip {
        IpAddr::V4(vip) => arp_request(mac, Ipv4Addr::UNSPECIFIED, vip),
        IpAddr::V6(vip) => {
            let group = Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | vip.to_bits() & 0xff_ffff);
            discovery(mac, Ipv6Addr::UNSPECIFIED, group, SOLICITATION, 0, &vip.octets())
        }
    }
}

/// Whether the sender of `frame` says that it has `vip`.
pub(super) fn claims(frame: &[u8], vip: IpAddr) -> bool {
    match (SlicedPacket::from_ethernet(frame).ok().and_then(|packet| packet.net), vip) {
        (Some(NetSlice::Arp(arp)), IpAddr::V4(vip)) => arp.sender_protocol_addr() == vip.octets(),
        (Some(NetSlice::Ipv6(ip)), IpAddr::V6(vip)) => {
            let message = ip.payload().payload;
            ip.payload().ip_number == etherparse::IpNumber::IPV6_ICMP
                && message.first() == Some(&ADVERTISEMENT)
                && message.get(8..24) == Some(&vip.octets())
        }
        _ => false,
    }
}

fn arp_request(mac: [u8; 6], sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let ethernet =
        Ethernet2Header { source: mac, destination: BROADCAST, ether_type: EtherType::ARP };
    [&ethernet.to_bytes()[..], &ARP_REQUEST, &mac, &sender.octets(), &[0; 6], &target.octets()]
        .concat()
}

fn discovery(
    mac: [u8; 6],
    source: Ipv6Addr,
    group: Ipv6Addr,
    kind: u8,
    flags: u8,
    body: &[u8],
) -> Vec<u8> {
    let [.., a, b, c, d] = group.octets();
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, [0x33, 0x33, a, b, c, d])
        .ipv6(source.octets(), group.octets(), 255)
        .icmpv6(Icmpv6Type::Unknown { type_u8: kind, code_u8: 0, bytes5to8: [flags, 0, 0, 0] })
        .write(&mut frame, body)
        .expect("a short message fits a packet");
    frame
}
