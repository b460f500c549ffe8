//! Shows arriving packets to a capture.

use aya_ebpf::{helpers::bpf_skb_load_bytes, programs::TcContext};
use lb_common::{agent::Reason, hash::Flow};
use lb_ebpf::verifier::copy;

use crate::{
    maps::{self, Direction},
    packet, tap,
};

/// Copies the frame before anything changes it.
#[inline(never)]
pub fn keep(ctx: &TcContext) {
    let Some(scratch) = maps::scratch(Direction::Ingress) else { return };
    // A packet that stops early would show what the last one left behind.
    copy(&mut scratch.flow, &Flow::default());
    copy(&mut scratch.outer.flow, &Flow::default());
    tap::keep(packet::buffer(ctx).ifindex, ctx.len(), |to, length| {
        // SAFETY: `to` has room for `length` bytes.
        unsafe { bpf_skb_load_bytes(ctx.skb.skb.cast(), 0, to.cast(), length) == 0 }
    });
}

#[inline(never)]
pub fn send(reason: Reason) {
    let Some(scratch) = maps::scratch(Direction::Ingress) else { return };
    if reason == Reason::NotTunnel {
        copy(&mut scratch.flow, &scratch.outer.flow);
    }
    tap::send(&scratch.flow, reason as u8, 0, 0);
}
