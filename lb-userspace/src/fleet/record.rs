//! The keys and values in etcd. Each value is JSON, with the version of its format.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::etcd::KeyValue;
use crate::config::{BackendAddress, Overrides, Role};

const VERSION: u32 = 1;
/// A member that misses more forced removals than this lets the older ones' flows finish.
const CUTS_KEPT: usize = 32;

pub struct Keys {
    /// The folder of `config` and `head`.
    pub shared: String,
    pub config: String,
    pub head: String,
    /// The folder of the members' leased keys.
    pub members: String,
}

#[derive(Debug, PartialEq)]
pub enum Found {
    Nothing,
    Shared(Shared),
    Unreadable(Unreadable),
}

/// Stored under two keys, so that a drain does not write the config again.
#[derive(Clone, Debug, PartialEq)]
pub struct Shared {
    pub config: String,
    pub head: Head,
}

/// Written by every change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    /// Grows with each change, and follows the clock, so it still orders them after etcd lost its data.
    pub stamp: u64,
    /// Who made the latest change.
    pub by: String,
    pub overrides: Overrides,
    pub cuts: Vec<Cut>,
}

/// A removal by force, which leaves no trace in the overrides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cut {
    pub stamp: u64,
    pub pool: Option<String>,
    pub address: BackendAddress,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error(
        "{key} in etcd has format {version}, and this lodestone reads format {VERSION}; upgrade it"
    )]
    Newer { key: String, version: u32 },
    #[error(
        "{key} in etcd is damaged: {reason}; delete the keys in its folder, and a running member \
        puts its copy back, or replace it with `lodestone apply --prune FILE`"
    )]
    Damaged { key: String, reason: String },
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

impl Keys {
    /// Each tier has pools and overrides of its own, and so is a fleet of its own.
    pub fn new(prefix: &str, role: Role) -> Self {
        let shared = format!("{prefix}/{role}/shared");
        let (config, head) = (format!("{shared}/config"), format!("{shared}/overrides"));
        Self { shared, config, head, members: format!("{prefix}/{role}/members") }
    }
}

impl Found {
    pub fn new(keys: &Keys, config: Option<&KeyValue>, head: Option<&KeyValue>) -> Self {
        let missing =
            |key: &str| Unreadable::Damaged { key: key.into(), reason: "it is missing".into() };
        match (config.map(decode), head.map(decode)) {
            (None, None) => Self::Nothing,
            (Some(Ok(config)), Some(Ok(head))) => Self::Shared(Shared { config, head }),
            // What a newer release wrote must not be taken for damage, which may be overwritten.
            (_, Some(Err(error @ Unreadable::Newer { .. })))
            | (Some(Err(error)), _)
            | (_, Some(Err(error))) => Self::Unreadable(error),
            (None, _) => Self::Unreadable(missing(&keys.config)),
            (_, None) => Self::Unreadable(missing(&keys.head)),
        }
    }

    pub fn shared(&self) -> Option<&Shared> {
        match self {
            Self::Shared(shared) => Some(shared),
            _ => None,
        }
    }
}

impl Head {
    /// The head of a change that follows the stamp `after`.
    pub fn next(after: u64, now: SystemTime, overrides: Overrides, cuts: &[Cut]) -> Self {
        let clock = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let cuts = cuts[cuts.len().saturating_sub(CUTS_KEPT - 1)..].to_vec();
        Self { stamp: clock.max(after.saturating_add(1)), by: String::new(), overrides, cuts }
    }
}

pub fn encode(content: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, content }).expect("all keys are text")
}

