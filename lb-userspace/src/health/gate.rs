//! Bounds the probes in flight.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::{sync::Semaphore, time::timeout};

const MAX_SOCKETS: u64 = 4096;
/// At most `BURST` probes in flight are younger than `BURST_TIME`. Thousands sent in one
/// instant would overflow queues on the way, and fail for that alone.
const BURST: usize = 128;
const BURST_TIME: Duration = Duration::from_millis(10);

pub struct Gate {
    sockets: Semaphore,
    /// Probes that are likely to wait out their timeout get only half of the sockets,
    /// so that no number of dead backends delays the checks of the living.
    slow_sockets: Semaphore,
    burst: Semaphore,
}

impl Gate {
    pub fn new(sockets: usize) -> Self {
        Self {
            sockets: Semaphore::new(sockets),
            slow_sockets: Semaphore::new(sockets / 2),
            burst: Semaphore::new(BURST),
        }
    }

    /// Leaves half of the process's descriptors to its other work.
    pub fn for_this_process() -> Self {
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE).expect("a valid resource");
        Self::new((descriptors / 2).clamp(4, MAX_SOCKETS) as usize)
    }

    /// Starts a probe once there is room for its sockets, and runs it.
    pub async fn admit<F: Future>(
        &self,
        sockets: u32,
        slow: bool,
        start: impl FnOnce() -> F,
    ) -> F::Output {
        let _slow = if slow { Some(self.slow_sockets.acquire_many(sockets).await) } else { None };
        let _sockets = self.sockets.acquire_many(sockets).await;
        let burst = self.burst.acquire().await;
        // Boxed, so that the tasks of idle probes stay small.
        let mut probe = Box::pin(start());
        if let Ok(output) = timeout(BURST_TIME, &mut probe).await {
            return output;
        }
        drop(burst);
        probe.await
    }
}

#[cfg(test)]
mod tests {
    use std::{
        cell::Cell,
        future::{pending, ready},
    };

    use futures_util::{FutureExt, future::join_all};

    use super::*;

    #[tokio::test]
    async fn slow_probes_leave_room_for_the_others() {
        for (slow, admitted, room) in [(true, 4, true), (false, 8, false)] {
            let gate = Gate::new(8);
            let started = Cell::new(0);
            let start = || {
                started.set(started.get() + 1);
                pending::<()>()
            };
            let mut stuck = Box::pin(join_all((0..20).map(|_| gate.admit(1, slow, start))));
            assert!((&mut stuck).now_or_never().is_none());
            assert_eq!(started.get(), admitted);
            assert_eq!(gate.admit(1, false, || ready(())).now_or_never().is_some(), room);
        }
    }
}
