//! Finds, records and refreshes entries of the flow table.

use lb_common::{
    flows::{BUCKET_ENTRIES, Bucket, FlowEntry, UNCONFIRMED_SECONDS, state},
    hash::{Flow, slot},
    index::Listen,
    maps::{BACKEND_CAPACITY, Backend, Control, Counted, Cpu, PENDING_CAPACITY, Spending},
    packet::Headers,
    shared::Shared,
    wire::protocol,
};
use lb_ebpf::headers::tcp;
use lb_ebpf::verifier::forget;

use crate::{general::Job, maps};

/// As `packet.position`: the bucket is full of live, confirmed flows.
pub const NOWHERE: u32 = u32::MAX;

/// Whether a packet in a settled slot should visit the table all the same. Its entry
/// could only confirm the owner, so past a budget the cache miss is skipped.
/// A SYN that is turned away counts towards a flood.
#[inline(always)]
pub fn wants(cpu: &Cpu, tcp_flags: u8, hash: u32) -> bool {
    if tcp_flags & (tcp::SYN | tcp::FIN | tcp::RST) == 0 {
        pending(cpu, hash).get() == hash || !is_exhausted(cpu, Spending::Refresh)
    } else if tcp::opens(tcp_flags) {
        !refuses_syn(cpu)
    } else {
        !is_exhausted(cpu, Spending::Close)
    }
}

#[inline(always)]
fn refuses_syn(cpu: &Cpu) -> bool {
    let is_refused = is_exhausted(cpu, Spending::Open);
    if is_refused {
        let refused = &cpu.budgets[Spending::Open as usize].refused;
        refused.set(refused.get() + 1);
    }
    is_refused
}

#[inline(always)]
fn is_exhausted(cpu: &Cpu, spending: Spending) -> bool {
    maps::jiffies() as u32 == cpu.budgets[spending as usize].exhausted_in.get()
}

/// The fast path's look at the table: the flow's backend, or zero if it has no entry and
/// gets none. `None` if an entry must be written, or there is more to decide.
#[inline(always)]
pub fn glance(
    control: &Control,
    cpu: &Cpu,
    listen: &Listen,
    ip: &Headers,
    hash: u32,
) -> Option<u16> {
    if ip.control & (tcp::SYN | tcp::FIN | tcp::RST) != 0 {
        let is_flood = tcp::opens(ip.control) && refuses_syn(cpu);
        return (is_flood && scan(bucket(&ip.flow)?.1, hash).is_none()).then_some(0);
    }
    if pending(cpu, hash).get() == hash {
        return None;
    }
    let Some((_, entry)) = scan(bucket(&ip.flow)?.1, hash) else {
        return (is_exhausted(cpu, Spending::Adopt) && is_exhausted(cpu, Spending::Refresh))
            .then_some(0);
    };
    let (state, keeps) = match ip.flow.protocol as u8 {
        protocol::TCP => (state::TCP_OPEN, Backend::KEEPS_TCP),
        _ => (state::UDP_OPEN, Backend::KEEPS_UDP),
    };
    let backend = maps::backend(control, entry.backend());
    // Most splits have two pools, and `general` knows the rest.
    let is_usable = backend.has(keeps)
        && (backend.pool() == listen.pools[0] || backend.pool() == listen.pools[1]);
    let jiffies = maps::jiffies();
    let is_current =
        entry.state() == state && entry.seconds_left(maps::seconds(jiffies))? >= lifetime(state);
    if !is_usable || !is_current {
        return None;
    }
    maps::spend(cpu, Spending::Refresh, jiffies as u32);
    Some(entry.backend())
}

/// Charges a visit by any packet but a SYN to what [`wants`] consulted.
/// False if a settled slot would have been spared the visit.
#[inline(always)]
pub fn note_visit(job: Job) -> bool {
    let packet = job.packet();
    if packet.ip.control & (tcp::SYN | tcp::FIN | tcp::RST) != 0 {
        maps::spend(job.cpu, Spending::Close, packet.jiffy)
    } else if pending(job.cpu, packet.hash).get() == packet.hash {
        pending(job.cpu, packet.hash).set(0);
        true
    } else {
        maps::spend(job.cpu, Spending::Refresh, packet.jiffy)
    }
}

/// The entry of `flow`, or zero. Sets `packet.position` to its place, or to the best one for it.
#[inline(never)]
pub fn find(job: Job, flow: &Flow, hash: u32) -> u64 {
    let packet = job.packet();
    packet.position = NOWHERE;
    let Some((first, bucket)) = bucket(flow) else { return 0 };
    if let Some((offset, entry)) = scan(bucket, hash) {
        packet.position = first + offset;
        return entry.0;
    }
    // The first free place, else the provisional entry that is closest to expiry.
    packet.best = u32::MAX;
    for (offset, cell) in bucket.iter().enumerate() {
        forget();
        let entry = FlowEntry(cell.get());
        let Some(left) = entry.seconds_left(packet.now) else {
            packet.position = first + offset as u32;
            break;
        };
        if entry.is_provisional() && left < packet.best {
            (packet.position, packet.best) = (first + offset as u32, left);
        }
    }
    0
}

