//! What this release stores, which every later one must open. Never change an expected value or a
//! file in `stored/`: a new format gets a new version, and a new file beside the old.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    time::{Duration, UNIX_EPOCH},
};

use lb_common::hash::{Flow, slot, split_hash};
use lb_tests::Site;
use lodestone::{
    api::proto::Event,
    config::{Desired, Source},
    store::{self, Store},
};

const STATE: &str = include_str!("stored/state-1.json");
const STATE_IN_FLEET: &str = include_str!("stored/state-in-fleet-1.json");
const EVENTS: &str = include_str!("stored/events-1.jsonl");
const MEMORY: &str = include_str!("stored/memory-1.json");
const AGENT: &str = include_str!("stored/agent-1.json");
const ANNOUNCED: &str = include_str!("stored/announced-1.json");

#[test]
fn the_flow_hash_is_fixed() {
    for ((client, vip, protocol), expected, keyed) in [
        (
            ("198.51.100.2:49152", "203.0.113.10:80", 6),
            [0xb303_05aa, 45827, 0x7f59_803c, 0x2d82_0c8e],
            0xe5a8_b22d_764a_051b,
        ),
        (
            ("198.51.100.2:49152", "203.0.113.10:80", 17),
            [0xa12e_6fc5, 41263, 0x8b0b_106f, 0x2d82_0c8e],
            0x9893_c668_d8a9_6575,
        ),
        (
            ("[2001:db8:c::2]:1", "[2001:db8::10]:443", 6),
            [0xcf66_dca6, 53095, 0xf293_6030, 0x15c6_d717],
            0x8163_9160_b4bb_7921,
        ),
    ] {
        let flow = Flow::new(client.parse().unwrap(), vip.parse().unwrap(), protocol);
        let hash = flow.hash();
        assert_eq!(
            [hash, slot(hash, 65537), split_hash(hash), flow.source_only().hash()],
            expected
        );
        assert_eq!(flow.keyed_hash(0x0123_4567_89ab_cdef), keyed);
    }
}

#[test]
fn state_and_memory_of_format_1_keep_their_meaning() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("state.json"), STATE).unwrap();
    fs::write(dir.path().join("memory.json"), MEMORY).unwrap();
    let store = Store::open(&dir).unwrap();
    let deadline = Some(UNIX_EPOCH + Duration::new(1_800_000_000, 5));

    // The applied config stays in force only if this text still has the stored digest.
    let file = Source { name: "lb.toml".into(), text: "[node]\ninterfaces = [\"eth0\"]\n".into() };
    let desired = Desired::start(file, store.load().unwrap()).unwrap().desired;
    assert!(desired.is_applied());
    let members = desired.members("web").iter().map(|it| {
        (it.endpoint.to_string(), it.weight, it.backup, it.quic_id.clone(), it.drain_deadline)
    });
    let expected = [
        ("10.0.2.1".into(), 5, false, None, None),
        ("10.0.2.3".into(), 1, false, None, deadline),
        ("2001:db8::4".into(), 2, true, Some(vec![10, 1]), None),
    ];
    assert_eq!(members.collect::<Vec<_>>(), expected);

    let memory = store.recall().unwrap();
    let [up, leaving] =
        ["10.0.2.1", "10.0.2.2"].map(|ip| &memory.pools["web"][&ip.parse().unwrap()]);
    assert!(up.health.as_ref().is_some_and(|health| health.answers && health.failure.is_none()));
    assert_eq!(leaving.health.as_ref().unwrap().failure.as_deref(), Some("timed out"));
    assert_eq!(leaving.removal_deadline, deadline);
    let answer = memory.answers["web"][&"a.test:80".parse().unwrap()][0];
    assert_eq!((answer.endpoint.to_string(), answer.weight), ("[2001:db8::1]:80".into(), Some(2)));
}

#[test]
fn a_fleets_copy_and_events_of_format_1_are_read_and_written_alike() {
    let dir = tempfile::tempdir().unwrap();
    let files = [("state.json", STATE_IN_FLEET), ("events.v1.jsonl", EVENTS)];
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    let store = Store::open(&dir).unwrap();

    let text = "[node]\ninterfaces = 'eth0'\n[fleet.etcd]\nendpoints = 'http://10.0.0.1:2379'";
    let file = Source { name: "lb.toml".into(), text: text.into() };
    let desired = Desired::start(file, store.load().unwrap()).unwrap().desired;
    assert_eq!((desired.stamp(), desired.members("web").len()), (9000, 1));

    store.save(desired.state()).unwrap();
    store.replace_events(&store.events::<Event>().unwrap()).unwrap();
    for (name, text) in files {
        assert_eq!(fs::read_to_string(dir.path().join(name)).unwrap().trim(), text.trim());
    }
}

#[test]
fn any_flipped_bit_in_the_state_is_noticed_and_an_edit_on_purpose_is_possible() {
    let dir = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(dir.path().join("state.json"), bytes).unwrap();
        store::peek(dir.path())
    };
    let mut random = fastrand::Rng::with_seed(4);
    for at in 0..STATE.trim_end().len() {
        let mut damaged = STATE.as_bytes().to_vec();
        damaged[at] ^= 1 << random.u8(..8);
        assert!(read(&damaged).is_err(), "{}", String::from_utf8_lossy(&damaged));
    }
    let unchecked = STATE.split(",\"checksum\"").next().unwrap().to_owned() + "}";
    assert_eq!(read(unchecked.as_bytes()).unwrap(), read(STATE.as_bytes()).unwrap());
}

#[test]
fn detach_undoes_what_records_of_format_1_list() {
    let site = Site::builder().build();
    let host = site.balancer();
    host.sysctl("net.ipv4.conf.all.arp_ignore", 1);
    host.sh("tc qdisc add dev eth0 clsact; ip route add 203.0.113.10 dev eth0 table 250 proto 76");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let agent = AGENT
        .replace("BOOT", boot.trim())
        .replace("4026530000", &fs::metadata(host.network_path()).unwrap().ino().to_string())
        .replace("[99]", &format!("[{}]", host.index("eth0")));
    fs::create_dir(host.state_dir()).unwrap();
    host.write("state/agent.json", agent);
    host.write("state/announced.json", ANNOUNCED);

    host.lodestone("detach");
    assert_eq!(host.sh("sysctl -n net.ipv4.conf.all.arp_ignore").trim(), "3");
    assert!(!host.sh("tc qdisc show dev eth0").contains("clsact"));
    assert_eq!(host.sh("ip route show table 250"), "");
}
