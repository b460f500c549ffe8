//! A backend on the balancer's own host gets its packets bare, so its agent cannot hand them
//! back. The balancer judges them instead, by the agent's rules and with the agent's maps.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, xdp_md},
    btf_maps::{ArrayOfMaps, HashMap, LruHashMap},
    macros::btf_map,
    programs::XdpContext,
};
use lb_common::maps::Road;
use lb_ebpf::{
    frame::Frame,
    socket::{Segment, Socket},
};

use crate::{general::Job, maps};

type Key = [u64; 5];
type Promise = [u32; 2];
type Translated = [u64; 3];

// Empty while this host has no agent.
#[btf_map]
static AGENT_PROMISES: ArrayOfMaps<LruHashMap<Key, Promise, 1>, 1> = ArrayOfMaps::new();
#[btf_map]
static AGENT_TRANSLATED: ArrayOfMaps<
    HashMap<Key, Translated, 1, { BPF_F_NO_PREALLOC as usize }>,
    1,
> = ArrayOfMaps::new();

#[inline(always)]
pub fn is_this_host(job: Job, backend: u16) -> bool {
    maps::road(job.control, backend).flags & Road::LOCAL != 0
}

/// Whether this host's agent would hand the packet back. False if there is none.
#[inline(never)]
pub fn disowns(ctx: *mut xdp_md, job: Job) -> bool {
    let packet = job.packet();
    let key: &Key = bytemuck::cast_ref(&packet.flow);
    let Some(translated) = AGENT_TRANSLATED.get(0) else { return false };
    if translated.get_ptr(key).is_some() {
        return false;
    }
    let context = XdpContext::new(ctx);
    let header = Frame::xdp(&context).window(packet.ip.transport).filter(|_| packet.is_error == 0);
    let segment = header.map(Segment::read).unwrap_or_default();
    let socket = Socket::find(&context, &packet.flow, &segment);
    if packet.is_error != 0 {
        return !socket.is_open();
    }
    // SAFETY: the value is copied at once, and any bits are valid.
    let promise = AGENT_PROMISES.get(0).and_then(|promises| unsafe { promises.get(key) }.copied());
    !socket.keeps(&segment, promise.map(|promise| segment.fits(bytemuck::cast(promise))))
}
