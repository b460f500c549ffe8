//! Drives the pools: config, DNS answers and probe results go in, and schedules come out.
//!
//! Inputs only mark their pool. One [`Pools::advance`] then works through the marked ones, so a
//! burst costs one rebuild, and a pool that nothing touched costs nothing.

mod audience;
mod follow;
mod names;
mod recall;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

pub use follow::Checkpoint;
pub use status::unknown_pool;
use tracing::{info, warn};

use crate::{
    config::{BackendAddress, Config, Desired, Endpoint},
    health::{Monitor, Recipe, Report, Route},
    pool::{Backend, Event, Pool, Serving, State},
};

/// Requests get their turn after this many probe results,
const LARGEST_BATCH: usize = 1024;
/// or once those have changed this many pools, each of which may need a new table.
const MOST_CHANGED: usize = 4;
/// How long a pool that serves nobody yet waits for the rest of its first verdicts. Otherwise the
/// first backend to pass would get every flow, and each later one would cost a new table.
const GATHERING: Duration = Duration::from_millis(250);

pub struct Pools {
    pools: BTreeMap<String, Driven>,
    monitor: Monitor,
    names: names::Names,
    audience: audience::Audience,
    deadlines: BTreeSet<(Instant, String)>,
    marks: Marks,
}

/// What this host can reach, which shapes the probes.
pub trait Reach {
    /// This host has an address from which to probe `vip`.
    fn can_send_to(&self, vip: IpAddr) -> bool;
    fn is_this_host(&self, backend: IpAddr) -> bool;
    /// The way there is still being looked for, so a probe would fail for no fault of the backend.
    fn is_pending(&self, backend: IpAddr) -> bool;
}

pub(super) enum Input {
    Probe(Report),
    Name(String),
}

#[derive(Clone)]
struct Driven {
    pool: Pool,
    /// `None` once it has left the config, and only finishes its flows.
    recipe: Option<Recipe>,
    /// The DNS name that each listed backend came from.
    origins: BTreeMap<Endpoint, BackendAddress>,
    /// Set from its first verdict until it next draws conclusions.
    gathers_until: Option<Instant>,
}

/// Work that is due, by pool.
#[derive(Default)]
struct Marks {
    /// Had an input that matters since the last `advance`.
    touched: BTreeSet<String>,
    /// Its list of backends may have changed since the tier's last survey.
    regrouped: BTreeSet<String>,
    /// Forwards otherwise than the tier last applied.
    changed: BTreeSet<String>,
    unprobed: BTreeSet<String>,
    readiness: bool,
    memory: bool,
    reach: bool,
}

/// What a tier uses.
impl Pools {
    pub fn get(&self, name: &str) -> Option<&Pool> {
        self.pools.get(name).map(|driven| &driven.pool)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Pool)> {
        self.pools.iter().map(|(name, driven)| (name.as_str(), &driven.pool))
    }

    /// The DNS name that a backend came from.
    pub fn origin(&self, pool: &str, endpoint: Endpoint) -> Option<&BackendAddress> {
        self.pools.get(pool)?.origins.get(&endpoint)
    }

    /// The pools that forward otherwise than the tier last applied. Some may be gone.
    pub fn changed(&self) -> impl Iterator<Item = &str> {
        self.marks.changed.iter().map(String::as_str)
    }

    /// The pools whose backends or settings may have changed since the last call. Some may be gone.
    pub fn take_regrouped(&mut self) -> BTreeSet<String> {
        mem::take(&mut self.marks.regrouped)
    }

    /// Gives a pool an input.
    pub fn feed(&mut self, name: &str, input: impl FnOnce(&mut Pool)) {
        if let Some(driven) = self.pools.get_mut(name) {
            self.marks.feed(name, &mut driven.pool, input);
        }
    }

    pub fn feed_all(&mut self, mut input: impl FnMut(&str, &mut Pool)) {
        for (name, driven) in &mut self.pools {
            self.marks.feed(name, &mut driven.pool, |pool| input(name, pool));
        }
    }

    /// Notes that the way to some backend of this pool has changed.
    pub fn reroute(&mut self, name: &str) {
        self.marks.changed.insert(name.to_owned());
        self.marks.unprobed.insert(name.to_owned());
    }

    /// Notes that [`Reach::can_send_to`] has changed.
    pub fn doubt_reach(&mut self) {
        self.marks.reach = true;
    }
}

/// What the daemon's loop uses.
impl Pools {
    pub(super) fn new(route: Arc<dyn Route>, config: &Config) -> Self {
        Self {
            pools: BTreeMap::new(),
            monitor: Monitor::new(route),
            names: names::Names::new(config),
            audience: audience::Audience::default(),
            deadlines: BTreeSet::new(),
            marks: Marks::default(),
        }
    }

    /// Cancel-safe.
    pub(super) async fn next_input(&mut self) -> Input {
        tokio::select! {
            report = self.monitor.recv() => Input::Probe(report),
            name = self.names.next() => Input::Name(name),
        }
    }

    /// Cancel-safe.
    pub(super) async fn next_probe(&mut self) -> Input {
        Input::Probe(self.monitor.recv().await)
    }

