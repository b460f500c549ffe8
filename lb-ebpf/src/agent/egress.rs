//! Watches the TCP segments that leave a VIP, and lowers the MSS that they advertise.

use aya_ebpf::programs::TcContext;
use lb_common::agent::Rule;
use lb_ebpf::{headers::tcp, verifier::copy};

use crate::{
    connections,
    maps::{self, Direction},
    packet,
};

#[inline(always)]
pub fn send(ctx: &TcContext) -> Option<()> {
    let packet = maps::scratch(Direction::Egress)?;
    let ip = &mut packet.outer;
    packet::parse_first(ctx, ip).then_some(())?;
    let segment = packet::segment(ctx, ip).filter(|tcp| tcp.has(tcp::SYN | tcp::FIN | tcp::RST))?;
    copy(&mut packet.flow, &ip.flow.reversed());
    let rule = packet.answers.rule(&packet.flow)?;
    let payload = ip.transport + segment.header_length();
    if rule.has(Rule::HANDS_OFF) {
        // The IP header of a very large buffer states no length.
        let end = if ip.start + ip.length < payload { ctx.len() } else { ip.start + ip.length };
        connections::send(ctx, &packet.flow, &segment, end.wrapping_sub(payload));
    }
    if rule.overhead != 0 && segment.has(tcp::SYN) {
        lower_mss(ctx, rule, ip.transport, payload)?;
    }
    Some(())
}

#[inline(always)]
fn lower_mss(ctx: &TcContext, rule: Rule, header: u32, payload: u32) -> Option<()> {
    const CHECKSUM: usize = 16;
    let at = find_mss(ctx, header + 20, payload)?;
    let old: u16 = ctx.load(at as usize).ok()?;
    let new = rule.lowered_mss(u16::from_be(old)).to_be();
    ctx.store(at as usize, &new, 0).ok()?;
    // At an odd offset the value straddles two of the words that the checksum adds.
    let [old, new] = [old, new].map(|word| if at & 1 == 0 { word } else { word.swap_bytes() });
    ctx.l4_csum_replace(header as usize + CHECKSUM, old.into(), new.into(), 2).ok()
}

/// The offset of the MSS option's value.
#[inline(always)]
fn find_mss(ctx: &TcContext, mut at: u32, end: u32) -> Option<u32> {
    const MAX_OPTIONS: usize = 12;
    const END: u8 = 0;
    const PADDING: u8 = 1;
    const MSS: u8 = 2;
    for _ in 0..MAX_OPTIONS {
        if at + 4 > end {
            break;
        }
        match ctx.load::<[u8; 2]>(at as usize).ok()? {
            [MSS, 4] => return Some(at + 2),
            [PADDING, _] => at += 1,
            [END, _] | [_, 0 | 1] => break,
            [_, length] => at += u32::from(length),
        }
    }
    None
}
