//! Full NAT: towards the backend a flow comes from the balancer's own address.
//!
//! A flow tries ports in an order given by its hash. Each port names one session, so the
//! same walk finds the flow's session again, and no second index is needed.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use lb_common::{
    checksum,
    hash::{Flow, mix, slot},
    maps::{PortUse, Road},
    nat::{Session, phase},
    packet::Headers,
    reason::Reason,
    wire::protocol,
};
use lb_ebpf::verifier::forget;
use lb_ebpf::{
    frame::Frame,
    headers::{self, tcp},
    verifier::{copy, opaque},
};

use crate::{
    flow_table,
    general::{self, Job, is_same},
    maps, tunnel,
};

const PORTS_TRIED: u32 = 32;
const NO_PORT: u32 = u32::MAX;
const UNANSWERED_SECONDS: u32 = 15;
const HALF_CLOSED_SECONDS: u32 = 120;
const CLOSED_SECONDS: u32 = 5;

/// Translates a client's packet, or ends its way with a reason.
#[inline(always)]
pub fn to_backend(ctx: *mut xdp_md, job: Job, road: &Road) -> Option<Reason> {
    forget();
    let packet = job.packet();
    if u16::from(road.ipv6) != packet.flow.ipv6 {
        return Some(Reason::NoRoad);
    }
    aim_at(job, road);
    if !packet.ip.has(Headers::LATER_FRAGMENT) && job.may_write() {
        if !find_session(job)
            && let Some(reason) = open_session(job)
        {
            return Some(reason);
        }
        note_packet(job, true);
    }
    translate(ctx, job);
    None
}

/// Reads the flow's bucket and its likeliest session side by side, so that their cache misses
/// overlap. Which session is the right one is known only from the bucket.
#[inline(always)]
pub fn prefetch(job: Job) {
    let packet = job.packet();
    aim_at(job, maps::road(job.control, packet.owner));
    take_port(job, 0);
    if let (Some(session), Some((_, bucket))) = (session_for(job), flow_table::bucket(&packet.flow))
    {
        bucket[0].get();
        session.touch();
    }
}

/// Sets `packet.session` if the packet's flow is a backend's reply.
#[inline(always)]
pub fn find_reply_session(job: Job) -> bool {
    forget();
    let packet = job.packet();
    packet.translated = packet.flow.reversed();
    session_for(job).is_some_and(|session| {
        session.touch();
        session.is_live(packet.now) && holds(&session.inside, &packet.translated)
    })
}

/// Translates a reply in `packet.session`, and sends it back the way that its client came.
#[inline(never)]
pub fn to_client(ctx: *mut xdp_md, job: Job) -> Reason {
    let packet = job.packet();
    let Some(session) = maps::SESSIONS.get(packet.session) else { return Reason::NatUnknown };
    // SAFETY: plain data; a torn read takes a flow that is being replaced astray, no more.
    let (outside, back) = unsafe { (&*session.outside.as_ptr(), &*session.back.as_ptr()) };
    packet.mtu = back.mtu;
    if let Some(reason) = general::fit(ctx, job) {
        return reason;
    }
    packet.translated = outside.reversed();
    if !packet.ip.has(Headers::LATER_FRAGMENT) && job.may_write() {
        note_packet(job, false);
    }
    translate(ctx, job);
    packet.egress = back.device;
    if tunnel::relink(ctx, &packet.ip, back, back.vlan) { Reason::NatReply } else { Reason::NoRoom }
}

/// Makes `packet.translated` the flow to a backend, but for its source port.
#[inline(always)]
fn aim_at(job: Job, road: &Road) {
    let packet = job.packet();
    let port = if road.port == 0 { packet.flow.destination_port() } else { road.port };
    packet.translated = Flow {
        source: road.source,
        destination: road.destination,
        ports: u32::from(port) << 16,
        ..packet.flow
    };
}

/// Gives `packet.translated` the source port of this attempt, and returns it.
#[inline(always)]
fn take_port(job: Job, attempt: u32) -> u16 {
    forget();
    let packet = job.packet();
    let hash = mix(mix(packet.flow.keyed_hash(maps::constants().secret) ^ u64::from(attempt)));
    let range = job.control.nat_ports.get();
    let port = ((range.start() + slot(hash as u32, range.len())) as u16).to_be();
    set_port(&mut packet.translated, port);
    port
}

