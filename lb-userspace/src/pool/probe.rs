//! What probes tell a pool, and the verdict that follows by rise and fall.

use std::time::Duration;

use crate::config::Check;

/// The result of running one check once against one backend.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeResult {
    Pass {
        latency: Duration,
        /// The load or queue depth that the backend reported, in a unit that its pool shares.
        load: Option<f64>,
    },
    Fail {
        /// One line for `status`, such as "HTTP 503" or "no answer in 500ms".
        reason: String,
        /// Something came back from the backend itself: a reset, a handshake, a wrong reply.
        answered: bool,
    },
}

/// A backend's health as a restart or a change of checks carries it over.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct KnownHealth {
    /// Why its checks fail; `None` if they pass.
    pub failure: Option<String>,
    pub answers: bool,
}

/// The record of one probe against one backend.
#[derive(Clone, Debug, Default)]
pub(super) struct Probe {
    pub verdict: Verdict,
    pub contact: Contact,
    /// Why it last failed.
    pub failure: String,
    pub latency: Option<Duration>,
    pub load: Option<f64>,
    /// Results in a row that contradict the verdict.
    streak: u32,
    /// Results in a row with no answer.
    silences: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Verdict {
    #[default]
    Unknown,
    /// Has only ever failed, as a backend that is still starting does. One pass brings it up.
    NeverPassed,
    Failing,
    Passing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Contact {
    #[default]
    Unknown,
    Answers,
    /// No answer `fall` times in a row.
    Silent,
}

impl Probe {
    pub fn assuming(health: &KnownHealth) -> Self {
        Self {
            verdict: if health.failure.is_some() { Verdict::Failing } else { Verdict::Passing },
            contact: if health.answers { Contact::Answers } else { Contact::Silent },
            failure: health.failure.clone().unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn fails(&self) -> bool {
        matches!(self.verdict, Verdict::NeverPassed | Verdict::Failing)
    }

    /// Returns whether the verdict or the contact changed.
    pub fn record(&mut self, result: &ProbeResult, check: &Check) -> bool {
        let before = (self.verdict, self.contact);
        let (passed, answered) = match result {
            ProbeResult::Pass { latency, load } => {
                self.latency = Some(*latency);
                self.load = load.filter(|load| load.is_finite() && *load >= 0.0);
                (true, true)
            }
            ProbeResult::Fail { reason, answered } => {
                self.failure.clone_from(reason);
                (false, *answered)
            }
        };

        let (verdict, needed) = match (self.verdict, passed) {
            (Verdict::Failing, true) => (Verdict::Passing, check.rise),
            (Verdict::Passing, false) => (Verdict::Failing, check.fall),
            (Verdict::Unknown, false) => (Verdict::NeverPassed, 1),
            (_, true) => (Verdict::Passing, 1),
            (failing, false) => (failing, 1),
        };
        self.streak += 1;
        if self.streak >= needed {
            (self.verdict, self.streak) = (verdict, 0);
        }

        if answered {
            (self.contact, self.silences) = (Contact::Answers, 0);
        } else {
            self.silences = self.silences.saturating_add(1);
            if self.silences >= check.fall {
                self.contact = Contact::Silent;
            }
        }
        before != (self.verdict, self.contact)
    }
}
