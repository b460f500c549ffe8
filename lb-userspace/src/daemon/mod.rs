//! The control plane: one task owns the state, and takes probe results, events and requests.
//!
//! [`Daemon`] keeps the config, its overrides and the pools. A [`Tier`] carries out what the
//! pools decide; [`xdp::Xdp`] is the one that drives the XDP program.

mod caller;
mod change;
mod fleet;
mod handle;
mod memory;
mod observed;
mod pools;
mod report;
mod serve;
mod tier;
mod upgrade;
pub mod xdp;

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
pub use caller::Caller;
pub use change::{Editing, Order, Outcome, Selection};
pub use handle::{Handle, Refusal};
pub use pools::{Pools, Reach};
pub use report::Idleness;
pub use serve::{Exit, Signals, serve, serve_resumably, tell_service_manager};
pub use tier::Tier;
use tokio::sync::watch;
use tracing::{info, warn};
pub use upgrade::{CAN_START, Installed, PREFLIGHT_FLAG};

use crate::{
    api,
    config::{Desired, Rebased},
    observe::{self, events::Keeper},
    store::Store,
};

/// How long to wait for the host's answer, where the outcome depends on it.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long to wait for the roads to new backends, some of which may be dead.
const ROAD_PATIENCE: Duration = Duration::from_millis(250);

pub struct Daemon<T> {
    /// What SIGHUP reloads; `None` when flags gave the config.
    config_file: Option<PathBuf>,
    desired: Desired,
    store: Store,
    scribe: memory::Scribe,
    pools: Pools,
    tier: T,
    tcp: api::Tcp,
    seat: fleet::Seat,
    withdrawn: bool,
    /// Whether the last announcement could draw traffic at all; `None` if the services changed since.
    announced_open: Option<bool>,
    /// Why the tier is behind the pools. It is tried again.
    fault: Option<String>,
    reload_failed: bool,
    /// The services that were ready at the last announcement.
    ready: BTreeSet<String>,
    keeper: Keeper,
    metrics: watch::Sender<Option<SocketAddr>>,
    started: SystemTime,
    exit: Option<Exit>,
}

impl<T: Tier> Daemon<T> {
    /// Starts forwarding. If that fails, whatever forwarded before goes on.
    pub fn start(
        config_file: Option<PathBuf>,
        Rebased { mut desired, lapsed }: Rebased,
        store: Store,
        mut tier: T,
    ) -> Result<Self> {
        // Traffic that already flows needs its daemon more than it needs metrics.
        if !tier.takes_over() {
            observe::check_address(None, Self::metrics_address(desired.config()))?;
        }
        let keeper = Keeper::start(store.clone());
        info!(kind = "daemon", "starting the {}, version {}", T::ROLE, env!("CARGO_PKG_VERSION"));
        let mut tcp = api::Tcp::default();
        tcp.commit(tcp.prepare(desired.config().node.api.as_ref())?);
        let etcd = desired.config().fleet.etcd.as_ref();
        let in_etcd = etcd.and_then(|etcd| wait(crate::fleet::peek(etcd, T::ROLE)));
        let now = Instant::now();
        let mut memory = store.recall().unwrap_or_else(|error| {
            warn!("starting without the last known health: {error:#}");
            Default::default()
        });
        desired.restore_answers(std::mem::take(&mut memory.answers));
        tier.configure(desired.config());
        let mut pools = Pools::new(tier.route(), desired.config());
        pools.follow_whole_config(&mut desired, &tier, now);
        if tier.takes_over() && !memory.pools.is_empty() {
            pools.recall(memory.pools, now);
        } else if tier.takes_over() || tier.hands_off() {
            pools.recall_removed(memory.pools, &desired, now);
        }
        // Swapping the program in before the roads are known would lose packets.
        tier.catch_up(&mut pools, PATIENCE);
        pools.follow_reach(&mut desired, &tier, now);
        tier.survey(&mut pools);
        pools.advance(Instant::now());
        tier.prepare(&mut pools, PATIENCE)?;
        pools.advance(Instant::now());
        tier.apply(&pools)?;
        tier.start()?;

        lapsed.iter().for_each(|lapse| info!(kind = "change", "no longer in force: {lapse}"));
        if desired.is_applied() {
            info!(
                kind = "daemon",
                "the config given to `apply` stays in force, until the file changes"
            );
        }
        if let Err(error) = store.save(desired.state()) {
            warn!("{error:#}");
        }
        let withdrawn = store.is_withdrawn();
        if withdrawn {
            warn!(kind = "announce", "this {} is withdrawn, until `lodestone announce`", T::ROLE);
        }
        pools.publish(&tier);
        let mut daemon = Self {
            config_file,
            desired,
            scribe: memory::Scribe::new(store.clone()),
            store,
            pools,
            tier,
            tcp,
            seat: fleet::Seat::default(),
            withdrawn,
            announced_open: None,
            fault: None,
            reload_failed: false,
            ready: BTreeSet::new(),
            keeper,
            metrics: watch::Sender::new(None),
            started: SystemTime::now(),
            exit: None,
        };
        // Before anything is announced, so that an old copy draws no traffic.
        in_etcd.and_then(|found| daemon.meet(&found));
        Ok(daemon)
    }

    pub fn tier(&self) -> &T {
        &self.tier
    }

    pub fn tier_mut(&mut self) -> &mut T {
        &mut self.tier
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    pub fn pools_mut(&mut self) -> &mut Pools {
        &mut self.pools
    }

    /// Ends the daemon once the request in hand is answered.
    pub fn stop(&mut self, exit: Exit, caller: &Caller) {
        let verb = match exit {
            Exit::Detach => "detach",
            Exit::Leave => "stop",
            Exit::Upgrade => "upgrade",
        };
        self.record(caller, vec![format!("told to {verb}")]);
        self.exit = Some(exit);
    }

    /// Carries every input so far through to forwarding. Costs only what they changed.
    fn settle(&mut self) -> Result<()> {
        self.pools.follow_reach(&mut self.desired, &self.tier, Instant::now());
        self.tier.survey(&mut self.pools);
        self.pools.advance(Instant::now());
        self.tier.apply(&self.pools)?;
        self.pools.publish(&self.tier);
        Ok(())
    }

    fn announce(&mut self) {
        let open = self.obstacle().is_none();
        let pools_changed = self.pools.take_readiness_change();
        if self.announced_open.replace(open) == Some(open) && !pools_changed {
            return;
        }
        let services = self.desired.config().services.iter();
        let serving = services
            .filter(|(_, service)| open && self.pools.can_serve(service))
            .map(|(name, _)| name.clone())
            .collect();
        self.note_ready(&serving);
        self.tier.announce(serving);
        self.tier.set_withdrawn(self.withdrawn);
    }

    /// Keeps a lasting fault for `status`, and logs it once.
    fn note_fault(&mut self, outcome: Result<()>) {
        let fault = outcome.err().map(|error| format!("cannot update forwarding: {error:#}"));
        match &fault {
            _ if fault == self.fault => {}
            Some(fault) => tracing::error!("{fault}"),
            None => info!(kind = "fault", "forwarding is up to date again"),
        }
        self.fault = fault;
    }
}

/// Waits within a request, so that no other request sees a change half made.
/// Needs tokio's multi-thread runtime.
fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(future))
}
