//! Sends a packet that an agent handed back to the next backend that may hold its connection.
//!
//! The candidates are the slot's owner, the holders of its hand-off slot, then the backends
//! that report nothing. The packet itself carries how many it has passed.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use lb_common::{
    flows::{FlowEntry, state},
    hash::mix,
    index::Listen,
    maps::{Spending, UNSETTLED, short_hash},
    packet::Headers,
    reason::Reason,
    wire::{Forward, Try, protocol},
};
use lb_ebpf::frame::Frame;

use crate::{
    choose, flow_table,
    general::{self, Job},
    maps,
    schedule::COLLISIONS,
};

/// A segment that has found no holder for this long is delivered anyway, and draws a reset.
const PATIENCE_SECONDS: u32 = 6;
const FORGOTTEN_AFTER_SECONDS: u32 = 130;
const UDP_AND_GUE: u32 = 12;

#[inline(always)]
pub fn is_handed_back(job: Job) -> bool {
    let ip = &job.packet().ip;
    ip.flow.protocol == protocol::UDP.into()
        && !ip.has(Headers::FRAGMENT)
        && Try::from_port(ip.flow.ports as u16).is_handed_back()
}

/// `None` if `packet.backend` is the next to try.
#[inline(always)]
pub fn try_next(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    if !unwrap(ctx, job) || general::classify(ctx, job).is_some() || !general::find_listen(job) {
        return Some(Reason::NotForService);
    }
    if packet.flow.protocol != protocol::TCP.into() || packet.listen.forward != Forward::Gue as u8 {
        return Some(Reason::NotForService);
    }
    if !find_sender(job) {
        return Some(Reason::Stranger);
    }
    choose::find_owner(job);
    if find_candidate(job) {
        packet.tunnel_port = Try::retry(packet.tries).port();
        learn(job);
        return None;
    }
    // A report that names the holder may still be on its way.
    if !has_missed_for_long(ctx, job) {
        return Some(Reason::NoHolder);
    }
    (packet.backend, packet.tunnel_port) = (packet.sender, Try::last().port());
    packet.tries |= 1;
    None
}

/// Makes the inner packet `packet.ip`, and keeps the outer flow in `packet.translated`.
#[inline(never)]
fn unwrap(ctx: *mut xdp_md, job: Job) -> bool {
    let packet = job.packet();
    let outer_end = packet.ip.start + packet.ip.length;
    lb_ebpf::verifier::copy(&mut packet.translated, &packet.ip.flow);
    packet.tries = Try::from_port(packet.ip.flow.ports as u16).number();
    let Some(gue) = Frame::xdp(&XdpContext::new(ctx)).window::<4>(packet.ip.transport + 8) else {
        return false;
    };
    let is_ipv6 = gue.get::<u32>(0) == u32::from(protocol::IPV6) << 8;
    // An echo would be answered, not classified, so only what agents hand back goes on.
    (is_ipv6 || gue.get::<u32>(0) == u32::from(protocol::IPV4) << 8)
        && general::read_ip(ctx, packet.ip.transport + UDP_AND_GUE, is_ipv6, &mut packet.ip)
        && !packet.ip.has(Headers::MALFORMED | Headers::FRAGMENT)
        && packet.ip.start + packet.ip.length <= outer_end
        && (packet.ip.flow.protocol == protocol::TCP.into()
            || lb_ebpf::headers::icmp::is_error(&packet.ip))
}

/// Sets `packet.sender` if the outer source is a backend of the listen.
#[inline(never)]
fn find_sender(job: Job) -> bool {
    job.any_pool(|pool| is_sender_in(job, pool))
}

