//! The balancer's own ICMP: echo replies and too-big errors.

use aya_ebpf::{bindings::xdp_md, helpers::generated::bpf_csum_diff, programs::XdpContext};
use lb_common::{checksum, maps::Spending, packet::Headers, reason::Reason};
use lb_ebpf::{
    frame::{Frame, Window},
    headers::{self, Outer, icmp},
};

use crate::{
    general::{self, Job},
    maps, tunnel,
};

/// How much of a packet an error quotes; with its headers, within IPv4's 576 bytes.
const QUOTED: u32 = 504;
const ERROR: usize = 8 + QUOTED as usize;
const IPV6_MINIMUM_MTU: u32 = 1280;

#[inline(never)]
pub fn answer_echo(ctx: *mut xdp_md, job: Job) -> Reason {
    let ip = &job.packet().ip;
    let Some(vip) = job.vip().filter(|vip| vip.shared == 0 && is_answerable(ip)) else {
        return Reason::NotForService;
    };
    if job.control.serving[usize::from(vip.number)].get() == 0 {
        return Reason::NotServing;
    }
    let Some(echo) = Frame::xdp(&XdpContext::new(ctx)).window::<4>(ip.transport) else {
        return Reason::Malformed;
    };
    let reply = icmp::echo_reply(ip.is_ipv6());
    echo.set(0, reply);
    let change = checksum::change(ip.control.into(), reply.into());
    // Of the two forms of zero, only 0xffff is right for a reply that holds nothing but zeros.
    let sum = checksum::updated(echo.get(2), change.into());
    echo.set(2, if sum == 0 { u16::MAX } else { sum });
    reflect(ctx, job)
}

/// Turns the packet round. Fragments of an echo go back one by one, so none is held.
#[inline(never)]
pub fn reflect(ctx: *mut xdp_md, job: Job) -> Reason {
    const HOP_LIMIT: u8 = 64;
    let packet = job.packet();
    let (ip, frame) = (&packet.ip, Frame::xdp(&XdpContext::new(ctx)));
    if ip.is_ipv6() {
        let Some(header) = frame.window::<40>(ip.start) else { return Reason::Malformed };
        headers::write_ipv6_addresses(header, &ip.flow.destination, &ip.flow.source);
        header.set(7, HOP_LIMIT);
    } else {
        let Some(header) = frame.window::<20>(ip.start) else { return Reason::Malformed };
        header.set(12, ip.flow.destination[0] as u32);
        header.set(16, ip.flow.source[0] as u32);
        let change = checksum::change(header.get::<u8>(8).into(), HOP_LIMIT.into());
        header.set(8, HOP_LIMIT);
        header.set(10, checksum::updated(header.get(10), change.into()));
    }
    packet.egress = packet.back.device;
    if tunnel::relink(ctx, ip, &packet.back, packet.back.vlan) {
        Reason::Ping
    } else {
        Reason::NoRoom
    }
}

/// Replaces the packet by an error that gives its sender `packet.mtu`.
#[inline(never)]
pub fn answer_too_big(ctx: *mut xdp_md, job: Job) -> Reason {
    let packet = job.packet();
    let ip = &packet.ip;
    let may_answer = packet.is_error == 0
        && ip.length >= QUOTED
        && is_answerable(ip)
        && maps::spend(job.cpu, Spending::TooBig, packet.jiffy)
        && general::truncate(ctx, ip.start + QUOTED);
    if !may_answer {
        return Reason::TooBigUntold;
    }
    let outer = Outer {
        source: &ip.flow.destination,
        destination: &ip.flow.source,
        protocol: icmp::protocol(ip.is_ipv6()),
        traffic_class: 0,
        payload_length: ERROR as u32,
    };
    let address_sum = checksum::of_address(outer.source) + checksum::of_address(outer.destination);
    let (back, vlan) = (&packet.back, packet.back.vlan);
    packet.egress = back.device;
    if ip.is_ipv6() {
        let Some(header) = tunnel::push::<{ 40 + ERROR }>(ctx, ip.start, 48, back, vlan, true)
        else {
            return Reason::NoRoom;
        };
        outer.write_ipv6(header.part(0), 0);
        let pseudo_header = address_sum
            + u64::from((ERROR as u16).to_be())
            + u64::from(u16::from(outer.protocol).to_be());
        let mtu = packet.mtu.max(IPV6_MINIMUM_MTU);
        write_error(header.part(40), icmp::too_big(true).into(), mtu, pseudo_header);
    } else {
        const FRAGMENTATION_NEEDED: u32 = 4;
        let Some(header) = tunnel::push::<{ 20 + ERROR }>(ctx, ip.start, 28, back, vlan, false)
        else {
            return Reason::NoRoom;
        };
        outer.write_ipv4(header.part(0), checksum::fold(address_sum));
        let kind = u32::from(icmp::too_big(false)) | FRAGMENTATION_NEEDED << 8;
        write_error(header.part(20), kind, packet.mtu, 0);
    }
    Reason::TooBig
}

#[inline(always)]
fn write_error(error: Window<ERROR>, type_and_code: u32, mtu: u32, pseudo_header: u64) {
    error.set(0, type_and_code);
    error.set(4, mtu.to_be());
    // SAFETY: the window holds `ERROR` bytes.
    let sum =
        unsafe { bpf_csum_diff(core::ptr::null_mut(), 0, error.as_ptr().cast(), ERROR as u32, 0) };
    error.set(2, !checksum::fold(u64::from(sum as u32) + pseudo_header));
}

/// No ICMP goes to a source that is not one host (RFC 1122, 3.2.2; RFC 4443, 2.4).
#[inline(always)]
fn is_answerable(ip: &Headers) -> bool {
    let source = &ip.flow.source;
    let first_byte = source[0] as u8;
    if ip.is_ipv6() {
        first_byte != 0xff && source[0] | source[1] != 0
    } else {
        first_byte != 0 && first_byte != 127 && first_byte < 224
    }
}
