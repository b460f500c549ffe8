//! Passive health: finds backends whose real clients cannot finish the handshake.
//!
//! Anybody can raise a backend's `opened` with spoofed SYNs, but nobody can lower its `confirmed`
//! that way. So a backend is judged by how far its completions fall short of a cautious
//! expectation, which a flood cannot raise. The shortfall adds up in a CUSUM test (Page, 1954).

use std::time::{Duration, Instant};

use super::{Backend, backend::Fitness};
use crate::config::{Endpoint, Scheduler};

/// A backend's cumulative counters. They may restart from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handshakes {
    /// SYNs that were recorded.
    pub opened: u64,
    /// Those whose client went on to send another packet.
    pub confirmed: u64,
}

/// How a pool's real connections fall on its backends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spread {
    /// In proportion to weight x share.
    Even,
    /// In lasting proportions that only each backend's own past reveals.
    Lumpy,
    /// Wherever the scheduler sends SYNs just now, spoofed and real alike.
    Shifting,
}

impl Spread {
    pub fn of(scheduler: Scheduler, source_affinity: bool) -> Self {
        match scheduler {
            _ if source_affinity => Self::Lumpy,
            Scheduler::Ring { virtual_nodes: ..100 } => Self::Lumpy,
            Scheduler::LeastConnections => Self::Shifting,
            _ => Self::Even,
        }
    }
}

/// Takes one round of counters, and returns the positions of the failing backends.
pub(super) fn judge(
    backends: &mut [Backend],
    spread: Spread,
    elapsed: Duration,
    mut counters: impl FnMut(Endpoint) -> Handshakes,
) -> Vec<usize> {
    let seconds = elapsed.as_secs_f64();
    let mut rounds = Vec::new();
    for (position, backend) in backends.iter_mut().enumerate() {
        let load = f64::from(backend.member.weight) * f64::from(backend.share());
        let round = backend.suspicion.read(counters(backend.endpoint()), load, seconds);
        if backend.takes_new() && backend.fitness() == Fitness::Healthy {
            rounds.extend(round.map(|round| (position, round)));
        } else {
            backend.suspicion.acquit();
        }
    }
    let pool = rounds.iter().fold(Round::default(), |sum, (_, round)| sum.plus(round));

    let mut failing = Vec::new();
    for (position, own) in rounds {
        let suspicion = &mut backends[position].suspicion;
        let expected = expected_completions(spread, &own, &pool, seconds);
        if suspicion.weigh(&own, expected, seconds) {
            failing.push(position);
        }
    }
    failing
}

/// The case against one backend.
#[derive(Clone, Debug, Default)]
pub(super) struct Suspicion {
    counters: Option<Handshakes>,
    /// Completions a second, lately.
    usual: f64,
    /// Unfinished handshakes a second, lately, while it was under no suspicion.
    noise: f64,
    /// The log-likelihood ratio of failing to healthy.
    evidence: f64,
}

impl Suspicion {
    pub fn acquit(&mut self) {
        self.evidence = 0.0;
    }

    /// `None` for the first reading, and when the counters have restarted.
    fn read(&mut self, counters: Handshakes, load: f64, seconds: f64) -> Option<Round> {
        let before = self.counters.replace(counters)?;
        Some(Round {
            opened: counters.opened.checked_sub(before.opened)? as f64,
            confirmed: counters.confirmed.checked_sub(before.confirmed)? as f64,
            usual: self.usual * seconds,
            noise: self.noise * seconds,
            load,
        })
    }

    /// Returns whether the backend is failing.
    fn weigh(&mut self, round: &Round, expected: f64, seconds: f64) -> bool {
        // Without SYNs there is nothing to fail. The factor leaves room for chance.
        let expected = expected.min(2.0 * round.opened);
        let shortfall = expected * (1.0 - FAILING_PART) + round.confirmed * FAILING_PART.ln();
        self.evidence = (self.evidence + shortfall.min(MOST_IN_A_ROUND)).clamp(0.0, PROOF);

        follow(&mut self.usual, round.confirmed / seconds, seconds);
        if self.evidence == 0.0 {
            follow(&mut self.noise, (round.opened - round.confirmed).max(0.0) / seconds, seconds);
        }
        self.evidence == PROOF
    }
}

