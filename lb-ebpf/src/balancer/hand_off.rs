//! Sends a packet that an agent handed back to the next backend that may hold its connection.
//!
//! The candidates are the slot's owner, the holders of its hand-off slot, every other backend
//! that reports, those that do not, and last the holders that have stopped answering. The packet
//! itself carries how many it has passed.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use lb_common::{
    flows::{FlowEntry, state},
    hash::mix,
    index::Listen,
    maps::{Span, Spending, short_hash},
    packet::Headers,
    reason::Reason,
    wire::{Forward, Try, protocol},
};
use lb_ebpf::{frame::Frame, headers::tcp};

use crate::{
    choose, flow_table,
    general::{self, Job},
    local, maps,
    schedule::COLLISIONS,
    slots,
};

/// A segment that has found no holder for this long is delivered anyway, and draws a reset.
const PATIENCE_SECONDS: u32 = 6;
const FORGOTTEN_AFTER_SECONDS: u32 = 130;
const USUAL_HOLDERS: u32 = 3;
const UDP_AND_GUE: u32 = 12;
/// The owner, the sender, and this host in either family.
const MOST_PASSED_OVER: u64 = 4;

#[inline(always)]
pub fn applies(job: Job) -> bool {
    let packet = job.packet();
    packet.listen.has(Listen::HAND_OFF) && packet.flow.protocol == protocol::TCP.into()
}

/// Starts a search where no agent will: if the slot has no owner, or the backend is this host.
#[inline(always)]
pub fn check_first_choice(ctx: *mut xdp_md, job: Job) {
    lb_ebpf::verifier::forget();
    let packet = job.packet();
    if !applies(job) || packet.is_error == 0 && tcp::opens(packet.ip.control) {
        return;
    }
    if packet.backend == 0 || local::is_this_host(job, packet.backend) && local::disowns(ctx, job) {
        (packet.sender, packet.needs_holder) = (packet.backend, 1);
    }
}

#[inline(always)]
pub fn is_handed_back(job: Job) -> bool {
    let ip = &job.packet().ip;
    ip.flow.protocol == protocol::UDP.into()
        && !ip.has(Headers::FRAGMENT)
        && Try::from_port(ip.flow.ports as u16).is_handed_back()
}

/// Unwraps a packet that was handed back. `None` if it may go on.
#[inline(always)]
pub fn take_back(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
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
    if packet.listen.has(Listen::HAND_OFF) {
        packet.needs_holder = 1;
    } else {
        insist(job);
    }
    None
}

/// `None` if `packet.backend` is the next to try.
#[inline(always)]
pub fn try_next(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    packet.is_disowned = local::disowns(ctx, job).into();
    if find_candidate(ctx, job) {
        packet.tunnel_port = Try::retry(packet.tries).port();
        learn(job);
        return make_do_if_too_big(job);
    }
    if packet.sender == 0 {
        return Some(Reason::NoBackend);
    }
    // A report that names the holder may still be on its way.
    if !has_missed_for_long(ctx, job) {
        return Some(Reason::NoHolder);
    }
    insist(job);
    None
}

/// Has the sender deliver the packet.
#[inline(always)]
fn insist(job: Job) {
    let packet = job.packet();
    (packet.backend, packet.tunnel_port) = (packet.sender, Try::last().port());
    packet.tries |= 1;
}

