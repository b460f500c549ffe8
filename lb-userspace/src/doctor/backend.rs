//! Examines a backend, with the agent or with the kernel's own tunnels.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use lb_common::wire::GUE_PORT;

use super::{
    Findings, Outcome,
    balancer::{IPV6_MTU, examine_link, report_no_road},
    firewall::{Firewall, Packet},
    tunnels,
};
use crate::{
    agent::{
        self, Duties, Settings,
        inspect::{self, FAR_AWAY, read_sysctl},
    },
    config::{Forward, Keyword, Listen, Protocol},
    net::{LOOPBACK, Link, Listener, NoRoad, Survey},
    plan::Road,
};

/// Longer than the usual time between health checks.
const WATCH: Duration = Duration::from_millis(2500);
const START_AGENT: &str = "run `lodestone agent`, as by `systemctl restart lodestone-agent`";

pub struct Backend<'a> {
    pub duties: &'a Duties,
    /// `None` if no agent is set up.
    pub agent: Option<&'a Settings>,
    /// Then it may answer ARP for the VIPs.
    pub is_balancer_too: bool,
}

pub fn examine(backend: &Backend, findings: &mut Findings) {
    let survey = match Survey::read(&backend.duties.interfaces, &Default::default()) {
        Ok(survey) => survey,
        Err(error) => return findings.about("interface", "all").not_checked(error, ""),
    };
    let listens: Vec<_> = backend.duties.listens().collect();
    let mut exam =
        Exam { backend, survey: &survey, listens: &listens, links: Vec::new(), findings };
    exam.interfaces();
    let listeners = survey.listeners();
    match backend.agent {
        Some(settings) => exam.agent(settings),
        None => {
            tunnels::examine(&exam.tunnels(), &survey, listeners.as_deref().ok(), exam.findings)
        }
    }
    exam.vips();
    exam.routes();
    match listeners {
        Ok(listeners) => listens.iter().for_each(|(it, _)| exam.listener(it, &listeners)),
        Err(error) => exam.findings.about("listener", "all").not_checked(error, "run `ss -lntu`"),
    }
    exam.firewall();
}

/// Judges `rp_filter` on one device. `why_strict_fails` is `None` where strict filtering is fine.
pub(super) fn rp_filter(name: &str, why_strict_fails: Option<&str>, findings: &mut Findings) {
    let about = findings.about("rp_filter", name);
    let (all, own) = match setting(name, "rp_filter") {
        Ok(values) => values,
        Err(error) => return about.not_checked(error, ""),
    };
    let seen = format!("all = {all} and {name} = {own}; the larger applies");
    match why_strict_fails.filter(|_| all.max(own) == 1) {
        None => about.ok(seen),
        Some(why) => about.fault(
            format!("{seen}, and 1 drops clients' packets, because {why}"),
            format!("run `sysctl -w net/ipv4/conf/{name}/rp_filter=2`"),
        ),
    }
}

/// An IPv4 setting's value for all devices, and for one.
pub(super) fn setting(device: &str, key: &str) -> std::io::Result<(i32, i32)> {
    let [all, own] = ["all", device].map(|it| read_sysctl(&format!("net/ipv4/conf/{it}/{key}")));
    Ok((all?, own?))
}

struct Exam<'a> {
    backend: &'a Backend<'a>,
    survey: &'a Survey,
    listens: &'a [(Listen, Forward)],
    /// Those of `node.interfaces` that exist.
    links: Vec<&'a Link>,
    findings: &'a mut Findings,
}

