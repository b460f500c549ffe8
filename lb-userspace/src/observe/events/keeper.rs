//! Writes events down for the next daemon, off the daemon's task.

use std::time::Duration;

use tokio::{
    sync::oneshot,
    task::{JoinHandle, spawn_blocking},
    time::sleep,
};
use tracing::warn;

use super::{Journal, journal::KEPT};
use crate::store::Store;

/// After a failed write.
const RETRY: Duration = Duration::from_secs(5);

/// Dropping it also ends its work, but does not wait for that.
pub struct Keeper {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

struct Writer {
    journal: Journal,
    store: Store,
    /// The id of the newest event in the file.
    written: u64,
    /// How many more lines the file may take before it is written afresh.
    room: usize,
    failing: bool,
}

impl Keeper {
    /// Gives this process's journal the stored events, and stores its new ones from then on.
    pub fn start(store: Store) -> Self {
        Self::of(super::journal().clone(), store)
    }

    /// Returns once all is written, and the store let go.
    pub async fn finish(self) {
        drop(self.stop);
        self.task.await.expect("writing does not panic");
    }

    pub(super) fn of(journal: Journal, store: Store) -> Self {
        match store.events() {
            Ok(events) => journal.restore(events),
            Err(error) => warn!("starting without the earlier events: {error}"),
        }
        let (stop, stopped) = oneshot::channel();
        let writer = Writer { journal, store, written: 0, room: 0, failing: false };
        Self { stop, task: tokio::spawn(writer.run(stopped)) }
    }
}

impl Writer {
    async fn run(mut self, mut stopped: oneshot::Receiver<()>) {
        loop {
            let is_last = tokio::select! {
                biased;
                _ = &mut stopped => true,
                () = sleep(RETRY), if self.failing => false,
                () = self.journal.wait_for_one_after(self.written), if !self.failing => false,
            };
            match spawn_blocking(move || self.write()).await {
                Ok(writer) if !is_last => self = writer,
                _ => return,
            }
        }
    }

    fn write(mut self) -> Self {
        let mut events = self.journal.after(self.written);
        let outcome = if events.len() < self.room {
            self.room -= events.len();
            self.store.append_events(&events)
        } else {
            events = self.journal.after(0);
            self.room = events.len().max(KEPT);
            self.store.replace_events(&events)
        };
        match &outcome {
            Ok(()) => self.written = events.last().map_or(self.written, |event| event.id),
            Err(error) => {
                // The file may end in half a line.
                self.room = 0;
                if !self.failing {
                    warn!("a restart would lose the newest events: {error}");
                }
            }
        }
        self.failing = outcome.is_err();
        self
    }
}
