//! The ramp on which a backend returns to its full share.

use std::time::{Duration, Instant};

use super::FULL_SHARE;

const STEPS: u16 = 20;

#[derive(Clone, Copy, Debug)]
pub struct Ramp {
    start: Instant,
    step: Duration,
}

impl Ramp {
    /// All ramps of one `epoch` step at the same instants, so a pool's table is rewritten
    /// no more often for a thousand of them than for one.
    pub fn new(length: Duration, epoch: Instant, now: Instant) -> Option<Self> {
        let step = length / u32::from(STEPS);
        let into_step = now.duration_since(epoch).as_nanos().checked_rem(step.as_nanos())?;
        Some(Self { start: now - Duration::from_nanos_u128(into_step), step })
    }

    /// The share, and when it next rises. `None` once the ramp is over.
    pub fn at(&self, now: Instant) -> Option<(u16, Instant)> {
        let steps = (now.duration_since(self.start).as_nanos() / self.step.as_nanos()).max(1);
        let steps = u16::try_from(steps).ok().filter(|&steps| steps < STEPS)?;
        Some((FULL_SHARE / STEPS * steps, self.start + self.step * u32::from(steps + 1)))
    }
}