/// A packet that came back shows no way to its client, so it can draw no too-big error.
#[inline(never)]
fn make_do_if_too_big(job: Job) -> Option<Reason> {
    let packet = job.packet();
    let road = maps::road(job.control, packet.backend);
    let length = packet.ip.length + Forward::Gue.overhead(road.ipv6 != 0);
    let came_back = packet.sender != 0 && !local::is_this_host(job, packet.sender);
    if road.link.mtu == 0 || length <= road.link.mtu || !came_back {
        return None;
    }
    if choose::uses_flow_table(job) {
        // Its retransmission goes straight to the candidate, and is split or answered then.
        return Some(Reason::TooBigUntold);
    }
    // The sender returns it again, and the search goes on past this candidate.
    packet.backend = packet.sender;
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
        && !packet.ip.has(Headers::MALFORMED | Headers::LATER_FRAGMENT)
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
fn find_candidate(ctx: *mut xdp_md, job: Job) -> bool {
    let packet = job.packet();
    if packet.tries == 0 {
        packet.tries = 1;
        if packet.owner != 0 && !is_ruled_out(job, packet.owner) {
            return true;
        }
    }
    // `packet.position` counts the candidates of earlier lists that are still to skip.
    packet.position = u32::from(packet.tries) - 1;
    let lists = |pool| maps::pool(job.control, pool);
    let is_found = job.any_pool(|pool| next_holder(job, lists(pool).holders.get()))
        || job.any_pool(|pool| next_reporter(ctx, job, lists(pool).reporters.get()))
        || job.any_pool(|pool| next_in(job, lists(pool).unreported.get(), 1))
        || job.any_pool(|pool| next_holder(job, lists(pool).silent.get()));
    is_found && packet.tries <= Try::MAX
}

#[inline(always)]
fn next_holder(job: Job, pairs: Span) -> bool {
    let slot = job.packet().hash >> 16;
    let first = maps::first_pair_from(pairs, slot);
    // Few backends hold one slot, so the end of their run is seldom far.
    let is_short =
        maps::pair(pairs, first + USUAL_HOLDERS).is_some_and(|(key, _)| u32::from(key) != slot);
    let length = if is_short { USUAL_HOLDERS * 2 } else { pairs.len() - first * 2 };
    let run = Span::new(pairs.start() + first * 2, length);
    next_in(job, Span::new(run.start() + 1, maps::first_pair_from(run, slot + 1)), 2)
}

/// Finds what no report can name: a connection that has just opened, a SYN cookie, anything
/// while no daemon runs. Any stray segment gets this far, so the trips come out of a budget,
/// and a flood of new segments leaves that of retransmissions alone.
#[inline(always)]
fn next_reporter(ctx: *mut xdp_md, job: Job, reporters: Span) -> bool {
    let packet = job.packet();
    if packet.position == 0 && !pay_for_canvass(ctx, job, reporters.len()) {
        packet.tries = packet.tries.wrapping_add(reporters.len() as u16);
        return false;
    }
    next_in(job, reporters, 1)
}

#[inline(never)]
fn pay_for_canvass(ctx: *mut xdp_md, job: Job, trips: u32) -> bool {
    let spend = |spending| maps::spend_many(job.cpu, spending, job.packet().jiffy, trips);
    !job.may_write()
        || spend(Spending::Canvass)
        || missed_for(ctx, job, false).is_some() && spend(Spending::CanvassAgain)
}

/// Takes the next of `list.len()` backends that lie `stride` cells apart.
#[inline(never)]
fn next_in(job: Job, list: Span, stride: u32) -> bool {
    let packet = job.packet();
    for _ in 0..=MOST_PASSED_OVER {
        lb_ebpf::verifier::forget();
        if packet.position >= list.len() {
            break;
        }
        packet.backend = maps::read_cell(list.start() + packet.position * stride);
        packet.position += 1;
        packet.tries += 1;
        if packet.backend != packet.owner && !is_ruled_out(job, packet.backend) {
            return true;
        }
    }
    packet.position = packet.position.saturating_sub(list.len());
    false
}

#[inline(always)]
fn is_ruled_out(job: Job, backend: u16) -> bool {
    let packet = job.packet();
    backend == packet.sender || packet.is_disowned != 0 && local::is_this_host(job, backend)
}

/// Points the flow's entry at the candidate, so that the search ends with it right.
#[inline(never)]
fn learn(job: Job) {
    let packet = job.packet();
    if !choose::uses_flow_table(job) || packet.is_error != 0 || !job.may_write() {
        return;
    }
    let old = FlowEntry(flow_table::find(job, &packet.flow, packet.hash));
    if old.0 == 0 && !maps::spend(job.cpu, Spending::Adopt, packet.jiffy) {
        return;
    }
    let state = if old.0 == 0 { state::TCP_ADOPTED } else { old.state() };
    let expiry = packet.now + flow_table::lifetime(state);
    if flow_table::store(job, FlowEntry::new(packet.hash, packet.backend, state, expiry).0) {
        slots::unsettle(packet.cell);
    }
}

/// The seconds since this segment first found no holder. Misses are kept by segment, so a
/// connection that has moved on starts afresh.
#[inline(always)]
fn missed_for(ctx: *mut xdp_md, job: Job, misses_now: bool) -> Option<u32> {
    let packet = job.packet();
    let tcp = Frame::xdp(&XdpContext::new(ctx)).window::<12>(packet.ip.transport)?;
    if packet.is_error != 0 {
        return None;
    }
    let hash = mix(mix(packet.flow.keyed_hash(maps::constants().secret) ^ tcp.get::<u64>(4)));
    let cell = &job.control.misses[usize::from(hash as u16)];
    let miss = cell.get();
    let age = packet.now.wrapping_sub(miss as u32);
    if miss >> 32 == hash >> 32 && age <= FORGOTTEN_AFTER_SECONDS {
        return Some(age);
    }
    if misses_now && job.may_write() {
        cell.set(hash >> 32 << 32 | u64::from(packet.now));
    }
    None
}

#[inline(never)]
fn has_missed_for_long(ctx: *mut xdp_md, job: Job) -> bool {
    missed_for(ctx, job, job.may_write()).is_some_and(|seconds| seconds >= PATIENCE_SECONDS)
}
