//! A pool's state machine. This file takes the inputs; `advance` draws the conclusions.

mod advance;

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

pub use advance::{Changes, Event, Serving};

use super::{
    Agent, Backend, Flows, Handshakes, KnownHealth, Member, ProbeResult, Schedule, ScheduleError,
    State,
    backend::Fitness,
    passive::{self, Spread},
    probe::{Probe, Verdict},
};
use crate::config::{self, AllDown, Check, Endpoint, Passive, Scheduler, limits};

/// All about a pool but its members.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub scheduler: Scheduler,
    pub table_size: u32,
    /// The check behind each probe number. All must pass; with none, every backend is up.
    pub probes: Vec<Check>,
    pub passive: Option<Passive>,
    pub slow_start: Duration,
    pub drain_timeout: Duration,
    pub all_down: AllDown,
    /// Some service of the pool keeps each client on one backend, so load may be very uneven.
    pub source_affinity: bool,
}

impl Settings {
    pub fn new(pool: &config::Pool, probes: Vec<Check>, source_affinity: bool) -> Self {
        Self {
            scheduler: pool.scheduler,
            table_size: pool.table_size,
            probes,
            passive: pool.passive,
            slow_start: pool.slow_start,
            drain_timeout: pool.drain_timeout,
            all_down: pool.all_down,
            source_affinity,
        }
    }
}

/// Feed it any number of inputs, call [`Pool::advance`], then read the outcome.
///
/// An input about an endpoint that the pool does not list is ignored, as a late probe's must be.
#[derive(Clone, Debug)]
pub struct Pool {
    settings: Settings,
    /// Members sorted by endpoint, then the removed ones.
    backends: Vec<Backend>,
    positions: HashMap<Endpoint, usize>,
    created: Instant,
    handshakes_read: Option<Instant>,
    feedback_due: Option<Instant>,
    pending: Changes,
    /// An input has changed something since the last `advance`.
    stale: bool,

    // The outcome of the last `advance`.
    schedule: Schedule,
    serving: Serving,
    ready: bool,
    deadline: Option<Instant>,
}

