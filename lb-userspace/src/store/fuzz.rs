//! A state directory that somebody has edited, or a disk has damaged.

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::tempdir;

use super::*;
use crate::{
    config::{Desired, Source, limits},
    fuzz::{TEXT, damaged, reshaped, seeded, stored_values},
};

const STATES: [&str; 2] = [
    include_str!("../../../tests/tests/fleet/stored/state-1.json"),
    include_str!("../../../tests/tests/fleet/stored/state-in-fleet-1.json"),
];
const MEMORY_1: &str = include_str!("../../../tests/tests/fleet/stored/memory-1.json");
const FILES: [&str; 2] = [
    "[node]\ninterfaces = [\"eth0\"]\n",
    "[node]\ninterfaces = 'eth0'\n[service.web]\nlisten = '10.0.2.9:80/tcp'\npool = 'web'\n\
     [pool.web]\nbackends = ['10.0.2.1', 'a.test']\ntable_size = 5\n",
];
const FLEET: &str = "[fleet.etcd]\nendpoints = 'http://10.0.0.1:2379'";

/// Without its checksum, as after an edit on purpose.
fn edited(sample: &str) -> BoxedStrategy<Value> {
    let content = sample.parse::<Value>().unwrap()["content"].take();
    reshaped(content, stored_values()).prop_map(|it| json!({ "version": 1, "content": it })).boxed()
}

fn read<T: serde::de::DeserializeOwned>(bytes: impl AsRef<[u8]>) -> Option<T> {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join(STATE), bytes).unwrap();
    file::read(&dir.path().join(STATE)).ok().flatten()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn fuzz_the_bytes_of_a_state(bytes in damaged(&STATES, TEXT)) {
        if let Some(state) = read::<State>(&bytes) {
            prop_assert!(STATES.iter().any(|sample| read(sample).as_ref() == Some(&state)));
        }
    }

    #[test]
    fn fuzz_a_start_from_an_edited_state_and_memory(
        state in prop_oneof![edited(STATES[0]), edited(STATES[1])],
        memory in edited(MEMORY_1),
        file in prop::sample::select(&FILES[..]),
        fleet in prop::sample::select(&["", FLEET][..]),
    ) {
        let file = Source { name: "lb.toml".into(), text: format!("{file}{fleet}") };
        let Ok(started) = Desired::start(file.clone(), read(state.to_string())) else { return Ok(()) };
        let mut desired = started.desired;
        let saved = json!({ "version": 1, "content": desired.state() }).to_string();
        let again = Desired::start(file, Some(read(saved).unwrap())).unwrap();
        prop_assert_eq!(again.desired.config(), desired.config());
        prop_assert_eq!(again.lapsed, [""; 0]);

        desired.restore_answers(read::<Memory>(memory.to_string()).unwrap_or_default().answers);
        for (name, pool) in &desired.config().pools {
            let members = desired.members(name);
            prop_assert!(members.is_sorted_by(|a, b| a.endpoint < b.endpoint));
            prop_assert!(members.len() * limits::MIN_SLOTS_PER_BACKEND <= pool.table_size as usize);
            prop_assert!(members.iter().all(|member| member.weight <= limits::WEIGHT));
        }
    }
}
