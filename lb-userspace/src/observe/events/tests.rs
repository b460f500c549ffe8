use std::{
    fs,
    future::{pending, ready},
    pin::pin,
};

use futures_util::StreamExt;
use proptest::prelude::*;
use tracing::{info, warn};
use tracing_subscriber::prelude::*;

use super::{Journal, Keeper, Recorder, journal::KEPT};
use crate::{
    api::proto::{Event, EventsRequest},
    fuzz::{reshaped, seeded, stored_values},
    store::{self, Store},
};

fn add(journal: &Journal, kind: &str, message: impl ToString) {
    journal.add(Event { kind: kind.into(), message: message.to_string(), ..Event::default() });
}

async fn messages(journal: &Journal, request: EventsRequest) -> Vec<String> {
    journal.stream(&request, ready(())).map(|event| event.message).collect().await
}

#[test]
fn the_log_gives_its_events_and_warnings() {
    let journal = Journal::default();
    let log = tracing_subscriber::registry().with(Recorder::new(&journal));
    tracing::subscriber::with_default(log, || {
        info!("chatter");
        info!(kind = "change", by = "user ann", backend = %1, reason = "a\nb", "drained {}", 1);
        warn!("x{}", "é".repeat(5000));
    });
    let [change, fault] = &journal.after(0)[..] else { panic!("{:?}", journal.after(0)) };
    let Event { level, kind, by, backend, reason, message, .. } = change;
    assert_eq!(
        [level, kind, by, backend, reason, message],
        ["info", "change", "user ann", "1", "a\nb", "drained 1"]
    );
    assert_eq!([&fault.level, &fault.kind], ["warning", "fault"]);
    assert_eq!(fault.message, format!("x{}…", "é".repeat(511)));
}

#[tokio::test]
async fn a_request_chooses_by_time_place_or_number() {
    let journal = Journal::default();
    let event =
        |id: u64| Event { id, unix_ms: id * 10, message: id.to_string(), ..Event::default() };
    journal.restore((1..=4).map(event).collect());
    let all = EventsRequest::default();
    assert_eq!(messages(&journal, all).await, ["1", "2", "3", "4"]);
    assert_eq!(messages(&journal, EventsRequest { since_unix_ms: 30, ..all }).await, ["3", "4"]);
    assert_eq!(messages(&journal, EventsRequest { after_id: 3, follow: true, ..all }).await, ["4"]);
    assert_eq!(messages(&journal, EventsRequest { last: Some(2), ..all }).await, ["3", "4"]);
    assert_eq!(messages(&journal, EventsRequest { last: Some(9), ..all }).await.len(), 4);
    assert!(messages(&journal, EventsRequest { last: Some(0), ..all }).await.is_empty());
    assert!(messages(&journal, EventsRequest { after_id: u64::MAX, ..all }).await.is_empty());
}

#[tokio::test]
async fn a_flood_spares_other_kinds_and_a_slow_reader_is_told_of_it() {
    let journal = Journal::default();
    add(&journal, "change", "first");
    let request = EventsRequest { follow: true, ..EventsRequest::default() };
    let mut slow = pin!(journal.stream(&request, pending()));
    assert_eq!(slow.next().await.unwrap().message, "first");
    (0..KEPT + 10).for_each(|number| add(&journal, "health", number));

    assert_eq!(slow.next().await.unwrap().kind, "gap");
    for number in 10..KEPT + 10 {
        assert_eq!(slow.next().await.unwrap().message, number.to_string());
    }
    let held = messages(&journal, EventsRequest::default()).await;
    assert_eq!((held.len(), &*held[0], &*held[1]), (KEPT + 1, "first", "10"));
}

#[tokio::test]
async fn the_file_stays_bounded_and_outlives_a_torn_line() {
    let dir = tempfile::tempdir().unwrap();
    let (store, file) = (Store::open(&dir).unwrap(), dir.path().join("events.v1.jsonl"));
    let first = Journal::default();
    let keeper = Keeper::of(first.clone(), store.clone());
    for number in 0..4 * KEPT {
        add(&first, "health", number);
        if number % 500 == 0 {
            tokio::task::yield_now().await;
        }
    }
    keeper.finish().await;
    let stored = fs::read_to_string(&file).unwrap();
    assert!(stored.lines().count() <= 2 * KEPT);
    fs::write(&file, stored + "{\"id\":").unwrap();

    let second = Journal::default();
    let keeper = Keeper::of(second.clone(), store.clone());
    assert_eq!(second.after(0), first.after(0));
    add(&second, "daemon", "again");
    keeper.finish().await;
    assert_eq!(store.events::<Event>().unwrap(), second.after(0));
}

#[test]
fn a_damaged_id_does_not_end_the_history() {
    let journal = Journal::default();
    journal.restore(vec![Event { id: u64::MAX, ..Event::default() }]);
    (0..3).for_each(|number| add(&journal, "change", number));
    assert_eq!(journal.after(0).len(), 3);
}

fn stored_events() -> serde_json::Value {
    let lines = include_str!("../../../../tests/tests/fleet/stored/events-1.jsonl").lines();
    lines.map(|line| line.parse::<serde_json::Value>().unwrap()).collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn fuzz_new_events_follow_any_stored_ones(lines in reshaped(stored_events(), stored_values())) {
        let dir = tempfile::tempdir().unwrap();
        let lines = lines.as_array().unwrap().iter().map(|line| format!("{line}\n"));
        fs::write(dir.path().join("events.v1.jsonl"), lines.collect::<String>()).unwrap();
        let journal = Journal::default();
        journal.restore(store::peek_events(dir.path()).unwrap());
        let newest = journal.after(0).last().map_or(0, |event| event.id);
        ["first", "second"].into_iter().for_each(|message| add(&journal, "change", message));
        let new: Vec<_> = journal.after(newest).into_iter().map(|event| event.message).collect();
        prop_assert_eq!(new, ["first", "second"]);
    }
}
