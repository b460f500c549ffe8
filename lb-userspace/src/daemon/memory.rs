//! Writes down what the next daemon needs for a start without loss, off the daemon's task.

use std::time::{Duration, Instant};

use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;

use super::Pools;
use crate::{
    config::Desired,
    store::{Memory, Store},
};

/// A write holds every backend, so the pause after it grows with their number.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_PER_BACKEND: Duration = Duration::from_micros(200);

pub struct Scribe {
    store: Store,
    behind: bool,
    not_before: Instant,
    writing: Option<JoinHandle<()>>,
}

impl Scribe {
    pub fn new(store: Store) -> Self {
        Self { store, behind: true, not_before: Instant::now(), writing: None }
    }

    /// When [`Scribe::keep_up`] has something to write.
    pub fn due(&self) -> Option<Instant> {
        self.behind.then_some(self.not_before)
    }

    pub fn keep_up(&mut self, pools: &mut Pools, desired: &Desired) {
        self.behind |= pools.take_memory_change();
        let now = Instant::now();
        if self.due().is_none_or(|due| due > now) {
            return;
        }
        self.not_before = now + SHORTEST_PAUSE;
        if self.writing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.not_before += PAUSE_PER_BACKEND * pools.backend_count() as u32;
            self.writing = Some(self.write(pools, desired));
            self.behind = false;
        }
    }

    pub async fn finish(mut self, pools: &Pools, desired: &Desired) {
        // A write reports its own failure.
        if let Some(earlier) = self.writing.take() {
            let _ = earlier.await;
        }
        let _ = self.write(pools, desired).await;
    }

    fn write(&self, pools: &Pools, desired: &Desired) -> JoinHandle<()> {
        let memory = Memory { pools: pools.memory(), answers: desired.answers().clone() };
        let store = self.store.clone();
        spawn_blocking(move || {
            if let Err(error) = store.remember(&memory) {
                warn!("a restart would not know the backends' health: {error:#}");
            }
        })
    }
}
