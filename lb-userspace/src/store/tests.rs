use std::time::{Duration, SystemTime};

use tempfile::tempdir;

use super::*;
use crate::{
    config::{Change, Desired, Resolved, Source},
    pool::KnownHealth,
};

/// Changing what this reads as needs a new `file::VERSION`.
const FORMAT_1: &str = r#"{"version":1,"content":{"file_digest":"fcdb6c1315d57988a14eb5ba7789dfad","document":{"applied":null,"overrides":{"web":{"10.0.2.1":{"file":{"weight":1,"backup":false,"quic_id":null},"wanted":{"weight":1,"backup":false,"quic_id":null},"drain_deadline":{"secs_since_epoch":1800000000,"nanos_since_epoch":0}}}}}},"checksum":"7697dc4f966319f1"}"#;

fn deadline() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn drained() -> State {
    let text = "[node]\ninterfaces = 'eth0'\n[pool.web]\nbackends = '10.0.2.1'".into();
    let mut desired =
        Desired::start(Source { name: "lb.toml".into(), text }, None).unwrap().desired;
    let address = "10.0.2.1".parse().unwrap();
    desired.change("web", Change::Drain { address, deadline: deadline() }).unwrap();
    desired.state().clone()
}

#[test]
fn the_next_daemon_finds_state_and_memory() {
    let dir = tempdir().unwrap();
    let dir = dir.path().join("var/lib");
    let store = Store::open(&dir).unwrap();
    assert_eq!((store.load().unwrap(), store.recall().unwrap()), (None, Memory::default()));

    let endpoint = "[2001:db8::1]:80".parse().unwrap();
    let health = Some(KnownHealth { failure: Some("timed out".into()), answers: false });
    let leaving = Remembered { health, removal_deadline: Some(deadline()) };
    let answer = vec![Resolved { endpoint, weight: Some(2), backup: false }];
    let memory = Memory {
        pools: [("web".into(), [(endpoint, leaving)].into())].into(),
        answers: [("web".into(), [("a.test:80".parse().unwrap(), answer)].into())].into(),
    };
    store.save(&drained()).unwrap();
    store.remember(&memory).unwrap();
    store.set_withdrawn(true).unwrap();
    assert_eq!(peek(&dir).unwrap(), Some(drained()));
    drop(store);

    let half_written = dir.join(".state.json.Ab12Cd");
    fs::write(&half_written, "{\"vers").unwrap();
    let store = Store::open(&dir).unwrap();
    assert_eq!((store.load().unwrap(), store.recall().unwrap()), (Some(drained()), memory));
    assert_eq!(fs::read_to_string(dir.join(STATE)).unwrap(), FORMAT_1);
    assert!(!half_written.exists());
    assert!(store.is_withdrawn());
    store.set_withdrawn(false).unwrap();
    assert!(!store.is_withdrawn());
}

#[test]
fn a_second_daemon_is_refused() {
    let dir = tempdir().unwrap();
    let _first = Store::open(&dir).unwrap();
    let error = Store::open(&dir).unwrap_err();
    assert!(
        matches!(error, Error::Locked { pid, .. } if pid == Some(std::process::id())),
        "{error}"
    );
}

#[test]
fn a_damaged_or_newer_file_is_refused_and_kept() {
    let dir = tempdir().unwrap();
    let (store, path) = (Store::open(&dir).unwrap(), dir.path().join(STATE));
    let cut_off = (0..FORMAT_1.len()).map(|end| (FORMAT_1[..end].to_owned(), "is damaged"));
    let others = [
        (FORMAT_1.replace("drain_deadline", "drain_deadlime"), "is damaged"),
        (FORMAT_1.replace("10.0.2.1", "10.0.2.1000"), "is damaged"),
        (r#"{"version":2,"anything":[]}"#.to_owned(), "has format 2"),
    ];
    for (text, says) in cut_off.chain(others) {
        fs::write(&path, &text).unwrap();
        let error = store.load().unwrap_err().to_string();
        assert!(error.contains(&format!("state.json {says}")), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}
