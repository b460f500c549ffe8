//! Recognises a tunnel, and takes it off or turns it round.

use aya_ebpf::{
    bindings::{
        BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_RECOMPUTE_CSUM, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
    },
    helpers::bpf_redirect,
    programs::TcContext,
};
use lb_common::{
    agent::Reason,
    checksum,
    packet::Headers,
    wire::{FOU_IPV4_PORT, FOU_IPV6_PORT, GUE_PORT, Try, protocol},
};
use lb_ebpf::{
    frame::{ETHERNET, Frame, ether_type},
    headers::{IPV4, IPV6},
};

use crate::packet::{buffer, word};

pub struct Tunnel {
    /// The offset of the inner packet.
    pub inner: u32,
    pub inner_is_ipv6: bool,
    pub is_gue: bool,
}

impl Tunnel {
    /// Only the forms that balancers send: no GRE key, GUE option or outer fragment.
    #[inline(always)]
    pub fn recognise(ctx: &TcContext, outer: &Headers) -> Option<Self> {
        const GUE_IPV4: u32 = u32::from_ne_bytes([0, protocol::IPV4, 0, 0]);
        const GUE_IPV6: u32 = u32::from_ne_bytes([0, protocol::IPV6, 0, 0]);
        const GRE_IPV4: u32 = (ether_type::IPV4 as u32) << 16;
        const GRE_IPV6: u32 = (ether_type::IPV6 as u32) << 16;
        if outer.has(Headers::FRAGMENT) || !outer.is_ipv6() && outer.transport != ETHERNET + IPV4 {
            return None;
        }
        let (length, inner_is_ipv6) = match outer.flow.protocol as u8 {
            protocol::IPV4 => (0, false),
            protocol::IPV6 => (0, true),
            protocol::GRE => match word(ctx, outer.transport)? {
                GRE_IPV4 => (4, false),
                GRE_IPV6 => (4, true),
                _ => return None,
            },
            protocol::UDP => match u16::from_be(outer.flow.destination_port()) {
                FOU_IPV4_PORT => (8, false),
                FOU_IPV6_PORT => (8, true),
                GUE_PORT => match word(ctx, outer.transport + 8)? {
                    GUE_IPV4 => (12, false),
                    GUE_IPV6 => (12, true),
                    _ => return None,
                },
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { inner: outer.transport + length, inner_is_ipv6, is_gue: length == 12 })
    }

    /// Only GUE takes part in hand-off.
    #[inline(always)]
    pub fn attempt(&self, outer: &Headers) -> Try {
        if self.is_gue { Try::from_port(outer.flow.ports as u16) } else { Try::last() }
    }
}

/// The checks of the outer header that the kernel has yet to make, and now never will.
#[inline(always)]
pub fn is_sound(ctx: &TcContext, outer: &Headers, inner: &Headers) -> bool {
    let end = ETHERNET + outer.length;
    if end > ctx.len() || inner.start + inner.length > end {
        return false;
    }
    outer.is_ipv6() || ipv4_header(ctx).is_some_and(|header| sum(&header) == 0xffff)
}

/// Leaves the inner packet behind the Ethernet header.
#[inline(never)]
pub fn unwrap(ctx: &TcContext, outer: &Headers, inner: &Headers) -> Result<(), Reason> {
    carry_congestion_inward(ctx, outer, inner)?;
    let mut excess = (inner.start - ETHERNET) as i32;
    if outer.is_ipv6() != inner.is_ipv6() {
        // Before Linux 6.3 only this call changes a buffer's family. It also resizes the
        // outer header, as if to translate it.
        let kind = ether_type::of(inner.is_ipv6());
        ctx.change_proto(kind, 0).or(Err(Reason::NoMemory))?;
        ctx.store(12, &kind, 0).or(Err(Reason::NoMemory))?;
        let difference = (IPV6 - IPV4) as i32;
        excess += if inner.is_ipv6() { difference } else { -difference };
    }
    // Merged segments keep their size. The kernel forgets any checksum that the card verified,
    // as it must: that may have been the outer one.
    ctx.adjust_room(-excess, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO.into())
        .or(Err(Reason::NoMemory))
}

/// Readdresses a GUE packet to its sender, by the way that it came.
#[inline(never)]
pub fn hand_back(ctx: &TcContext, outer: &Headers, attempt: Try) -> Result<(), Reason> {
    const HOP_LIMIT: u8 = 64;
    let [a, b, c, d, e, f]: [u16; 6] = ctx.load(0).or(Err(Reason::Malformed))?;
    ctx.store(0, &[d, e, f, a, b, c], 0).or(Err(Reason::NoMemory))?;
    if outer.is_ipv6() {
        store(ctx, ETHERNET + 6, &[ctx.load(20).or(Err(Reason::Malformed))?, HOP_LIMIT])?;
        store(ctx, ETHERNET + 8, &[outer.flow.destination, outer.flow.source])?;
    } else {
        let mut header = ipv4_header(ctx).ok_or(Reason::Malformed)?;
        header.swap(3, 4);
        header[2] = u32::from_ne_bytes([HOP_LIMIT, protocol::UDP, 0, 0]);
        header[2] |= u32::from(!sum(&header)) << 16;
        store(ctx, ETHERNET, &header)?;
    }
    store(ctx, outer.transport, &attempt.handed_back().port())?;
    store(ctx, outer.transport + 6, &0_u16)?;
    // SAFETY: it takes no pointer.
    unsafe { bpf_redirect(buffer(ctx).ifindex, 0) };
    Ok(())
}

/// RFC 6040, section 4.2.
#[inline(always)]
fn carry_congestion_inward(
    ctx: &TcContext,
    outer: &Headers,
    inner: &Headers,
) -> Result<(), Reason> {
    const NOT_CAPABLE: u8 = 0;
    const CAPABLE_1: u8 = 1;
    const CAPABLE_0: u8 = 2;
    const CONGESTED: u8 = 3;
    let (outside, inside) = (outer.traffic_class & 3, inner.traffic_class & 3);
    match (outside, inside) {
        (CONGESTED, NOT_CAPABLE) => return Err(Reason::Congested),
        (CONGESTED, CAPABLE_0 | CAPABLE_1) | (CAPABLE_1, CAPABLE_0) => {}
        _ => return Ok(()),
    }
    let old: u16 = ctx.load(inner.start as usize).or(Err(Reason::Malformed))?;
    let change = u16::from(outside ^ inside);
    if inner.is_ipv6() {
        return store(ctx, inner.start, &(old ^ (change << 4).to_be()));
    }
    let new = old ^ change.to_be();
    ctx.store(inner.start as usize, &new, 0).or(Err(Reason::NoMemory))?;
    ctx.l3_csum_replace(inner.start as usize + 10, old.into(), new.into(), 2)
        .or(Err(Reason::NoMemory))
}

/// Keeps right the sum of the whole packet that some cards supply.
#[inline(always)]
fn store<T>(ctx: &TcContext, offset: u32, value: &T) -> Result<(), Reason> {
    ctx.store(offset as usize, value, BPF_F_RECOMPUTE_CSUM.into()).or(Err(Reason::NoMemory))
}

/// The outer one, which parsing has made linear.
#[inline(always)]
fn ipv4_header(ctx: &TcContext) -> Option<[u32; 5]> {
    let header = Frame::tc(ctx).window::<20>(ETHERNET)?;
    Some([header.get(0), header.get(4), header.get(8), header.get(12), header.get(16)])
}

#[inline(always)]
fn sum(ipv4_header: &[u32; 5]) -> u16 {
    checksum::fold(ipv4_header.iter().map(|&word| u64::from(word)).sum())
}
