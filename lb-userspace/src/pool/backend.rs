//! One backend of a pool: what is known about it, and what follows for its flows.

use std::{
    fmt,
    time::{Duration, Instant},
};

use super::{
    Agent, AgentState, Coverage, FULL_SHARE, KnownHealth,
    feedback::Feedback,
    passive::{Ejection, Suspicion},
    probe::{Contact, Probe, Verdict},
    slow_start::Ramp,
};
use crate::config::Endpoint;

/// The time that a handshake gets to show in a report. A SYN cookie leaves no trace until it ends.
const HANDSHAKE: Duration = Duration::from_millis(250);

/// A backend as the config or DNS gives it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub endpoint: Endpoint,
    pub weight: u32,
    pub backup: bool,
    pub quic_id: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Unknown,
    Up,
    Down,
    Draining,
    Drained,
}

/// A backend's live flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flows {
    pub tcp: u64,
    pub udp: u64,
}

/// A member, or one that was removed and is finishing its flows.
#[derive(Clone, Debug)]
pub struct Backend {
    pub(super) member: Member,
    pub(super) removed: bool,
    pub(super) probes: Vec<Probe>,
    pub(super) no_road: Option<String>,
    pub(super) drain: Option<Drain>,
    pub(super) flows: Flows,
    pub(super) agent: Agent,
    /// Its agent has been silent for the drain timeout, so its last report no longer counts.
    pub(super) written_off: bool,
    /// Once removed: until when it is watched, in case another balancer gives it a connection.
    pub(super) watched_until: Option<Instant>,
    pub(super) suspicion: Suspicion,
    pub(super) ejection: Ejection,
    pub(super) feedback: Feedback,
    /// How long real requests take, where a tier can see them.
    pub(super) request_latency: Option<Duration>,
    /// The most share that it may have.
    pub(super) ceiling: u16,
    pub(super) ramp: Option<Ramp>,
    /// Its next entry into service begins with a slow start.
    pub(super) cold: bool,

    // The outcome of the last `Pool::advance`.
    pub(super) state: State,
    pub(super) share: u16,
    pub(super) treatment: Treatment,
}

impl Backend {
    pub fn member(&self) -> &Member {
        &self.member
    }

