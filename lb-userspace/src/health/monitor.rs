//! Keeps the wanted probes running, each distinct one once.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, MissedTickBehavior, interval_at, sleep, sleep_until},
};

use super::{
    Probe, Probes, Route, Target, Task,
    check::{History, OwnFault, Prober},
    gate::Gate,
};
use crate::{config::Endpoint, pool::ProbeResult, small_set::SmallSet};

const QUEUED_RESULTS: usize = 1024;
/// Passes may wait this long after the last results were read, so that thousands a second wake the
/// owner seldom, and a new pool's first results come together. Nothing else waits.
const BATCH_PAUSE: Duration = Duration::from_millis(20);
/// Probes are due at multiples of this, so that they share the cost of waking. A coarser grid
/// would make them queue, and that would show in their latency.
const GRID: Duration = Duration::from_millis(5);
/// The longest wait before a probe that could not be sent is tried again.
const RETRY: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Sends probes, and hands their results to its owner. Dropping it stops them.
pub struct Monitor {
    shared: Arc<Shared>,
    results: mpsc::Receiver<Finished>,
    pools: HashMap<Arc<str>, Probes>,
    running: HashMap<Arc<Identity>, Running>,
    reports: VecDeque<Report>,
    next_batch: Instant,
    warned: Option<Instant>,
}

/// The result of one probe of one member.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub pool: Arc<str>,
    pub backend: Endpoint,
    /// The probe's position in the member's list.
    pub probe: usize,
    pub outcome: ProbeResult,
}

struct Shared {
    prober: Prober,
    gate: Gate,
    results: mpsc::Sender<Finished>,
    /// Something other than a pass is among the results.
    trouble: Notify,
    epoch: Instant,
}

type Finished = (Arc<Identity>, Result<ProbeResult, OwnFault>);

/// A probe without the parts that do not show on the wire.
#[derive(PartialEq, Eq, Hash)]
struct Identity(Probe);

struct Running {
    task: Task,
    /// The watcher in whose pool's name the probe is sent.
    sender: Watcher,
    watchers: SmallSet<Watcher>,
    last: Option<ProbeResult>,
    fault: Option<OwnFault>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Watcher {
    pool: Arc<str>,
    backend: Endpoint,
    probe: usize,
}

impl Monitor {
    pub fn new(route: Arc<dyn Route>) -> Self {
        let (sender, results) = mpsc::channel(QUEUED_RESULTS);
        let (prober, gate) = (Prober::new(route), Gate::for_this_process());
        let shared =
            Shared { prober, gate, results: sender, trouble: Notify::new(), epoch: Instant::now() };
        Self {
            shared: Arc::new(shared),
            results,
            pools: HashMap::new(),
            running: HashMap::new(),
            reports: VecDeque::new(),
            next_batch: Instant::now(),
            warned: None,
        }
    }

    /// Replaces one pool's probes. Those that stay are not disturbed, and a new one is sent at
    /// once, unless it runs already: then its last result is reported.
    pub fn set(&mut self, pool: &str, probes: Probes) {
        let (pool, old) = self.pools.remove_entry(pool).unwrap_or((pool.into(), Probes::new()));
        self.reports.retain(|Report { pool: of, backend, probe, .. }| {
            *of != pool || find(&old, backend, *probe) == find(&probes, backend, *probe)
        });
        // Adding comes first, so that a probe which only changes its number keeps running.
        for (watcher, probe) in missing_from(&old, &probes, &pool) {
            self.watch(watcher, probe);
        }
        let removed: Vec<_> = missing_from(&probes, &old, &pool)
            .map(|(watcher, probe)| (watcher, Identity::of(probe)))
            .filter(|(watcher, identity)| {
                find(&probes, &watcher.backend, watcher.probe).map(Identity::of).as_ref()
                    != Some(identity)
            })
            .collect();
        for (watcher, identity) in &removed {
            if let Some(running) = self.running.get_mut(identity) {
                running.watchers.remove(watcher);
            }
        }
        if !probes.is_empty() {
            self.pools.insert(pool, probes);
        }
        for (_, identity) in &removed {
            self.stop_or_pass_on(identity);
        }
    }

    /// Waits for a result, never one of a probe that has been replaced since. Cancel-safe.
    pub async fn recv(&mut self) -> Report {
        loop {
            if let Some(report) = self.next_report() {
                return report;
            }
            tokio::select! {
                () = sleep_until(self.next_batch) => {}
                () = self.shared.trouble.notified() => self.next_batch = Instant::now(),
            }
            let mut batch = Vec::new();
            self.results.recv_many(&mut batch, QUEUED_RESULTS).await;
            self.next_batch = Instant::now() + BATCH_PAUSE;
            batch.into_iter().for_each(|finished| self.take(finished));
        }
    }

    pub fn try_recv(&mut self) -> Option<Report> {
        self.next_pool()?;
        self.next_report()
    }

    /// The pool of the result that [`Monitor::try_recv`] would give.
    pub fn next_pool(&mut self) -> Option<&str> {
        while self.reports.is_empty() {
            let finished = self.results.try_recv().ok()?;
            self.take(finished);
        }
        self.reports.front().map(|report| &*report.pool)
    }

