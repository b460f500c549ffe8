//! Which service gets each port: the most specific listen that has not excepted it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::{Bound, RangeInclusive},
};

use super::{
    model::{Listen, Protocol, Service},
    problem::{Place, Problem},
};

/// For each address and protocol, sorted disjoint ranges. A port in none is the host's.
pub type PortMap<'a> = BTreeMap<(IpAddr, Protocol), Vec<PortRange<'a>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange<'a> {
    pub first_port: u16,
    pub last_port: u16,
    pub service: &'a str,
}

/// Flattens all listens. Neighbouring ranges of one service are joined.
pub fn port_map(services: &BTreeMap<String, Service>) -> PortMap<'_> {
    edges(services).into_iter().map(|(key, edges)| (key, flatten(&edges))).collect()
}

impl Service {
    /// The ports of `listen` without `except_ports`, in order. A single port is never excepted.
    pub fn served_ports(&self, listen: &Listen) -> Vec<RangeInclusive<u16>> {
        if !listen.is_range() {
            return vec![listen.ports()];
        }
        let mut holes: Vec<_> = self.except_ports.iter().map(|h| (*h.start(), *h.end())).collect();
        holes.sort_unstable();
        let mut served = Vec::new();
        let mut next = listen.first_port;
        for (first, last) in holes {
            if last < next || first > listen.last_port {
                continue;
            }
            if first > next {
                served.push(next..=first - 1);
            }
            if last >= listen.last_port {
                return served;
            }
            next = last + 1;
        }
        served.push(next..=listen.last_port);
        served
    }
}

/// Refuses two listens that share a port while neither lies inside the other.
pub(super) fn check_overlaps(services: &BTreeMap<String, Service>) -> Result<(), Problem> {
    for edges in edges(services).values() {
        // The open claims nest, so a new one need only fit between its two neighbours.
        let mut open = BTreeSet::new();
        for Edge { opens, claim, .. } in edges {
            if !opens {
                open.remove(claim);
                continue;
            }
            let inner = open.range(..claim).next_back().filter(|inner| !claim.encloses(inner));
            let mut wider = open.range((Bound::Excluded(claim), Bound::Unbounded));
            if let Some(other) = inner.or(wider.next().filter(|outer| !outer.encloses(claim))) {
                return Err(claim.clash(other));
            }
            open.insert(*claim);
        }
    }
    Ok(())
}

/// One listen of one service. The narrowest sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim<'a> {
    width: u16,
    service: &'a str,
    index: usize,
    listen: Listen,
}

/// The port at which a claim starts or ceases to hold.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Edge<'a> {
    port: u32,
    opens: bool,
    claim: Claim<'a>,
}

impl Claim<'_> {
    fn encloses(&self, other: &Self) -> bool {
        self.width > other.width
            && self.listen.first_port <= other.listen.first_port
            && self.listen.last_port >= other.listen.last_port
    }

    fn clash(&self, other: &Self) -> Problem {
        let problem = if self.listen == other.listen {
            let cause = format!("service `{}` already listens on {}", other.service, self.listen);
            Problem::new(cause, "remove one of the two")
        } else {
            Problem::new(
                format!("{} overlaps {} of service `{}`", self.listen, other.listen, other.service),
                "separate the ranges, or put one wholly inside the other, where it wins",
            )
        };
        problem.at(Place::of(&["service", self.service, "listen"]).index(self.index))
    }
}

fn edges(services: &BTreeMap<String, Service>) -> BTreeMap<(IpAddr, Protocol), Vec<Edge<'_>>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (name, service) in services {
        for (index, &listen) in service.listen.iter().enumerate() {
            let width = listen.last_port - listen.first_port;
            let claim = Claim { width, service: name, index, listen };
            for ports in service.served_ports(&listen) {
                all.entry((listen.address, listen.protocol)).or_default().extend([
                    Edge { port: u32::from(*ports.start()), opens: true, claim },
                    Edge { port: u32::from(*ports.end()) + 1, opens: false, claim },
                ]);
            }
        }
    }
    all.values_mut().for_each(|edges| edges.sort_unstable());
    all
}

fn flatten<'a>(edges: &[Edge<'a>]) -> Vec<PortRange<'a>> {
    let mut ranges: Vec<PortRange> = Vec::new();
    let mut open = BTreeSet::new();
    for (edge, next) in edges.iter().zip(edges.iter().skip(1)) {
        if edge.opens {
            open.insert(edge.claim);
        } else {
            open.remove(&edge.claim);
        }
        let Some(&Claim { service, .. }) = open.first().filter(|_| next.port > edge.port) else {
            continue;
        };
        let (first_port, last_port) = (edge.port as u16, (next.port - 1) as u16);
        match ranges.last_mut() {
            Some(last) if last.service == service && last.last_port + 1 == first_port => {
                last.last_port = last_port;
            }
            _ => ranges.push(PortRange { first_port, last_port, service }),
        }
    }
    ranges
}
