//! Reads a socket buffer, whose headers need not lie in its linear part.
//!
//! Nothing here writes directly to a packet: the kernel would then copy every cloned buffer,
//! which all of TCP's are, before the program runs.

use aya_ebpf::{bindings::__sk_buff, programs::TcContext};
use lb_common::{packet::Headers, wire::protocol};
use lb_ebpf::{
    frame::{ETHERNET, Frame, ether_type},
    headers,
    socket::Segment,
};

#[inline(always)]
pub fn buffer(ctx: &TcContext) -> &__sk_buff {
    // SAFETY: the kernel's context is valid while the program runs.
    unsafe { &*ctx.skb.skb }
}

/// Reads the outermost IP packet. False if there is none.
#[inline(always)]
pub fn parse_first(ctx: &TcContext, ip: &mut Headers) -> bool {
    let kind = buffer(ctx).protocol as u16;
    matches!(kind, ether_type::IPV4 | ether_type::IPV6)
        && parse(ctx, ETHERNET, kind == ether_type::IPV6, ip)
}

/// Reads the IP packet at `start`, making linear only as much as that takes.
#[inline(always)]
pub fn parse(ctx: &TcContext, start: u32, is_ipv6: bool, ip: &mut Headers) -> bool {
    const USUAL_HEADERS: u32 = 128;
    const LONGEST_HEADERS: u32 = 4096;
    let mut found = parse_linear(ctx, start, is_ipv6, ip);
    for reach in [USUAL_HEADERS, LONGEST_HEADERS] {
        if found && reaches_transport(ctx, ip) || Frame::tc(ctx).length() >= ctx.len() {
            break;
        }
        let _ = ctx.pull_data(ctx.len().min(start + reach));
        found = parse_linear(ctx, start, is_ipv6, ip);
    }
    found && !ip.has(Headers::MALFORMED)
}

/// The word at `offset`. Only one that lies past the linear part costs a helper call.
#[inline(always)]
pub fn word(ctx: &TcContext, offset: u32) -> Option<u32> {
    match Frame::tc(ctx).window::<4>(offset) {
        Some(word) => Some(word.get(0)),
        None => ctx.load(offset as usize).ok(),
    }
}

/// The TCP header of a parsed packet, if it has one.
#[inline(always)]
pub fn segment(ctx: &TcContext, ip: &Headers) -> Option<Segment> {
    if ip.flow.protocol != protocol::TCP.into() || !ip.has(Headers::HAS_PORTS) {
        return None;
    }
    Frame::tc(ctx).window(ip.transport).map(Segment::read)
}

#[inline(never)]
fn parse_linear(ctx: &TcContext, start: u32, is_ipv6: bool, ip: &mut Headers) -> bool {
    headers::parse(Frame::tc(ctx), start, is_ipv6, ip)
}

#[inline(always)]
fn reaches_transport(ctx: &TcContext, ip: &Headers) -> bool {
    if !ip.has(Headers::HAS_PORTS) {
        return ip.has(Headers::LATER_FRAGMENT);
    }
    ip.flow.protocol != protocol::TCP.into() || Frame::tc(ctx).window::<20>(ip.transport).is_some()
}
