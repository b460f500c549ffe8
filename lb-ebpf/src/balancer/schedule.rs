//! The choices that do not follow from a slot: counting schedulers and QUIC server IDs.

use aya_ebpf::{bindings::xdp_md, helpers::bpf_get_prandom_u32, programs::XdpContext};
use lb_common::{
    hash::slot,
    maps::{BACKEND_CAPACITY, Backend, POOL_CAPACITY, Pool, UNSETTLED, scheduler, short_hash},
    packet::choice,
    wire::protocol,
};
use lb_ebpf::frame::Frame;

use crate::{choose, general::Job, maps};

/// Least-connections is exact up to this many backends, and samples beyond.
const COMPARED: u32 = 16;
/// How many backends of a pool may share one short hash.
pub const COLLISIONS: u32 = 6;

/// Lets the pool's scheduler pick for a new flow.
#[inline(never)]
pub fn by_scheduler(job: Job) {
    let packet = job.packet();
    let pool = maps::pool(job.control, packet.pool);
    match pool.scheduler.get() {
        scheduler::ROUND_ROBIN => {
            let turns = pool.turns.get();
            if turns.is_empty() {
                return;
            }
            let next = &job.cpu.turns[usize::from(packet.pool) % POOL_CAPACITY];
            let turn = next.get() % turns.len();
            if job.may_write() {
                next.set(turn + 1);
            }
            packet.backend = maps::read_cell(turns.start() + turn);
        }
        scheduler::RANDOM => {
            let table = pool.table.get();
            let cell = maps::read_cell(table.start() + slot(random(), table.len()));
            packet.backend = cell & !UNSETTLED;
        }
        scheduler::LEAST_CONNECTIONS => least_connections(job, pool),
        _ => return,
    }
    packet.choice = choice::SCHEDULER;
}

#[inline(never)]
fn least_connections(job: Job, pool: &Pool) {
    let (packet, members) = (job.packet(), pool.turns.get());
    let start = slot(random(), members.len());
    packet.best = u32::MAX;
    for step in 0..COMPARED {
        if step >= members.len() {
            break;
        }
        compare(job, maps::read_cell(members.start() + (start + step) % members.len()));
    }
    let favourite = pool.favourite.get();
    let backend = maps::backend(job.control, favourite);
    if backend.has(Backend::TAKES_NEW) && backend.pool() == packet.pool {
        compare(job, favourite);
    }
}

/// Takes `number` if it would be the least loaded so far with one more connection.
#[inline(never)]
fn compare(job: Job, number: u16) {
    let packet = job.packet();
    let connections = job.control.connections[usize::from(number) % BACKEND_CAPACITY].get();
    let load = maps::backend(job.control, number).load(connections);
    if load < packet.best {
        (packet.backend, packet.best) = (number, load);
    }
}

/// Routes by the plaintext server ID in a QUIC connection ID (QUIC-LB), if it names a backend.
#[inline(never)]
pub fn by_quic_id(ctx: *mut xdp_md, job: Job) -> bool {
    let packet = job.packet();
    if packet.is_error != 0 || packet.flow.protocol != protocol::UDP.into() {
        return false;
    }
    let Some(id) = server_id(ctx, job) else { return false };
    let is_found = job.any_pool(|pool| find_server(job, pool, id));
    if is_found {
        packet.choice = choice::QUIC_ID;
    }
    is_found
}

#[inline(always)]
fn server_id(ctx: *mut xdp_md, job: Job) -> Option<u64> {
    const LONG_HEADER: u8 = 0x80;
    const UNROUTABLE: u8 = 0b111;
    let packet = job.packet();
    let frame = Frame::xdp(&XdpContext::new(ctx));
    let payload = packet.ip.transport + 8;
    // The client invents the ID of its first packets, and may not move before the
    // handshake is done (RFC 9000, section 9), so long headers go by the flow.
    let header = frame.window::<10>(payload)?;
    let is_routable = payload + 10 <= packet.ip.start + packet.ip.length
        && header.get::<u8>(0) & LONG_HEADER == 0
        && header.get::<u8>(1) >> 5 != UNROUTABLE;
    let unused_bits = 64_u32.wrapping_sub(u32::from(packet.listen.quic_id_length) * 8);
    is_routable.then(|| header.get::<u64>(2) & u64::MAX.wrapping_shr(unused_bits))
}

#[inline(never)]
fn find_server(job: Job, pool: u16, id: u64) -> bool {
    let pairs = maps::pool(job.control, pool).quic.get();
    let first = maps::first_pair_from(pairs, short_hash(&[id, 0]).into());
    for step in 0..COLLISIONS {
        let Some((_, backend)) = maps::pair(pairs, first + step) else { break };
        if job.control.quic_ids[usize::from(backend) % BACKEND_CAPACITY].get() == id {
            let is_usable = choose::is_usable(job, backend, Backend::KEEPS_UDP);
            if is_usable {
                job.packet().backend = backend;
            }
            return is_usable;
        }
    }
    false
}

#[inline(always)]
fn random() -> u32 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_get_prandom_u32() }
}
