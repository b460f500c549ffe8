//! Keeps the benchmark on one core, and lends it a second.

use std::thread;

use anyhow::{Result, bail};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};

use crate::driver::{Burst, Driver, Timed};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// A driver of its own, on another core.
pub struct SecondCore {
    driver: Driver,
    cpu: usize,
}

/// Flow tables and budgets may belong to a CPU. Returns another that the thread could have used.
pub fn keep_to_this_cpu() -> Result<Option<usize>> {
    let (allowed, own) = (sched_getaffinity(THIS_THREAD)?, sched_getcpu()?);
    keep_to(own)?;
    Ok((0..CpuSet::count()).find(|&cpu| cpu != own && allowed.is_set(cpu) == Ok(true)))
}

impl SecondCore {
    pub fn new(cpu: usize) -> Result<Self> {
        Ok(Self { driver: Driver::load()?, cpu })
    }

    /// Times `send` on the first core, while this one sends the same from before until after.
    /// `lead` packets take longer than the kernel may keep either from starting.
    pub fn accompany(
        &mut self,
        first: &mut Driver,
        burst: Burst,
        lead: u32,
        send: impl Fn(&mut Driver, Burst) -> Result<Timed> + Sync,
    ) -> Result<Timed> {
        const ATTEMPTS: u32 = 5;
        for attempt in 1..=ATTEMPTS {
            let burst = Burst { warm_up: burst.warm_up + attempt * lead, ..burst };
            let timed = (burst.warm_up + burst.timed) / 4 * 5 + attempt * lead;
            let (own, other) = thread::scope(|scope| {
                let other = scope.spawn(|| {
                    keep_to(self.cpu)?;
                    send(&mut self.driver, Burst { warm_up: 0, timed })
                });
                (send(first, burst), other.join().expect("the second core does not panic"))
            });
            let (own, other) = (own?, other?.period);
            if other.contains(&own.period.start) && other.contains(&own.period.end) {
                return Ok(own);
            }
        }
        bail!("the two cores did not run at once in {ATTEMPTS} attempts; the machine is too busy")
    }
}

fn keep_to(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(THIS_THREAD, &only)?)
}
