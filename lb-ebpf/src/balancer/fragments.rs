//! Only a datagram's first fragment has ports. The others follow the way that it took.

use aya_ebpf::bindings::xdp_md;
use lb_common::{
    hash::Flow,
    index::Root,
    maps::FRAGMENT_CAPACITY,
    nat::Fragment,
    packet::{Headers, PuntKind, order},
    reason::Reason,
    shared::Shared,
    wire::Try,
};

use crate::{general::Job, icmp, maps, nat, punt};

const BACKEND_BITS: u32 = 15;

/// Notes the way of a first fragment that met `reason`.
#[inline(never)]
pub fn remember_first(job: Job, reason: Reason) {
    let packet = job.packet();
    if !job.may_write() {
        return;
    }
    let (kind, target) = match reason {
        Reason::Forwarded => {
            let service = u32::from(packet.listen.service);
            (packet.listen.forward, service << BACKEND_BITS | u32::from(packet.backend))
        }
        Reason::NatReply | Reason::Oversize => (Fragment::NAT_REPLY, packet.session),
        Reason::Ping => (Fragment::ECHO, 0),
        Reason::NotForService => (Fragment::HOST, 0),
        _ => return,
    };
    let hash = datagram_hash(job);
    entry(job, hash).set(Fragment::new(hash, packet.now, kind, target));
}

/// `None` if it goes to `packet.backend`.
#[inline(never)]
pub fn follow_first(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    // Under NAT, a fragment for the host's own address may be part of a reply.
    let (may_be_ours, may_be_hosts) = match job.vip() {
        Some(vip) => (true, vip.held != 0),
        None => (job.has(Root::NAT), true),
    };
    if !may_be_ours {
        return Some(Reason::NotForService);
    }
    if packet.ip.has(Headers::MALFORMED) {
        return Some(if may_be_hosts { Reason::NotForService } else { Reason::Malformed });
    }
    let hash = datagram_hash(job);
    let first = entry(job, hash).get();
    if !first.is_for(hash, packet.now) {
        // Nobody knows yet whose it is. The host's copy expires unless the first joins it.
        packet.pass_too = may_be_hosts.into();
        if packet.order != order::WIRE {
            return Some(Reason::EarlyFragment);
        }
        return Some(punt::to_daemon(ctx, job, PuntKind::EarlyFragment, Reason::EarlyFragment));
    }
    lb_ebpf::verifier::copy(&mut packet.flow, &packet.ip.flow);
    match first.kind() {
        Fragment::HOST => Some(Reason::NotForService),
        Fragment::ECHO => Some(icmp::reflect(ctx, job)),
        Fragment::NAT_REPLY => {
            packet.session = first.target();
            Some(nat::to_client(ctx, job))
        }
        forward => {
            packet.listen.forward = forward;
            packet.listen.service = (first.target() >> BACKEND_BITS) as u16;
            packet.backend = (first.target() & ((1 << BACKEND_BITS) - 1)) as u16;
            packet.tunnel_port = Try::first(hash as u32).port();
            None
        }
    }
}

#[inline(never)]
fn datagram_hash(job: Job) -> u64 {
    let ip = &job.packet().ip;
    Flow { ports: ip.fragment_id, protocol: 0, ..ip.flow }.keyed_hash(maps::constants().secret)
}

#[inline(always)]
fn entry(job: Job<'_>, hash: u64) -> &Shared<Fragment> {
    &job.control.fragments[(hash >> 26) as usize % FRAGMENT_CAPACITY]
}
