//! The road to each backend, and which pools must hear when one changes.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    config::{Announce, Config, Endpoint, Forward, Service},
    daemon::Pools,
    net::NoRoad,
    plan::Road,
    pool::{Backend, Pool},
    small_set::SmallSet,
};

#[derive(Default)]
pub struct Roads {
    destinations: BTreeMap<IpAddr, Destination>,
    by_pool: BTreeMap<String, BTreeSet<IpAddr>>,
    /// The services that use each pool.
    users: BTreeMap<String, Vec<Arc<Service>>>,
    host_addresses: BTreeSet<IpAddr>,
}

#[derive(Default)]
struct Destination {
    /// `None` until the network has answered.
    road: Option<Result<Road, NoRoad>>,
    pools: SmallSet<String>,
}

impl Roads {
    pub fn to(&self, backend: IpAddr) -> Option<Road> {
        self.known(backend)?.as_ref().ok().copied()
    }

    pub fn is_pending(&self, backend: IpAddr) -> bool {
        matches!(self.known(backend), None | Some(Err(NoRoad::Resolving(_))))
    }

    /// Whether a service leads to the pool.
    pub fn is_used(&self, pool: &str) -> bool {
        self.users.contains_key(pool)
    }

    pub fn configure(&mut self, config: &Config) {
        self.users.clear();
        for service in config.services.values().cloned().map(Arc::new) {
            for pool in service.pools.keys() {
                self.users.entry(pool.clone()).or_default().push(service.clone());
            }
        }
    }

    pub fn follow_host(&mut self, addresses: &BTreeSet<IpAddr>, pools: &mut Pools) {
        self.host_addresses.clone_from(addresses);
        let local =
            self.destinations.values().filter(|it| matches!(it.road, Some(Ok(Road::Local))));
        local.flat_map(|it| it.pools.iter()).for_each(|name| self.tell(name, pools));
    }

    /// Follows the pools' backends. Gives the addresses that are new, and those that are gone.
    pub fn survey(
        &mut self,
        regrouped: BTreeSet<String>,
        pools: &mut Pools,
    ) -> (Vec<IpAddr>, Vec<IpAddr>) {
        let (mut added, mut left) = (Vec::new(), Vec::new());
        for name in regrouped {
            let backends = pools.get(&name).map(Pool::backends).unwrap_or_default();
            let now: BTreeSet<_> = backends.iter().map(|backend| backend.endpoint().ip).collect();
            let before = self.by_pool.remove(&name).unwrap_or_default();
            for &ip in now.difference(&before) {
                added.extend(Some(ip).filter(|ip| !self.destinations.contains_key(ip)));
                self.destinations.entry(ip).or_default().pools.insert(name.clone());
            }
            left.extend(before.difference(&now).map(|&ip| (ip, name.clone())));
            self.tell(&name, pools);
            if !now.is_empty() {
                self.by_pool.insert(name, now);
            }
        }

        // Only now, or an address that moves between pools would lose its road.
        let mut removed = Vec::new();
        for (ip, pool) in left {
            if let Entry::Occupied(mut destination) = self.destinations.entry(ip) {
                destination.get_mut().pools.remove(&pool);
                if destination.get().pools.is_empty() {
                    removed.push(destination.remove_entry().0);
                }
            }
        }
        (added, removed)
    }

    pub fn learn(&mut self, roads: BTreeMap<IpAddr, Result<Road, NoRoad>>, pools: &mut Pools) {
        let mut affected = BTreeSet::new();
        for (ip, road) in roads {
            if let Some(destination) = self.destinations.get_mut(&ip) {
                destination.road = Some(road);
                affected.extend(destination.pools.iter().cloned());
            }
        }
        for name in affected {
            self.tell(&name, pools);
            pools.reroute(&name);
        }
    }

    pub fn known(&self, backend: IpAddr) -> Option<&Result<Road, NoRoad>> {
        self.destinations.get(&backend)?.road.as_ref()
    }

    fn tell(&self, name: &str, pools: &mut Pools) {
        let users = self.users.get(name).map(Vec::as_slice).unwrap_or_default();
        let on_link_only = users.iter().any(|service| service.forward == Forward::L2);
        pools.feed(name, |pool| {
            let judge =
                |backend: &Backend| (backend.endpoint(), self.judge(backend, users, on_link_only));
            for (endpoint, road) in pool.backends().iter().map(judge).collect::<Vec<_>>() {
                pool.set_road(endpoint, road);
            }
        });
    }

    fn judge(
        &self,
        backend: &Backend,
        users: &[Arc<Service>],
        on_link_only: bool,
    ) -> Result<(), String> {
        let ip = backend.endpoint().ip;
        match self.known(ip) {
            // It takes nothing before its first check, and is `unknown` rather than `down`.
            _ if self.is_pending(ip) && backend.known_health().is_none() => Ok(()),
            None => Err("its route is not known yet".into()),
            Some(Err(no_road)) => Err(no_road.to_string()),
            Some(Ok(Road::Via(hop))) if on_link_only && !hop.on_link => {
                Err("it is behind a router, which forward = \"l2\" cannot cross; use a tunnel"
                    .into())
            }
            Some(Ok(Road::Local)) => {
                users.iter().try_for_each(|service| self.judge_local(backend.endpoint(), service))
            }
            Some(Ok(_)) => Ok(()),
        }
    }

    /// This host gets its packets as they came, which no probe of its own can imitate.
    fn judge_local(&self, backend: Endpoint, service: &Service) -> Result<(), String> {
        for listen in &service.listen {
            let vip = listen.address;
            if backend.port.is_some_and(|port| [listen.first_port, listen.last_port] != [port; 2]) {
                return Err(format!(
                    "it is this host, for which NAT cannot map the port of {listen}; \
                     serve that port, and give this backend none"
                ));
            }
            // An announced address comes only once the service is ready.
            if service.announce != Announce::Address && !self.host_addresses.contains(&vip) {
                let fix = match service.forward {
                    Forward::Nat => "add that address to lo",
                    _ => "run `lodestone agent` here",
                };
                return Err(format!("it is this host, which does not hold {vip}; {fix}"));
            }
        }
        Ok(())
    }
}
