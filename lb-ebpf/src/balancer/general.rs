//! The way of every packet that the fast path leaves: it handles all cases.
//!
//! Each stage works on the CPU's [`Packet`]. Those that most packets meet are inlined, because the
//! kernel's mitigations can make a return cost 10 ns. They begin with `forget`, for the verifier's sake.
//! The large ones stay calls, or Linux 6.1 would take six times as many steps to verify them.

use aya_ebpf::{
    bindings::{xdp_action::*, xdp_md},
    helpers::generated::{bpf_xdp_adjust_tail, bpf_xdp_get_buff_len},
    programs::XdpContext,
};
use aya_log_ebpf::debug;
use lb_common::{
    hash::Flow,
    index::{Entry, Index, Interface, Key, Root, Vip},
    maps::{Control, Cpu, Link, Road},
    packet::{Headers, Packet, PuntKind, order},
    reason::{REASON_CAPACITY, Reason, Verdict},
    wire::{Forward, Try, protocol},
};
use lb_ebpf::{
    frame::{ETHERNET, Frame, ether_type},
    headers,
    verifier::{copy, forget, opaque},
};

use crate::{choose, fragments, hand_off, host, icmp, maps, nat, punt, tunnel};

/// What every stage needs, small enough to pass in registers.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub control: &'a Control,
    pub cpu: &'a Cpu,
}

impl<'a> Job<'a> {
    #[inline(always)]
    pub fn on(cpu: u32) -> Option<Self> {
        Some(Self { cpu: maps::cpu(cpu)?, control: maps::control()? })
    }

    #[inline(always)]
    pub fn packet(self) -> &'a mut Packet {
        // SAFETY: XDP does not nest on a CPU, and the daemon replays one frame at a time.
        // No reference to a field is kept across a call that writes that field.
        unsafe { &mut *self.cpu.packet.as_ptr() }
    }

    #[inline(always)]
    pub fn find<T: bytemuck::Pod>(self, key: &Key) -> Option<&'a T> {
        Some(maps::find(maps::index(self.control), key)?.value())
    }

    /// Tests a flag of the index's [`Root`].
    #[inline(always)]
    pub fn has(self, flag: u8) -> bool {
        maps::root(maps::index(self.control)).has(flag)
    }

    /// The VIP that the packet is addressed to.
    #[inline(always)]
    pub fn vip(self) -> Option<&'a Vip> {
        let flow = &self.packet().ip.flow;
        self.find(&Key::vip(flow.destination, flow.ipv6 != 0))
    }

    /// Tries the listen's pools in order. Each is read only in its turn, or older verifiers
    /// would follow every combination of places in use.
    #[inline(always)]
    pub fn any_pool(self, mut test: impl FnMut(u16) -> bool) -> bool {
        self.packet().listen.pools.iter().any(|pool| {
            forget();
            *pool != 0 && test(*pool)
        })
    }

    #[inline(always)]
    pub fn may_write(self) -> bool {
        self.packet().order != order::EXPLAIN
    }
}

#[inline(never)]
pub fn balance(ctx: *mut xdp_md, cpu: u32) -> u32 {
    let Some(job) = Job::on(cpu) else { return XDP_ABORTED };
    let reason = decide(ctx, job);
    let packet = job.packet();
    packet.reason = reason as u8;
    if packet.order == order::WIRE {
        job.cpu.reasons[opaque(reason as u32) as usize % REASON_CAPACITY].add(1);
    }
    match reason.verdict() {
        Verdict::Forwarded | Verdict::Answered => {
            tunnel::transmit(if packet.egress == packet.ingress.device { 0 } else { packet.egress })
        }
        Verdict::Passed => XDP_PASS,
        Verdict::SlowPath | Verdict::Dropped if packet.pass_too != 0 => XDP_PASS,
        Verdict::SlowPath => XDP_DROP,
        Verdict::Dropped => {
            log_drop(ctx, packet);
            XDP_DROP
        }
    }
}

