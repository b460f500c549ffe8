//! The DNS tier: a [`Tier`](crate::daemon::Tier) that names backends instead of carrying traffic.
//!
//! ```text
//! daemon -> control -> answer <- serve
//! ```
//!
//! `control` runs on the daemon's task, and publishes zones and pools. `answer` turns a query into
//! its response by those, with no I/O and no lock. `serve` moves both over UDP and TCP.

mod answer;
mod control;
mod serve;

pub use control::Dns;
