//! Works out the road to each backend, and reports the ones that change.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;

use super::{
    Netlink,
    host::{Mirror, View},
    neighbours::{Key, Neighbours, Resolution},
    route::{Hop, Route},
};
use crate::plan::{NextHop, Road};

/// How long a router's too-big error is believed (RFC 1191, section 6.3).
const LEARNT_MTU_LIFETIME: Duration = Duration::from_secs(600);

/// Why a backend cannot be reached.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoad {
    #[error("this host has no route to it")]
    NoRoute,
    #[error("its route adds a tunnel header or label, which XDP cannot; give it a plain route")]
    Encapsulated,
    #[error("its route leaves by {0}; add that to node.interfaces, or change the route")]
    OtherInterface(String),
    #[error("{0} is down")]
    InterfaceDown(String),
    #[error("{0} has no address of the backend's family to send from, other than VIPs; add one")]
    NoSource(String),
    #[error("the MAC of {0} is not known yet")]
    Resolving(IpAddr),
    #[error("{0} does not answer {protocol} on {1}", protocol = if .0.is_ipv4() { "ARP" } else { "neighbour solicitation" })]
    Silent(IpAddr, String),
    #[error(
        "the kernel's neighbour table is full; raise net.ipv{0}.neigh.default.gc_thresh2 and gc_thresh3"
    )]
    NeighbourTableFull(u8),
}

#[derive(Default)]
pub(super) struct Roads {
    pub neighbours: Neighbours,
    backends: BTreeMap<IpAddr, Backend>,
    /// Backends whose route must be asked for again.
    doubted: BTreeSet<IpAddr>,
    all_doubted: bool,
    /// Backends whose road must be worked out again.
    touched: BTreeSet<IpAddr>,
    learnt_mtus: BTreeMap<IpAddr, (u32, Instant)>,
}

struct Backend {
    route: Route,
    neighbours: Vec<Key>,
    reported: Option<Result<Road, NoRoad>>,
}

impl Roads {
    pub fn add(&mut self, ip: IpAddr) {
        self.backends.entry(ip).or_insert_with(|| {
            self.doubted.insert(ip);
            Backend { route: Route::Unreachable, neighbours: Vec::new(), reported: None }
        });
    }

    pub fn remove(&mut self, ip: IpAddr) {
        let Some(backend) = self.backends.remove(&ip) else { return };
        backend.neighbours.iter().for_each(|key| self.neighbours.unfollow(*key, ip));
        self.learnt_mtus.remove(&ip);
    }

    pub fn doubt(&mut self, prefix: IpNet) {
        let covered = self.backends.range(prefix.network()..=prefix.broadcast());
        self.doubted.extend(covered.map(|(ip, _)| ip));
    }

    pub fn doubt_all(&mut self) {
        self.all_doubted = true;
    }

    pub fn any_doubted(&self) -> bool {
        self.all_doubted || !self.doubted.is_empty()
    }

    /// Asks the kernel for every route in doubt, and follows the neighbours that they lead to.
    pub fn ask(&mut self, netlink: &Netlink, view: &View, now: Instant) -> io::Result<()> {
        if mem::take(&mut self.all_doubted) {
            self.doubted = self.backends.keys().copied().collect();
        }
        while let Some(ip) = self.doubted.pop_first() {
            let Some(backend) = self.backends.get_mut(&ip) else { continue };
            backend.route = netlink.route_to(ip)?;
            let hops = backend.route.hops();
            let is_usable =
                |hop: &&Hop| view.interface_on(hop.link).is_some_and(|it| it.1.is_running());
            let needed: Vec<Key> =
                hops.iter().filter(is_usable).map(|hop| neighbour(ip, hop)).collect();
            for key in &needed {
                self.neighbours.follow(netlink, *key, ip, now);
            }
            for key in backend.neighbours.iter().filter(|key| !needed.contains(key)) {
                self.neighbours.unfollow(*key, ip);
            }
            backend.neighbours = needed;
            self.touched.insert(ip);
        }
        Ok(())
    }

    /// Takes a router's word that our packet from `source` to `backend` exceeded `mtu`.
    pub fn lower_mtu(&mut self, source: IpAddr, backend: IpAddr, mtu: u32, now: Instant) {
        // Anyone can forge the error, so it cannot go below what every path must carry.
        let mtu = mtu.max(if backend.is_ipv4() { 576 } else { 1280 });
        if let Some(Backend { reported: Some(Ok(Road::Via(hop))), .. }) =
            self.backends.get(&backend)
            && hop.source == source
            && mtu < hop.mtu
        {
            tracing::info!("a router reports that the path to {backend} has an MTU of {mtu}");
            self.learnt_mtus.insert(backend, (mtu, now + LEARNT_MTU_LIFETIME));
            self.touched.insert(backend);
        }
    }