#[inline(always)]
fn decide(ctx: *mut xdp_md, job: Job) -> Reason {
    if let Some(reason) = receive(ctx, job) {
        return reason;
    }
    let packet = job.packet();
    if packet.order == order::SEND {
        packet.tunnel_port = Try::last().port();
    } else if let Some(reason) = route(ctx, job) {
        return reason;
    }
    send(ctx, job)
}

/// Sets `packet.backend`, or ends the packet's way with a reason.
#[inline(always)]
fn route(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    let mut reason = if packet.ip.has(Headers::LATER_FRAGMENT) {
        fragments::follow_first(ctx, job)
    } else {
        match classify(ctx, job) {
            Some(reason) => Some(reason),
            None if find_listen(job) => choose::backend(ctx, job),
            None => host::receive(ctx, job),
        }
    };
    if reason.is_none() && packet.needs_holder != 0 {
        reason = hand_off::try_next(ctx, job);
    }
    if packet.ip.has(Headers::FIRST_FRAGMENT) {
        fragments::remember_first(job, reason.unwrap_or(Reason::Forwarded));
    }
    reason
}

/// Reads the Ethernet and IP headers. A reason ends the packet's way here.
#[inline(always)]
fn receive(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    forget();
    let context = XdpContext::new(ctx);
    let packet = job.packet();
    let jiffies = maps::jiffies();
    packet.jiffy = jiffies as u32;
    packet.now = maps::seconds(jiffies);
    (packet.is_error, packet.pass_too, packet.tries, packet.needs_holder) = (0, 0, 0, 0);

    let Some(ethernet) = Frame::xdp(&context).window::<18>(0) else {
        return Some(Reason::NotForService);
    };
    let (kind, vlan, start) = match ethernet.get(12) {
        ether_type::VLAN => {
            (ethernet.get(16), u16::from_be(ethernet.get(14)) & 0xfff, ETHERNET + 4)
        }
        kind => (kind, 0, ETHERNET),
    };
    if kind != ether_type::IPV4 && kind != ether_type::IPV6 {
        return Some(Reason::NotForService);
    }
    let half = |offset| u32::from(ethernet.get::<u16>(offset));
    let macs = [ethernet.get(6), half(10) | half(0) << 16, ethernet.get(2)];
    packet.back = Link { macs, device: 0, mtu: u16::MAX.into(), vlan: vlan.into() };

    if packet.order == order::WIRE {
        packet.receiver = context.ingress_ifindex() as u32;
    }
    packet.ingress = Interface::default();
    let matters = vlan != 0 || job.has(Root::CHECK_INGRESS);
    if matters && packet.order <= order::RUN {
        let Some(&ingress) = job.find::<Interface>(&Key::interface(packet.receiver, vlan)) else {
            return Some(Reason::OtherInterface);
        };
        packet.ingress = ingress;
        (packet.back.device, packet.back.mtu) = (ingress.device, ingress.mtu);
    }
    (!read_ip(ctx, start, kind == ether_type::IPV6, &mut packet.ip))
        .then_some(Reason::NotForService)
}

/// Parses the IP packet at `start`, and marks it if it contradicts itself or its frame.
#[inline(always)]
pub fn read_ip(ctx: *mut xdp_md, start: u32, ipv6: bool, ip: &mut Headers) -> bool {
    forget();
    if !parse(ctx, start, ipv6, ip) {
        return false;
    }
    let end = ip.start + ip.length;
    let frame = Frame::xdp(&XdpContext::new(ctx));
    let is_sound = ip.transport < end
        && (ip.has(Headers::LATER_FRAGMENT) || headers::check_transport(frame, ip))
        && (end <= frame.length() || end <= whole_length(ctx));
    if !is_sound {
        ip.flags |= Headers::MALFORMED;
    }
    true
}

#[inline(always)]
fn parse(ctx: *mut xdp_md, start: u32, ipv6: bool, ip: &mut Headers) -> bool {
    forget();
    headers::parse(Frame::xdp(&XdpContext::new(ctx)), start, ipv6, ip)
}

