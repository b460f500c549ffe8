//! Decides which backend gets a new flow. Pure: uses neither aya nor tokio, and reads no clock.
//!
//! A [`Pool`] digests config, probes and counters into a [`Schedule`]. From that, [`Tables`]
//! builds what XDP indexes, and a [`Picker`] chooses in user space.

mod agent;
mod backend;
mod feedback;
mod machine;
mod passive;
mod picker;
mod probe;
mod round_robin;
mod schedule;
mod slow_start;
mod table;
#[cfg(test)]
mod tests;

pub use agent::{Agent, AgentReport, AgentState, Coverage};
pub use backend::{Backend, Flows, Member, State};
pub use machine::{Changes, Event, Pool, Serving, Settings};
pub use passive::Handshakes;
pub use picker::{Picked, Picker, hash_address, hash_key};
pub use probe::{KnownHealth, ProbeResult};
pub use schedule::{Entry, FULL_SHARE, Schedule, ScheduleError, is_prime};
pub use table::{NOBODY, SPLIT_SLOTS, TABLE_VERSION, Tables, split_table};