    pub fn expire_mtus(&mut self, now: Instant) {
        let expired = self.learnt_mtus.extract_if(.., |_, (_, until)| *until <= now);
        self.touched.extend(expired.map(|(ip, _)| ip));
    }

    pub fn take_changes(
        &mut self,
        mirror: &Mirror,
        view: &View,
    ) -> BTreeMap<IpAddr, Result<Road, NoRoad>> {
        let mut touched = mem::take(&mut self.touched);
        touched.append(&mut self.neighbours.take_affected());
        let mut changes = BTreeMap::new();
        for ip in touched {
            let Some(backend) = self.backends.get_mut(&ip) else { continue };
            let resolution = |key| self.neighbours.resolution(key);
            let mut road = road(ip, &backend.route, resolution, mirror, view);
            if let (Ok(Road::Via(hop)), Some((mtu, _))) = (&mut road, self.learnt_mtus.get(&ip)) {
                hop.mtu = hop.mtu.min(*mtu);
            }
            // The old gateway serves for the moment that it takes to resolve a new one.
            let old_road_serves = matches!(road, Err(NoRoad::Resolving(_)))
                && matches!(&backend.reported, Some(Ok(Road::Via(hop))) if is_running(view, hop));
            if !old_road_serves && backend.reported.as_ref() != Some(&road) {
                backend.reported = Some(road.clone());
                changes.insert(ip, road);
            }
        }
        changes
    }
}

pub(super) fn road(
    backend: IpAddr,
    route: &Route,
    resolution: impl Fn(Key) -> Resolution,
    mirror: &Mirror,
    view: &View,
) -> Result<Road, NoRoad> {
    let (hops, kernels_source, route_mtu) = match route {
        Route::Local => return Ok(Road::Local),
        Route::Unreachable => return Err(NoRoad::NoRoute),
        Route::Encapsulated => return Err(NoRoad::Encapsulated),
        Route::Unicast { hops, source, mtu } => (hops, *source, *mtu),
    };
    let via = |hop: &Hop| {
        let name = || mirror.name_of(hop.link);
        let (interface, link) =
            view.interface_on(hop.link).ok_or_else(|| NoRoad::OtherInterface(name()))?;
        let source_mac =
            link.mac.filter(|_| link.is_running()).ok_or_else(|| NoRoad::InterfaceDown(name()))?;
        let kernels_source = kernels_source.filter(|_| hop.link == hops[0].link);
        let source = view
            .source(backend, hop.link, kernels_source)
            .ok_or_else(|| NoRoad::NoSource(name()))?;
        let key = neighbour(backend, hop);
        let destination_mac = match resolution(key) {
            Resolution::Known(mac) => mac,
            Resolution::Pending => return Err(NoRoad::Resolving(key.ip)),
            Resolution::Silent => return Err(NoRoad::Silent(key.ip, name())),
            Resolution::TableFull => {
                return Err(NoRoad::NeighbourTableFull(if key.ip.is_ipv4() { 4 } else { 6 }));
            }
        };
        Ok(Road::Via(NextHop {
            device: interface.device.index,
            vlan: interface.vlan,
            source_mac,
            destination_mac,
            source,
            mtu: route_mtu.map_or(link.mtu, |mtu| mtu.min(link.mtu)),
            on_link: key.ip == backend,
        }))
    };
    via(&hops[0]).or_else(|reason| hops[1..].iter().find_map(|hop| via(hop).ok()).ok_or(reason))
}

fn neighbour(backend: IpAddr, hop: &Hop) -> Key {
    Key { link: hop.link, ip: hop.gateway.unwrap_or(backend) }
}

fn is_running(view: &View, hop: &NextHop) -> bool {
    view.interfaces.iter().any(|(interface, link)| {
        (interface.device.index, interface.vlan) == (hop.device, hop.vlan) && link.is_running()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_learnt_mtu_needs_our_source_has_a_floor_and_expires() {
        let (source, backend) = (IpAddr::from([10, 0, 1, 1]), IpAddr::from([10, 0, 2, 1]));
        let hop = NextHop {
            device: 2,
            vlan: None,
            source_mac: [2; 6],
            destination_mac: [4; 6],
            source,
            mtu: 1500,
            on_link: false,
        };
        let mut roads = Roads::default();
        roads.add(backend);
        roads.backends.get_mut(&backend).unwrap().reported = Some(Ok(Road::Via(hop)));
        let now = Instant::now();

        roads.lower_mtu(backend, backend, 1400, now);
        roads.lower_mtu(source, source, 1400, now);
        roads.lower_mtu(source, backend, 9000, now);
        assert!(roads.learnt_mtus.is_empty());

        roads.lower_mtu(source, backend, 68, now);
        roads.expire_mtus(now + Duration::from_secs(599));
        assert_eq!(roads.learnt_mtus[&backend].0, 576);

        roads.touched.clear();
        roads.expire_mtus(now + Duration::from_secs(600));
        assert!(roads.learnt_mtus.is_empty() && roads.touched.contains(&backend));
    }
}
