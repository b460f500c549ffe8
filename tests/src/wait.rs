//! Waiting by polling, so that no test depends on how fast the machine is.

use std::{
    thread,
    time::{Duration, Instant},
};

/// Only a failing test waits this long, so it allows for an overloaded or emulated machine.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds. `what` completes "timed out waiting until ...".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(value) = attempt() {
            return value;
        }
        assert!(waited < DEADLINE, "timed out waiting until {what}");
        thread::sleep((waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(200)));
    }
}
