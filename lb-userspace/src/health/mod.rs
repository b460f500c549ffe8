//! Sends health checks and looks up backends by name. Uses tokio, but never aya.
//!
//! A [`Recipe`] says which probes a pool needs, the [`Monitor`] sends them by a [`Route`],
//! and `pool` turns their results into health.

mod check;
mod discovery;
mod gate;
mod monitor;
mod recipe;
mod route;
mod text;

pub use discovery::Discovery;
pub use monitor::{Monitor, Report};
pub use recipe::{Probe, Probes, Recipe};
pub use route::{Direct, Passage, Route, Target, Transport, Tunnel};

/// A task that ends with its owner.
struct Task(tokio::task::AbortHandle);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
