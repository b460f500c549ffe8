//! What the control plane publishes and the workers read, without a lock.

mod counters;
mod pool;
mod rejection;
mod site;

use std::sync::atomic::{AtomicBool, AtomicUsize};

pub use counters::{Counter, Gauge, Responses, SiteCounters};
pub use pool::{Backend, Pool, Streak, Target, View};
pub use rejection::Rejection;
pub use site::{Destination, Entrance, HeaderChange, Route, Site};
use tokio::sync::{Notify, watch};

/// What belongs to no one site or pool.
#[derive(Default)]
pub struct Shared {
    pub phase: watch::Sender<Phase>,
    /// Listening sockets that a worker still attends.
    pub doors: Gauge,
    pub connections: Gauge,
    pub max_connections: AtomicUsize,
    /// Health checks fail, and clients are asked to connect anew, so that they go elsewhere.
    pub withdrawn: AtomicBool,
    /// The control plane has news that should not wait for its next round.
    pub news: Notify,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Serving,
    /// A successor has the listening sockets. Connections finish in their own time.
    Retiring,
    /// Idle connections are closed as well.
    Stopping,
}
