//! Picks the backend for a flow of a service.

use lb_common::{
    flows::{FlowEntry, state},
    hash::{Flow, slot, split_hash},
    index::{LISTEN_POOLS, Listen},
    maps::{Backend, Spending, UNSETTLED},
    packet::{Headers, choice, order},
    reason::Reason,
    wire::{Forward, Try, protocol},
};
use lb_ebpf::headers::tcp;
use lb_ebpf::verifier::forget;

use crate::{flow_table, general::Job, hand_off, maps, nat, schedule};

/// Sets `packet.backend`, or ends the packet's way with a reason.
#[inline(always)]
pub fn backend(ctx: *mut aya_ebpf::bindings::xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    if packet.ip.has(Headers::MALFORMED) {
        return Some(Reason::Malformed);
    }
    find_owner(job);
    if packet.listen.forward == Forward::Nat as u8 {
        nat::prefetch(job);
    }
    if packet.listen.quic_id_length != 0 && schedule::by_quic_id(ctx, job) {
        note_quic_flow(job);
        return None;
    }
    if uses_flow_table(job)
        && !is_spared_a_visit(job)
        && !follow_entry(job)
        && packet.listen.has(Listen::FLOW_TABLE)
    {
        start_flow(job);
    }
    hand_off::check_first_choice(ctx, job);
    None
}

/// Agents cannot hand back later fragments, so those reach a holder only by what the table
/// has learnt from a first one. It does that even for a service that keeps no other state.
#[inline(always)]
pub fn uses_flow_table(job: Job) -> bool {
    let packet = job.packet();
    packet.listen.has(Listen::FLOW_TABLE)
        || packet.ip.has(Headers::FIRST_FRAGMENT) && hand_off::applies(job)
}

/// What the fast path decides in a settled slot, for packets that it left, such as tagged ones.
/// NAT has neither flag: no hand-off could save a flow whose entry had lapsed.
#[inline(always)]
fn is_spared_a_visit(job: Job) -> bool {
    forget();
    let packet = job.packet();
    packet.listen.has(Listen::READS_TABLE | Listen::READS_CACHE)
        && packet.order == order::WIRE
        && packet.is_error == 0
        && !packet.ip.has(Headers::FRAGMENT)
        && packet.is_settled != 0
        && !flow_table::wants(job.cpu, packet.ip.control, packet.hash)
}

/// Finds the flow's pool and slot, and makes the slot's owner its backend for now.
#[inline(always)]
pub fn find_owner(job: Job) {
    forget();
    let packet = job.packet();
    let listen = &packet.listen;
    packet.hash = packet.flow.hash();
    packet.tunnel_port = Try::first(packet.hash).port();
    let by_source = listen.affinity_seconds != 0;
    let hash = if by_source { packet.flow.source_only().hash() } else { packet.hash };
    let mut table = listen.table;
    packet.pool = listen.pools[0];
    if listen.has(Listen::SPLIT) {
        let part = maps::read_cell(table.start() + slot(split_hash(hash), table.len()));
        packet.pool = listen.pools[usize::from(part) % LISTEN_POOLS];
        table = maps::pool(job.control, packet.pool).table.get();
    }
    packet.slot = slot(hash, table.len());
    packet.cell = table.start() + packet.slot;
    let cell = maps::read_cell(packet.cell);
    (packet.owner, packet.is_settled) = (cell & !UNSETTLED, (cell < UNSETTLED).into());
    (packet.backend, packet.choice, packet.entry) = (packet.owner, choice::SLOT, 0);
}

/// Whether the backend belongs to one of the listen's pools and has `flag`.
#[inline(always)]
pub fn is_usable(job: Job, number: u16, flag: u8) -> bool {
    let backend = maps::backend(job.control, number);
    let first_pool = job.packet().listen.pools[0];
    backend.has(flag) && (backend.pool() == first_pool || is_in_listen(job, backend.pool()))
}

#[inline(never)]
fn is_in_listen(job: Job, pool: u16) -> bool {
    job.any_pool(|candidate| candidate == pool)
}

