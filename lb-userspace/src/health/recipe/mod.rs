//! Says which probes a pool needs. Pure.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::{Target, Tunnel};
use crate::config::{Check, CheckKind, Config, Endpoint, Forward, Listen, Protocol, Service};

/// Each member's probes. A probe's number is its position in the list.
pub type Probes = BTreeMap<Endpoint, Vec<Probe>>;

/// One check, sent to one target again and again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub target: Target,
    /// 0 for a ping.
    pub port: u16,
    pub kind: Arc<CheckKind>,
    pub interval: Duration,
    pub timeout: Duration,
}

/// The probes that every member of one pool gets: each check, by each road that clients take.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    pool: Arc<str>,
    steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
struct Step {
    check: Check,
    /// `None` when no service leads to the pool.
    road: Option<(IpAddr, Forward)>,
    /// For when neither the check nor the backend gives a port.
    service_port: Option<u16>,
}

/// A listen of a service that uses the pool.
#[derive(Clone, Copy)]
struct Entrance<'a> {
    listen: &'a Listen,
    service: &'a Service,
}

impl Recipe {
    /// `can_send_to` rules out VIPs of a family in which this host has no source address.
    pub fn new(config: &Config, pool: &str, can_send_to: impl Fn(IpAddr) -> bool) -> Self {
        let entrances: Vec<_> = config
            .services
            .values()
            .filter(|service| service.pools.contains_key(pool))
            .flat_map(|service| {
                service.listen.iter().map(move |listen| Entrance { listen, service })
            })
            .collect();
        let mut roads = BTreeMap::<_, Vec<_>>::new();
        for &entrance in &entrances {
            let (vip, forward) = entrance.road();
            if forward == Forward::Nat || can_send_to(vip) {
                roads.entry((vip.is_ipv6(), forward)).or_default().push(entrance);
            }
        }

        let steps_of = |check: Option<&Check>| -> Vec<Step> {
            if roads.is_empty() {
                let step = Step::new(check, choose(&entrances, check));
                let service_port = config.http_port(pool).or(step.service_port);
                let service_port = service_port.or_else(|| config.dns_check_port(pool));
                return vec![Step { road: None, service_port, ..step }];
            }
            let mut chosen: Vec<_> =
                roads.values().filter_map(|road| choose(road, check)).collect();
            // A road that lacks the check's protocol has no port to offer it.
            let needs_port = check.is_some_and(|check| check.port.is_none());
            if needs_port && chosen.iter().any(|entrance| entrance.suits(check)) {
                chosen.retain(|entrance| entrance.suits(check));
            }
            chosen.into_iter().map(|entrance| Step::new(check, Some(entrance))).collect()
        };
        let steps = match config.pools.get(pool).map(|pool| &pool.checks) {
            None => Vec::new(),
            Some(None) => steps_of(None),
            Some(Some(checks)) => checks.iter().flat_map(|check| steps_of(Some(check))).collect(),
        };
        Self { pool: pool.into(), steps }
    }

    /// The check behind each probe number.
    pub fn checks(&self) -> Vec<Check> {
        self.steps.iter().map(|step| step.check.clone()).collect()
    }

    pub fn probes(
        &self,
        members: impl IntoIterator<Item = Endpoint>,
        is_this_host: impl Fn(IpAddr) -> bool,
    ) -> Probes {
        let ping = Arc::new(CheckKind::Ping);
        let kinds: Vec<_> =
            self.steps.iter().map(|step| Arc::new(step.check.kind.clone())).collect();
        let probe = |backend: Endpoint, step: &Step, kind: &Arc<CheckKind>| {
            let (target, backend_port) = match step.road {
                None | Some((_, Forward::Nat)) => (Target::Direct(backend.ip), backend.port),
                Some((vip, _)) if is_this_host(backend.ip) => (Target::Direct(vip), None),
                Some((vip, forward)) => (
                    Target::Tunnel(Tunnel { vip, pool: self.pool.clone(), backend, forward }),
                    None,
                ),
            };
            let (kind, port) = match step.check.port.or(backend_port).or(step.service_port) {
                Some(port) if *kind != ping => (kind.clone(), port),
                _ => (ping.clone(), 0),
            };
            Probe { target, port, kind, interval: step.check.interval, timeout: step.check.timeout }
        };
        let probes_of = |backend| {
            self.steps.iter().zip(&kinds).map(|(step, kind)| probe(backend, step, kind)).collect()
        };
        members.into_iter().map(|backend| (backend, probes_of(backend))).collect()
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, address) = (self.kind.name(), self.target.address());
        match self.port {
            0 => write!(formatter, "{kind} to {address}"),
            port => write!(formatter, "{kind} to {}", SocketAddr::new(address, port)),
        }
    }
}

impl Step {
    fn new(check: Option<&Check>, entrance: Option<Entrance>) -> Self {
        let usual_port = check.and_then(|check| usual_port(&check.kind));
        let service_port = match entrance {
            None => usual_port,
            // The default check cannot guess which port of a range is open.
            Some(entrance) if entrance.listen.is_range() && check.is_none() => None,
            Some(entrance) => usual_port
                .filter(|&port| entrance.serves(port))
                .or_else(|| entrance.service.check_port(entrance.listen)),
        };
        let check = check.cloned().unwrap_or_else(|| {
            Check::new(match entrance.map(|entrance| entrance.listen.protocol) {
                Some(Protocol::Udp) => CheckKind::Udp,
                Some(Protocol::Tcp) | None => CheckKind::Tcp,
            })
        });
        Self { check, road: entrance.map(Entrance::road), service_port }
    }
}

impl Entrance<'_> {
    fn road(self) -> (IpAddr, Forward) {
        (self.listen.address, self.service.forward)
    }

    fn serves(self, port: u16) -> bool {
        self.service.served_ports(self.listen).iter().any(|ports| ports.contains(&port))
    }

    fn suits(self, check: Option<&Check>) -> bool {
        match check.map(|check| &check.kind) {
            None | Some(CheckKind::Ping) => true,
            Some(CheckKind::Udp | CheckKind::Dns { .. }) => self.listen.protocol == Protocol::Udp,
            Some(_) => self.listen.protocol == Protocol::Tcp,
        }
    }
}

/// The listen that fits `check` best. The order of the config plays no part.
fn choose<'a>(entrances: &[Entrance<'a>], check: Option<&Check>) -> Option<Entrance<'a>> {
    let wanted_port = check.and_then(|check| check.port.or(usual_port(&check.kind)));
    entrances.iter().copied().min_by_key(|entrance| {
        let has_port = wanted_port.is_some_and(|port| entrance.serves(port));
        let listen = entrance.listen;
        (!entrance.suits(check), !has_port, listen.is_range(), listen.protocol, listen)
    })
}

fn usual_port(kind: &CheckKind) -> Option<u16> {
    match kind {
        CheckKind::Http(http) => Some(if http.tls.is_some() { 443 } else { 80 }),
        CheckKind::Dns { .. } => Some(53),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
