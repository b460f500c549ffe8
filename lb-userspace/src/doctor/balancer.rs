//! Examines a balancer's interfaces, and its roads to the backends.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::Path,
    thread,
};

use super::{
    Findings, Outcome,
    firewall::{Firewall, Packet},
};
use crate::{
    config::{Announce, Config, Forward, Keyword, XdpMode},
    net::{Link, LinkKind, NoRoad, Survey},
    plan::{Interface, NextHop, Road},
    sys::ethtool,
};

/// The least that IPv6 allows.
pub(super) const IPV6_MTU: u32 = 1280;
const USE_GENERIC: &str = "set xdp_mode = \"generic\" under [node]";
/// The kernel will not say before a program is attached, so these are by name.
const NATIVE_DRIVERS: &str = "atlantic bnxt_en ena fsl_dpaa2_eth gve hv_netvsc i40e ice igb igc \
    ixgbe ixgbevf mana mlx4_en mlx5_core mvneta mvpp2 nfp qede sfc tun veth virtio_net vmxnet3";
const GENERIC_DRIVERS: &str = "bridge dummy e1000 e1000e ipvlan macvlan r8169 tg3 vxlan";

/// The backends of each pool, with the road to each if a daemon knows it.
pub type Members = BTreeMap<String, BTreeMap<IpAddr, Option<Result<Road, NoRoad>>>>;

/// Those that the config gives by address.
pub fn listed_members(config: &Config) -> Members {
    let pools = config.pools.iter().map(|(name, pool)| {
        let endpoints = pool.backends.iter().filter_map(|backend| backend.address.endpoint());
        (name.clone(), endpoints.map(|endpoint| (endpoint.ip, None)).collect())
    });
    pools.collect()
}

/// `forwards`: Lodestone's program should be on the interfaces.
pub fn examine(config: &Config, members: &Members, forwards: bool, findings: &mut Findings) {
    let survey = match Survey::read(&config.node.interfaces, &config.services) {
        Ok(survey) => survey,
        Err(error) => return findings.about("interface", "all").not_checked(error, ""),
    };
    let mut exam = Exam { config, survey: &survey, forwards, findings };
    config.node.interfaces.iter().for_each(|name| exam.interface(name));
    match survey.check_ports(config) {
        Ok(()) => {
            exam.findings.about("ports", "this host").ok("no service takes one that it needs")
        }
        Err(error) => exam.findings.about("ports", "this host").quote(Outcome::Fault, error),
    }
    exam.vips();
    exam.roads(members);
}

/// XDP comes before the firewall, so only the daemon's own health checks meet it.
pub fn examine_probe_road(findings: &mut Findings) {
    if !Path::new("/dev/net/tun").exists() {
        let fix = "run `modprobe tun`, or give the container that device";
        findings.about("kernel", "/dev/net/tun").fault("missing, and health checks need it", fix);
    }
    let Some(firewall) = Firewall::read(findings) else { return };
    let device = "lodestone0";
    firewall.judge(&Packet::leaving(device), "health checks", findings);
    firewall.judge(&Packet::reply(device), "replies to health checks", findings);
}

pub(super) fn examine_link(link: &Link, findings: &mut Findings) {
    let (about, name) = (findings.about("interface", &link.name), &link.name);
    match (link.is_up, link.has_carrier) {
        (false, _) => about.fault("down", format!("run `ip link set dev {name} up`")),
        (_, false) => about.fault("no carrier", "check its cable and the port at the other end"),
        _ => about.ok(format!("up, MTU {}", link.mtu)),
    }
}

struct Exam<'a> {
    config: &'a Config,
    survey: &'a Survey,
    forwards: bool,
    findings: &'a mut Findings,
}