/// Looks for the flow's session. If it has none, `packet.position` is a free port.
#[inline(always)]
fn find_session(job: Job) -> bool {
    forget();
    let packet = job.packet();
    packet.position = NO_PORT;
    (0..PORTS_TRIED).any(|attempt| try_port(job, attempt))
}

#[inline(never)]
fn try_port(job: Job, attempt: u32) -> bool {
    let packet = job.packet();
    let port = take_port(job, attempt);
    let Some(session) = session_for(job) else { return false };
    if session.is_live(packet.now) {
        return holds(&session.outside, &packet.flow) && holds(&session.inside, &packet.translated);
    }
    // Older verifiers lose a value's bounds in a byte swap, so the mask must stay.
    let port = opaque(port.into()) as u16;
    let is_allowed = job.control.ports[usize::from(port)].get().0 & PortUse::NAT != 0;
    if is_allowed && packet.position == NO_PORT {
        packet.position = port.into();
    }
    false
}

/// A stray TCP segment gets a session too, so that its backend resets the client.
#[inline(never)]
fn open_session(job: Job) -> Option<Reason> {
    let packet = job.packet();
    if packet.is_error != 0 || packet.ip.control & tcp::RST != 0 {
        return Some(Reason::NatUnknown);
    }
    if packet.position == NO_PORT {
        return Some(Reason::NatExhausted);
    }
    set_port(&mut packet.translated, packet.position as u16);
    let Some(session) = session_for(job) else { return Some(Reason::Internal) };
    let lease = session.lease.get();
    let claimed = u64::from(packet.now + UNANSWERED_SECONDS) << 32;
    if (lease >> 32) as u32 >= packet.now || !session.lease.replace(lease, claimed) {
        return Some(Reason::NatExhausted);
    }
    // SAFETY: the lease makes the session this CPU's.
    unsafe {
        copy(&mut *session.outside.as_ptr(), &packet.flow);
        copy(&mut *session.inside.as_ptr(), &packet.translated);
    }
    None
}

/// Follows the connection's phase, and prolongs the session to match.
#[inline(always)]
fn note_packet(job: Job, is_from_client: bool) {
    forget();
    const CLOSED: u64 = phase::CLIENT_DONE | phase::BACKEND_DONE;
    let packet = job.packet();
    let Some(session) = maps::SESSIONS.get(packet.session).filter(|_| packet.is_error == 0) else {
        return;
    };
    let lease = session.lease.get();
    let mut phase = lease & 0xff;
    let flags = packet.ip.control;
    if is_from_client {
        // SAFETY: plain data, and only the CPU that receives the flow writes it.
        let back = unsafe { &mut *session.back.as_ptr() };
        let words = |link| bytemuck::cast::<_, [u64; 3]>(link);
        let (old, new) = (words(*back), words(packet.back));
        if (old[0] ^ new[0]) | (old[1] ^ new[1]) | (old[2] ^ new[2]) != 0 {
            copy(back, &packet.back);
        }
        if !tcp::opens(flags) {
            phase |= (phase & phase::REPLIED) * phase::ESTABLISHED;
        } else if phase & (CLOSED | phase::RESET) != 0 {
            phase = 0;
        }
    } else {
        phase = phase & !phase::RESET | phase::REPLIED;
    }
    if flags & tcp::RST != 0 {
        phase |= phase::RESET;
    } else if flags & tcp::FIN != 0 {
        phase |= if is_from_client { phase::CLIENT_DONE } else { phase::BACKEND_DONE };
    }
    let seconds = if packet.flow.protocol != protocol::TCP.into() {
        maps::constants().udp_seconds
    } else if phase & CLOSED == CLOSED || phase & phase::RESET != 0 {
        CLOSED_SECONDS
    } else if phase & phase::ESTABLISHED == 0 {
        UNANSWERED_SECONDS
    } else if phase & CLOSED != 0 {
        HALF_CLOSED_SECONDS
    } else {
        maps::constants().tcp_seconds
    };
    let renewed = u64::from(packet.now + seconds) << 32 | phase;
    if renewed != lease {
        session.lease.replace(lease, renewed);
    }
}

