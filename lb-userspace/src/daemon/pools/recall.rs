//! What the pools carry over a restart: health, and the removed backends that still hold flows.

use std::{
    collections::BTreeMap,
    time::{Instant, SystemTime},
};

use super::{Driven, Pools, follow::instant_of};
use crate::{
    config::{self, Desired, Endpoint},
    pool::{Backend, Member, Pool, Settings},
    store::Remembered,
};

type Recollection = BTreeMap<String, BTreeMap<Endpoint, Remembered>>;

impl Pools {
    pub(in crate::daemon) fn backend_count(&self) -> usize {
        self.iter().map(|(_, pool)| pool.backends().len()).sum()
    }

    pub(in crate::daemon) fn memory(&self) -> Recollection {
        let (now, wall_clock) = (Instant::now(), SystemTime::now());
        let remember = |backend: &Backend| {
            let removal = backend.drain_deadline().filter(|_| backend.is_removed());
            let remembered = Remembered {
                health: backend.known_health(),
                removal_deadline: removal.map(|at| wall_clock + at.saturating_duration_since(now)),
            };
            (backend.endpoint(), remembered)
        };
        let pools = self.iter();
        pools
            .map(|(name, pool)| (name.into(), pool.backends().iter().map(remember).collect()))
            .collect()
    }

    pub(in crate::daemon) fn recall(&mut self, pools: Recollection, now: Instant) {
        for (name, backends) in pools {
            self.marks.all(&name);
            let retired =
                || Driven::new(Settings::new(&config::Pool::default(), Vec::new(), false), now);
            let pool = &mut self.pools.entry(name).or_insert_with(retired).pool;
            for (endpoint, Remembered { health, removal_deadline }) in backends {
                restore_removed(pool, endpoint, removal_deadline, now);
                if let Some(health) = health {
                    pool.restore(endpoint, &health);
                }
            }
        }
    }

    /// For a balancer that takes over nothing, or remembers nothing. Backends that it knew, or that
    /// an override removed, may hold connections that came by another balancer. Their health is out
    /// of date.
    pub(in crate::daemon) fn recall_removed(
        &mut self,
        mut pools: Recollection,
        desired: &Desired,
        now: Instant,
    ) {
        for (name, Driven { pool, .. }) in &mut self.pools {
            for (endpoint, remembered) in pools.remove(name).unwrap_or_default() {
                restore_removed(pool, endpoint, remembered.removal_deadline, now);
            }
            for endpoint in desired.overrides().of(name).filter_map(|(it, _)| it.endpoint()) {
                restore_removed(pool, endpoint, None, now);
            }
        }
    }
}

/// Does nothing for a backend that is listed.
fn restore_removed(
    pool: &mut Pool,
    endpoint: Endpoint,
    deadline: Option<SystemTime>,
    now: Instant,
) {
    let deadline = deadline.map(|deadline| instant_of(deadline, now));
    let deadline = deadline.unwrap_or(now + pool.settings().drain_timeout);
    pool.restore_removed(
        Member { endpoint, weight: 0, backup: false, quic_id: None },
        deadline,
        now,
    );
}
