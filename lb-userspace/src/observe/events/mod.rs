//! What changed, when, why and by whom.
//!
//! An event is a line of the log that has a `kind` field, or is a warning or an error. So each
//! is described once, where it happens: `info!(kind = "change", by, "drained {backend}")`.

mod journal;
mod keeper;
mod recorder;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub use journal::Journal;
pub(crate) use keeper::Keeper;
pub use recorder::Recorder;

/// This process's events. There is one journal, as there is one log.
pub fn journal() -> &'static Journal {
    static JOURNAL: LazyLock<Journal> = LazyLock::new(Journal::default);
    &JOURNAL
}