/// Keeps a recorded flow with its backend. False if the flow needs a new entry.
#[inline(never)]
fn follow_entry(job: Job) -> bool {
    let packet = job.packet();
    let is_tcp = packet.flow.protocol == protocol::TCP.into();
    let is_syn = is_tcp && packet.is_error == 0 && tcp::opens(packet.ip.control);
    let is_read_only = packet.is_error != 0 || !job.may_write();
    packet.may_open = u8::from(is_syn || !is_tcp);
    let was_due = !is_read_only && !is_syn && flow_table::note_visit(job);
    packet.entry = flow_table::find(job, &packet.flow, packet.hash);
    let entry = FlowEntry(packet.entry);
    if entry.0 == 0 || is_syn && entry.state() == state::TCP_CLOSING {
        return false;
    }
    let needs = match (is_syn, is_tcp) {
        (true, _) => Backend::TAKES_NEW,
        (false, true) => Backend::KEEPS_TCP,
        (false, false) => Backend::KEEPS_UDP,
    };
    if !is_usable(job, entry.backend(), needs) {
        // A backend that has fallen silent may come back, so its connections keep their entries.
        let pool = maps::backend(job.control, entry.backend()).pool();
        return needs == Backend::KEEPS_TCP && is_in_listen(job, pool);
    }
    (packet.backend, packet.choice) = (entry.backend(), choice::FLOW_TABLE);
    if is_syn && !is_read_only {
        maps::spend(job.cpu, Spending::Open, packet.jiffy);
    }
    if !is_read_only && flow_table::refresh(job, was_due) && packet.listen.affinity_seconds != 0 {
        keep_affinity(job, false);
    }
    true
}

/// Picks a backend for a flow with no usable entry, and records it. A flow that cannot
/// be recorded stays with the slot's owner, where its later packets will look too.
#[inline(never)]
fn start_flow(job: Job) {
    let packet = job.packet();
    let is_tcp = packet.flow.protocol == protocol::TCP.into();
    let is_syn = is_tcp && packet.may_open != 0;
    let is_ending = is_tcp && packet.ip.control & (tcp::FIN | tcp::RST) != 0;
    if packet.is_error != 0 || is_ending || packet.position == flow_table::NOWHERE {
        return;
    }
    let spending = if is_syn { Spending::Open } else { Spending::Adopt };
    if job.may_write() && !maps::spend(job.cpu, spending, packet.jiffy) && packet.entry == 0 {
        return;
    }
    let position = packet.position;
    if packet.listen.affinity_seconds != 0 {
        keep_affinity(job, packet.may_open != 0);
        // The client's entry may have taken the very place that was free.
        packet.entry = flow_table::find(job, &packet.flow, packet.hash);
    } else if packet.may_open != 0 {
        schedule::by_scheduler(job);
        packet.position = position;
    }
    let state = match (is_syn, is_tcp) {
        (true, _) => state::TCP_OPENING,
        (false, true) => state::TCP_ADOPTED,
        (false, false) => state::UDP_OPENING,
    };
    if job.may_write() && packet.backend != 0 && !flow_table::record(job, state) {
        (packet.backend, packet.choice) = (packet.owner, choice::SLOT);
    }
}

/// Lets a drain see a flow that goes by its QUIC ID. An entry for another backend stays,
/// because a second connection of the same socket may be in its handshake there.
#[inline(never)]
fn note_quic_flow(job: Job) {
    let packet = job.packet();
    if !packet.listen.has(Listen::FLOW_TABLE) || !job.may_write() {
        return;
    }
    packet.entry = flow_table::find(job, &packet.flow, packet.hash);
    if packet.entry == 0 {
        if maps::spend(job.cpu, Spending::Adopt, packet.jiffy) {
            flow_table::record(job, state::UDP_OPENING);
        }
    } else if FlowEntry(packet.entry).backend() == packet.backend {
        flow_table::refresh(job, false);
    }
}

/// Prolongs the client address's entry. For a new flow, also follows or makes that entry.
#[inline(never)]
fn keep_affinity(job: Job, is_new_flow: bool) {
    let packet = job.packet();
    let client = Flow { ports: packet.listen.affinity_key, ..packet.flow.source_only() };
    lb_ebpf::verifier::copy(&mut packet.translated, &client);
    let hash = packet.translated.hash();
    let entry = FlowEntry(flow_table::find(job, &packet.translated, hash));
    let is_live = entry.seconds_left(packet.now).is_some()
        && is_usable(job, entry.backend(), Backend::TAKES_NEW);
    if is_new_flow && is_live {
        (packet.backend, packet.choice) = (entry.backend(), choice::AFFINITY);
    } else if is_new_flow {
        schedule::by_scheduler(job);
    } else if !is_live || entry.backend() != packet.backend {
        return;
    }
    if job.may_write() && packet.backend != 0 {
        // Its flows prolong it only when their own entries are written.
        let seconds = u32::from(packet.listen.affinity_seconds);
        let expiry = packet.now + seconds + seconds / 16;
        flow_table::store(job, FlowEntry::new(hash, packet.backend, state::AFFINITY, expiry).0);
    }
}