impl Pool {
    pub fn new(settings: Settings, now: Instant) -> Self {
        Self {
            schedule: Schedule::from_sorted(settings.scheduler, settings.table_size, Vec::new()),
            settings,
            backends: Vec::new(),
            positions: HashMap::new(),
            created: now,
            handshakes_read: None,
            feedback_due: None,
            pending: Changes { forwarding: true, events: Vec::new() },
            stale: true,
            serving: Serving::Nobody,
            ready: false,
            deadline: None,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Members in the order by which the schedule numbers them, then the removed ones.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    pub fn backend(&self, endpoint: Endpoint) -> Option<&Backend> {
        self.positions.get(&endpoint).map(|&position| &self.backends[position])
    }

    pub fn serving(&self) -> Serving {
        self.serving
    }

    /// Some member has a road and answers at all, or is not checked.
    pub fn is_ready(&self) -> bool {
        self.ready
    }

    /// A drain or a removal is waiting for [`Pool::count_flows`].
    pub fn wants_flow_counts(&self) -> bool {
        self.backends.iter().any(|backend| backend.state == State::Draining)
    }

    /// Some member that has a road has neither passed nor failed its checks yet.
    pub fn awaits_verdicts(&self) -> bool {
        self.members().any(|backend| backend.current_state() == State::Unknown)
    }

    /// An input has given [`Pool::advance`] work to do.
    pub fn is_stale(&self) -> bool {
        self.stale
    }

    /// When [`Pool::advance`] has work to do even without an input.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadline.into_iter().chain(self.feedback_due).min()
    }

    /// Health survives: a new or changed check starts from the backend's present health.
    pub fn configure(&mut self, settings: Settings) {
        if settings == self.settings {
            return;
        }
        for backend in &mut self.backends {
            let health = backend.known_health().filter(|_| backend.state != State::Unknown);
            let assumed = health.as_ref().map(Probe::assuming).unwrap_or_default();
            let carry_over =
                |(number, check): (usize, &Check)| match self.settings.probes.get(number) {
                    Some(old) if old == check => backend.probes[number].clone(),
                    _ => assumed.clone(),
                };
            backend.probes = settings.probes.iter().enumerate().map(carry_over).collect();
            if settings.slow_start.is_zero() {
                backend.ramp = None;
            }
        }
        self.settings = settings;
        self.stale = true;
    }

    /// Replaces the members. Those left out are removed gently: they take no new flows, and stay
    /// listed until they are idle. Of two with one endpoint, a primary wins, then the heavier.
    pub fn set_members(
        &mut self,
        members: impl IntoIterator<Item = Member>,
        now: Instant,
    ) -> Result<(), ScheduleError> {
        let mut members: Vec<_> = members.into_iter().collect();
        members.sort_unstable_by(|a, b| {
            (a.endpoint, a.backup).cmp(&(b.endpoint, b.backup)).then_with(|| b.cmp(a))
        });
        members.dedup_by_key(|member| member.endpoint);
        if members.len() > limits::BACKENDS_IN_POOL {
            return Err(ScheduleError::TooManyMembers(members.len()));
        }
        if self.members().map(Backend::member).eq(&members) {
            return Ok(());
        }

        // A pool's first members have nobody to lean on, so they skip the slow start.
        let cold = self.members().next().is_some();
        let probes = self.settings.probes.len();
        let mut old: BTreeMap<_, _> =
            self.backends.drain(..).map(|backend| (backend.endpoint(), backend)).collect();
        self.backends.extend(members.into_iter().map(
            |member| match old.remove(&member.endpoint) {
                Some(backend) if !backend.removed => Backend { member, ..backend },
                Some(Backend { no_road, state, flows, agent, .. }) => {
                    Backend { no_road, state, flows, agent, ..Backend::new(member, probes, cold) }
                }
                None => Backend::new(member, probes, cold),
            },
        ));
        for mut backend in old.into_values() {
            backend.removed = true;
            backend.watched_until.get_or_insert(now + self.settings.drain_timeout);
            backend.start_drain(now + self.settings.drain_timeout, now);
            self.backends.push(backend);
        }
        self.renumber();
        Ok(())
    }

    /// Removes a backend by force, whether a member or still finishing. Its flows are lost.
    pub fn cut(&mut self, endpoint: Endpoint) {
        self.forget(|backend| backend.endpoint() == endpoint);
    }

    /// Stops new flows until [`Pool::enable`]. Repeating it never puts the deadline off.
    pub fn drain(&mut self, endpoint: Endpoint, deadline: Instant, now: Instant) {
        self.change(endpoint, |backend| {
            let before = backend.drain_deadline();
            backend.start_drain(deadline, now);
            backend.drain_deadline() != before
        });
    }

    /// Ends a member's drain.
    pub fn enable(&mut self, endpoint: Endpoint) {
        self.change(endpoint, |backend| !backend.removed && backend.drain.take().is_some());
    }

    /// Says whether packets can be sent to a backend, and if not, why. At first they can.
    pub fn set_road(&mut self, endpoint: Endpoint, road: Result<(), String>) {
        self.change(endpoint, |backend| {
            let before = std::mem::replace(&mut backend.no_road, road.err());
            before.is_some() != backend.no_road.is_some()
        });
    }

    /// Takes the result of the probe with this number in [`Settings::probes`]. Costs O(1).
    pub fn record(&mut self, endpoint: Endpoint, probe: usize, result: &ProbeResult, now: Instant) {
        let (Some(&position), Some(check)) =
            (self.positions.get(&endpoint), self.settings.probes.get(probe))
        else {
            return;
        };
        let backend = &mut self.backends[position];
        self.stale |= backend.probes[probe].record(result, check);
        if self.settings.scheduler == Scheduler::LeastLatency
            && matches!(result, ProbeResult::Pass { .. })
        {
            backend.feedback.note_measurement();
            self.feedback_due.get_or_insert(now + check.interval.max(SHORTEST_ROUND));
        }
    }

    /// After a restart, assumes the stored health until rise and fall overturn it.
    pub fn restore(&mut self, endpoint: Endpoint, health: &KnownHealth) {
        self.change(endpoint, |backend| {
            let untold =
                backend.probes.iter_mut().filter(|probe| probe.verdict == Verdict::Unknown);
            untold.for_each(|probe| *probe = Probe::assuming(health));
            backend.cold &= health.failure.is_some();
            true
        });
    }

    /// After a restart, lists again a removed backend that may still hold flows.
    pub fn restore_removed(&mut self, member: Member, deadline: Instant, now: Instant) {
        if self.positions.contains_key(&member.endpoint) {
            return;
        }
        self.positions.insert(member.endpoint, self.backends.len());
        let mut backend = Backend::new(member, self.settings.probes.len(), true);
        backend.removed = true;
        backend.watched_until = Some(now + self.settings.drain_timeout);
        backend.start_drain(deadline, now);
        self.backends.push(backend);
        (self.stale, self.pending.forwarding) = (true, true);
    }

    /// Takes a count of live flows. One that `began` before a drain did cannot end that drain.
    pub fn count_flows(&mut self, began: Instant, mut flows: impl FnMut(Endpoint) -> Flows) {
        for backend in &mut self.backends {
            backend.flows = flows(backend.endpoint());
            if let Some(drain) = backend.drain.as_mut().filter(|drain| drain.since < began) {
                drain.counted.get_or_insert(began);
                self.stale |= backend.judge_idleness();
            }
        }
    }

    /// Takes what is known of a backend's agent. Costs O(1).
    pub fn set_agent(&mut self, endpoint: Endpoint, agent: Agent) {
        let drain_timeout = self.settings.drain_timeout;
        self.change(endpoint, |backend| {
            // One report may have caught a health check, and those go on while it is watched.
            if let Some(until) = &mut backend.watched_until
                && let (Some(earlier), Some(later)) = (backend.agent.busy_at(), agent.busy_at())
                && later >= earlier + LONGER_THAN_A_GLIMPSE
            {
                *until = (*until).max(later + drain_timeout);
            }
            let before = std::mem::replace(&mut backend.agent, agent);
            backend.judge_idleness() || before.state != backend.agent.state
        });
    }

    /// Takes the counters behind passive health. Call it about once a second.
    pub fn count_handshakes(&mut self, now: Instant, counters: impl FnMut(Endpoint) -> Handshakes) {
        let Some(passive) = self.settings.passive else { return };
        let elapsed = self.handshakes_read.map_or(SHORTEST_ROUND, |read| now.duration_since(read));
        if elapsed < SHORTEST_ROUND {
            return;
        }
        self.handshakes_read = Some(now);

        let spread = Spread::of(self.settings.scheduler, self.settings.source_affinity);
        let failing = passive::judge(&mut self.backends, spread, elapsed, counters);
        let room = self.ejection_limit().saturating_sub(self.count(Fitness::Ejected));
        for position in failing.into_iter().take(room) {
            let backend = &mut self.backends[position];
            backend.ejection.begin(passive.eject_for, "clients cannot finish the handshake", now);
            backend.suspicion.acquit();
            self.stale = true;
        }
    }

    /// Ejects a backend whose real requests keep failing, if the limit on ejections leaves room.
    pub fn eject(&mut self, endpoint: Endpoint, now: Instant) {
        let Some(passive) = self.settings.passive else { return };
        let has_room = self.count(Fitness::Ejected) < self.ejection_limit();
        self.change(endpoint, |backend| {
            let ejects = has_room && backend.fitness() == Fitness::Healthy;
            if ejects {
                backend.ejection.begin(passive.eject_for, "its requests keep failing", now);
            }
            ejects
        });
    }

    /// Takes the mean time of a backend's latest requests, which least latency prefers to probes.
    pub fn time_requests(&mut self, endpoint: Endpoint, latency: Duration, now: Instant) {
        let Some(&position) = self.positions.get(&endpoint) else { return };
        self.backends[position].request_latency = Some(latency);
        if self.settings.scheduler == Scheduler::LeastLatency {
            self.backends[position].feedback.note_measurement();
            self.feedback_due.get_or_insert(now + SHORTEST_ROUND);
        }
    }

    /// Holds a backend to the share that another instance gave it.
    pub fn cap_share(&mut self, endpoint: Endpoint, share: u16) {
        self.change(endpoint, |backend| std::mem::replace(&mut backend.ceiling, share) != share);
    }

    fn members(&self) -> impl Iterator<Item = &Backend> {
        self.backends.iter().take_while(|backend| !backend.removed)
    }

    fn count(&self, fitness: Fitness) -> usize {
        self.members().filter(|backend| backend.fitness() == fitness).count()
    }

    /// The set part of the members that could otherwise serve, rounded down.
    fn ejection_limit(&self) -> usize {
        let percent = self.settings.passive.map_or(0, |passive| passive.max_ejected_percent);
        (self.count(Fitness::Healthy) + self.count(Fitness::Ejected)) * usize::from(percent) / 100
    }

    /// `edit` returns whether it changed anything that matters.
    fn change(&mut self, endpoint: Endpoint, edit: impl FnOnce(&mut Backend) -> bool) {
        if let Some(&position) = self.positions.get(&endpoint) {
            self.stale |= edit(&mut self.backends[position]);
        }
    }

    fn forget(&mut self, is_gone: impl Fn(&Backend) -> bool) {
        let listed = self.backends.len();
        let gone = self.backends.extract_if(.., |backend| is_gone(backend));
        self.pending.events.extend(gone.map(|backend| Event::Gone(backend.endpoint())));
        if self.backends.len() < listed {
            self.renumber();
        }
    }

    fn renumber(&mut self) {
        self.positions = self.backends.iter().map(Backend::endpoint).zip(0..).collect();
        (self.stale, self.pending.forwarding) = (true, true);
    }
}

/// Reports that are closer than this may come from one count. A drain gets four a second.
const LONGER_THAN_A_GLIMPSE: Duration = Duration::from_millis(200);
/// Measurements are judged about once a second at most. The slack is for a timer's jitter.
const SHORTEST_ROUND: Duration = Duration::from_millis(900);
