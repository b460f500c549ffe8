//! Turns config text into plans, for a data plane that runs without a daemon or a network.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Instant};

use anyhow::Result;
use lodestone::{
    config::{self, Affinity, Config},
    plan::{Device, Holdings, Host, Interface, Plan, Road},
    pool::{self, Member, Pool},
};

/// The kernel's test run presents every packet as arriving on the interface with this index.
pub const LOOPBACK: u32 = 1;

/// Nothing is probed, so every backend is up until its [`Pool`] is told otherwise.
pub struct Planner {
    pub config: Config,
    /// One that leaves the config stays here and finishes its flows, until it is taken out.
    pub pools: BTreeMap<String, Pool>,
    pub host: Host,
    last: Plan,
}

impl Planner {
    /// For a host that has `addresses` on the interface [`LOOPBACK`], with an MTU of 1500.
    pub fn new(addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        let device = Device { name: "lo".into(), index: LOOPBACK };
        let receivers = vec![LOOPBACK];
        let nat_range = 10_000..=32_767;
        let host = Host {
            interfaces: vec![Interface {
                name: "lo".into(),
                device,
                receivers,
                vlan: None,
                mtu: 1500,
            }],
            addresses: addresses.into_iter().collect(),
            nat_ports: nat_range.clone().collect(),
            nat_range: Some(nat_range),
            ..Host::default()
        };
        Self { config: Config::default(), pools: BTreeMap::new(), host, last: Plan::default() }
    }

    /// `text` is a config that goes on from within its `[node]` section.
    pub fn configure(&mut self, text: &str) -> Result<()> {
        self.config = config::parse("the config", &format!("[node]\ninterfaces = ['lo']\n{text}"))?;
        let now = Instant::now();
        for (name, section) in &self.config.pools {
            let by_source = self.config.services.values().any(|service| {
                matches!(service.affinity, Affinity::Source { .. })
                    && service.pools.contains_key(name)
            });
            let settings = pool::Settings::new(section, Vec::new(), by_source);
            let pool = self.pools.entry(name.clone());
            let pool = pool.or_insert_with(|| Pool::new(settings.clone(), now));
            pool.configure(settings);
            pool.set_members(members(section), now)?;
        }
        for (name, pool) in &mut self.pools {
            if !self.config.pools.contains_key(name) {
                pool.set_members([], now)?;
            }
        }
        Ok(())
    }

    /// As in the daemon, the parts that have not changed keep their pointers.
    pub fn plan(
        &mut self,
        road: impl Fn(IpAddr) -> Option<Road>,
        holdings: impl Fn(IpAddr) -> Holdings,
    ) -> &Plan {
        let plan = &mut self.last;
        plan.pools.retain(|name, _| self.pools.contains_key(name));
        for (name, pool) in &mut self.pools {
            pool.advance(Instant::now());
            plan.set_pool(name, Some(pool), &road);
            let planned = plan.pools.get_mut(name).expect("it was just planned");
            for position in 0..planned.backends.len() {
                let held = holdings(planned.backends[position].endpoint.ip);
                if planned.backends[position].holdings != held {
                    Arc::make_mut(planned).backends[position].holdings = held;
                }
            }
        }
        replace_if_changed(&mut plan.host, &self.host);
        replace_if_changed(&mut plan.services, &self.config.services);
        plan
    }
}

fn replace_if_changed<T: Clone + PartialEq>(part: &mut Arc<T>, value: &T) {
    if **part != *value {
        *part = Arc::new(value.clone());
    }
}

fn members(pool: &config::Pool) -> impl Iterator<Item = Member> {
    pool.backends.iter().cloned().filter_map(
        |config::Backend { address, weight, backup, quic_id }| {
            Some(Member { endpoint: address.endpoint()?, weight, backup, quic_id })
        },
    )
}
