//! Examines the kernel's own tunnel devices, on a backend without the agent.

use std::collections::BTreeSet;

use lb_common::wire::{FOU_IPV4_PORT, FOU_IPV6_PORT, GUE_PORT, protocol};

use super::{
    Findings,
    backend::{rp_filter, setting},
};
use crate::{
    config::{Forward, Keyword, Protocol},
    net::{Link, Listener, Survey},
};

const SET_UP: &str = "run `lodestone agent`, or the commands that `lodestone agent --print` gives";

/// One way in which packets come wrapped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tunnel {
    pub mode: Forward,
    pub outer_ipv6: bool,
    pub inner_ipv6: bool,
}

pub fn examine(
    tunnels: &BTreeSet<Tunnel>,
    survey: &Survey,
    listeners: Option<&[Listener]>,
    findings: &mut Findings,
) {
    let kinds: BTreeSet<_> = tunnels.iter().map(Tunnel::device_kind).collect();
    for kind in kinds {
        let about = findings.about("tunnel", kind);
        let (up, down): (Vec<&Link>, Vec<_>) = survey
            .links()
            .filter(|link| survey.details(link.index).kind == kind)
            .partition(|link| link.is_up);
        // A module's own device comes first, and is seldom the one that was set up.
        match (up.last(), down.last()) {
            (Some(link), _) => about.ok(format!("{} is up", link.name)),
            (None, Some(Link { name, .. })) => {
                about.fault(format!("{name} is down"), format!("run `ip link set dev {name} up`"));
            }
            (None, None) => about.fault("no agent, and no device of this type", SET_UP),
        }
        if tunnels.iter().any(|tunnel| tunnel.device_kind() == kind && !tunnel.inner_ipv6) {
            up.into_iter().for_each(|link| reverse_path(link, survey, findings));
        }
    }

    let ports = tunnels.iter().filter_map(|it| Some((it.mode, it.carrier().1?, it.outer_ipv6)));
    for (mode, port, ipv6) in ports.collect::<BTreeSet<_>>() {
        let family = if ipv6 { "IPv6" } else { "IPv4" };
        let about = findings.about("tunnel", format!("{} over {family}", mode.name()));
        let is_it = |it: &Listener| {
            (it.protocol(), it.local().port(), it.local().is_ipv6()) == (Protocol::Udp, port, ipv6)
        };
        match listeners.map(|listeners| listeners.iter().any(is_it)) {
            Some(true) => about.ok(format!("UDP port {port} is open")),
            Some(false) => about.fault(format!("nothing unwraps UDP port {port}"), SET_UP),
            None => about.not_checked("the host's sockets cannot be listed", "run `ip fou show`"),
        }
    }
    if !tunnels.is_empty() {
        findings.about("mtu", "the MSS of replies").not_checked(
            "with no agent, a route must lower it, or uploads depend on too-big errors",
            "look for advmss in `ip route show table all`",
        );
    }
}

impl Tunnel {
    /// The outer packet's protocol, and its port.
    pub fn carrier(&self) -> (u8, Option<u16>) {
        match (self.mode, self.inner_ipv6) {
            (Forward::Gue, _) => (protocol::UDP, Some(GUE_PORT)),
            (Forward::Fou, false) => (protocol::UDP, Some(FOU_IPV4_PORT)),
            (Forward::Fou, true) => (protocol::UDP, Some(FOU_IPV6_PORT)),
            (Forward::Gre, _) => (protocol::GRE, None),
            (_, false) => (protocol::IPV4, None),
            (_, true) => (protocol::IPV6, None),
        }
    }

    fn device_kind(&self) -> &'static str {
        match (self.mode, self.outer_ipv6, self.inner_ipv6) {
            (Forward::Gre, false, _) => "gre",
            (Forward::Gre, true, _) => "ip6gre",
            (_, true, _) => "ip6tnl",
            (_, false, true) => "sit",
            (_, false, false) => "ipip",
        }
    }
}

fn reverse_path(link: &Link, survey: &Survey, findings: &mut Findings) {
    const LOOSE: i32 = 2;
    let name = &link.name;
    let has_address = survey.addresses().any(|it| it.link == link.index && it.ip.is_ipv4());
    if !has_address && setting(name, "rp_filter").is_ok_and(|(all, own)| all.max(own) == LOOSE) {
        return findings.about("rp_filter", name).fault(
            "2 applies, which drops everything on a device with no IPv4 address",
            format!("run `ip address add VIP/32 dev {name} scope host`"),
        );
    }
    rp_filter(name, Some("no reply leaves by a tunnel"), findings);
}
