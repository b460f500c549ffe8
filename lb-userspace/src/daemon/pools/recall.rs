//! What the pools carry over a restart: health, and the removed backends that still hold flows.

use std::{
    collections::BTreeMap,
    time::{Instant, SystemTime},
};

use super::{Driven, Pools, follow::instant_of};
use crate::{
    config::{self, Endpoint},
    pool::{Backend, Member, Settings},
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
                if pool.backend(endpoint).is_none() {
                    let deadline = removal_deadline.map(|deadline| instant_of(deadline, now));
                    let deadline = deadline.unwrap_or(now + pool.settings().drain_timeout);
                    let member = Member { endpoint, weight: 0, backup: false, quic_id: None };
                    pool.restore_removed(member, deadline, now);
                }
                if let Some(health) = health {
                    pool.restore(endpoint, &health);
                }
            }
        }
    }
}
