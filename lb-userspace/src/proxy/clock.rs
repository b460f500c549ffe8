//! The time for what need not be exact.

use std::time::Duration;

use nix::time::ClockId;

/// Since boot, as of the kernel's last tick. A request reads it several times, and it costs a
/// fraction of an `Instant`.
pub fn coarse() -> Duration {
    ClockId::CLOCK_MONOTONIC_COARSE.now().expect("Linux has this clock").into()
}
