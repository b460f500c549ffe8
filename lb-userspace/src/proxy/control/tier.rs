//! How the daemon drives the proxy.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::{sleep_until, timeout_at};

use super::Proxy;
use crate::{
    api::proto::{Explanation, Status},
    config::{Config, Role},
    daemon::{Pools, Refusal, Tier},
};

/// Latency, counts and files are looked at this often.
const ROUND: Duration = Duration::from_secs(1);
/// Requests are counted this often while a drain waits for them.
const DRAIN_ROUND: Duration = Duration::from_millis(50);
/// So that a stream of failures cannot keep the daemon busy.
const REST: Duration = Duration::from_millis(10);

impl Tier for Proxy {
    const ROLE: Role = Role::Proxy;
    type Event = ();

    fn takes_over(&self) -> bool {
        self.0.borrow().lineage.takes_over()
    }

    fn admit(&self, config: &Config) -> Result<()> {
        self.0.borrow_mut().admit(config)
    }

    fn configure(&mut self, config: &Config) {
        let control = &mut *self.0.borrow_mut();
        control.followers.configure(config, &control.shared);
        control.next_config = Some(config.clone());
    }

    fn survey(&mut self, pools: &mut Pools) {
        self.0.borrow_mut().followers.feed(pools);
    }

    fn catch_up(&mut self, pools: &mut Pools, patience: Duration) {
        let control = &mut *self.0.borrow_mut();
        if control.lineage.takes_over() && !control.listeners.is_open() {
            control.followers.wait(patience);
        }
        control.followers.feed(pools);
    }

    fn apply(&mut self, pools: &Pools) -> Result<()> {
        let control = &mut *self.0.borrow_mut();
        if let Some(config) = control.next_config.take() {
            control.put_in_force(config, pools)?;
        }
        for name in pools.changed() {
            control.pools.follow(name, pools);
            if pools.get(name).is_some_and(|pool| pool.wants_flow_counts()) {
                control.next_count = control.next_count.min(Instant::now() + DRAIN_ROUND);
            }
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        let control = &mut *self.0.borrow_mut();
        // The process that serves now knows those pools' backends, and this one would not.
        if control.lineage.takes_over() && !control.listeners.is_open() {
            control.followers.check_all_heard()?;
        }
        control.listeners.open()
    }

    fn set_withdrawn(&mut self, withdrawn: bool) {
        self.0.borrow().shared.withdrawn.store(withdrawn, Relaxed);
    }

    async fn next_event(&mut self) {
        let (shared, due) = (self.0.borrow().shared.clone(), self.0.borrow().next_count);
        let rested = self.0.borrow().last_event + REST;
        sleep_until(rested.into()).await;
        let _ = timeout_at(due.into(), shared.news.notified()).await;
    }

    fn handle(&mut self, (): (), pools: &mut Pools, now: Instant) {
        let control = &mut *self.0.borrow_mut();
        control.last_event = now;
        control.pools.eject_suspects(pools, now);
        if now < control.next_count {
            return;
        }
        let is_round = now - control.last_round >= ROUND;
        let is_draining = control.pools.count(pools, is_round, now);
        if is_round {
            control.last_round = now;
            control.follow_files(pools);
        }
        control.next_count =
            if is_draining { now + DRAIN_ROUND } else { control.last_round + ROUND };
    }

    fn obstacle(&self) -> Option<String> {
        let control = self.0.borrow();
        let mut sites = control.config.sites.iter();
        let (name, _) =
            sites.find(|(_, site)| !site.pools().any(|it| control.pools.is_ready(it)))?;
        Some(format!("site {name}: no backend of any of its pools answers"))
    }

    fn describe(&self, status: &mut Status) {
        self.0.borrow().describe(status);
    }

    fn explain(&self, _: &str, _: &str, _: &Pools) -> Result<Explanation, Refusal> {
        Err(Refusal::Invalid("`explain` follows a packet, and this is the proxy".into()))
    }
}