    /// Why this host cannot send one of a member's probes. Such a probe reports nothing.
    pub fn problem(&self, pool: &str, backend: Endpoint) -> Option<&str> {
        // Every fault comes with a warning, or after one.
        self.warned?;
        self.pools.get(pool)?.get(&backend)?.iter().find_map(|probe| {
            Some(self.running.get(&Identity::of(probe))?.fault.as_ref()?.0.as_str())
        })
    }

    /// Where a member has several probes, a reason says which one failed.
    fn next_report(&mut self) -> Option<Report> {
        let mut report = self.reports.pop_front()?;
        let probes = &self.pools[&report.pool][&report.backend];
        if let ProbeResult::Fail { reason, .. } = &mut report.outcome
            && probes.len() > 1
        {
            *reason = format!("{reason} ({})", probes[report.probe]);
        }
        Some(report)
    }

    fn watch(&mut self, watcher: Watcher, probe: &Probe) {
        let identity = Arc::new(Identity::of(probe));
        let running = self.running.entry(identity.clone()).or_insert_with(|| Running {
            task: Task::spawn(repeat(self.shared.clone(), identity, probe.clone())),
            sender: watcher.clone(),
            watchers: SmallSet::default(),
            last: None,
            fault: None,
        });
        self.reports.extend(running.last.as_ref().map(|last| watcher.report(last)));
        running.watchers.insert(watcher);
    }

    /// Stops a probe that nobody watches. One whose sender left goes on in another's name,
    /// because a tunnel leads only to a present member of its pool.
    fn stop_or_pass_on(&mut self, identity: &Identity) {
        let Some((identity, mut running)) = self.running.remove_entry(identity) else { return };
        let Some(heir) = running.watchers.last() else { return };
        let Watcher { pool, backend, .. } = &running.sender;
        if !running.watchers.iter().any(|it| it.backend == *backend && it.pool == *pool) {
            running.sender = heir.clone();
            if let Target::Tunnel(_) = identity.0.target {
                let probe = self.pools[&heir.pool][&heir.backend][heir.probe].clone();
                running.task = Task::spawn(repeat(self.shared.clone(), identity.clone(), probe));
            }
        }
        self.running.insert(identity, running);
    }

    fn take(&mut self, (identity, result): Finished) {
        let Some(running) = self.running.get_mut(&identity) else { return };
        match result {
            Ok(outcome) => {
                self.reports
                    .extend(running.watchers.iter().map(|watcher| watcher.report(&outcome)));
                running.last = Some(outcome);
                running.fault = None;
            }
            Err(fault) => {
                if self.warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL) {
                    self.warned = Some(Instant::now());
                    let Watcher { pool, backend, .. } = &running.sender;
                    tracing::warn!(%pool, backend = %backend.ip, "{}", fault.0);
                }
                running.fault = Some(fault);
            }
        }
    }
}

impl Identity {
    fn of(probe: &Probe) -> Self {
        let mut probe = probe.clone();
        if let Target::Tunnel(tunnel) = &mut probe.target {
            tunnel.pool = Arc::default();
            tunnel.backend.port = None;
        }
        Self(probe)
    }
}

impl Watcher {
    fn report(&self, outcome: &ProbeResult) -> Report {
        let Self { pool, backend, probe } = self.clone();
        Report { pool, backend, probe, outcome: outcome.clone() }
    }
}

fn find<'a>(probes: &'a Probes, backend: &Endpoint, number: usize) -> Option<&'a Probe> {
    probes.get(backend)?.get(number)
}

/// Those of `probes` that `other` does not have under the same number.
fn missing_from<'a>(
    other: &'a Probes,
    probes: &'a Probes,
    pool: &'a Arc<str>,
) -> impl Iterator<Item = (Watcher, &'a Probe)> {
    probes.iter().flat_map(move |(&backend, list)| {
        list.iter()
            .enumerate()
            .filter(move |&(number, probe)| find(other, &backend, number) != Some(probe))
            .map(move |(number, probe)| {
                (Watcher { pool: pool.clone(), backend, probe: number }, probe)
            })
    })
}

/// Sends `probe` now, then at a random point of every interval.
async fn repeat(shared: Arc<Shared>, identity: Arc<Identity>, probe: Probe) {
    let mut history = History::default();
    let mut ticks = None;
    loop {
        let slow = history.timed_out;
        let sockets = Prober::sockets(&probe.kind);
        let result =
            shared.gate.admit(sockets, slow, || shared.prober.send(&probe, &mut history)).await;
        let (sent, passed) = (result.is_ok(), matches!(result, Ok(ProbeResult::Pass { .. })));
        if shared.results.send((identity.clone(), result)).await.is_err() {
            return;
        }
        if !passed {
            shared.trouble.notify_one();
        }
        if !sent {
            sleep(RETRY.min(probe.interval)).await;
            continue;
        }
        let ticks = ticks.get_or_insert_with(|| {
            let wanted = shared.epoch.elapsed() + probe.interval.mul_f64(fastrand::f64());
            let first = shared.epoch + GRID.mul_f64(wanted.div_duration_f64(GRID).ceil());
            let mut ticks = interval_at(first, probe.interval);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            ticks
        });
        ticks.tick().await;
    }
}
