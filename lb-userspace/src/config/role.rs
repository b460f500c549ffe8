//! One file serves every tier, and each daemon sees only its own part.

use std::{collections::BTreeSet, fmt};

use super::{Config, Keyword, Place, Problem};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    #[default]
    Balancer,
    Proxy,
    Dns,
}

impl Config {
    /// Drops the other tiers' sections, and the pools that only they use. So a daemon neither
    /// probes those, nor accepts a drain that could have no effect.
    pub fn part_for(mut self, role: Role) -> Result<Self, Problem> {
        self.check_has_work(role)?;
        let others = Role::all().filter(|other| *other != role);
        let foreign: BTreeSet<_> = others.flat_map(|other| self.pools_of(other)).collect();
        let own = self.pools_of(role);
        self.pools.retain(|name, _| own.contains(name) || !foreign.contains(name));
        if role != Role::Balancer {
            self.services.clear();
        }
        if role != Role::Proxy {
            self.sites.clear();
        }
        if role != Role::Dns {
            self.dns.clear();
        }
        Ok(self)
    }

    /// The port of the backends that name none, if the proxy uses this pool.
    pub fn http_port(&self, pool: &str) -> Option<u16> {
        self.sites.values().flat_map(|site| site.pools()).find(|used| *used == pool)?;
        let upstream = &self.pools.get(pool)?.http;
        let mut passed = self.sites.values().flat_map(|site| &site.passthrough);
        let is_tls = upstream.tls.is_some() || passed.any(|it| it.pool == pool);
        Some(upstream.port.unwrap_or(if is_tls { 443 } else { 80 }))
    }

    /// The port that a check falls back to, if the DNS tier uses this pool. A ping would need privilege.
    pub fn dns_check_port(&self, pool: &str) -> Option<u16> {
        self.dns.values().flat_map(|server| server.pools()).any(|used| used == pool).then_some(80)
    }

    pub(super) fn pools_of(&self, role: Role) -> BTreeSet<String> {
        match role {
            Role::Balancer => {
                self.services.values().flat_map(|service| service.pools.keys().cloned()).collect()
            }
            Role::Proxy => {
                self.sites.values().flat_map(|site| site.pools().map(String::from)).collect()
            }
            Role::Dns => self.dns.values().flat_map(|it| it.pools().map(String::from)).collect(),
        }
    }

    pub(super) fn check_has_work(&self, role: Role) -> Result<(), Problem> {
        match role {
            Role::Balancer if self.node.interfaces.is_empty() => Err(Problem::new(
                "the config names no interface for the balancer",
                "add interfaces = [\"eth0\"] under [node], or start `lodestone proxy` or `lodestone dns`",
            )
            .at(Place::of(&["node"]))),
            Role::Proxy if self.sites.is_empty() => Err(Problem::new(
                "the config has no site for the proxy",
                "add an [http.NAME] with `listen` and `routes`",
            )),
            Role::Dns if self.dns.is_empty() => Err(Problem::new(
                "the config has no server for the DNS tier",
                "add a [dns.NAME] with `listen` and `names`",
            )),
            _ => Ok(()),
        }
    }
}

impl Role {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::WORDS.iter().map(|(_, role)| *role)
    }
}

impl Keyword for Role {
    const WHAT: &str = "tier";
    const WORDS: &[(&str, Self)] =
        &[("balancer", Self::Balancer), ("proxy", Self::Proxy), ("dns", Self::Dns)];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
