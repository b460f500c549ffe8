//! The balancer while a capture runs. Every packet takes the general way, which leaves its
//! decisions in the CPU's `Packet`.

use aya_ebpf::{bindings::xdp_md, helpers::generated::bpf_xdp_load_bytes, programs::XdpContext};
use lb_common::{hash::Flow, packet::Headers, reason::Reason};
use lb_ebpf::verifier::copy;

use crate::{
    fast,
    general::{self, Job},
    maps, tap,
};

#[inline(always)]
pub fn balance(ctx: *mut xdp_md, job: Job) -> u32 {
    // A daemon that is killed leaves this program attached, with a lease that soon ends.
    let is_kept = tap::is_on() && keep(ctx, job);
    if !is_kept {
        let action = try_fast(ctx);
        if action != NO_ACTION {
            return action;
        }
    }
    // The verifier follows the general way once if it cannot tell the two cases apart.
    job.cpu.is_tapped.set(is_kept.into());
    let action = general::balance(ctx, maps::cpu_number());
    if job.cpu.is_tapped.get() != 0 {
        send(job);
    }
    action
}

const NO_ACTION: u32 = u32::MAX;

/// Each stage has a frame of its own, because the general way needs nearly all of the stack.
#[inline(never)]
fn try_fast(ctx: *mut xdp_md) -> u32 {
    fast::balance(&XdpContext::new(ctx)).unwrap_or(NO_ACTION)
}

#[inline(never)]
fn keep(ctx: *mut xdp_md, job: Job) -> bool {
    // A packet that stops early would show what the last one left behind.
    let packet = job.packet();
    copy(&mut packet.flow, &Flow::default());
    (packet.listen.service, packet.backend, packet.ip.flags) = (0, 0, 0);
    let receiver = XdpContext::new(ctx).ingress_ifindex() as u32;
    tap::keep(receiver, general::whole_length(ctx), |to, length| {
        // SAFETY: `to` has room for `length` bytes.
        unsafe { bpf_xdp_load_bytes(ctx, 0, to.cast(), length) == 0 }
    })
}

#[inline(never)]
fn send(job: Job) {
    let packet = job.packet();
    if packet.reason == Reason::NatReply as u8 {
        packet.flow = packet.translated.reversed();
        general::find_listen(job);
    } else if packet.ip.has(Headers::LATER_FRAGMENT) {
        copy(&mut packet.flow, &packet.ip.flow);
    }
    tap::send(&packet.flow, packet.reason, packet.listen.service, packet.backend);
}
