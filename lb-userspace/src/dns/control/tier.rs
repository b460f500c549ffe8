//! How the daemon drives the DNS tier.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep_until;

use super::Dns;
use crate::{
    api::proto::{Explanation, Status},
    config::{Config, Role},
    daemon::{Pools, Refusal, Tier},
};

/// Latency, drains and files are looked at this often,
const ROUND: Duration = Duration::from_secs(1);
/// and this often while queries may be waiting for a new pool.
const WARMING_ROUND: Duration = Duration::from_millis(20);

impl Tier for Dns {
    const ROLE: Role = Role::Dns;
    type Event = ();

    fn takes_over(&self) -> bool {
        self.0.borrow().lineage.takes_over()
    }

    fn admit(&self, config: &Config) -> Result<()> {
        let control = &mut *self.0.borrow_mut();
        control.databases.load(config)?;
        control.listeners.check(config)
    }

    fn configure(&mut self, config: &Config) {
        self.0.borrow_mut().next_config = Some(config.clone());
    }

    /// The first one opens the sockets, since nothing after it can make a start fail.
    fn apply(&mut self, pools: &Pools) -> Result<()> {
        let (control, now) = (&mut *self.0.borrow_mut(), Instant::now());
        if let Some(config) = control.next_config.take() {
            control.put_in_force(&config, pools, now)?;
            control.next_round = now;
        }
        pools.changed().for_each(|name| control.offers.follow(name, pools, now));
        control.judge_readiness(pools);
        Ok(())
    }

    async fn next_event(&mut self) {
        let due = self.0.borrow().next_round;
        sleep_until(due.into()).await;
    }

    fn handle(&mut self, (): (), pools: &mut Pools, now: Instant) {
        let control = &mut *self.0.borrow_mut();
        control.offers.refresh(pools, now);
        control.drains.advance(pools, now);
        control.databases.follow_files();
        control.next_round = now + if control.offers.is_warming() { WARMING_ROUND } else { ROUND };
    }

    fn obstacle(&self) -> Option<String> {
        self.0.borrow().obstacle.clone()
    }

    fn describe(&self, status: &mut Status) {
        self.0.borrow().describe(status);
    }

    fn explain(&self, _: &str, _: &str, _: &Pools) -> Result<Explanation, Refusal> {
        let advice =
            "`explain` follows a packet, and this is the DNS tier; use `dig +subnet=CLIENT`";
        Err(Refusal::Invalid(advice.into()))
    }
}
