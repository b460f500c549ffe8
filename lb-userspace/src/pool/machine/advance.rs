//! Draws the conclusions from a pool's inputs and the time.

use std::{
    fmt, mem,
    time::{Duration, Instant},
};

use super::Pool;
use crate::{
    config::{AllDown, Endpoint, Scheduler},
    pool::{
        Backend, Entry, FULL_SHARE, Schedule, State,
        backend::Fitness,
        feedback::{self, Feedback},
        slow_start::Ramp,
    },
};

/// What one [`Pool::advance`] changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    /// The schedule, the list of backends, or which flows one of them takes or keeps.
    pub forwarding: bool,
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    State {
        endpoint: Endpoint,
        from: State,
        to: State,
        reason: String,
    },
    /// A removed backend finished its flows, or was cut.
    Gone(Endpoint),
    Serving {
        from: Serving,
        to: Serving,
    },
}

/// Who gets a pool's new flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serving {
    Primaries,
    Backups,
    /// Backends that are down, because none is up.
    FailOpen,
    Nobody,
}

impl Pool {
    /// Brings the outcome up to date. Costs O(1) unless something changed or a deadline has come.
    pub fn advance(&mut self, now: Instant) -> Changes {
        if self.stale || self.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.forget(|backend| backend.is_gone() && !backend.is_watched(now));
            self.expire(now);
            self.follow_latency(now);
            self.assign_shares(now);
            self.publish();
            let (backends, timeout) = (self.backends.iter(), self.settings.drain_timeout);
            self.deadline = backends.filter_map(|it| next_deadline(it, timeout, now)).min();
            self.stale = false;
        }
        mem::take(&mut self.pending)
    }

    fn expire(&mut self, now: Instant) {
        // The limit on ejections also holds when the rest of the pool shrinks.
        let mut room = self.ejection_limit();
        for backend in &mut self.backends {
            if let Some(drain) = &mut backend.drain {
                drain.overdue = drain.deadline <= now;
            }
            let time = backend.write_off_time(self.settings.drain_timeout);
            let written_off = time.is_some_and(|time| time <= now);
            self.pending.forwarding |=
                mem::replace(&mut backend.written_off, written_off) != written_off;
            let Some(until) = backend.ejection.until() else { continue };
            if until > now && room > 0 && backend.fitness() == Fitness::Ejected {
                room -= 1;
            } else {
                backend.ejection.end(now);
            }
        }
    }

    fn follow_latency(&mut self, now: Instant) {
        let follows = self.settings.scheduler == Scheduler::LeastLatency;
        let serves =
            |backend: &Backend| backend.takes_new() && backend.fitness() == Fitness::Healthy;
        for backend in self.backends.iter_mut().filter(|backend| !(follows && serves(backend))) {
            backend.feedback = Feedback::default();
        }
        if self.feedback_due.take_if(|due| *due <= now).is_some() {
            feedback::adjust(self.backends.iter_mut().filter(|backend| serves(backend)).collect());
        }
    }

    fn assign_shares(&mut self, now: Instant) {
        // Ejection is a guess, and never empties a pool.
        let worst_usable = match self.settings.all_down {
            AllDown::FailOpen => Fitness::Silent,
            AllDown::Drop => Fitness::Ejected,
        };
        let best = self.members().map(Backend::fitness).min().filter(|&best| best <= worst_usable);

        for backend in &mut self.backends {
            let fitness = backend.fitness();
            if fitness != Fitness::Healthy {
                // Waiting for a road or a first verdict does not make a backend cold.
                backend.cold |= fitness != Fitness::Unusable
                    || backend.drain.is_some()
                    || backend.member.weight == 0
                    || backend.ramp.is_some();
                backend.ramp = None;
                backend.share = if Some(fitness) == best { FULL_SHARE } else { 0 };
                continue;
            }
            if mem::take(&mut backend.cold) {
                backend.ramp = Ramp::new(self.settings.slow_start, self.created, now);
            }
            let ramped = backend.ramp.and_then(|ramp| ramp.at(now));
            backend.ramp = backend.ramp.filter(|_| ramped.is_some());
            let ramped = ramped.map_or(FULL_SHARE, |(share, _)| share);
            let share = u32::from(ramped) * u32::from(backend.feedback.share());
            backend.share = (share.div_ceil(FULL_SHARE.into()) as u16).min(backend.ceiling);
        }
    }

    fn publish(&mut self) {
        let entries = self.members().map(|backend| Entry {
            endpoint: backend.endpoint(),
            weight: backend.member.weight,
            share: backend.share,
            backup: backend.member.backup,
        });
        let (scheduler, table_size) = (self.settings.scheduler, self.settings.table_size);
        let schedule = Schedule::from_sorted(scheduler, table_size, entries.collect());
        self.pending.forwarding |= schedule != self.schedule;
        self.schedule = schedule;

        for backend in &mut self.backends {
            let in_charge = backend.member.backup == self.schedule.on_backups();
            let treatment = backend.current_treatment(in_charge && backend.share > 0);
            self.pending.forwarding |= mem::replace(&mut backend.treatment, treatment) != treatment;
            let (from, to) = (backend.state, backend.current_state());
            if from != to {
                backend.state = to;
                let (endpoint, reason) = (backend.endpoint(), backend.reason());
                self.pending.events.push(Event::State { endpoint, from, to, reason });
            }
        }

        let serving = match self.members().find(|backend| backend.takes_new()) {
            None => Serving::Nobody,
            Some(backend) if backend.state == State::Down => Serving::FailOpen,
            Some(backend) if backend.member.backup => Serving::Backups,
            Some(_) => Serving::Primaries,
        };
        if serving != self.serving {
            self.pending.events.push(Event::Serving { from: self.serving, to: serving });
            self.serving = serving;
        }
        // Withdrawing the VIP would cut the connections that a removed backend is finishing.
        let mut in_use = self.backends.iter().filter(|it| !it.removed || it.is_finishing());
        self.ready = in_use.any(|backend| backend.no_road.is_none() && backend.answers());
    }
}

impl fmt::Display for Serving {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Primaries => "primaries",
            Self::Backups => "backups",
            Self::FailOpen => "fail-open",
            Self::Nobody => "nobody",
        })
    }
}

fn next_deadline(backend: &Backend, drain_timeout: Duration, now: Instant) -> Option<Instant> {
    let ends =
        [backend.drain_deadline(), backend.watched_until, backend.write_off_time(drain_timeout)];
    let drain = ends.into_iter().flatten().filter(|&end| end > now).min();
    let ramp = backend.ramp.and_then(|ramp| ramp.at(now)).map(|(_, next)| next);
    [drain, ramp, backend.ejection.until()].into_iter().flatten().min()
}