/// Writes `entry` at `packet.position`, unless another CPU has put a confirmed flow there.
#[inline(always)]
pub fn store(job: Job, entry: u64) -> bool {
    forget();
    let packet = job.packet();
    let Some(cell) = cell_at(packet.position) else { return false };
    let old = FlowEntry(cell.get());
    let is_own = old.hash() == FlowEntry(entry).hash();
    let is_free = is_own || old.is_provisional() || old.seconds_left(packet.now).is_none();
    old.0 == entry || is_free && cell.replace(old.0, entry)
}

/// Records the packet's flow with `packet.backend`, as provisional.
#[inline(always)]
pub fn record(job: Job, state: u8) -> bool {
    forget();
    let packet = job.packet();
    let expiry = packet.now + lifetime(state);
    if !store(job, FlowEntry::new(packet.hash, packet.backend, state, expiry).0) {
        return false;
    }
    pending(job.cpu, packet.hash).set(packet.hash);
    add_connections(job, 1);
    if state == state::TCP_OPENING
        && let Some(counter) = maps::counter(job.cpu, Counted::Backend, packet.backend)
    {
        counter.opened.add(1);
    }
    true
}

/// Moves `packet.entry` on by this packet. False if that changed nothing.
#[inline(never)]
pub fn refresh(job: Job, was_due: bool) -> bool {
    let packet = job.packet();
    let old = FlowEntry(packet.entry);
    let flags = packet.ip.control;
    let state = if packet.flow.protocol != protocol::TCP.into() {
        state::UDP_OPEN
    } else if flags & (tcp::FIN | tcp::RST) != 0 || old.state() == state::TCP_CLOSING {
        state::TCP_CLOSING
    } else if flags & tcp::SYN != 0 {
        old.state()
    } else {
        state::TCP_OPEN
    };
    let expiry = packet.now + lifetime(state) + slack(&packet.listen, state);
    let new = FlowEntry::new(old.hash(), old.backend(), state, expiry);
    if new == old || !cell_at(packet.position).is_some_and(|cell| cell.replace(old.0, new.0)) {
        return false;
    }
    if state == state::TCP_CLOSING && old.state() != state::TCP_CLOSING {
        add_connections(job, -1);
    }
    // Passive health compares backends, so unsettled slots must not count more often.
    if was_due
        && (old.state(), state) == (state::TCP_OPENING, state::TCP_OPEN)
        && let Some(counter) = maps::counter(job.cpu, Counted::Backend, packet.backend)
    {
        counter.confirmed.add(1);
    }
    true
}

/// How much longer than it must an entry is made to last, so that few packets write it.
#[inline(always)]
pub fn slack(listen: &Listen, state: u8) -> u32 {
    let affinity = u32::from(listen.affinity_seconds.wrapping_sub(1));
    if state & 1 == 0 { lifetime(state).min(affinity) / 16 } else { 0 }
}

#[inline(always)]
pub fn lifetime(state: u8) -> u32 {
    match state {
        state::TCP_OPEN => maps::constants().tcp_seconds,
        state::UDP_OPEN | state::UDP_OPENING => maps::constants().udp_seconds,
        _ => UNCONFIRMED_SECONDS,
    }
}

/// A change lost to a race is put right by the next sweep.
#[inline(always)]
fn add_connections(job: Job, change: i64) {
    let backend = job.packet().backend;
    if maps::backend(job.control, backend).has(Backend::COUNTED) {
        let connections = &job.control.connections[usize::from(backend) % BACKEND_CAPACITY];
        let old = connections.get();
        connections.replace(old, old.saturating_add_signed(change));
    }
}

/// The flow's bucket, and the position of its first entry.
#[inline(always)]
pub fn bucket(flow: &Flow) -> Option<(u32, &'static Bucket)> {
    let constants = maps::constants();
    let number = slot((flow.keyed_hash(constants.secret) >> 32) as u32, constants.flow_buckets);
    Some((number * BUCKET_ENTRIES as u32, maps::FLOWS.get(number)?))
}

#[inline(always)]
fn scan(bucket: &Bucket, hash: u32) -> Option<(u32, FlowEntry)> {
    for (offset, cell) in bucket.iter().enumerate() {
        let entry = FlowEntry(cell.get());
        if entry.hash() == hash {
            return (entry.0 != 0).then_some((offset as u32, entry));
        }
    }
    None
}

#[inline(always)]
fn cell_at(position: u32) -> Option<&'static Shared<u64>> {
    let bucket = maps::FLOWS.get(position / BUCKET_ENTRIES as u32)?;
    Some(&bucket[position as usize % BUCKET_ENTRIES])
}

#[inline(always)]
fn pending(cpu: &Cpu, hash: u32) -> &Shared<u32> {
    &cpu.pending[(hash >> 2) as usize % PENDING_CAPACITY]
}
