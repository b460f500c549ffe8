//! Packets that no service listens for. Most are the host's; some answer the balancer.

use aya_ebpf::bindings::xdp_md;
use lb_common::{
    index::Root,
    maps::PortUse,
    packet::{Headers, PuntKind},
    reason::Reason,
};
use lb_ebpf::headers::icmp;

use crate::{general::Job, hand_off, nat, punt};

/// `None` if it was handed back, and goes on to another backend.
#[inline(always)]
pub fn receive(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    if packet.ip.has(Headers::MALFORMED) {
        return Some(Reason::NotForService);
    }
    let port_use = job.control.ports[usize::from(packet.flow.destination_port())].get().0;
    if port_use & PortUse::PROBE == PortUse::probe_tag(&packet.flow.source) {
        return Some(punt::to_daemon(ctx, job, PuntKind::ProbeReply, Reason::ProbeReply));
    }
    if port_use & PortUse::HAND_BACK != 0 && hand_off::is_handed_back(job) {
        return hand_off::take_back(ctx, job);
    }
    if job.has(Root::NAT) && nat::find_reply_session(job) {
        return Some(nat::to_client(ctx, job));
    }
    if packet.is_error != 0 && packet.ip.control == icmp::too_big(packet.ip.is_ipv6()) {
        // The kernel ignores errors about packets that none of its sockets sent.
        punt::to_daemon(ctx, job, PuntKind::TunnelTooBig, Reason::NotForService);
    }
    Some(Reason::NotForService)
}
