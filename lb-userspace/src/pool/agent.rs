//! What a pool knows of a backend's agent.

use std::{sync::Arc, time::Instant};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Agent {
    pub state: AgentState,
    /// The latest, whatever the state is now.
    pub report: Option<AgentReport>,
    pub coverage: Coverage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AgentState {
    /// The pool has no TCP service that an agent would see.
    #[default]
    Unasked,
    Awaited,
    Reporting,
    /// The host has no agent, or its process is not running.
    Refused,
    Silent,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentReport {
    pub taken: Instant,
    /// By way of all balancers.
    pub connections: u64,
    /// From 0 to 1.
    pub load: f64,
    /// The hand-off slots that they lie in; `None` if there are too many to list.
    pub slots: Option<Arc<[u16]>>,
}

/// How an agent's count relates to the pool's TCP connections on its host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    #[default]
    Exact,
    /// It misses those of a NAT service.
    Partial,
    /// The host serves the same ports for another pool, so it says nothing about this one.
    Shared,
}

impl Agent {
    /// The report of an agent that is still reporting.
    pub fn current(&self) -> Option<&AgentReport> {
        self.report.as_ref().filter(|_| self.state == AgentState::Reporting)
    }

    /// Whether hand-off would treat both alike.
    pub fn holds_as(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|it| it.report.as_ref().map(|report| &report.slots));
        self.state == other.state && own == others
    }

    /// When the latest report was taken, if it counts some of this pool's connections.
    pub(super) fn busy_at(&self) -> Option<Instant> {
        self.count().filter(|report| report.connections > 0).map(|report| report.taken)
    }

    /// The latest report, if it counts this pool's connections.
    pub(super) fn count(&self) -> Option<&AgentReport> {
        self.report.as_ref().filter(|_| self.coverage != Coverage::Shared)
    }
}