/// Sets the flow that decides the packet's way, or ends that way with a reason.
#[inline(always)]
pub fn classify(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    forget();
    let packet = job.packet();
    let ip = &packet.ip;
    copy(&mut packet.flow, &ip.flow);
    if ip.flow.has_ports() && ip.has(Headers::HAS_PORTS) {
        None
    } else {
        classify_portless(ctx, job)
    }
}

#[inline(never)]
fn classify_portless(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    let packet = job.packet();
    let ip = &packet.ip;
    if ip.flow.has_ports() {
        // Without ports, only an address that is wholly the balancer's makes it ours.
        let is_ours = job.vip().is_some_and(|vip| vip.held == 0);
        return Some(if is_ours { Reason::Malformed } else { Reason::NotForService });
    }
    if !headers::icmp::is_icmp(ip) || ip.has(Headers::MALFORMED) {
        return Some(Reason::NotForService);
    }
    if ip.control == headers::icmp::echo_request(ip.is_ipv6()) {
        return Some(icmp::answer_echo(ctx, job));
    }
    if ip.control == headers::icmp::echo_reply(ip.is_ipv6()) {
        return None;
    }
    let quoted = &mut packet.quoted;
    let quotes_a_flow = headers::icmp::is_error(ip)
        && !ip.has(Headers::FRAGMENT)
        && parse(ctx, ip.transport + 8, ip.is_ipv6(), quoted)
        && quoted.transport + 8 <= ip.start + ip.length
        && is_same(&quoted.flow.source, &ip.flow.destination);
    if !quotes_a_flow {
        return Some(Reason::NotForService);
    }
    packet.flow = quoted.flow.reversed();
    packet.is_error = 1;
    None
}

/// Copies the listen of the packet's flow into the packet, if there is one.
#[inline(always)]
pub fn find_listen(job: Job) -> bool {
    forget();
    let packet = job.packet();
    let flow = &packet.flow;
    if !flow.has_ports() {
        return false;
    }
    // One index for every step, or a port could fall between two configs.
    let index = maps::index(job.control);
    let mut entry = maps::find(index, &Key::of_flow(flow));
    if entry.is_none() && maps::root(index).has(Root::PORT_RANGES) {
        entry = find_range(index, flow);
    }
    entry.map(|entry| copy(&mut packet.listen, entry.value())).is_some()
}

#[inline(always)]
fn find_range<'a>(index: &'a Index, flow: &Flow) -> Option<&'a Entry> {
    let vip: &Vip = maps::find(index, &Key::vip(flow.destination, flow.ipv6 != 0))?.value();
    let is_tcp = flow.protocol == protocol::TCP.into();
    let ranges = if is_tcp { vip.tcp_ranges } else { vip.udp_ranges };
    let port = u16::from_be(flow.destination_port());
    let (_, first) = maps::pair(ranges, maps::first_pair_from(ranges, port.into()))?;
    if port < first {
        return None;
    }
    maps::find(
        index,
        &Key::listen(flow.destination, flow.ipv6 != 0, flow.protocol as u8, first.to_be()),
    )
}

/// Sends the packet to its chosen backend by its listen's mode.
#[inline(never)]
fn send(ctx: *mut xdp_md, job: Job) -> Reason {
    let packet = job.packet();
    let reason = deliver(ctx, job);
    let arrives = matches!(reason, Reason::Forwarded | Reason::LocalBackend);
    if arrives && packet.order <= order::RUN && packet.tries == 0 {
        maps::count(job.cpu, packet.listen.service, packet.backend, packet.ip.length);
    }
    match reason {
        Reason::Forwarded if packet.tries != 0 => Reason::HandedOn,
        Reason::Forwarded if packet.is_error != 0 => Reason::IcmpError,
        reason => reason,
    }
}

