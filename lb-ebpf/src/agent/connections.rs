//! Knows which TCP connections are this host's.
//!
//! A socket look-up finds most, but does not show what a half-open or closed socket expects,
//! and cannot see through DNAT. Both are learnt from the SYNs and FINs that the host sends.
//! Every flow here runs from client to VIP.

use aya_ebpf::{
    helpers::{bpf_ktime_get_coarse_ns, generated::bpf_jiffies64},
    programs::TcContext,
};
use lb_common::{
    agent::{Promise, Translated},
    hash::Flow,
};
use lb_ebpf::{
    headers::tcp,
    socket::{Segment, Socket},
    verifier::copy,
};

use crate::{
    maps::{PROMISES, TRANSLATED},
    packet::buffer,
    tables::is_same,
};

/// The latest segment on this CPU that an established socket took. An upload's segments come in
/// trains that all acknowledge the same, so one look-up answers for a jiffy's worth.
pub struct Train([u64; 6]);

impl Train {
    #[inline(always)]
    fn of(flow: &Flow, segment: &Segment) -> Self {
        // SAFETY: it takes no argument.
        let jiffy = unsafe { bpf_jiffies64() };
        let [a, b, c, d, e]: [u64; 5] = bytemuck::cast(*flow);
        Self([a, b, c, d, e, jiffy << 32 | u64::from(segment.acknowledgement())])
    }
}

/// Notes a segment from a client, and says whether it is this host's.
#[inline(never)]
pub fn receive(ctx: &TcContext, flow: &Flow, segment: &Segment, latest: &mut Train) -> bool {
    if tcp::opens(segment.flags()) {
        return true;
    }
    let train = Train::of(flow, segment);
    if is_same(&latest.0, &train.0) {
        return true;
    }
    let socket = Socket::find_exactly(ctx, flow, segment);
    if socket == Socket::Connected && segment.has(tcp::ACK) {
        copy(&mut latest.0, &train.0);
    }
    if matches!(socket, Socket::Connected | Socket::Cookie) || follow_client(flow, segment) {
        return true;
    }
    // SAFETY: the value is copied at once, and any bits are valid.
    let Some(promise) = unsafe { PROMISES.get(flow) }.copied() else {
        return socket.keeps(segment, None);
    };
    let fits = segment.fits(promise);
    // Only a finished handshake earns an entry, so a SYN flood fills nothing that matters.
    if fits && segment.has(tcp::ACK) && promise.is_translated != 0 {
        let connection = Translated {
            seen: now(),
            opening: promise.acknowledgement,
            closing: 0,
            client_finished: segment.has(tcp::FIN).into(),
            server_finished: 0,
            reset: segment.has(tcp::RST).into(),
            padding: [0; 5],
        };
        let _ = TRANSLATED.insert(flow, connection, 0);
    }
    socket.keeps(segment, Some(fits))
}

/// Notes a SYN, FIN or RST to a client.
#[inline(never)]
pub fn send(ctx: &TcContext, flow: &Flow, segment: &Segment, payload_length: u32) {
    let acknowledgement = segment.sequence().wrapping_add(payload_length).wrapping_add(1);
    follow_server(flow, segment, acknowledgement);
    if !segment.has(tcp::RST) {
        let is_translated = (segment.has(tcp::SYN) && is_translated(ctx, flow)).into();
        let _ = PROMISES.insert(flow, Promise { acknowledgement, is_translated }, 0);
    }
}

/// Whether an ICMP error about `flow` is this host's.
#[inline(never)]
pub fn holds(ctx: &TcContext, flow: &Flow) -> bool {
    Socket::find(ctx, flow, &Segment::default()).is_open() || TRANSLATED.get_ptr(flow).is_some()
}

/// Whether the SYN being sent comes from a socket that `flow` does not lead to.
#[inline(always)]
fn is_translated(ctx: &TcContext, flow: &Flow) -> bool {
    let buffer = buffer(ctx);
    if buffer.ingress_ifindex != 0 {
        return true;
    }
    match Socket::find(ctx, flow, &Segment::default()) {
        Socket::Absent => true,
        // SAFETY: the union has no other member. A SYN cookie is sent by no socket.
        Socket::Listener => !unsafe { buffer.__bindgen_anon_2.sk }.is_null(),
        _ => false,
    }
}

/// False if `flow` is no translated connection.
#[inline(always)]
fn follow_client(flow: &Flow, segment: &Segment) -> bool {
    let Some(connection) = translated(flow) else { return false };
    connection.seen = now();
    // Sequence numbers are not checked, so a reset counts only while it is the last word.
    connection.reset = segment.has(tcp::RST).into();
    if segment.has(tcp::FIN) {
        connection.client_finished = 1;
    }
    if connection.client_finished & connection.server_finished != 0
        && segment.acknowledgement() == connection.closing
    {
        let _ = TRANSLATED.remove(flow);
    }
    true
}

#[inline(always)]
fn follow_server(flow: &Flow, segment: &Segment, acknowledgement: u32) {
    let Some(connection) = translated(flow) else { return };
    connection.seen = now();
    if segment.has(tcp::RST) {
        connection.reset = 1;
    } else if segment.has(tcp::FIN) {
        connection.closing = acknowledgement;
        connection.server_finished = 1;
    } else if acknowledgement != connection.opening {
        // A new connection has taken the same ports.
        let _ = TRANSLATED.remove(flow);
    }
}

#[inline(always)]
fn translated(flow: &Flow) -> Option<&'static mut Translated> {
    // SAFETY: the entry's memory outlives the program's run, and any bits are valid.
    TRANSLATED.get_ptr_mut(flow).map(|connection| unsafe { &mut *connection })
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { bpf_ktime_get_coarse_ns() }
}