impl Exam<'_> {
    fn interfaces(&mut self) {
        let has_ipv6_member = self.backend.duties.members.iter().any(IpAddr::is_ipv6);
        let ipv6 = self.listens.iter().filter(|(listen, _)| listen.address.is_ipv6());
        let overhead = ipv6.map(|(_, mode)| mode.overhead(has_ipv6_member)).max();
        for name in &self.backend.duties.interfaces {
            let Some(link) = self.survey.links().find(|link| link.name == *name) else {
                let fix = "name in node.interfaces one that `ip link` lists";
                self.findings.about("interface", name).fault("there is none of that name", fix);
                continue;
            };
            self.links.push(link);
            examine_link(link, self.findings);
            if let Some(least) = overhead.map(|it| it + IPV6_MTU).filter(|&it| link.mtu < it) {
                self.findings.about("mtu", name).fault(
                    format!("{}, and IPv6 clients need {least} with the tunnel's header", link.mtu),
                    format!("run `ip link set dev {name} mtu {least}`, or more"),
                );
            }
        }
    }

    fn agent(&mut self, settings: &Settings) {
        let about = self.findings.about("agent", "this host");
        match inspect::is_running(settings) {
            Ok(true) => about.ok("running"),
            Ok(false) => about.warning("stopped, so nothing is reported or repaired", START_AGENT),
            Err(error) => about.not_checked(error, "use sudo"),
        }
        for link in &self.links {
            let about = self.findings.about("tunnel", &link.name);
            match inspect::filters(link.index) {
                Ok([true, true]) => about.ok("the agent's filters are in place"),
                Ok([false, _]) => about.fault("the agent's incoming filter is gone", START_AGENT),
                Ok([true, false]) => {
                    about.fault("the filter that lowers the MSS is gone", START_AGENT);
                }
                Err(error) => about.not_checked(error, "run `tc filter show`"),
            }
        }
        self.sources(settings);
    }

    fn sources(&mut self, settings: &Settings) {
        let about = self.findings.about("sources", "tunnels");
        let counts = match agent::counters(settings) {
            Ok(Some(counts)) => counts,
            Ok(None) => {
                return about.not_checked("no counters can be read in --pin-dir", "use sudo");
            }
            Err(error) => return about.not_checked(error, "use sudo"),
        };
        let sum = |names: &[&str]| -> u64 {
            counts.iter().filter(|(name, _)| names.contains(name)).map(|it| it.1).sum()
        };
        let (taken, refused) =
            (sum(&["unwrapped"]), sum(&["stranger", "not_for_service", "not_for_vip"]));
        let time = if refused > 0 { WATCH } else { Duration::ZERO };
        let expects_tunnels = self.listens.iter().any(|(_, mode)| mode.overhead(false) > 0);
        match inspect::watch_refusals(settings, time) {
            Err(error) => about.not_checked(error, "use sudo"),
            Ok(refusals) if !refusals.is_empty() => {
                for refusal in refusals {
                    self.findings.about("sources", "tunnels").quote(Outcome::Fault, refusal);
                }
            }
            Ok(_) if taken == 0 && expects_tunnels && !self.backend.is_balancer_too => about.warning(
                "none has been unwrapped, not even a health check",
                "check that a pool lists this host, and that no firewall on the way drops the tunnel",
            ),
            Ok(_) => about.ok(format!("{taken} packets unwrapped, and none refused just now")),
        }
    }

    /// Without a pool that lists this host, its tunnels are taken to be IPv4.
    fn tunnels(&self) -> BTreeSet<tunnels::Tunnel> {
        let members = &self.backend.duties.members;
        let mut outer: BTreeSet<_> = members.iter().map(IpAddr::is_ipv6).collect();
        outer.extend(members.is_empty().then_some(false));
        let wrapped = self.listens.iter().filter(|(_, mode)| mode.overhead(false) > 0);
        let tunnels = wrapped.flat_map(|&(listen, mode)| {
            let inner_ipv6 = listen.address.is_ipv6();
            outer.iter().map(move |&outer_ipv6| tunnels::Tunnel { mode, outer_ipv6, inner_ipv6 })
        });
        tunnels.collect()
    }

    fn served_vips(&self) -> BTreeSet<IpAddr> {
        let addresses = self.listens.iter().map(|(listen, _)| listen.address);
        addresses.filter(|address| self.backend.duties.vips.contains(address)).collect()
    }

    fn vips(&mut self) {
        let vips = self.served_vips();
        for &vip in &vips {
            let about = self.findings.about("vip", vip);
            let links: Vec<_> = self.survey.places_of(vip).map(|place| place.link).collect();
            let exposed = self.links.iter().find(|link| links.contains(&link.index));
            match (links.first(), exposed.filter(|_| !self.backend.is_balancer_too)) {
                (None, _) => about.fault(
                    "this host does not hold it, and so drops its packets",
                    format!("run `{}`, or the agent", inspect::add_address(vip, "lo")),
                ),
                (_, Some(link)) => about.fault(
                    format!("held on {}, where this host answers for it", link.name),
                    format!("remove it there, and run `{}`", inspect::add_address(vip, "lo")),
                ),
                (Some(&link), None) => about.ok(format!("held on {}", self.survey.name_of(link))),
            }
        }
        let ipv4 = || vips.iter().filter(|vip| vip.is_ipv4());
        if ipv4().next().is_some() && !self.backend.is_balancer_too {
            for link in self.links.clone() {
                let on_link = ipv4().any(|&vip| self.survey.subnet_of(vip) == Some(link.index));
                self.arp(&link.name, if on_link { Outcome::Fault } else { Outcome::Warning });
            }
        }
    }

    fn arp(&mut self, name: &str, severity: Outcome) {
        let is_quiet: fn(i32) -> bool = inspect::ignores_arp;
        for (key, is_right, right, harm) in [
            ("arp_ignore", is_quiet, 1, "answers ARP for the VIP"),
            ("arp_announce", |value| value == 2, 2, "names the VIP in its own ARP requests"),
        ] {
            let about = self.findings.about("arp", name);
            match setting(name, key) {
                Err(error) => about.not_checked(error, ""),
                Ok((all, own)) if is_right(all.max(own)) => {
                    about.ok(format!("{key} = {}", all.max(own)));
                }
                Ok((all, own)) => about.add(
                    severity,
                    format!("{key} = {}, so this host {harm}, and can draw its traffic", all.max(own)),
                    format!(
                        "run `sysctl -w net/ipv4/conf/all/{key}={right} net/ipv4/conf/{name}/{key}={right}`"
                    ),
                ),
            }
        }
    }

    /// Replies go straight to the clients, so they need a way of their own.
    fn routes(&mut self) {
        let vips = self.served_vips();
        for far in
            FAR_AWAY.into_iter().filter(|far| vips.iter().any(|it| it.is_ipv4() == far.is_ipv4()))
        {
            let (version, mut exit) = (if far.is_ipv4() { 4 } else { 6 }, None);
            let subject = format!("replies over IPv{version}");
            let about = self.findings.about("route", &subject);
            match self.survey.road(far) {
                Err(error) => about.not_checked(error, ""),
                Ok(Ok(Road::Via(hop))) => {
                    let device = self.survey.name_of(hop.device);
                    about.ok(format!("a default route on {device}, whose gateway answers"));
                }
                Ok(Err(NoRoad::NoRoute)) => about.warning(
                    "no default route, so only clients with a route of their own get replies",
                    format!("run `ip -{version} route add default via GATEWAY`"),
                ),
                Ok(Err(NoRoad::OtherInterface(name))) => {
                    about.ok(format!("a default route on {name}"));
                    exit = Some(format!("replies leave by {name}"));
                }
                Ok(Ok(Road::Local) | Err(NoRoad::NoSource(_) | NoRoad::Encapsulated)) => {
                    about.ok("a default route");
                }
                Ok(Err(no_road)) => report_no_road(subject, &no_road, self.findings),
            }
            for link in self.links.iter().filter(|link| far.is_ipv4() && link.index != LOOPBACK) {
                rp_filter(&link.name, exit.as_deref(), self.findings);
            }
        }
    }

    fn listener(&mut self, listen: &Listen, listeners: &[Listener]) {
        let about = self.findings.about("listener", listen);
        let mut on_port = listeners.iter().filter(|it| {
            it.protocol() == listen.protocol && listen.ports().contains(&it.local().port())
        });
        let fix = format!("have the application listen on {} or on every address", listen.address);
        match (on_port.clone().find(|it| it.covers(listen.address)), on_port.next()) {
            (Some(listener), _) => about.ok(format!("a socket is bound to {}", listener.local())),
            _ if Firewall::translates() => about.not_checked(
                "no socket is bound there, but a DNAT rule may lead elsewhere",
                "see the handshake in `lodestone doctor` on a balancer",
            ),
            (None, Some(other)) => {
                about.fault(format!("the port is open only on {}", other.local()), fix);
            }
            (None, None) => about.fault("nothing listens there", fix),
        }
    }

    fn firewall(&mut self) {
        let Some(firewall) = Firewall::read(self.findings) else { return };
        let tunnels = self.tunnels();
        for link in &self.links {
            for (listen, mode) in self.listens {
                // The kernel's own tunnels hand the packet over on a device of theirs.
                let is_bare = self.backend.agent.is_some() || mode.overhead(false) == 0;
                let port = (!listen.is_range()).then_some(listen.first_port);
                let packet = Packet {
                    destination: Some(listen.address),
                    device: is_bare.then_some(&link.name),
                    ..Packet::arriving("", listen.address.is_ipv6(), listen.protocol as u8, port)
                };
                firewall.judge(&packet, format!("{listen} on {}", link.name), self.findings);
            }
            let mut others = BTreeSet::new();
            for tunnel in &tunnels {
                others.insert(match self.backend.agent {
                    Some(_) => {
                        ("reports", tunnel.outer_ipv6, (Protocol::Tcp as u8, Some(GUE_PORT)))
                    }
                    None => (tunnel.mode.name(), tunnel.outer_ipv6, tunnel.carrier()),
                });
            }
            for (what, ipv6, (protocol, port)) in others {
                let packet = Packet::arriving(&link.name, ipv6, protocol, port);
                firewall.judge(&packet, format!("{what} on {}", link.name), self.findings);
            }
        }
    }
}
