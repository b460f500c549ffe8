//! Which pools have backends given by DNS name, and handing them the answers.

use std::collections::{BTreeMap, BTreeSet};

use tracing::warn;

use crate::{
    config::{self, BackendAddress, Config, Desired},
    health::Discovery,
};

pub struct Names {
    discovery: Discovery,
    /// Only pools that have some.
    by_pool: BTreeMap<String, BTreeSet<BackendAddress>>,
}

impl Names {
    pub fn new(config: &Config) -> Self {
        Self { discovery: Discovery::new(&config.node.resolvers), by_pool: BTreeMap::new() }
    }

    pub fn follow_config(&mut self, config: &Config) {
        self.discovery.set_resolvers(&config.node.resolvers);
        let pools = config.pools.iter().map(|(name, pool)| (name.clone(), names_in(pool)));
        self.by_pool = pools.filter(|(_, names)| !names.is_empty()).collect();
        self.subscribe();
    }

    /// Follows the names that one pool has now, and gives `desired` their latest answers.
    pub fn resolve(&mut self, pool: &str, desired: &mut Desired) {
        let names = desired.config().pools.get(pool).map(names_in).unwrap_or_default();
        let before = self.by_pool.remove(pool).unwrap_or_default();
        if !names.is_empty() {
            self.by_pool.insert(pool.to_owned(), names.clone());
        }
        if names != before {
            self.subscribe();
        }
        for name in &names {
            let Some(mut answer) = self.discovery.answer(name) else { continue };
            answer.sort_unstable();
            if desired.answers().get(pool).and_then(|answers| answers.get(name)) != Some(&answer) {
                for problem in desired.set_resolved(pool, name, answer) {
                    warn!("pool {pool}: leaving out an address of {name}: {problem}");
                }
            }
        }
    }

    /// Waits until a name's answer changes. Cancel-safe.
    pub async fn next(&mut self) -> String {
        self.discovery.recv().await
    }

    pub fn users(&self, name: &str) -> Vec<String> {
        let uses = |names: &BTreeSet<_>| names.iter().filter_map(host).any(|host| host == name);
        self.by_pool.iter().filter(|(_, names)| uses(names)).map(|(pool, _)| pool.clone()).collect()
    }

    pub fn warnings(&self, pool: &str) -> impl Iterator<Item = String> {
        self.by_pool.get(pool).into_iter().flatten().filter_map(host).filter_map(|name| {
            let pending = self.discovery.is_pending(name).then_some("waiting for DNS");
            Some(format!("{name}: {}", self.discovery.problem(name).or(pending)?))
        })
    }

    fn subscribe(&mut self) {
        let names = self.by_pool.values().flatten().filter_map(host);
        self.discovery.set(names.map(String::from).collect());
    }
}

fn names_in(pool: &config::Pool) -> BTreeSet<BackendAddress> {
    let addresses = pool.backends.iter().map(|backend| &backend.address);
    addresses.filter(|address| host(address).is_some()).cloned().collect()
}

fn host(address: &BackendAddress) -> Option<&str> {
    match address {
        BackendAddress::Name { name, .. } => Some(name),
        BackendAddress::Ip(_) => None,
    }
}
