//! Decides which backend gets a new flow. Pure: uses neither aya nor tokio, and reads no clock.

mod probe;
mod round_robin;
mod schedule;
mod table;

pub use probe::ProbeResult;
pub use schedule::{Entry, FULL_SHARE, Schedule, ScheduleError};
pub use table::{NOBODY, SPLIT_SLOTS, TABLE_VERSION, Tables, split_table};
