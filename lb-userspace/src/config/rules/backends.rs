//! The rules for a pool's backends, whether they come from the file, the API or DNS.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use super::{Result, unusable};
use crate::config::{
    Affinity, Backend, BackendAddress, Config, Forward, Keyword, Place, Problem, format_quic_id,
    limits, problem::at_most,
};

/// What the services ask of each pool, gathered once so that a check reads no service.
#[derive(Clone, Debug)]
pub struct BackendRules {
    /// Each VIP, and a service that has it.
    vips: HashMap<IpAddr, String>,
    /// Only the pools that a service uses.
    demands: BTreeMap<String, Demands>,
    /// Pools that splits join, whose QUIC server IDs therefore meet in one service.
    quic_groups: Vec<BTreeSet<String>>,
}

/// Each demand is kept as the name of a service that makes it.
#[derive(Clone, Debug, Default)]
struct Demands {
    ipv4_only: Option<String>,
    ipv6_only: Option<String>,
    no_port: Option<(String, Forward)>,
    quic_group: Option<usize>,
}

impl BackendRules {
    pub fn new(config: &Config) -> Self {
        let mut rules =
            Self { vips: HashMap::new(), demands: BTreeMap::new(), quic_groups: Vec::new() };
        for (name, service) in &config.services {
            rules.vips.extend(service.listen.iter().map(|listen| (listen.address, name.clone())));
            for pool in service.pools.keys() {
                let demands = rules.demands.entry(pool.clone()).or_default();
                if service.forward != Forward::Nat {
                    demands.no_port.get_or_insert_with(|| (name.clone(), service.forward));
                    continue;
                }
                for listen in &service.listen {
                    let family = match listen.address {
                        IpAddr::V4(_) => &mut demands.ipv4_only,
                        IpAddr::V6(_) => &mut demands.ipv6_only,
                    };
                    family.get_or_insert_with(|| name.clone());
                }
            }
            if service.affinity == Affinity::Quic {
                rules.join_quic_group(service.pools.keys());
            }
        }
        rules
    }

    pub fn check_all(&self, config: &Config) -> Result {
        let total = config.pools.values().map(|pool| pool.backends.len()).sum();
        Self::check_total(total).map_err(|problem| problem.at(Place::of(&["pool"])))?;
        for (name, pool) in &config.pools {
            self.check_list(name, pool.table_size, &pool.backends)?;
        }
        let backends_of = |pool: &str| config.pools[pool].backends.as_slice();
        self.quic_groups.iter().try_for_each(|group| check_quic_ids(group, backends_of))
    }

    /// Checks `backends` as the new list of `pool`.
    pub fn check_pool(&self, config: &Config, pool: &str, backends: &[Backend]) -> Result {
        if config.pools[pool].follow.is_some() {
            let cause = format!("pool `{pool}` follows another instance");
            return Err(Problem::new(cause, "change its backends there"));
        }
        self.check_list(pool, config.pools[pool].table_size, backends)?;
        let Some(group) = self.demands.get(pool).and_then(|it| it.quic_group) else {
            return Ok(());
        };
        check_quic_ids(&self.quic_groups[group], |name| {
            if name == pool { backends } else { &config.pools[name].backends }
        })
    }

    pub fn check_total(total: usize) -> Result {
        at_most(total, limits::BACKENDS, "backends in all")
    }

    pub fn check_size(table_size: u32, backends: usize) -> Result {
        at_most(backends, limits::BACKENDS_IN_POOL, "backends in one pool")?;
        let least = limits::MIN_SLOTS_PER_BACKEND;
        if backends * least <= table_size as usize {
            return Ok(());
        }
        Err(Problem::new(
            format!("a table of {table_size} slots is too small for {backends} backends"),
            format!(
                "raise `table_size`: a backend needs {least} slots, and about 100 for an even load"
            ),
        ))
    }

    pub fn check_address(&self, pool: &str, address: &BackendAddress) -> Result {
        let demands = self.demands.get(pool);
        if let (Some(port), Some((service, forward))) =
            (address.port(), demands.and_then(|it| it.no_port.as_ref()))
        {
            let forward = forward.name();
            return Err(Problem::new(
                format!(
                    "{address} has a port, which service `{service}` cannot use: `{forward}` keeps the port that the client dialled"
                ),
                format!("remove `:{port}`, or forward by `nat`"),
            ));
        }
        let Some(ip) = address.endpoint().map(|endpoint| endpoint.ip) else { return Ok(()) };
        let own_address = "write the backend's own address";
        // Programs on this host can reach loopback, in a pool that no service uses.
        if let Some(kind) = unusable(ip).filter(|_| demands.is_some() || !ip.is_loopback()) {
            return Err(Problem::new(
                format!("{ip} is {kind}, which cannot be a backend"),
                own_address,
            ));
        }
        let Some(demands) = demands else { return Ok(()) };
        if let Some(service) = self.vips.get(&ip) {
            let cause = format!("{ip} is a VIP of service `{service}`, so packets would loop");
            return Err(Problem::new(cause, own_address));
        }
        let (family, other) = match ip {
            IpAddr::V4(_) => ("IPv6", &demands.ipv6_only),
            IpAddr::V6(_) => ("IPv4", &demands.ipv4_only),
        };
        let Some(service) = other else { return Ok(()) };
        Err(Problem::new(
            format!("NAT cannot carry the {family} clients of service `{service}` to {ip}"),
            "give each address family its own service and pool, or use a tunnel",
        ))
    }

