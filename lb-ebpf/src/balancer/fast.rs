//! The way of an ordinary packet: one helper call, and no write to the flow table.
//!
//! Anything else is left unchanged for `general`, which starts over.

use aya_ebpf::{bindings::xdp_action::XDP_PASS, programs::XdpContext};
use lb_common::{
    hash::slot,
    index::{Interface, Key, Listen, Root},
    maps::{Control, Cpu, Road, UNSETTLED},
    packet::Headers,
    reason::Reason,
    wire::{Forward, Try, protocol},
};
use lb_ebpf::{
    frame::{ETHERNET, Frame, ether_type},
    headers,
};

use crate::{flow_table, maps, tunnel};

/// The XDP action, or `None` if this is no ordinary packet.
#[inline(always)]
pub fn balance(ctx: &XdpContext, control: &Control, cpu: &Cpu) -> Option<u32> {
    let frame = Frame::xdp(ctx);
    let head = frame.window::<42>(0)?;
    match head.get(12) {
        ether_type::IPV4 if head.get::<u8>(14) == 0x45 => {
            let mut ip = headers::ipv4(head.part(14), ETHERNET);
            ip.flow.ports = head.get(34);
            balance_ip(ctx, frame, ip, control, cpu)
        }
        ether_type::IPV6 => {
            let head = frame.window::<62>(0)?;
            let mut ip = headers::ipv6(head.part(14), ETHERNET);
            ip.flow.ports = head.get(54);
            balance_ip(ctx, frame, ip, control, cpu)
        }
        _ => None,
    }
}

#[inline(always)]
fn balance_ip(
    ctx: &XdpContext,
    frame: Frame,
    mut ip: Headers,
    control: &Control,
    cpu: &Cpu,
) -> Option<u32> {
    if ip.has(Headers::FRAGMENT | Headers::MALFORMED) {
        return None;
    }

    // 1. Find the service.
    let root = control.root.get();
    let Some(entry) = maps::find(control, root, &Key::of_flow(&ip.flow)) else {
        return pass(&ip, control, root, cpu);
    };
    let listen: &Listen = entry.value();
    let frame_payload = frame.length() - ETHERNET;
    if !listen.has(Listen::FAST)
        || ip.length > frame_payload
        || !headers::check_transport(frame, &mut ip)
    {
        return None;
    }

    // 2. Find the flow. Failing that, or in a settled slot, take the slot's owner.
    let hash = ip.flow.hash();
    let cell = if listen.has(Listen::HASHED) { read_slot(listen, hash) } else { UNSETTLED };
    let mut backend = cell & !UNSETTLED;
    if listen.has(Listen::FLOW_TABLE)
        && (cell & UNSETTLED != 0 || flow_table::wants(cpu, &ip, hash))
    {
        backend = match flow_table::glance(control, cpu, listen, &ip, hash)? {
            0 if listen.has(Listen::FLOW_SLOTS) => read_slot(listen, hash) & !UNSETTLED,
            recorded => recorded,
        };
    }

    // 3. Push the prepared header, count, and transmit.
    let road = maps::road(control, backend);
    let mut egress = 0;
    if root.has(Root::CHECK_INGRESS) {
        let key = Key::interface(ctx.ingress_ifindex() as u32, 0);
        if maps::find(control, root, &key)?.value::<Interface>().device != road.link.device {
            egress = road.link.device;
        }
    }
    let port = Try::first(hash).port();
    // A macro, because the compiler would not inline a closure into each arm.
    macro_rules! send {
        ($forward:expr) => {
            frame_payload + $forward.overhead(road.ipv6 != 0) <= road.fast_mtu.into()
                && tunnel::wrap(ctx.ctx, &ip, road, 0, $forward, port)
        };
    }
    let sent = match Forward::from_number(listen.forward) {
        Forward::Gue => send!(Forward::Gue),
        Forward::Ipip => send!(Forward::Ipip),
        Forward::Fou => send!(Forward::Fou),
        Forward::Gre => send!(Forward::Gre),
        Forward::L2 => road.flags & Road::ON_LINK != 0 && send!(Forward::L2),
        Forward::Nat => false,
    };
    if !sent {
        return None;
    }
    maps::count(cpu, listen.service, backend, ip.length);
    cpu.reasons[Reason::Forwarded as usize].add(1);
    Some(tunnel::transmit(egress))
}

#[inline(always)]
fn read_slot(listen: &Listen, hash: u32) -> u16 {
    maps::read_cell(listen.table.start() + slot(hash, listen.table.len()))
}

#[inline(always)]
fn pass(ip: &Headers, control: &Control, root: Root, cpu: &Cpu) -> Option<u32> {
    let has_ports = matches!(ip.flow.protocol as u8, protocol::TCP | protocol::UDP);
    let port_use = control.ports[usize::from(ip.flow.destination_port())].get();
    if !has_ports || root.has(Root::PORT_RANGES | Root::NAT) || port_use.0 != 0 {
        return None;
    }
    cpu.reasons[Reason::NotForService as usize].add(1);
    Some(XDP_PASS)
}