impl Exam<'_> {
    fn interface(&mut self, name: &str) {
        let (interface, link) = match self.survey.interface(name) {
            Ok(found) => found,
            Err(error) => {
                return self.findings.about("interface", name).quote(Outcome::Fault, error);
            }
        };
        examine_link(&link, self.findings);
        let is_attached = self.program(&interface);
        for hardware in self.survey.hardware(&interface) {
            self.driver(hardware, is_attached);
            self.queues(hardware);
        }
        let offloads = self.findings.about("offloads", name);
        match self.survey.check_offloads(&interface, self.config.node.xdp_mode) {
            Ok(()) => offloads.ok("none hides or merges packets before XDP"),
            Err(error) => offloads.quote(Outcome::Fault, error),
        }
    }

    /// Whether ours is attached.
    fn program(&mut self, interface: &Interface) -> bool {
        let (name, details) = (&interface.device.name, self.survey.details(interface.device.index));
        let (about, id) = (self.findings.about("program", name), details.xdp_program);
        match (details.xdp_mode, self.forwards) {
            (Some(mode), true) => about.ok(format!("XDP program {id}, in {mode} mode")),
            (None, true) => about.fault("no XDP program", "start the daemon again"),
            (None, false) => about.ok("no other XDP program is in the way"),
            (Some(mode), false) => about.fault(
                format!("XDP program {id} is attached, and is not pinned under this --pin-dir"),
                format!(
                    "stop its owner, or run `ip link set dev {name} {} off`",
                    if mode == XdpMode::Generic { "xdpgeneric" } else { "xdp" }
                ),
            ),
        }
        self.forwards && details.xdp_mode.is_some()
    }

    fn driver(&mut self, link: &Link, is_attached: bool) {
        let name = &link.name;
        let driver = ethtool::driver(name).unwrap_or_else(|_| "unknown".into());
        let is_among = |names: &str| names.split(' ').any(|known| known == driver);
        let about = self.findings.about("driver", name);
        if self.config.node.xdp_mode == XdpMode::Generic {
            return about.ok(format!("{driver}; generic mode works with any"));
        } else if is_attached || is_among(NATIVE_DRIVERS) {
            about.ok(format!("{driver}, which has native XDP"));
        } else if is_among(GENERIC_DRIVERS) {
            return about.fault(format!("{driver}, which has no native XDP"), USE_GENERIC);
        } else {
            about.not_checked(format!("{driver} may lack native XDP"), "`lodestone run` will say");
        }
        if link.kind == LinkKind::Veth {
            self.findings.about("offloads", format!("the peer of {name}")).not_checked(
                "a veth loses what XDP sends unless its peer has GRO on, or an XDP program",
                "run `ethtool -K PEER gro on` where the peer is",
            );
        }
        for obstacle in self.survey.xdp_obstacles(link).iter().filter(|_| !is_attached) {
            let (seen, fix) = obstacle.split_once(": ").unwrap_or((obstacle, USE_GENERIC));
            self.findings.about("driver", name).warning(seen, format!("if it refuses XDP: {fix}"));
        }
    }

    fn queues(&mut self, link: &Link) {
        let (about, name) = (self.findings.about("queues", &link.name), &link.name);
        let cpus = thread::available_parallelism().map_or(1, usize::from) as u32;
        match ethtool::combined_queues(name).ok().filter(|queues| queues.used > 0) {
            // Some drivers keep half of their queues for XDP.
            Some(queues) if queues.used == 1 && cpus.min(queues.most / 2) > 1 => about.warning(
                format!("1 of {} in use, so one of {cpus} CPUs does all the work", queues.most),
                format!("run `ethtool -L {name} combined {}`", cpus.min(queues.most / 2)),
            ),
            Some(queues) => {
                about.ok(format!("{} of {}, for {cpus} CPUs", queues.used, queues.most))
            }
            None => {
                let most = self.survey.details(link.index).receive_queues;
                about.ok(format!("up to {most} to receive, for {cpus} CPUs"));
            }
        }
    }

    /// A VIP on the local subnet gets no packets unless somebody answers for it.
    fn vips(&mut self) {
        let mut vips = BTreeMap::new();
        for service in self.config.services.values() {
            for listen in &service.listen {
                *vips.entry(listen.address).or_default() |= service.announce != Announce::None;
            }
        }
        for (vip, is_announced) in vips {
            let about = self.findings.about("arp", vip);
            let place = self.survey.places_of(vip).next().map(|it| self.survey.name_of(it.link));
            match (place, self.survey.subnet_of(vip), is_announced) {
                (Some(place), ..) => about.ok(format!("held on {place}")),
                (None, _, true) => about.ok("announced while its service is ready"),
                (None, Some(link), false) => about.warning(
                    format!("on the subnet of {}, and not held here", self.survey.name_of(link)),
                    "set announce = \"address\" for its service, unless keepalived or a route brings it",
                ),
                (None, None, false) => about.not_checked(
                    "on no local subnet, so a router must send it here",
                    format!("run `ip route get {vip}` there"),
                ),
            }
        }
    }

    fn roads(&mut self, members: &Members) {
        let mut uses = BTreeMap::<&str, BTreeSet<(Forward, bool)>>::new();
        for service in self.config.services.values() {
            let ipv6 = service.listen.iter().any(|listen| listen.address.is_ipv6());
            for pool in service.pools.keys() {
                uses.entry(pool).or_default().insert((service.forward, ipv6));
            }
        }
        let mut backends = BTreeMap::<IpAddr, (_, BTreeSet<_>)>::new();
        for (pool, members) in members {
            let Some(uses) = uses.get(&**pool) else { continue };
            for (&ip, road) in members {
                backends.entry(ip).or_insert((road, BTreeSet::new())).1.extend(uses);
            }
        }
        let mut sources = BTreeSet::new();
        for (ip, (known, uses)) in backends {
            match known.clone().map_or_else(|| self.survey.road(ip), Ok) {
                Ok(Ok(Road::Local)) => self.findings.about("route", ip).ok("this host"),
                Ok(Ok(Road::Via(hop))) => {
                    self.hop(ip, &hop, &uses);
                    let is_wrapped = uses.iter().any(|(mode, _)| mode.overhead(false) > 0);
                    sources.extend(is_wrapped.then_some(hop.source));
                }
                Ok(Err(no_road)) => report_no_road(ip, &no_road, self.findings),
                Err(error) => self.findings.about("route", ip).not_checked(error, ""),
            }
        }
        sources.into_iter().for_each(|source| self.source(source));
    }

    fn hop(&mut self, ip: IpAddr, hop: &NextHop, uses: &BTreeSet<(Forward, bool)>) {
        let (route, device) = (self.findings.about("route", ip), self.survey.name_of(hop.device));
        if !hop.on_link && uses.iter().any(|(mode, _)| *mode == Forward::L2) {
            route.fault("behind a router, which l2 cannot cross", "set forward = \"gue\"");
        } else {
            let way = if hop.on_link { "on-link" } else { "by a router" };
            route.ok(format!("{way}, on {device}, from {}", hop.source));
        }
        let mac = hop.destination_mac.map(|byte| format!("{byte:02x}")).join(":");
        self.findings.about("neighbour", ip).ok(mac);
        for &(mode, has_ipv6) in uses {
            let overhead = mode.overhead(ip.is_ipv6());
            let left = hop.mtu.saturating_sub(overhead);
            let seen = format!("{} leaves {left} under {}", hop.mtu, mode.name());
            match self.findings.about("mtu", ip) {
                about if has_ipv6 && left < IPV6_MTU => about.fault(
                    format!("{seen}, and IPv6 clients need {IPV6_MTU}"),
                    format!(
                        "raise the MTU of its route and path, as by `ip link set dev {device} mtu {}`",
                        IPV6_MTU + overhead
                    ),
                ),
                about => about.ok(seen),
            }
        }
    }

    fn source(&mut self, source: IpAddr) {
        let (about, balancers) =
            (self.findings.about("sources", source), &self.config.fleet.balancers);
        match balancers.iter().find(|prefix| prefix.contains(&source)) {
            Some(prefix) => about.ok(format!("fleet.balancers has {prefix}")),
            None if balancers.is_empty() => about.not_checked(
                "fleet.balancers is not set, so agents accept what they were told, or their own subnets",
                "run `lodestone doctor` on a backend",
            ),
            None => about.fault(
                "tunnels come from it, and fleet.balancers leaves it out, so agents refuse them",
                format!("add \"{source}\" to fleet.balancers, and reload the agents"),
            ),
        }
    }
}

pub(super) fn report_no_road(subject: impl ToString, no_road: &NoRoad, findings: &mut Findings) {
    let subject = subject.to_string();
    match no_road {
        NoRoad::NoRoute => {
            let fix = format!("run `ip route replace {subject} via GATEWAY`");
            findings.about("route", subject).fault(no_road, fix);
        }
        NoRoad::InterfaceDown(name) => {
            let fix = format!("run `ip link set dev {name} up`, and check its cable");
            findings.about("route", subject).fault(no_road, fix);
        }
        NoRoad::Resolving(ip) => {
            let how = format!("run `ping -c 1 {ip}`, and look again");
            findings.about("neighbour", subject).not_checked(no_road, how);
        }
        NoRoad::Silent(ip, name) => {
            let fix =
                format!("check that {ip} is up and on this link; `ping -I {name} {ip}` tells");
            findings.about("neighbour", subject).fault(no_road, fix);
        }
        NoRoad::NeighbourTableFull(_) => {
            findings.about("neighbour", subject).quote(Outcome::Fault, no_road);
        }
        _ => findings.about("route", subject).quote(Outcome::Fault, no_road),
    }
}