    /// Whether the pool's services can send to a backend's port.
    pub fn takes_ports(&self, pool: &str) -> bool {
        self.demands.get(pool).is_none_or(|demands| demands.no_port.is_none())
    }

    fn check_list(&self, pool: &str, table_size: u32, backends: &[Backend]) -> Result {
        let place = || Place::of(&["pool", pool, "backends"]);
        Self::check_size(table_size, backends.len()).map_err(|problem| problem.at(place()))?;
        let mut seen = HashSet::new();
        for (index, backend) in backends.iter().enumerate() {
            let checked = if seen.insert(&backend.address) {
                check_values(backend).and_then(|()| self.check_address(pool, &backend.address))
            } else {
                let cause = format!("{} is in pool `{pool}` twice", backend.address);
                Err(Problem::new(cause, "list it once; a `weight` gives it more traffic"))
            };
            checked.map_err(|problem| problem.at(place().index(index)))?;
        }
        Ok(())
    }

    fn join_quic_group<'a>(&mut self, pools: impl Iterator<Item = &'a String>) {
        let mut joined = None;
        for pool in pools {
            let group = self.demands[pool].quic_group.unwrap_or_else(|| {
                self.quic_groups.push(BTreeSet::from([pool.clone()]));
                self.quic_groups.len() - 1
            });
            let target = *joined.get_or_insert(group);
            if group == target {
                self.demands.entry(pool.clone()).or_default().quic_group = Some(target);
                continue;
            }
            for moved in std::mem::take(&mut self.quic_groups[group]) {
                self.demands.entry(moved.clone()).or_default().quic_group = Some(target);
                self.quic_groups[target].insert(moved);
            }
        }
    }
}

fn check_values(Backend { address, weight, quic_id, .. }: &Backend) -> Result {
    if *weight > limits::WEIGHT {
        let fix = format!("use 0 to {}; only the ratios matter", limits::WEIGHT);
        return Err(Problem::new(format!("the weight {weight} of {address} is out of range"), fix));
    }
    if quic_id.as_ref().is_some_and(|id| !(1..=limits::QUIC_ID_BYTES).contains(&id.len())) {
        let fix = format!("use 1 to {} bytes", limits::QUIC_ID_BYTES);
        return Err(Problem::new(format!("the `quic_id` of {address} has a wrong length"), fix));
    }
    Ok(())
}

/// Every backend needs an ID of the same length, which names no other backend.
fn check_quic_ids<'a>(
    group: &BTreeSet<String>,
    backends_of: impl Fn(&str) -> &'a [Backend],
) -> Result {
    let mut owners = BTreeMap::<&[u8], &BackendAddress>::new();
    for pool in group {
        for (index, Backend { address, quic_id, .. }) in backends_of(pool).iter().enumerate() {
            let place = || Place::of(&["pool", pool, "backends"]).index(index).key("quic_id");
            let refuse = |cause: String, fix: &str| Err(Problem::new(cause, fix).at(place()));
            if address.endpoint().is_none() {
                let cause = format!(
                    "affinity = \"quic\" needs one ID for each server, and {address} may name several"
                );
                return refuse(cause, "list the servers by address");
            }
            let Some(id) = quic_id else {
                let cause = format!("{address} has no `quic_id`, which affinity = \"quic\" needs");
                return refuse(cause, "give it the server ID that it puts in its connection IDs");
            };
            if let Some((first, owner)) =
                owners.first_key_value().filter(|(first, _)| first.len() != id.len())
            {
                let (ours, theirs) = (id.len(), first.len());
                let cause = format!(
                    "the `quic_id` of {address} has {ours} bytes, and that of {owner} {theirs}"
                );
                return refuse(cause, "use one length throughout a service");
            }
            if let Some(owner) = owners.insert(id, address).filter(|owner| *owner != address) {
                let cause =
                    format!("{owner} and {address} share the `quic_id` {}", format_quic_id(id));
                return refuse(cause, "give each server its own");
            }
        }
    }
    Ok(())
}
