//! Decides what becomes of a packet that arrives.

use aya_ebpf::programs::TcContext;
use lb_common::{
    agent::{Reason, Rule},
    packet::Headers,
    wire::protocol,
};
use lb_ebpf::{
    frame::Frame,
    headers::{self, icmp},
    verifier::copy,
};

use crate::{
    connections,
    maps::{self, Direction, Scratch},
    packet,
    tunnel::{self, Tunnel},
};

#[inline(always)]
pub fn receive(ctx: &TcContext) -> Reason {
    let Some(packet) = maps::scratch(Direction::Ingress) else { return Reason::NotTunnel };
    if !is_for_this_interface(ctx) || !packet::parse_first(ctx, &mut packet.outer) {
        return Reason::NotTunnel;
    }
    let Some(tunnel) = Tunnel::recognise(ctx, &packet.outer) else {
        watch_bare(ctx, packet);
        return Reason::NotTunnel;
    };
    let route = packet.answers.route(&packet.outer.flow);
    if !route.is_for_this_host() {
        return Reason::NotTunnel;
    }
    receive_wrapped(ctx, &tunnel, route.is_from_balancer(), packet)
        .unwrap_or_else(|refused| refused)
}

/// Not for one of its VLANs, nor overheard.
#[inline(always)]
fn is_for_this_interface(ctx: &TcContext) -> bool {
    const PACKET_HOST: u32 = 0;
    let buffer = packet::buffer(ctx);
    buffer.pkt_type == PACKET_HOST && (buffer.vlan_present == 0 || buffer.vlan_tci & 0xfff == 0)
}

/// A balancer on this host passes its packets bare, but another may wrap the same connection's.
#[inline(always)]
fn watch_bare(ctx: &TcContext, packet: &mut Scratch) {
    let ip = &packet.outer;
    if let Some(segment) = packet::segment(ctx, ip)
        && packet.answers.rule(&ip.flow).is_some_and(|rule| rule.has(Rule::HANDS_OFF))
    {
        connections::receive(ctx, &ip.flow, &segment, &mut packet.train);
    }
}

#[inline(always)]
fn receive_wrapped(
    ctx: &TcContext,
    tunnel: &Tunnel,
    from_balancer: bool,
    packet: &mut Scratch,
) -> Result<Reason, Reason> {
    // The host may have tunnels of its own, such as a container network's, and they use no
    // port of ours.
    let surely_ours = from_balancer && packet.outer.flow.protocol == protocol::UDP.into();
    if !packet::parse(ctx, tunnel.inner, tunnel.inner_is_ipv6, &mut packet.inner) {
        return Err(if surely_ours { Reason::Malformed } else { Reason::NotForVip });
    }
    copy(&mut packet.flow, &packet.inner.flow);
    let Some(rule) = packet.answers.rule(&packet.flow) else {
        return Err(if surely_ours {
            maps::refuse(Reason::NotForVip, packet)
        } else {
            Reason::NotForVip
        });
    };
    if !from_balancer {
        return Err(maps::refuse(Reason::Stranger, packet));
    }
    if !tunnel::is_sound(ctx, &packet.outer, &packet.inner) || !is_whole(ctx, &mut packet.inner) {
        return Err(Reason::Malformed);
    }
    let Some(is_ours) = admit(ctx, rule, packet) else {
        return Err(maps::refuse(Reason::NotForService, packet));
    };
    let attempt = tunnel.attempt(&packet.outer);
    if is_ours || attempt.is_last() {
        tunnel::unwrap(ctx, &packet.outer, &packet.inner)?;
        return Ok(if is_ours { Reason::Unwrapped } else { Reason::LastTry });
    }
    if attempt.is_handed_back() {
        return Err(Reason::Stray);
    }
    tunnel::hand_back(ctx, &packet.outer, attempt)?;
    Ok(Reason::HandedBack)
}

#[inline(always)]
fn is_whole(ctx: &TcContext, ip: &mut Headers) -> bool {
    if ip.has(Headers::LATER_FRAGMENT) {
        return ip.transport <= ip.start + ip.length;
    }
    headers::check_transport(Frame::tc(ctx), ip)
}

/// `None` for what no balancer would send; else whether this is the backend for it.
#[inline(always)]
fn admit(ctx: &TcContext, rule: Rule, packet: &mut Scratch) -> Option<bool> {
    let inner = &packet.inner;
    // Without its first fragment, which has the ports, it never reaches a socket.
    if inner.has(Headers::LATER_FRAGMENT) {
        return Some(true);
    }
    if icmp::is_error(inner) {
        return admit_error(ctx, packet);
    }
    if icmp::is_icmp(inner) {
        return (inner.control == icmp::echo_request(inner.is_ipv6())).then_some(true);
    }
    if !rule.has(Rule::ADMITS) {
        return None;
    }
    Some(match packet::segment(ctx, inner) {
        Some(segment) if rule.has(Rule::HANDS_OFF) => {
            connections::receive(ctx, &packet.flow, &segment, &mut packet.train)
        }
        _ => true,
    })
}

/// An ICMP error is judged by the flow that it quotes.
#[inline(always)]
fn admit_error(ctx: &TcContext, packet: &mut Scratch) -> Option<bool> {
    let Scratch { inner, quoted, flow, answers, .. } = packet;
    if !packet::parse(ctx, inner.transport + 8, inner.is_ipv6(), quoted) {
        return None;
    }
    *flow = quoted.flow.reversed();
    let rule = answers.rule(flow)?;
    if quoted.has(Headers::LATER_FRAGMENT) || icmp::is_icmp(quoted) {
        return Some(true);
    }
    rule.has(Rule::ADMITS).then(|| !rule.has(Rule::HANDS_OFF) || connections::holds(ctx, flow))
}