/// Rewrites the packet from `packet.flow` to `packet.translated`.
#[inline(always)]
fn translate(ctx: *mut xdp_md, job: Job) {
    forget();
    let packet = job.packet();
    let ip = &packet.ip;
    let address_change = rewrite_addresses(ctx, ip, &packet.translated);
    if ip.has(Headers::LATER_FRAGMENT) {
        return;
    }
    let end = ip.start + ip.length;
    if packet.is_error == 0 {
        rewrite_ports(ctx, ip, packet.translated.ports, address_change, end);
        return;
    }
    // An IPv4 header keeps its own sum at zero; IPv6's addresses count towards ICMP's.
    packet.translated = packet.translated.reversed();
    let quoted_change = rewrite_addresses(ctx, &packet.quoted, &packet.translated);
    let mut change =
        rewrite_ports(ctx, &packet.quoted, packet.translated.ports, quoted_change, end);
    if ip.is_ipv6() {
        change += address_change + quoted_change;
    }
    if let Some(icmp) = Frame::xdp(&XdpContext::new(ctx)).window::<4>(ip.transport) {
        icmp.set(2, checksum::updated(icmp.get(2), change));
    }
}

/// Returns what the sum of the addresses gained.
#[inline(always)]
fn rewrite_addresses(ctx: *mut xdp_md, ip: &Headers, to: &Flow) -> u64 {
    forget();
    let sum =
        |flow: &Flow| checksum::of_address(&flow.source) + checksum::of_address(&flow.destination);
    let change = checksum::change(sum(&ip.flow), sum(to)).into();
    let frame = Frame::xdp(&XdpContext::new(ctx));
    if ip.is_ipv6() {
        if let Some(header) = frame.window(ip.start) {
            headers::write_ipv6_addresses(header, &to.source, &to.destination);
        }
    } else if let Some(header) = frame.window::<20>(ip.start) {
        header.set(10, checksum::updated(header.get(10), change));
        header.set(12, to.source[0] as u32);
        header.set(16, to.destination[0] as u32);
    }
    change
}

/// Returns what the sum of the transport header gained. A quote may `end` before its checksum.
#[inline(always)]
fn rewrite_ports(ctx: *mut xdp_md, ip: &Headers, ports: u32, address_change: u64, end: u32) -> u64 {
    forget();
    let frame = Frame::xdp(&XdpContext::new(ctx));
    let Some(header) = frame.window::<4>(ip.transport) else { return 0 };
    header.set(0, ports);
    let port_change = u64::from(checksum::change(ip.flow.ports.into(), ports.into()));
    let is_udp = ip.flow.protocol == protocol::UDP.into();
    let offset = ip.transport + if is_udp { 6 } else { 16 };
    let Some(field) = frame.window::<2>(offset).filter(|_| offset + 2 <= end) else {
        return port_change;
    };
    let old = field.get::<u16>(0);
    // In UDP, zero means that there is no checksum.
    let new = match checksum::updated(old, address_change + port_change) {
        _ if is_udp && old == 0 => 0,
        0 if is_udp => u16::MAX,
        new => new,
    };
    field.set(0, new);
    port_change + u64::from(checksum::change(old.into(), new.into()))
}

/// The place of the flow `packet.translated`, whose number it puts in `packet.session`.
#[inline(always)]
fn session_for(job: Job) -> Option<&'static Session> {
    let packet = job.packet();
    packet.session = Session::place(&packet.translated, maps::constants());
    maps::SESSIONS.get(packet.session)
}

#[inline(always)]
fn holds(stored: &lb_common::shared::Shared<Flow>, flow: &Flow) -> bool {
    // SAFETY: plain data; a torn read matches no flow.
    let stored = unsafe { &*stored.as_ptr() };
    (stored.ports, stored.protocol, stored.ipv6) == (flow.ports, flow.protocol, flow.ipv6)
        && is_same(&stored.source, &flow.source)
        && is_same(&stored.destination, &flow.destination)
}

#[inline(always)]
fn set_port(flow: &mut Flow, port: u16) {
    flow.ports = flow.ports & 0xffff_0000 | u32::from(port);
}