#[inline(never)]
fn is_sender_in(job: Job, pool: u16) -> bool {
    let packet = job.packet();
    let pairs = maps::pool(job.control, pool).senders.get();
    let first = maps::first_pair_from(pairs, short_hash(&packet.translated.source).into());
    for step in 0..COLLISIONS {
        let Some((_, backend)) = maps::pair(pairs, first + step) else { break };
        let (road, outer) = (maps::road(job.control, backend), &packet.translated);
        if u16::from(road.ipv6) == outer.ipv6 && general::is_same(&road.destination, &outer.source)
        {
            packet.sender = backend;
            return true;
        }
    }
    false
}

/// Moves `packet.tries` past the next candidate, and makes that `packet.backend`.
#[inline(never)]
fn find_candidate(job: Job) -> bool {
    let packet = job.packet();
    if packet.tries == 0 {
        packet.tries = 1;
        if packet.owner != 0 && packet.owner != packet.sender {
            return true;
        }
    }
    // `packet.position` counts the candidates of earlier lists that are still to skip.
    packet.position = u32::from(packet.tries) - 1;
    let is_found = job.any_pool(|pool| next_holder(job, pool))
        || job.any_pool(|pool| next_unreported(job, pool));
    is_found && packet.tries <= Try::MAX
}

#[inline(never)]
fn next_holder(job: Job, pool: u16) -> bool {
    let pairs = maps::pool(job.control, pool).holders.get();
    let slot = job.packet().hash >> 16;
    let first = maps::first_pair_from(pairs, slot);
    let count = maps::first_pair_from(pairs, slot + 1) - first;
    next_in(job, pairs.start() + first * 2 + 1, count, 2)
}

#[inline(never)]
fn next_unreported(job: Job, pool: u16) -> bool {
    let list = maps::pool(job.control, pool).unreported.get();
    next_in(job, list.start(), list.len(), 1)
}

/// Takes the next of `count` backends, passing over the two that were tried already.
#[inline(always)]
fn next_in(job: Job, first_cell: u32, count: u32, stride: u32) -> bool {
    let packet = job.packet();
    for _ in 0..3 {
        if packet.position >= count {
            break;
        }
        packet.backend = maps::read_cell(first_cell + packet.position * stride);
        packet.position += 1;
        packet.tries += 1;
        if packet.backend != packet.sender && packet.backend != packet.owner {
            return true;
        }
    }
    packet.position = packet.position.saturating_sub(count);
    false
}

/// Points the flow's entry at the candidate, so that the search ends with it right.
#[inline(never)]
fn learn(job: Job) {
    let packet = job.packet();
    if !packet.listen.has(Listen::FLOW_TABLE) || packet.is_error != 0 || !job.may_write() {
        return;
    }
    let old = FlowEntry(flow_table::find(job, &packet.flow, packet.hash));
    if old.0 == 0 && !maps::spend(job.cpu, Spending::Adopt, packet.jiffy) {
        return;
    }
    let state = if old.0 == 0 { state::TCP_ADOPTED } else { old.state() };
    let expiry = packet.now + flow_table::lifetime(state);
    if flow_table::store(job, FlowEntry::new(packet.hash, packet.backend, state, expiry).0) {
        maps::set_cell_bits(packet.cell, UNSETTLED);
    }
}

/// Misses are kept by segment, so a connection that has moved on starts afresh.
#[inline(never)]
fn has_missed_for_long(ctx: *mut xdp_md, job: Job) -> bool {
    let packet = job.packet();
    let Some(tcp) = Frame::xdp(&XdpContext::new(ctx)).window::<12>(packet.ip.transport) else {
        return false;
    };
    if packet.is_error != 0 {
        return false;
    }
    let hash = mix(mix(packet.flow.keyed_hash(maps::constants().secret) ^ tcp.get::<u64>(4)));
    let cell = &job.control.misses[usize::from(hash as u16)];
    let miss = cell.get();
    let age = packet.now.wrapping_sub(miss as u32);
    if miss >> 32 != hash >> 32 || age > FORGOTTEN_AFTER_SECONDS {
        cell.set(hash >> 32 << 32 | u64::from(packet.now));
        return false;
    }
    age >= PATIENCE_SECONDS
}
