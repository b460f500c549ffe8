//! What a daemon needs from the part that moves traffic.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::{Pools, Reach, Refusal};
use crate::{
    api::proto::{Explanation, Status},
    capture::{Order, Source},
    config::{Config, Role},
    doctor::Findings,
    health::{Direct, Route},
};

/// Carries out what the pools decide. It lives on the daemon's task, so need not be `Send`.
#[expect(async_fn_in_trait)]
pub trait Tier: Reach + 'static {
    const ROLE: Role = Role::Balancer;
    type Event;

    /// How probes reach backends.
    fn route(&self) -> Arc<dyn Route> {
        Arc::new(Direct)
    }

    /// An earlier daemon's traffic is still flowing, so what it knew still holds.
    fn takes_over(&self) -> bool;

    /// Refuses a config that cannot be carried out here and now.
    fn admit(&self, config: &Config) -> Result<()>;

    /// Takes a config for the next [`Tier::apply`]. Members come from the pools.
    fn configure(&mut self, config: &Config);

    /// Tells the pools which backends can be reached.
    fn survey(&mut self, _pools: &mut Pools) {}

    /// Surveys, then blocks until the host has answered all that was said, or `patience` runs out.
    fn catch_up(&mut self, _pools: &mut Pools, _patience: Duration) {}

    /// Whether it can carry on connections that came by another instance.
    fn hands_off(&self) -> bool {
        false
    }

    /// Blocks until it knows enough to take traffic, or `patience` runs out.
    fn prepare(&mut self, _pools: &mut Pools, _patience: Duration) -> Result<()> {
        Ok(())
    }

    /// Makes traffic follow [`Pools::changed`] and the config.
    fn apply(&mut self, pools: &Pools) -> Result<()>;

    /// Begins to take traffic, after the first [`Tier::apply`].
    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    /// Draws traffic for these services, and no others.
    fn announce(&mut self, _services: BTreeSet<String>) {}

    /// For a tier that has no VIPs to stop announcing.
    fn set_withdrawn(&mut self, _withdrawn: bool) {}

    /// Must be cancel-safe.
    async fn next_event(&mut self) -> Self::Event;

    fn handle(&mut self, event: Self::Event, pools: &mut Pools, now: Instant);

    /// Why no service can be served, whatever the pools say.
    fn obstacle(&self) -> Option<String>;

    /// Adds what only the tier knows, such as traffic.
    fn describe(&self, status: &mut Status);

    fn explain(
        &self,
        client: &str,
        destination: &str,
        pools: &Pools,
    ) -> Result<Explanation, Refusal>;

    /// Gives the work of looking for faults, to be done off the daemon's task.
    fn examine(
        &self,
        _config: &Config,
        _pools: &Pools,
        _only: Option<&str>,
    ) -> Result<BoxFuture<'static, Findings>, Refusal> {
        Err(Refusal::NotNow(format!("the {} has no tunnels to examine", Self::ROLE)))
    }

    /// Starts copying the packets that `order` asks for.
    fn tap(&mut self, _order: &Order) -> Result<Source, Refusal> {
        Err(Refusal::NotNow(format!("the {} uses ordinary sockets; use tcpdump", Self::ROLE)))
    }

    /// Withdraws, and stops taking traffic. A tier that is merely dropped may go on forwarding.
    /// One that serves from sockets is stopped after the daemon instead, so that it can wait.
    fn detach(self) -> Result<()>
    where
        Self: Sized,
    {
        Ok(())
    }
}