/// A backend's time out of service, which doubles while it keeps failing.
#[derive(Clone, Debug, Default)]
pub(super) struct Ejection {
    until: Option<Instant>,
    length: Duration,
    ended: Option<Instant>,
    cause: &'static str,
}

impl Ejection {
    pub fn until(&self) -> Option<Instant> {
        self.until
    }

    pub fn begin(&mut self, first_length: Duration, cause: &'static str, now: Instant) {
        self.cause = cause;
        let longest = first_length * LONGEST_EJECTION;
        let relapse = self.ended.is_some_and(|ended| now.duration_since(ended) < longest);
        self.length = if relapse { longest.min(self.length * 2) } else { first_length };
        self.until = Some(now + self.length);
    }

    pub fn end(&mut self, now: Instant) {
        (self.until, self.ended) = (None, Some(now));
    }

    pub fn reason(&self) -> Option<String> {
        let length = humantime::format_duration(self.length);
        self.until.map(|_| format!("ejected for {length}: {}", self.cause))
    }
}

/// The test tells a healthy backend from one that completes this part of what it should.
const FAILING_PART: f64 = 0.1;
/// About this many completions must be missing. Chance does that once in e^20 times.
const PROOF: f64 = 20.0;
/// So proof takes three rounds, however busy the pool.
const MOST_IN_A_ROUND: f64 = 8.0;
/// Below this many completions a second, a backend's past says too little.
const TELLING_RATE: f64 = 1.0;
/// More SYNs than this many times the usual completions are a flood.
const FLOOD_FACTOR: f64 = 3.0;
/// As a multiple of the first.
const LONGEST_EJECTION: u32 = 16;

/// One round's counts, of a backend or of a pool.
#[derive(Clone, Copy, Default)]
struct Round {
    opened: f64,
    confirmed: f64,
    usual: f64,
    noise: f64,
    load: f64,
}

impl Round {
    fn plus(self, other: &Self) -> Self {
        Self {
            opened: self.opened + other.opened,
            confirmed: self.confirmed + other.confirmed,
            usual: self.usual + other.usual,
            noise: self.noise + other.noise,
            load: self.load + other.load,
        }
    }

    /// The part of the SYNs that can be trusted to be real, going by the recent past.
    fn real_part(&self) -> f64 {
        if self.opened > FLOOD_FACTOR * self.usual {
            return 0.0;
        }
        (self.opened - 2.0 * self.noise).clamp(0.0, self.usual) / self.opened.max(1.0)
    }
}

fn expected_completions(spread: Spread, own: &Round, pool: &Round, seconds: f64) -> f64 {
    let by_others = pool.confirmed - own.confirmed;
    // What hits the others as well, such as SYNs going unrecorded in a flood, is not its fault.
    let others_achieve = |due: f64| if due < 1.0 { 1.0 } else { (by_others / due).min(1.0) };
    match spread {
        Spread::Even if by_others == 0.0 => 0.0,
        Spread::Even => {
            // -ln of the chance that so many completions would all go to the others.
            let fair = -by_others * (1.0 - own.load / pool.load).ln();
            // Forged completions at the others must not raise the bar.
            if own.usual >= TELLING_RATE * seconds { fair.min(own.usual) } else { fair }
        }
        Spread::Lumpy => own.opened * own.real_part() * others_achieve(pool.usual - own.usual),
        Spread::Shifting => {
            own.opened * pool.real_part() * others_achieve(pool.opened - own.opened)
        }
    }
}

/// A moving average that rises within seconds, and fades slowly enough to outlast a judgement.
fn follow(average: &mut f64, rate: f64, seconds: f64) {
    let memory = if rate > *average { 3.0 } else { 20.0 };
    *average += (rate - *average) * seconds / (seconds + memory);
}
