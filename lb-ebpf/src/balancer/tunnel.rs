//! Writes the headers that carry a packet to its next hop.

use aya_ebpf::{
    bindings::{xdp_action::XDP_TX, xdp_md},
    helpers::{bpf_redirect, generated::bpf_xdp_adjust_head},
    programs::XdpContext,
};
use lb_common::{
    maps::{Link, Road},
    packet::Headers,
    wire::{FOU_IPV4_PORT, FOU_IPV6_PORT, Forward, GUE_PORT, protocol},
};
use lb_ebpf::{
    frame::{ETHERNET, Frame, Window, ether_type},
    headers::{self, Outer},
};

/// Replaces all that precedes `inner` by the headers of `forward`. If there is no room,
/// returns false and changes nothing. `vlan` is the road's, apart so that it can be constant.
#[inline(always)]
pub fn wrap(
    ctx: *mut xdp_md,
    inner: &Headers,
    road: &Road,
    vlan: u32,
    forward: Forward,
    source_port: u16,
) -> bool {
    let inner_protocol = if inner.is_ipv6() { protocol::IPV6 } else { protocol::IPV4 };
    let protocol = match forward {
        Forward::Gue | Forward::Fou => protocol::UDP,
        Forward::Gre => protocol::GRE,
        Forward::Ipip => inner_protocol,
        Forward::L2 | Forward::Nat => return relink(ctx, inner, &road.link, vlan),
    };
    let outer = Outer {
        source: &road.source,
        destination: &road.destination,
        protocol,
        traffic_class: inner.traffic_class,
        payload_length: inner.length + forward.overhead(false) - headers::IPV4,
    };
    let tunnel: Window<12> = if road.ipv6 != 0 {
        let room = forward.overhead(true);
        let Some(ip) = push::<52>(ctx, inner.start, room, &road.link, vlan, true) else {
            return false;
        };
        outer.write_ipv6(ip.part(0), u16::from_be(source_port));
        ip.part(40)
    } else {
        let room = forward.overhead(false);
        let Some(ip) = push::<32>(ctx, inner.start, room, &road.link, vlan, false) else {
            return false;
        };
        outer.write_ipv4(ip.part(0), road.address_sum);
        ip.part(20)
    };
    let write_udp = |port: u16| {
        tunnel.set(0, u32::from(source_port) | u32::from(port.to_be()) << 16);
        // No checksum: the inner packet has its own (RFC 6935).
        tunnel.set(4, u32::from((outer.payload_length as u16).to_be()));
    };
    match forward {
        Forward::Gue => {
            write_udp(GUE_PORT);
            tunnel.set(8, u32::from(inner_protocol) << 8);
        }
        Forward::Fou => write_udp(if inner.is_ipv6() { FOU_IPV6_PORT } else { FOU_IPV4_PORT }),
        Forward::Gre => tunnel.set(0, u32::from(ether_type::of(inner.is_ipv6())) << 16),
        Forward::Ipip | Forward::L2 | Forward::Nat => {}
    }
    true
}

/// Gives the packet a new Ethernet header and nothing else.
#[inline(always)]
pub fn relink(ctx: *mut xdp_md, ip: &Headers, link: &Link, vlan: u32) -> bool {
    push::<0>(ctx, ip.start, 0, link, vlan, ip.is_ipv6()).is_some()
}

/// Replaces the frame's first `start` bytes by an Ethernet header and `room` bytes,
/// and returns a window that begins with those.
#[inline(always)]
pub fn push<const N: usize>(
    ctx: *mut xdp_md,
    start: u32,
    room: u32,
    link: &Link,
    vlan: u32,
    ipv6: bool,
) -> Option<Window<N>> {
    let ethernet_length = if vlan == 0 { ETHERNET } else { ETHERNET + 4 };
    let delta = start as i32 - (ethernet_length + room) as i32;
    // SAFETY: `ctx` is the kernel's, and the frame is read anew below.
    if delta != 0 && unsafe { bpf_xdp_adjust_head(ctx, delta) } != 0 {
        return None;
    }
    let frame = Frame::xdp(&XdpContext::new(ctx));
    let rest = frame.window(ethernet_length)?;
    let ethernet = frame.window::<18>(0)?;
    ethernet.set(0, u64::from(link.macs[0]) | u64::from(link.macs[1]) << 32);
    ethernet.set(8, link.macs[2]);
    if vlan == 0 {
        ethernet.set(12, ether_type::of(ipv6));
    } else {
        ethernet.set(12, ether_type::VLAN);
        ethernet.set(14, (vlan as u16).to_be());
        ethernet.set(16, ether_type::of(ipv6));
    }
    Some(rest)
}

/// Sends the frame by the device `egress`; zero is the one that it came by.
#[inline(always)]
pub fn transmit(egress: u32) -> u32 {
    // SAFETY: the helper takes only numbers.
    if egress == 0 { XDP_TX } else { unsafe { bpf_redirect(egress, 0) as u32 } }
}