#[inline(always)]
fn deliver(ctx: *mut xdp_md, job: Job) -> Reason {
    forget();
    let packet = job.packet();
    if packet.backend == 0 {
        return Reason::NoBackend;
    }
    let road = maps::road(job.control, packet.backend);
    if road.flags & Road::LOCAL != 0 {
        let is_as_it_came = packet.tries == 0;
        let link = &packet.back;
        let inward = Link { macs: reversed_macs(link.macs), ..*link };
        if is_as_it_came || tunnel::relink(ctx, &packet.ip, &inward, inward.vlan) {
            return Reason::LocalBackend;
        }
        return Reason::NoRoom;
    }
    let forward = Forward::from_number(packet.listen.forward);
    if road.link.mtu == 0 || forward == Forward::L2 && road.flags & Road::ON_LINK == 0 {
        return Reason::NoRoad;
    }
    packet.mtu = road.link.mtu.saturating_sub(forward.overhead(road.ipv6 != 0));
    if let Some(reason) = fit(ctx, job) {
        return reason;
    }
    if forward == Forward::Nat
        && let Some(reason) = nat::to_backend(ctx, job, road)
    {
        return reason;
    }
    packet.egress = road.link.device;
    if !job.has(Root::CHECK_INGRESS) {
        packet.ingress.device = road.link.device;
    }
    if wrap(ctx, packet, road) { Reason::Forwarded } else { Reason::NoRoom }
}

#[inline(always)]
fn wrap(ctx: *mut xdp_md, packet: &Packet, road: &Road) -> bool {
    forget();
    let forward = Forward::from_number(packet.listen.forward);
    tunnel::wrap(ctx, &packet.ip, road, road.link.vlan, forward, packet.tunnel_port)
}

/// Deals with a packet that is longer than `packet.mtu`.
#[inline(always)]
pub fn fit(ctx: *mut xdp_md, job: Job) -> Option<Reason> {
    forget();
    let packet = job.packet();
    let ip = &packet.ip;
    if ip.length > packet.mtu {
        return Some(if ip.has(Headers::FRAGMENT | Headers::MAY_FRAGMENT) {
            punt::to_daemon(ctx, job, PuntKind::Oversize, Reason::Oversize)
        } else {
            icmp::answer_too_big(ctx, job)
        });
    }
    // Padding travels along as a trailer, unless that would make the frame too long.
    if Frame::xdp(&XdpContext::new(ctx)).length() > ip.start + packet.mtu {
        truncate(ctx, ip.start + ip.length);
    }
    None
}

#[inline(always)]
pub fn truncate(ctx: *mut xdp_md, length: u32) -> bool {
    // SAFETY: `ctx` is the kernel's, and callers read the frame anew.
    unsafe { bpf_xdp_adjust_tail(ctx, length as i32 - whole_length(ctx) as i32) == 0 }
}

/// The frame's length, with the parts that lie outside its first buffer.
#[inline(always)]
pub fn whole_length(ctx: *mut xdp_md) -> u32 {
    // SAFETY: `ctx` is the kernel's.
    unsafe { bpf_xdp_get_buff_len(ctx) as u32 }
}

#[inline(always)]
pub fn is_same(one: &lb_common::hash::Address, other: &lb_common::hash::Address) -> bool {
    (one[0] ^ other[0]) | (one[1] ^ other[1]) == 0
}

#[inline(always)]
fn reversed_macs([first, middle, last]: [u32; 3]) -> [u32; 3] {
    [middle >> 16 | last << 16, last >> 16 | first << 16, first >> 16 | middle << 16]
}

/// The verifier removes all this unless the daemon turned packet logging on.
#[inline(never)]
fn log_drop(ctx: *mut xdp_md, packet: &Packet) {
    let flow = &packet.ip.flow;
    let (reason, port) = (packet.reason, u16::from_be(flow.destination_port()));
    let context = XdpContext::new(ctx);
    if flow.ipv6 == 0 {
        let [from, to] = [flow.source, flow.destination].map(|ip| u32::from_be(ip[0] as u32));
        debug!(&context, "{} {:i} -> {:i} port {}", reason, from, to, port);
    } else {
        let [from, to]: [[u8; 16]; 2] = bytemuck::cast([flow.source, flow.destination]);
        debug!(&context, "{} {:i} -> {:i} port {}", reason, from, to, port);
    }
}