pub fn decode<T: DeserializeOwned>(entry: &KeyValue) -> Result<T, Unreadable> {
    /// All that a later format is sure to keep.
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }

    let key = || String::from_utf8_lossy(&entry.key).into_owned();
    let damaged =
        |error: serde_json::Error| Unreadable::Damaged { key: key(), reason: error.to_string() };
    match serde_json::from_slice(&entry.value).map_err(damaged)? {
        Header { version } if version > VERSION => Err(Unreadable::Newer { key: key(), version }),
        _ => {
            serde_json::from_slice(&entry.value).map(|it: Versioned<T>| it.content).map_err(damaged)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::{
        config::{Change, Desired, Source},
        fleet::{Digests, Member},
        fuzz::{TEXT, damaged_text, reshaped, seeded, stored_values},
    };

    const FILE: &str = "\u{feff}# A comment.\r\n[pool.web]\r\nbackends = ['10.0.2.1']\r\n\
        [node]\ninterfaces = ['eth0']\n[fleet.etcd]\nendpoints = 'http://10.0.0.1:2379'\n";
    const CONFIG: &str = r#"{"version":1,"content":"[pool.web]\nbackends = [\"10.0.2.1\"]\n"}"#;
    const HEAD: &str = r#"{"version":1,"content":{"stamp":9000,"by":"user root on lb1","overrides":{"web":{"10.0.2.1":{"file":{"weight":1,"backup":false,"quic_id":null},"wanted":{"weight":1,"backup":false,"quic_id":null},"drain_deadline":{"secs_since_epoch":9,"nanos_since_epoch":0}}}},"cuts":[{"stamp":8,"pool":"web","address":"10.0.2.2"}]}}"#;
    const MEMBER: &str = r#"{"version":1,"content":{"name":"lb1","release":"1.0","fault":null,"digests":{"config":"a","backends":"b","health":"c"}}}"#;

    fn found(config: Option<&str>, head: Option<&str>) -> Found {
        let entry = |value: &str| KeyValue { value: value.into(), ..KeyValue::default() };
        let keys = Keys::new("/p", Role::Balancer);
        Found::new(&keys, config.map(entry).as_ref(), head.map(entry).as_ref())
    }

    #[test]
    fn format_1_stays_as_it_is() {
        let keys = Keys::new("/p", Role::Balancer);
        let expected =
            ["/p/balancer/shared/config", "/p/balancer/shared/overrides", "/p/balancer/members"];
        assert_eq!([keys.config, keys.head, keys.members], expected);

        let file = Source { name: "file".into(), text: FILE.into() };
        let mut desired = Desired::start(file, None).unwrap().desired;
        let now = UNIX_EPOCH + Duration::from_secs(9);
        desired
            .change("web", Change::Drain { address: "10.0.2.1".parse().unwrap(), deadline: now })
            .unwrap();
        let cut = Cut { stamp: 8, pool: Some("web".into()), address: "10.0.2.2".parse().unwrap() };
        let head = Head::next(8, now, desired.overrides().clone(), &[cut]);
        let head = Head { by: "user root on lb1".into(), ..head };
        let config = desired.shared_config().to_owned();
        let digests = Digests { config: "a".into(), backends: "b".into(), health: "c".into() };
        let member = Member { name: "lb1".into(), release: "1.0".into(), fault: None, digests };

        let written = [encode(&config), encode(&head), encode(&member)];
        assert_eq!(written.map(|it| String::from_utf8(it).unwrap()), [CONFIG, HEAD, MEMBER]);
        assert_eq!(found(Some(CONFIG), Some(HEAD)), Found::Shared(Shared { config, head }));
        assert_eq!(decode(&KeyValue { value: MEMBER.into(), ..KeyValue::default() }), Ok(member));
    }

    #[test]
    fn a_newer_format_is_never_taken_for_damage() {
        let newer = Some(r#"{"version":2,"other":[]}"#);
        for other in [None, Some("junk"), Some(CONFIG), Some(HEAD)] {
            for found in [found(newer, other), found(other, newer)] {
                assert!(matches!(found, Found::Unreadable(Unreadable::Newer { version: 2, .. })));
            }
        }
        for head in (0..HEAD.len()).map(|end| Some(&HEAD[..end])).chain([None]) {
            assert!(matches!(
                found(Some(CONFIG), head),
                Found::Unreadable(Unreadable::Damaged { .. })
            ));
        }
    }

    #[test]
    fn stamps_grow_when_the_clock_is_behind() {
        assert_eq!(Head::next(41, UNIX_EPOCH, Overrides::default(), &[]).stamp, 42);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn fuzz_what_etcd_holds(
            config in prop_oneof![3 => Just(CONFIG.to_owned()), 1 => damaged_text(&[CONFIG], TEXT)],
            head in prop_oneof![
                3 => reshaped(HEAD.parse().unwrap(), stored_values()).prop_map(|it| it.to_string()),
                1 => damaged_text(&[HEAD], TEXT),
            ],
        ) {
            let Found::Shared(shared) = found(Some(&config), Some(&head)) else { return Ok(()) };
            let written = String::from_utf8(encode(&shared.head)).unwrap();
            prop_assert_eq!(found(Some(&config), Some(&written)), Found::Shared(shared.clone()));

            // A member that takes only the overrides must agree with one that takes everything.
            let file = Source { name: "file".into(), text: FILE.into() };
            let start = Desired::start(file, None).unwrap().desired;
            let Ok(mut member) = start.follow(&shared.config, Overrides::default()) else { return Ok(()) };
            let whole = start.follow(&shared.config, shared.head.overrides.clone());
            let by_overrides = member.desired.follow_overrides(&shared.head.overrides);
            prop_assert_eq!(by_overrides.is_ok(), whole.is_ok());
            if let Ok(whole) = whole {
                prop_assert_eq!(member.desired.config(), whole.desired.config());
                prop_assert_eq!(member.desired.state(), whole.desired.state());
            }
        }
    }
}
