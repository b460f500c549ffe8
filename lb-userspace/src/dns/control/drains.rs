//! A drained backend is idle once resolvers have forgotten it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{config::Config, daemon::Pools, pool::Flows};

#[derive(Default)]
pub struct Drains {
    /// Each pool's longest TTL.
    ttls: BTreeMap<String, Duration>,
    /// Until when answers may be cached that had a longer one.
    outlived: BTreeMap<String, Instant>,
}

impl Drains {
    pub fn configure(&mut self, config: &Config, now: Instant) {
        let before = std::mem::take(&mut self.ttls);
        for name in config.dns.values().flat_map(|server| server.names.values()) {
            for pool in name.pools() {
                let longest = self.ttls.entry(pool.into()).or_default();
                *longest = name.ttl.max(*longest);
            }
        }
        for (pool, ttl) in before {
            if ttl > self.ttl(&pool) {
                let until = self.outlived.entry(pool).or_insert(now);
                *until = (now + ttl).max(*until);
            }
        }
    }

    pub fn advance(&mut self, pools: &mut Pools, now: Instant) {
        self.outlived.retain(|_, until| now < *until);
        let waiting = pools.iter().filter(|(name, pool)| {
            let mut backends = pool.backends().iter();
            backends.any(|it| it.drain_deadline().is_some() && !it.is_idle())
                && !self.outlived.contains_key(*name)
        });
        for name in waiting.map(|(name, _)| name.to_owned()).collect::<Vec<_>>() {
            // A count ends only the drains that began before it.
            if let Some(began) = now.checked_sub(self.ttl(&name)) {
                pools.feed(&name, |pool| pool.count_flows(began, |_| Flows::default()));
            }
        }
    }

    fn ttl(&self, pool: &str) -> Duration {
        self.ttls.get(pool).copied().unwrap_or_default()
    }
}
