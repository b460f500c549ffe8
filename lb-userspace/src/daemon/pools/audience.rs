//! `Watch` and `Pick`. A pool that nobody asks about costs nothing here.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::watch;

use super::{Pools, status::unknown_pool};
use crate::{
    config::Endpoint,
    daemon::Refusal,
    pool::{Picker, Schedule, Tables},
};

/// A pool's newest schedule; `None` once it has left the config.
type Latest = Option<Arc<Schedule>>;

#[derive(Default)]
pub struct Audience {
    watched: BTreeMap<String, watch::Sender<Latest>>,
    /// Each is brought up to date by its next pick.
    pickers: BTreeMap<String, (Picker, Freshness)>,
    tables: Tables,
}

#[derive(PartialEq)]
enum Freshness {
    Fresh,
    Stale,
}

impl Audience {
    /// Never waits: a watcher that lags finds only the newest.
    pub fn tell(&mut self, pool: &str, schedule: Option<&Schedule>) {
        if let Some(watchers) = self.watched.get(pool) {
            if watchers.borrow().as_deref() != schedule {
                watchers.send_replace(schedule.cloned().map(Arc::new));
            }
            if watchers.is_closed() || schedule.is_none() {
                self.watched.remove(pool);
            }
        }
        if schedule.is_none() {
            self.pickers.remove(pool);
        } else if let Some((_, freshness)) = self.pickers.get_mut(pool) {
            *freshness = Freshness::Stale;
        }
    }
}

impl Pools {
    pub fn watch(&mut self, pool: &str) -> Result<watch::Receiver<Latest>, Refusal> {
        let driven = self.pools.get(pool).filter(|driven| driven.recipe.is_some());
        let schedule = driven.ok_or_else(|| unknown_pool(pool))?.pool.schedule();
        let first = || watch::Sender::new(Some(Arc::new(schedule.clone())));
        Ok(self.audience.watched.entry(pool.into()).or_insert_with(first).subscribe())
    }

    /// Without a key, the schedulers that hash choose at random.
    pub fn pick(&mut self, pool: &str, key: Option<&str>) -> Result<Endpoint, Refusal> {
        let driven = self.pools.get(pool).filter(|driven| driven.recipe.is_some());
        let schedule = driven.ok_or_else(|| unknown_pool(pool))?.pool.schedule();
        let Audience { pickers, tables, .. } = &mut self.audience;
        let first = || (Picker::new(schedule.clone(), tables), Freshness::Fresh);
        let (picker, freshness) = pickers.entry(pool.into()).or_insert_with(first);
        if std::mem::replace(freshness, Freshness::Fresh) == Freshness::Stale {
            *picker = picker.successor(schedule.clone(), tables);
        }
        let picked = match key {
            Some(key) => picker.pick(key.as_bytes()),
            None => picker.pick_by_hash(fastrand::u32(..)),
        };
        let nobody = || Refusal::Unavailable(format!("no backend of pool {pool} is usable"));
        picked.map(|picked| picked.endpoint()).ok_or_else(nobody)
    }
}