    pub fn endpoint(&self) -> Endpoint {
        self.member.endpoint
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Why it is in its state, in one line.
    pub fn reason(&self) -> String {
        let fault = self.fault();
        let Some(drain) = &self.drain else {
            return match fault {
                Some(fault) if self.takes_new() => format!("{fault}; in use, as no backend is up"),
                Some(fault) => fault,
                None if self.state == State::Unknown => "waiting for its first check".into(),
                None if self.probes.is_empty() => format!("not checked{}", self.restriction()),
                None => format!("checks pass{}", self.restriction()),
            };
        };
        let progress = match (drain.idle, drain.overdue, self.kept_flows()) {
            (true, ..) => "no flows left".into(),
            (_, _, 0) => "counting its flows".into(),
            (_, true, flows) => format!("past the deadline, flows left: {flows}"),
            (_, false, flows) => format!("finishing, flows left: {flows}"),
        };
        let removed = self.removed.then(|| "removed".into());
        [removed, Some(progress), fault].into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    /// From 0 to [`FULL_SHARE`]; 0 whenever it takes no new flows.
    pub fn share(&self) -> u16 {
        if self.takes_new() { self.share } else { 0 }
    }

    pub fn takes_new(&self) -> bool {
        self.treatment.takes_new
    }

    pub fn keeps_tcp(&self) -> bool {
        self.treatment.keeps_tcp
    }

    pub fn keeps_udp(&self) -> bool {
        self.treatment.keeps_udp
    }

    /// No longer a member; listed until its flows have finished.
    pub fn is_removed(&self) -> bool {
        self.removed
    }

    /// Removed and idle. Only hand-off still has a use for it.
    pub fn is_gone(&self) -> bool {
        self.removed && self.is_idle()
    }

    /// A drain or removal is waiting for its flows.
    pub fn is_finishing(&self) -> bool {
        self.drain.is_some_and(|drain| !drain.idle && !drain.overdue)
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    pub fn is_written_off(&self) -> bool {
        self.written_off
    }

    pub fn is_ejected(&self) -> bool {
        self.ejection.until().is_some()
    }

    /// Drained, and seen to have no flows since.
    pub fn is_idle(&self) -> bool {
        self.drain.is_some_and(|drain| drain.idle)
    }

    pub fn drain_deadline(&self) -> Option<Instant> {
        self.drain.map(|drain| drain.deadline)
    }

    /// The flows that a drain waits for. An agent also knows those that come by other balancers,
    /// and those that ended unseen.
    pub fn kept_flows(&self) -> u64 {
        // `written_off` lags until the next `advance`.
        let is_believed = !self.written_off || self.agent.current().is_some();
        let reported = self.agent.count().filter(|_| is_believed);
        let reported = reported.map(|report| report.connections);
        let tcp = match (reported, self.agent.state, self.agent.coverage) {
            (Some(count), AgentState::Reporting, Coverage::Exact) => count,
            _ => u64::from(self.keeps_tcp()) * self.flows.tcp.max(reported.unwrap_or(0)),
        };
        tcp + u64::from(self.keeps_udp()) * self.flows.udp
    }

    /// As last counted by this balancer.
    pub fn flows(&self) -> Flows {
        self.flows
    }

    /// The time that real requests take, or else that its slowest probe took when it last passed.
    pub fn latency(&self) -> Option<Duration> {
        self.request_latency.or_else(|| self.probes.iter().filter_map(|probe| probe.latency).max())
    }

    /// The load that it last reported to a check, or else through its agent.
    pub fn load(&self) -> Option<f64> {
        let checked = self.probes.iter().filter_map(|probe| probe.load).reduce(f64::max);
        checked.or_else(|| Some(self.agent.current()?.load))
    }

    /// What to store for [`Pool::restore`](super::Pool::restore); `None` until probes have told.
    pub fn known_health(&self) -> Option<KnownHealth> {
        let failure = self.failing_probe().map(|probe| probe.failure.clone());
        (failure.is_some() || self.passes())
            .then(|| KnownHealth { failure, answers: self.answers() })
    }

    pub(super) fn new(member: Member, probes: usize, cold: bool) -> Self {
        Self {
            member,
            removed: false,
            probes: vec![Probe::default(); probes],
            no_road: None,
            drain: None,
            flows: Flows::default(),
            agent: Agent::default(),
            written_off: false,
            watched_until: None,
            suspicion: Suspicion::default(),
            ejection: Ejection::default(),
            feedback: Feedback::default(),
            request_latency: None,
            ceiling: FULL_SHARE,
            ramp: None,
            cold,
            state: State::Unknown,
            share: 0,
            treatment: Treatment { takes_new: false, keeps_tcp: true, keeps_udp: true },
        }
    }

    /// A drain that is under way keeps its start, and the earlier deadline.
    pub(super) fn start_drain(&mut self, deadline: Instant, now: Instant) {
        let drain = Drain { since: now, deadline, counted: None, overdue: false, idle: false };
        let drain = self.drain.get_or_insert(drain);
        drain.deadline = drain.deadline.min(deadline);
    }

    pub(super) fn fitness(&self) -> Fitness {
        if self.drain.is_some() || self.member.weight == 0 || self.no_road.is_some() {
            Fitness::Unusable
        } else if self.passes() {
            if self.is_ejected() { Fitness::Ejected } else { Fitness::Healthy }
        } else if self.failing_probe().is_none() {
            Fitness::Unusable
        } else if self.answers() {
            Fitness::Failing
        } else {
            Fitness::Silent
        }
    }

    pub(super) fn current_state(&self) -> State {
        match self.drain {
            Some(drain) if drain.idle || drain.overdue => State::Drained,
            Some(_) => State::Draining,
            None if self.is_down() => State::Down,
            None if self.passes() => State::Up,
            None => State::Unknown,
        }
    }

    /// Moving a TCP flow breaks it, so that waits until the backend has stopped answering,
    /// even if its road is gone for the moment. A UDP flow can only gain by moving.
    pub(super) fn current_treatment(&self, takes_new: bool) -> Treatment {
        let silent = self.probes.iter().all(|probe| probe.contact == Contact::Silent);
        let overdue = self.drain.is_some_and(|drain| drain.overdue);
        Treatment {
            takes_new,
            keeps_tcp: takes_new || self.probes.is_empty() || !silent,
            keeps_udp: takes_new || !(self.is_down() || overdue),
        }
    }

    /// Goes by counts that began after the drain did. True if the verdict changed.
    pub(super) fn judge_idleness(&mut self) -> bool {
        let Some(Drain { counted: Some(counted), idle: was_idle, .. }) = self.drain else {
            return false;
        };
        let is_known = match (self.agent.state, self.agent.count()) {
            (AgentState::Awaited, _) => false,
            (AgentState::Reporting, Some(report)) => report.taken > counted + HANDSHAKE,
            _ => true,
        };
        let idle = (is_known || was_idle) && !self.takes_new() && self.kept_flows() == 0;
        self.drain = self.drain.map(|drain| Drain { idle, ..drain });
        idle != was_idle
    }

    /// Whether hand-off should still look for connections on a backend that is gone.
    pub(super) fn is_watched(&self, now: Instant) -> bool {
        let since = self.drain.map_or(now, |drain| drain.since);
        let may_hold = match (self.agent.state, &self.agent.report) {
            (AgentState::Unasked, _) => false,
            (AgentState::Awaited | AgentState::Reporting, _) => true,
            _ if self.no_road.is_none() && self.current_treatment(false).keeps_tcp => true,
            (_, last) => last.as_ref().is_some_and(|it| it.connections > 0 || it.taken <= since),
        };
        may_hold && self.watched_until.is_some_and(|until| now < until)
    }

    /// When the last report of a quiet agent stops counting.
    pub(super) fn write_off_time(&self, drain_timeout: Duration) -> Option<Instant> {
        let last = self.agent.report.as_ref().filter(|_| self.agent.current().is_none())?;
        Some(last.taken + drain_timeout)
    }

    pub(super) fn answers(&self) -> bool {
        self.probes.is_empty() || self.probes.iter().any(|probe| probe.contact == Contact::Answers)
    }

    pub(super) fn failing_probe(&self) -> Option<&Probe> {
        self.probes.iter().find(|probe| probe.fails())
    }

    fn passes(&self) -> bool {
        self.probes.iter().all(|probe| probe.verdict == Verdict::Passing)
    }

    fn is_down(&self) -> bool {
        self.no_road.is_some() || self.failing_probe().is_some() || self.is_ejected()
    }

    fn fault(&self) -> Option<String> {
        let failure = || self.failing_probe().map(|probe| probe.failure.clone());
        self.no_road.clone().or_else(failure).or_else(|| self.ejection.reason())
    }

    /// Why a backend that is up gets less than its weight.
    fn restriction(&self) -> String {
        let percent = self.share.div_ceil(FULL_SHARE / 100);
        if self.member.weight == 0 {
            "; weight 0 takes no new flows".into()
        } else if !self.takes_new() {
            "; standing by as a backup".into()
        } else if self.ramp.is_some() {
            format!("; slow start at {percent}%")
        } else if self.ceiling < FULL_SHARE {
            format!("; held at {percent}% by the instance that this pool follows")
        } else if self.share < FULL_SHARE {
            format!("; held at {percent}% by its latency and load")
        } else {
            String::new()
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Unknown => "unknown",
            Self::Up => "up",
            Self::Down => "down",
            Self::Draining => "draining",
            Self::Drained => "drained",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Drain {
    pub since: Instant,
    pub deadline: Instant,
    /// When the first count of flows since then began.
    pub counted: Option<Instant>,
    pub overdue: bool,
    pub idle: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Treatment {
    pub takes_new: bool,
    pub keeps_tcp: bool,
    pub keeps_udp: bool,
}

/// Best first. New flows go to the best kind that a pool has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    Healthy,
    Ejected,
    /// Fails a check, but answers.
    Failing,
    Silent,
    /// Drained, of weight 0, without a road, or not yet checked.
    Unusable,
}
