//! Copies frames to `lodestone capture`. A frame is copied before the program touches it, and
//! sent once its fate is known.
//!
//! The balancer and the agent each include this file, so that each gets maps of its own.

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    helpers::bpf_ktime_get_ns,
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use lb_common::{
    hash::Flow,
    maps::BACKEND_CAPACITY,
    reason::REASON_CAPACITY,
    tap::{End, MAX_SNAP, Miss, Orders, TAP_RING, Tapped, TappedHeader},
};
use lb_ebpf::verifier::{opaque, opaque_word};

/// A burst may use up this many nanoseconds' worth of the rate.
const BURST: u64 = 1_000_000_000;

#[map]
static TAP_ORDERS: Array<Orders> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static TAP_FRAMES: RingBuf = RingBuf::with_byte_size(TAP_RING, 0);
#[map]
static TAP_MISSES: PerCpuArray<u64> = PerCpuArray::with_max_entries(Miss::ALL.len() as u32, 0);
#[map]
static TAP_SCRATCH: PerCpuArray<Tapped> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn is_on() -> bool {
    TAP_ORDERS.get(0).is_some_and(|orders| orders.until.get() != 0)
}

/// Keeps the start of a frame, which `load` must copy to the given place. False if the lease
/// has run out.
#[inline(always)]
pub fn keep(receiver: u32, length: u32, load: impl FnOnce(*mut u8, u32) -> bool) -> bool {
    let (Some(orders), Some(Tapped { header, frame })) = (TAP_ORDERS.get(0), scratch()) else {
        return false;
    };
    header.copied = 0;
    // SAFETY: the helper takes nothing and cannot fail.
    let (now, until) = (unsafe { bpf_ktime_get_ns() }, orders.until.get());
    if now > until {
        orders.until.replace(until, 0);
        return false;
    }
    let copied = length.min(orders.snap_length.get());
    (header.time, header.receiver, header.length) = (now, receiver, length);
    // One less, then one more: every verifier then sees that the length is not zero.
    let last = opaque_word((copied as usize).wrapping_sub(1));
    let is_kept = last < MAX_SNAP && load(frame.as_mut_ptr(), (last + 1) as u32);
    if is_kept {
        header.copied = copied;
    }
    is_kept
}

/// Sends the frame that was kept, if there is one and it is wanted. `flow` is from client to VIP.
#[inline(always)]
pub fn send(flow: &Flow, reason: u8, service: u16, backend: u16) {
    let (Some(orders), Some(tapped)) = (TAP_ORDERS.get(0), scratch()) else { return };
    let copied = core::mem::take(&mut tapped.header.copied);
    // SAFETY: plain data, which the reader writes before it takes the lease.
    let (client, destination) =
        unsafe { (&*orders.client.as_ptr(), &*orders.destination.as_ptr()) };
    let is_wanted = copied != 0
        && orders.reasons.get() >> (usize::from(reason) % REASON_CAPACITY) & 1 != 0
        && (orders.service.get() == 0 || orders.service.get() == service.into())
        && orders.backends[opaque(backend.into()) as usize % BACKEND_CAPACITY].get() != 0
        && End::both_match(client, destination, flow);
    if !is_wanted {
        return;
    }
    let header = &mut tapped.header;
    (header.reason, header.service, header.backend) = (reason.into(), service, backend);

    let paid_until = orders.paid_until.get();
    if paid_until >= header.time + BURST {
        return count(Miss::OverRate);
    }
    let next = paid_until.max(header.time) + orders.interval.get();
    if !orders.paid_until.replace(paid_until, next) {
        // Another CPU came between. Its payment stands beside this one.
        orders.paid_until.set(next + orders.interval.get());
    }
    let copied = opaque_word(copied as usize);
    if copied > MAX_SNAP {
        return;
    }
    let used = &bytemuck::bytes_of(tapped)[..size_of::<TappedHeader>() + copied];
    if TAP_FRAMES.output::<[u8]>(used, 0).is_err() {
        count(Miss::RingFull);
    }
}

#[inline(always)]
fn scratch() -> Option<&'static mut Tapped> {
    // SAFETY: the entry is this CPU's own, and no reference outlives `keep` or `send`.
    TAP_SCRATCH.get_ptr_mut(0).map(|scratch| unsafe { &mut *scratch })
}

#[inline(always)]
fn count(miss: Miss) {
    if let Some(counter) = TAP_MISSES.get_ptr_mut(miss as u32) {
        // SAFETY: the entry is this CPU's own.
        unsafe { *counter += 1 }
    }
}
