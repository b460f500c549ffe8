//! Keeps the pools in step with the config and its overrides, and takes a step back on request.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Instant, SystemTime},
};

use super::{Driven, Pools, Reach};
use crate::{
    config::{self, Affinity, Config, Desired},
    daemon::Selection,
    health::Recipe,
    pool::{Member, Pool, Settings},
};

/// Some pools as they were before a change; `None` for one that did not exist.
#[derive(Default)]
pub struct Checkpoint(BTreeMap<String, Option<Driven>>);

impl Pools {
    pub(in crate::daemon) fn follow_whole_config(
        &mut self,
        desired: &mut Desired,
        reach: &impl Reach,
        now: Instant,
    ) {
        let all = self.pools.keys().chain(desired.config().pools.keys()).cloned().collect();
        self.follow_config(&all, desired, reach, now);
    }

    /// Health and flows survive. A pool that has left stays until its flows finish.
    pub(in crate::daemon) fn follow_config(
        &mut self,
        affected: &BTreeSet<String>,
        desired: &mut Desired,
        reach: &impl Reach,
        now: Instant,
    ) {
        let config = desired.config();
        let sticky: BTreeSet<_> = (config.services.values())
            .filter(|service| matches!(service.affinity, Affinity::Source { .. }))
            .flat_map(|service| service.pools.keys())
            .collect();
        for (name, pool) in affected.iter().filter_map(|name| config.pools.get_key_value(name)) {
            let recipe = Recipe::new(config, name, |vip| reach.can_send_to(vip));
            let settings = Settings::new(pool, recipe.checks(), sticky.contains(name));
            let driven = self
                .pools
                .entry(name.clone())
                .or_insert_with(|| Driven::new(settings.clone(), now));
            driven.pool.configure(settings);
            driven.recipe = Some(recipe);
        }
        for (name, driven) in &mut self.pools {
            if !config.pools.contains_key(name) && driven.recipe.take().is_some() {
                driven
                    .pool
                    .configure(Settings { probes: Vec::new(), ..driven.pool.settings().clone() });
                self.marks.changed.insert(name.clone());
            }
        }
        self.names.follow_config(config);
        affected.iter().for_each(|name| self.follow_members(name, desired, now));
    }

    /// Writes the recipes again if the tier has doubted them.
    pub(in crate::daemon) fn follow_reach(
        &mut self,
        desired: &mut Desired,
        reach: &impl Reach,
        now: Instant,
    ) {
        if mem::take(&mut self.marks.reach) {
            self.follow_whole_config(desired, reach, now);
        }
    }

    pub(in crate::daemon) fn follow_members(
        &mut self,
        name: &str,
        desired: &mut Desired,
        now: Instant,
    ) {
        let Some(Driven { pool, origins, gathers_until, .. }) = self.pools.get_mut(name) else {
            return;
        };
        // A change is due to forward when its reply goes out.
        *gathers_until = None;
        self.names.resolve(name, desired);
        let members = desired.members(name);
        // The tier gives a pool that follows another instance its members.
        if desired.config().pools.get(name).is_none_or(|pool| pool.follow.is_none()) {
            pool.set_members(members.iter().map(Member::from), now)
                .expect("the config's limit on a pool's size is the pool's own");
        }
        for member in members {
            match member.drain_deadline {
                Some(deadline) => pool.drain(member.endpoint, instant_of(deadline, now), now),
                None => pool.enable(member.endpoint),
            }
            match &member.name {
                Some(origin) => origins.insert(member.endpoint, origin.clone()),
                None => origins.remove(&member.endpoint),
            };
        }
        for marked in [&mut self.marks.touched, &mut self.marks.regrouped, &mut self.marks.unprobed]
        {
            marked.insert(name.to_owned());
        }
        self.marks.memory = true;
    }

    /// Cuts the flows of the selected backends that are no longer members, and says so.
    pub(in crate::daemon) fn cut(
        &mut self,
        selection: &Selection,
        checkpoint: &mut Checkpoint,
    ) -> Vec<String> {
        let selected = self.selected(selection).unwrap_or_default().into_iter();
        let doomed: Vec<_> = selected
            .filter(|(_, backend)| backend.is_removed())
            .map(|(pool, backend)| (pool.to_owned(), backend.endpoint()))
            .collect();
        for (name, endpoint) in &doomed {
            self.record(name, checkpoint);
            if let Some(driven) = self.pools.get_mut(name) {
                driven.gathers_until = None;
            }
            self.feed(name, |pool| pool.cut(*endpoint));
        }
        doomed
            .iter()
            .map(|(pool, endpoint)| format!("pool {pool}: cut the flows of {endpoint}"))
            .collect()
    }

    /// Adds one pool to a checkpoint, unless it is there already.
    pub(in crate::daemon) fn record(&self, name: &str, checkpoint: &mut Checkpoint) {
        checkpoint.0.entry(name.to_owned()).or_insert_with(|| self.pools.get(name).cloned());
    }

    pub(in crate::daemon) fn restore(&mut self, checkpoint: Checkpoint, config: &Config) {
        for (name, driven) in checkpoint.0 {
            self.marks.all(&name);
            match driven {
                Some(driven) => self.pools.insert(name, driven),
                None => self.pools.remove(&name),
            };
        }
        self.names.follow_config(config);
    }
}

impl Driven {
    pub(super) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            pool: Pool::new(settings, now),
            recipe: None,
            origins: BTreeMap::new(),
            gathers_until: None,
        }
    }
}

impl From<&config::Member> for Member {
    fn from(member: &config::Member) -> Self {
        let config::Member { endpoint, weight, backup, .. } = *member;
        Self { endpoint, weight, backup, quic_id: member.quic_id.clone() }
    }
}

/// Deadlines are stored by the wall clock, which alone outlives a reboot.
pub(super) fn instant_of(deadline: SystemTime, now: Instant) -> Instant {
    let left = deadline.duration_since(SystemTime::now()).unwrap_or_default();
    now + left.min(config::limits::DURATION)
}
