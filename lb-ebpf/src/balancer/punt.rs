//! Copies a frame to the daemon.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, xdp_md},
    helpers::generated::bpf_xdp_load_bytes,
};
use lb_common::{
    maps::Spending,
    packet::{MAX_PUNT, PUNT_RING, Punt, PuntHeader, PuntKind},
    reason::Reason,
};

use lb_ebpf::verifier::opaque_word;

use crate::{general::Job, maps};

/// Returns `reason` if the daemon will get the frame.
#[inline(always)]
pub fn to_daemon(ctx: *mut xdp_md, job: Job, kind: PuntKind, reason: Reason) -> Reason {
    if !job.may_write() || copy(ctx, job, kind as u32) { reason } else { Reason::SlowPathFull }
}

#[inline(never)]
fn copy(ctx: *mut xdp_md, job: Job, kind: u32) -> bool {
    let packet = job.packet();
    // Half the ring is kept for probes, so that no flood makes backends look dead.
    if kind != PuntKind::ProbeReply as u32
        && (maps::PUNTS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(PUNT_RING / 2)
            || !maps::spend(job.cpu, Spending::SlowPath, packet.jiffy))
    {
        return false;
    }
    // SAFETY: this CPU's own buffer, like `Job::packet`.
    let punt: &mut Punt = unsafe { &mut *job.cpu.punt.as_ptr() };
    punt.header = PuntHeader { kind, receiver: packet.receiver, mtu: packet.mtu };
    // One less, then one more: every verifier then sees that the length is not zero.
    let last = ((packet.ip.start + packet.ip.length) as usize).wrapping_sub(1);
    let last = opaque_word(last);
    if last >= MAX_PUNT {
        return false;
    }
    let length = last + 1;
    // SAFETY: the buffer holds `length` bytes.
    if unsafe { bpf_xdp_load_bytes(ctx, 0, punt.frame.as_mut_ptr().cast(), length as u32) } != 0 {
        return false;
    }
    let Some(used) = bytemuck::bytes_of(punt).get(..size_of::<PuntHeader>() + length) else {
        return false;
    };
    maps::PUNTS.output::<[u8]>(used, 0).is_ok()
}
