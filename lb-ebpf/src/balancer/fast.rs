//! The way of an ordinary packet: one helper call, and no write to the flow table.
//!
//! Anything else is left unchanged for `general`, which starts over. eBPF keeps only four
//! registers across a call, so each step fetches what it needs as late as it can.

use core::hint::cold_path;

use aya_ebpf::{
    bindings::{xdp_action::XDP_PASS, xdp_md},
    programs::XdpContext,
};
use lb_common::{
    index::{Index, Interface, Key, Listen, Root},
    maps::{Control, Road, UNSETTLED},
    packet::Headers,
    reason::Reason,
    wire::{Forward, Try},
};
use lb_ebpf::{
    frame::{ETHERNET, Frame, Window, ether_type},
    headers,
    verifier::{forget, opaque, opaque_ref},
};

use crate::{flow_table, maps, slots, tunnel};

/// The XDP action, or `None` if this is no ordinary packet.
#[inline(always)]
pub fn balance(ctx: &XdpContext) -> Option<u32> {
    let control = maps::control()?;
    match Ipv4Head::of(ctx) {
        Some(head) => balance_ip(ctx, control, head),
        None => balance_ip(ctx, control, Ipv6Head::of(ctx)?),
    }
}

#[inline(always)]
fn balance_ip<const N: usize>(ctx: &XdpContext, control: &Control, head: Head<N>) -> Option<u32> {
    // 1. Find the service.
    let index = maps::index(control);
    let Some(entry) = maps::find(index, &Key::of_flow(&head.read().flow)) else {
        return pass(control, index, &head.read());
    };
    let listen: &Listen = opaque_ref(entry.value());
    let ingress = ingress_device(ctx, index)?;
    let tcp_flags = head.check(ctx)?;

    // 2. Find the flow. Failing that, or in a settled slot, take the slot's owner.
    let hash = head.read().flow.hash();
    let mut backend = opaque(slots::trusted(listen, hash)?.into());
    let cpu = maps::cpu(maps::cpu_number())?;
    if backend >= UNSETTLED.into()
        || listen.has(Listen::FLOW_TABLE) && flow_table::wants(cpu, tcp_flags, hash)
    {
        cold_path();
        backend = look_closer::<N>(ctx.ctx, listen, hash);
        if backend == UNDECIDED {
            return None;
        }
    }

    // 3. Push the prepared header, count, and transmit.
    let road = maps::road(control, backend as u16);
    // A macro, because the compiler would not inline a closure into each arm.
    macro_rules! send {
        ($forward:expr) => {{
            let (ip, port) = (head.read(), Try::first(hash).port());
            let is_sent = road.is_fast_for(Frame::xdp(ctx).length(), $forward)
                && tunnel::wrap(ctx.ctx, &ip, road, 0, $forward, port);
            is_sent.then_some(ip.length)?
        }};
    }
    let length = match Forward::from_number(listen.forward) {
        Forward::Gue => send!(Forward::Gue),
        Forward::Ipip => send!(Forward::Ipip),
        Forward::Fou => send!(Forward::Fou),
        Forward::Gre => send!(Forward::Gre),
        Forward::L2 if road.flags & Road::ON_LINK != 0 => send!(Forward::L2),
        Forward::L2 | Forward::Nat => return None,
    };
    maps::count(cpu, listen.service, backend as u16, length);
    cpu.reasons[Reason::Forwarded as usize].add(1);
    let is_way_back = ingress == 0 || ingress == road.link.device;
    Some(tunnel::transmit(if is_way_back { 0 } else { road.link.device }))
}

const UNDECIDED: u32 = u32::MAX;

/// The backend of a packet whose slot is unsettled, or that is due to visit the flow table.
#[inline(never)]
fn look_closer<const N: usize>(ctx: *mut xdp_md, listen: &Listen, hash: u32) -> u32 {
    let backend = match recorded_backend::<N>(&XdpContext::new(ctx), listen, hash) {
        Some(0) if listen.has(Listen::FLOW_SLOTS) => {
            slots::read(listen, hash).map(|cell| cell & !UNSETTLED)
        }
        recorded => recorded,
    };
    backend.map_or(UNDECIDED, u32::from)
}

/// Zero if it has none.
#[inline(always)]
fn recorded_backend<const N: usize>(ctx: &XdpContext, listen: &Listen, hash: u32) -> Option<u16> {
    if !listen.has(Listen::FAST) {
        return None;
    }
    if !listen.has(Listen::FLOW_TABLE) {
        return Some(0);
    }
    let (control, cpu) = (maps::control()?, maps::cpu(maps::cpu_number())?);
    let head = Head::<N>(Frame::xdp(ctx).window(0)?);
    let ip = Headers { control: head.check(ctx)?, ..head.read() };
    flow_table::glance(control, cpu, listen, &ip, hash)
}

/// Zero if there is only one device. `None` if the packet came by none of the balancer's.
#[inline(always)]
fn ingress_device(ctx: &XdpContext, index: &Index) -> Option<u32> {
    forget();
    if !maps::root(index).has(Root::CHECK_INGRESS) {
        return Some(0);
    }
    let key = Key::interface(ctx.ingress_ifindex() as u32, 0);
    Some(maps::find(opaque_ref(index), &key)?.value::<Interface>().device)
}

#[inline(always)]
fn pass(control: &Control, index: &Index, ip: &Headers) -> Option<u32> {
    let port_use = control.ports[usize::from(ip.flow.destination_port())].get();
    if !ip.flow.has_ports()
        || ip.has(Headers::MALFORMED)
        || maps::root(index).has(Root::PORT_RANGES | Root::NAT)
        || port_use.0 != 0
    {
        return None;
    }
    maps::cpu(maps::cpu_number())?.reasons[Reason::NotForService as usize].add(1);
    Some(XDP_PASS)
}

/// An untagged frame as far as its ports, with no IPv4 options or fragment. An IPv6 extension
/// header reads as a protocol that has no listen.
#[derive(Clone, Copy)]
struct Head<const N: usize>(Window<N>);
type Ipv4Head = Head<42>;
type Ipv6Head = Head<62>;

impl<const N: usize> Head<N> {
    const IS_IPV6: bool = N == 62;

    #[inline(always)]
    fn of(ctx: &XdpContext) -> Option<Self> {
        let head = Frame::xdp(ctx).window::<N>(0)?;
        let is_plain = head.get::<u16>(12) == ether_type::of(Self::IS_IPV6)
            && (Self::IS_IPV6 || headers::is_plain_ipv4(head.part(14)));
        is_plain.then_some(Self(head))
    }

    #[inline(always)]
    fn read(self) -> Headers {
        forget();
        let mut ip = if Self::IS_IPV6 {
            headers::ipv6(self.0.part(14), ETHERNET)
        } else {
            let ip = headers::ipv4(self.0.part(14), ETHERNET);
            Headers { flags: 0, transport: ETHERNET + headers::IPV4, ..ip }
        };
        ip.flow.ports = self.0.get(N - 8);
        ip
    }

    /// TCP's flags, or zero. `None` if the lengths disagree with each other or the frame.
    #[inline(always)]
    fn check(self, ctx: &XdpContext) -> Option<u8> {
        let (mut ip, frame) = (self.read(), Frame::xdp(ctx));
        let is_sound = !ip.has(Headers::MALFORMED)
            && ip.start + ip.length <= frame.length()
            && headers::check_transport(frame, &mut ip);
        is_sound.then_some(ip.control)
    }
}
