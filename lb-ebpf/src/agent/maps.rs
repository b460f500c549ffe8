//! The maps that the agent's programs write.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{HashMap, LruHashMap, PerCpuArray},
};
use lb_common::{
    agent::{MAX_PROMISES, MAX_REFUSALS, MAX_TRANSLATED, Promise, Reason, Refusal, Translated},
    hash::Flow,
    packet::Headers,
    reason::REASON_CAPACITY,
};

use crate::{connections::Train, tables::Answers};

#[map]
pub static PROMISES: LruHashMap<Flow, Promise> = LruHashMap::with_max_entries(MAX_PROMISES, 0);
#[map]
pub static TRANSLATED: HashMap<Flow, Translated> =
    HashMap::with_max_entries(MAX_TRANSLATED, BPF_F_NO_PREALLOC);
#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(REASON_CAPACITY as u32, 0);
#[map]
static REFUSALS: LruHashMap<Refusal, Flow> = LruHashMap::with_max_entries(MAX_REFUSALS, 0);
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(2, 0);

/// One packet's headers. The verifier does not track a map's contents, so it checks each
/// stage once.
pub struct Scratch {
    pub outer: Headers,
    pub inner: Headers,
    /// The packet that an ICMP error quotes.
    pub quoted: Headers,
    /// From client to VIP.
    pub flow: Flow,
    /// These two are kept from one packet to the next.
    pub answers: Answers,
    pub train: Train,
}

pub enum Direction {
    Ingress,
    Egress,
}

#[inline(always)]
pub fn scratch(direction: Direction) -> Option<&'static mut Scratch> {
    // SAFETY: each program asks once, for its own entry, and runs to its end on one CPU.
    SCRATCH.get_ptr_mut(direction as u32).map(|scratch| unsafe { &mut *scratch })
}

#[inline(always)]
pub fn count(reason: Reason) {
    if let Some(counter) = COUNTERS.get_ptr_mut(reason as u32) {
        // SAFETY: the entry is this CPU's own.
        unsafe { *counter += 1 }
    }
}

/// Leaves a note for the agent's log.
#[inline(always)]
pub fn refuse(reason: Reason, packet: &Scratch) -> Reason {
    let outer = &packet.outer.flow;
    let refusal = Refusal { source: outer.source, ipv6: outer.ipv6.into(), reason: reason as u32 };
    if REFUSALS.get_ptr(refusal).is_none() {
        let _ = REFUSALS.insert(refusal, packet.flow, 0);
    }
    reason
}