    /// Takes `input`, and the probe results that are queued behind it.
    pub(super) fn take(&mut self, input: Input, desired: &mut Desired, now: Instant) {
        let mut changed = BTreeSet::new();
        match input {
            Input::Probe(report) => changed.extend(self.note(report, now)),
            Input::Name(name) => {
                for pool in self.names.users(&name) {
                    self.follow_members(&pool, desired, now);
                }
            }
        }
        for _ in 0..LARGEST_BATCH {
            let fits = |pool| changed.len() < MOST_CHANGED || changed.contains(pool);
            if !self.monitor.next_pool().is_some_and(fits) {
                break;
            }
            changed.extend(self.monitor.try_recv().and_then(|report| self.note(report, now)));
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Draws the conclusions from all inputs so far, and logs them.
    pub(super) fn advance(&mut self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.marks.touched.extend(self.deadlines.pop_first().map(|(_, name)| name));
        }
        for name in mem::take(&mut self.marks.touched) {
            let Some(driven) = self.pools.get_mut(&name) else { continue };
            if driven.is_gathering(now) {
                self.deadlines.extend(driven.gathers_until.map(|due| (due, name)));
                continue;
            }
            driven.gathers_until = None;
            let was_ready = driven.pool.is_ready();
            let changes = driven.pool.advance(now);
            self.marks.readiness |= driven.pool.is_ready() != was_ready;
            self.marks.memory |= changes.forwarding || !changes.events.is_empty();
            changes.events.iter().for_each(|event| log(&name, event));
            self.deadlines.extend(driven.pool.next_deadline().map(|due| (due, name.clone())));

            if driven.recipe.is_none() && driven.pool.backends().is_empty() {
                self.pools.remove(&name);
                self.marks.all(&name);
            } else if changes.events.iter().any(|event| matches!(event, Event::Gone(_))) {
                driven.origins.retain(|&endpoint, _| driven.pool.backend(endpoint).is_some());
                self.marks.all(&name);
            } else if changes.forwarding {
                self.marks.changed.insert(name);
            }
        }
    }

    /// Tells probes and watchers, once the tier has applied the changes.
    pub(super) fn publish(&mut self, reach: &impl Reach) {
        for name in mem::take(&mut self.marks.changed) {
            let current = self.pools.get(&name).filter(|driven| driven.recipe.is_some());
            self.audience.tell(&name, current.map(|driven| driven.pool.schedule()));
        }
        for name in mem::take(&mut self.marks.unprobed) {
            let probes = self.pools.get(&name).and_then(|Driven { pool, recipe, .. }| {
                let due = pool.backends().iter().filter(|it| !awaits_first_road(it, reach));
                Some(
                    recipe
                        .as_ref()?
                        .probes(due.map(Backend::endpoint), |ip| reach.is_this_host(ip)),
                )
            });
            self.monitor.set(&name, probes.unwrap_or_default());
        }
    }

    pub(super) fn take_readiness_change(&mut self) -> bool {
        mem::take(&mut self.marks.readiness)
    }

    pub(super) fn take_memory_change(&mut self) -> bool {
        mem::take(&mut self.marks.memory)
    }

    /// Returns the pool, if it now has conclusions to draw.
    fn note(&mut self, report: Report, now: Instant) -> Option<Arc<str>> {
        let Report { pool: name, backend, probe, outcome } = report;
        let driven = self.pools.get_mut(&*name)?;
        self.marks.feed(&name, &mut driven.pool, |pool| pool.record(backend, probe, &outcome, now));
        if !driven.pool.is_stale() {
            return None;
        }
        if driven.pool.serving() == Serving::Nobody {
            driven.gathers_until.get_or_insert(now + GATHERING);
        }
        (!driven.is_gathering(now)).then_some(name)
    }
}

impl Driven {
    fn is_gathering(&self, now: Instant) -> bool {
        self.gathers_until.is_some_and(|until| now < until) && self.pool.awaits_verdicts()
    }
}

impl Marks {
    /// Most inputs only confirm what a pool knows.
    fn feed(&mut self, name: &str, pool: &mut Pool, input: impl FnOnce(&mut Pool)) {
        let deadline = pool.next_deadline();
        input(pool);
        if pool.is_stale() || pool.next_deadline() != deadline {
            self.touched.insert(name.to_owned());
        }
    }

    fn all(&mut self, name: &str) {
        for set in [&mut self.touched, &mut self.regrouped, &mut self.changed, &mut self.unprobed] {
            set.insert(name.to_owned());
        }
    }
}

/// Such a backend is `unknown`, not `down`, and its first probe waits.
fn awaits_first_road(backend: &Backend, reach: &impl Reach) -> bool {
    reach.is_pending(backend.endpoint().ip) && backend.known_health().is_none()
}

/// Reasons may quote a backend, so they are logged as escaped strings.
fn log(pool: &str, event: &Event) {
    match event {
        Event::State { endpoint: backend, to: State::Down, reason, .. } => {
            warn!(reason, kind = "health", pool, %backend, "pool {pool}: {backend} is down");
        }
        Event::State { endpoint: backend, to, reason, .. } => {
            let is_drain = matches!(to, State::Draining | State::Drained);
            let kind = if is_drain { "drain" } else { "health" };
            info!(reason, kind, pool, %backend, "pool {pool}: {backend} is {to}");
        }
        Event::Gone(backend) => {
            info!(kind = "drain", pool, %backend, "pool {pool}: {backend} is gone");
        }
        Event::Serving { to, .. } => {
            let trouble = match to {
                Serving::Primaries => {
                    return info!(
                        kind = "health",
                        pool, "pool {pool}: its primaries take new flows"
                    );
                }
                Serving::Backups => "no primary is usable, so the backups serve",
                Serving::FailOpen => "no backend is up, so it fails open",
                Serving::Nobody => "no backend takes new flows",
            };
            warn!(kind = "health", pool, "pool {pool}: {trouble}");
        }
    }
}
