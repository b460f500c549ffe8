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

pub(crate) use check::{History, Prober};
pub use discovery::Discovery;
pub use monitor::{Monitor, Report};
pub use recipe::{Probe, Probes, Recipe};
pub use route::{Direct, Passage, Route, Target, Transport, Tunnel};

use crate::task::Task;
