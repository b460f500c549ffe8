//! The newest events. A reader holds only its place among them, so a slow one costs nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    time::SystemTime,
};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::watch;

use crate::{
    api::proto::{Event, EventsRequest},
    observe::unix_ms,
};

/// For each kind, so that flapping backends cannot push out who changed what.
pub const KEPT: usize = 4096;
/// How many events a reader copies while it holds up the writers.
const BATCH: usize = 128;

#[derive(Clone, Default)]
pub struct Journal(watch::Sender<History>);

#[derive(Default)]
struct History {
    events: BTreeMap<u64, Event>,
    ids_by_kind: BTreeMap<String, BTreeSet<u64>>,
    /// The id and time of the newest event that had to make room.
    forgotten: (u64, u64),
}

struct Reader {
    history: watch::Receiver<History>,
    after: u64,
    since_unix_ms: u64,
    /// Where it ends, unless it follows.
    until: Option<u64>,
    /// It has been told that events up to this one are missing, or did not ask for them.
    excused: u64,
}

impl Journal {
    /// Gives the event its time and id.
    pub fn add(&self, event: Event) {
        self.0.send_modify(|history| {
            let unix_ms = unix_ms(SystemTime::now());
            // Taken from the clock, an id is not used again even if the history is lost.
            let id = history.newest().saturating_add(1).max(unix_ms * 1000);
            history.insert(Event { id, unix_ms, ..event });
        });
    }

    /// Takes in an earlier daemon's events, but for any whose id leaves no room for new ones.
    pub fn restore(&self, events: Vec<Event>) {
        let events = events.into_iter().filter(|event| event.id < u64::MAX / 2);
        self.0.send_modify(|history| events.for_each(|event| history.insert(event)));
    }

    /// A stream that follows ends at `stopped`, once it has given all that there is.
    pub fn stream<F>(
        &self,
        request: &EventsRequest,
        stopped: F,
    ) -> impl Stream<Item = Event> + use<F>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let reader = Reader::new(self.0.subscribe(), request);
        let batches =
            stream::unfold((reader, stopped.boxed()), |(mut reader, mut stopped)| async {
                loop {
                    let batch = reader.next_batch();
                    if !batch.is_empty() {
                        return Some((stream::iter(batch), (reader, stopped)));
                    }
                    if reader.until.is_some() {
                        return None;
                    }
                    tokio::select! {
                        biased;
                        changed = reader.history.changed() => changed.ok()?,
                        () = &mut stopped => return None,
                    }
                }
            });
        batches.flatten()
    }

    /// All that is held after `id`. What is added meanwhile is left out, or a flood would never end it.
    pub(super) fn after(&self, id: u64) -> Vec<Event> {
        let (mut events, newest) = (Vec::<Event>::new(), self.0.borrow().newest());
        loop {
            let (count, last) = (events.len(), events.last().map_or(id, |event| event.id));
            let history = self.0.borrow();
            events
                .extend(history.after(last).take_while(|it| it.id <= newest).take(BATCH).cloned());
            if events.len() < count + BATCH {
                return events;
            }
        }
    }

    pub(super) async fn wait_for_one_after(&self, id: u64) {
        // The sender is this journal, so it cannot be gone.
        let _ = self.0.subscribe().wait_for(|history| history.newest() > id).await;
    }
}

impl History {
    fn newest(&self) -> u64 {
        self.events.last_key_value().map_or(0, |(id, _)| *id)
    }

    fn after(&self, id: u64) -> impl DoubleEndedIterator<Item = &Event> {
        self.events.range((Excluded(id), Unbounded)).map(|(_, event)| event)
    }

    fn insert(&mut self, event: Event) {
        let ids = self.ids_by_kind.entry(event.kind.clone()).or_default();
        ids.insert(event.id);
        self.events.insert(event.id, event);
        if ids.len() > KEPT
            && let Some(oldest) = ids.pop_first().and_then(|id| self.events.remove(&id))
        {
            self.forgotten = self.forgotten.max((oldest.id, oldest.unix_ms));
        }
    }
}

impl Reader {
    fn new(history: watch::Receiver<History>, request: &EventsRequest) -> Self {
        let &EventsRequest { since_unix_ms, after_id, last, follow } = request;
        let now = history.borrow();
        let first_left_out = last.and_then(|last| now.after(after_id).nth_back(last as usize));
        let after = first_left_out.map_or(after_id, |event| event.id);
        let names_a_start = since_unix_ms > 0 || after_id > 0;
        let excused = if names_a_start { 0 } else { now.forgotten.0 };
        let until = (!follow).then(|| now.newest());
        drop(now);
        Self { history, after, since_unix_ms, until, excused }
    }

    fn next_batch(&mut self) -> Vec<Event> {
        let history = self.history.borrow_and_update();
        let mut batch = Vec::new();
        let (id, unix_ms) = history.forgotten;
        if id > self.after.max(self.excused) && unix_ms >= self.since_unix_ms {
            self.excused = id;
            batch.push(Event {
                id: self.after,
                unix_ms,
                level: "warning".into(),
                kind: "gap".into(),
                message: "some events up to this time are no longer held".into(),
                ..Event::default()
            });
        }
        let wanted = (history.after(self.after))
            .take_while(|event| self.until.is_none_or(|until| event.id <= until))
            .filter(|event| event.unix_ms >= self.since_unix_ms);
        batch.extend(wanted.take(BATCH).cloned());
        self.after = batch.last().map_or(self.after, |event| event.id);
        batch
    }
}
