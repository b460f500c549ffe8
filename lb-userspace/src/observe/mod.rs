//! How a daemon of any tier shows itself: events, metrics and the status page.
//!
//! Metrics, the page and `top` are all made from the API's `Status`. None of it runs on the
//! daemon's task.

pub mod events;
mod listener;
mod metrics;
pub mod overview;
mod snapshot;
mod web;

use std::time::{SystemTime, UNIX_EPOCH};

pub(crate) use listener::{check_address, serve};

/// Zero for a time before 1970.
pub fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
