//! Overrides, applied configs and DNS answers.

use std::time::{Duration, SystemTime};

use proptest::{collection::vec, prelude::*};

use super::{limits::large, *};

/// `backends` holds the last byte of each address, with `*weight` if wanted: `1 2*5`.
fn file(backends: &str) -> Source {
    let entries = backends.split_whitespace().map(|entry| {
        let (n, weight) = entry.split_once('*').unwrap_or((entry, "1"));
        format!("{{ address = '10.0.2.{n}', weight = {weight} }},")
    });
    source(web("", &format!("backends = [{}]", entries.collect::<String>())))
}

/// The members of `web` as `file` takes them, with `!` for a drain.
fn shown(desired: &Desired) -> String {
    let show = |member: &Member| {
        let weight = if member.weight == 1 { String::new() } else { format!("*{}", member.weight) };
        let drain = if member.drain_deadline.is_some() { "!" } else { "" };
        format!("{}{weight}{drain}", member.endpoint).replace("10.0.2.", "")
    };
    desired.members("web").iter().map(show).collect::<Vec<_>>().join(" ")
}

fn source(text: String) -> Source {
    Source { name: "lb.toml".into(), text }
}

fn start(file: Source, changes: impl IntoIterator<Item = Change>) -> Desired {
    let mut desired = Desired::start(file, None).unwrap().desired;
    for change in changes {
        desired.change("web", change).unwrap();
    }
    desired
}

fn restart(desired: &Desired, file: Source) -> Rebased {
    let stored = serde_json::to_string(desired.state()).unwrap();
    Desired::start(file, Some(serde_json::from_str(&stored).unwrap())).unwrap()
}

fn address(text: &str) -> BackendAddress {
    text.parse().unwrap()
}

fn b(n: u8) -> BackendAddress {
    address(&format!("10.0.2.{n}"))
}

fn add(address: BackendAddress) -> Change {
    Change::Add { address, weight: None, backup: None, quic_id: None }
}

fn drain(address: BackendAddress) -> Change {
    Change::Drain { address, deadline: SystemTime::UNIX_EPOCH + Duration::new(1_800_000_000, 5) }
}

fn weight(n: u8, weight: u32) -> Change {
    Change::Weight { address: b(n), weight }
}

fn set(backends: &[u8]) -> Change {
    Change::SetBackends(backends.iter().map(|n| Backend::new(b(*n))).collect())
}

fn answer(endpoints: &[&str]) -> Vec<Resolved> {
    let resolved =
        |text: &&str| Resolved { endpoint: text.parse().unwrap(), weight: None, backup: false };
    endpoints.iter().map(resolved).collect()
}

#[test]
fn overrides_survive_reload_apply_and_restart() {
    let desired =
        start(file("1 2 3"), [add(b(4)), drain(b(1)), weight(2, 0), Change::Remove(b(3))]);
    assert_eq!(shown(&desired), "1! 2*0 4");
    let labels: Vec<_> = desired.overrides().of("web").flat_map(|(_, labels)| labels).collect();
    assert_eq!(labels, ["drain", "weight", "removed", "added"]);

    assert_eq!(restart(&desired, file("1 2 3")).desired.members("web"), desired.members("web"));
    for rebased in [
        desired.reload(file("1 2 3 5")).unwrap(),
        desired.apply(file("1 2 3 5"), false).unwrap(),
        restart(&desired, file("1 2 3 5")),
    ] {
        assert_eq!((shown(&rebased.desired).as_str(), rebased.lapsed.len()), ("1! 2*0 4 5", 0));
    }
    let pruned = desired.apply(file("1 2 3"), true).unwrap();
    assert_eq!((shown(&pruned.desired).as_str(), pruned.lapsed.len()), ("1 2 3", 4));
}

#[test]
fn an_override_lapses_when_the_file_agrees_or_changes_that_value() {
    // A change to the file `1 2`; then a new file and its result; then the result of `1 2` again.
    for (change, next, result, back) in [
        (weight(1, 5), "1*5 2", "1*5 2", "1 2"),
        (weight(1, 5), "1*7 2", "1*7 2", "1 2"),
        (weight(1, 5), "1 2*7", "1*5 2*7", "1*5 2"),
        (weight(1, 5), "2", "2", "1 2"),
        (add(b(3)), "1 2 3*4", "1 2 3*4", "1 2"),
        (Change::Remove(b(1)), "2", "2", "1 2"),
        (Change::Remove(b(1)), "1*9 2", "2", "2"),
        (drain(b(1)), "1*0 2", "1*0! 2", "1! 2"),
        (drain(b(1)), "2", "2", "1 2"),
        (set(&[2, 3]), "1 2 4", "2 3 4", "2 3"),
    ] {
        let desired = start(file("1 2"), [change.clone()]).reload(file(next)).unwrap().desired;
        assert_eq!(shown(&desired), result, "{change:?}");
        assert_eq!(shown(&desired.reload(file("1 2")).unwrap().desired), back, "{change:?}");
    }
    let gone = start(file("1"), [drain(b(1))]).reload(source(NODE.into())).unwrap();
    assert_eq!(gone.lapsed, ["the `drain` override of 10.0.2.1 in pool web"]);
}

#[test]
fn only_enable_reset_and_removal_end_a_drain() {
    for (changes, result) in [
        (vec![add(b(1)), weight(1, 2)], "1*2! 2"),
        (vec![set(&[1, 3])], "1! 3"),
        (vec![weight(1, 2), Change::Enable(b(1))], "1*2 2"),
        (vec![weight(1, 2), Change::Reset(b(1))], "1 2"),
        (vec![Change::Remove(b(1)), add(b(1))], "1 2"),
        (vec![set(&[2]), set(&[1, 2])], "1 2"),
    ] {
        assert_eq!(shown(&start(file("1 2"), [drain(b(1))].into_iter().chain(changes))), result);
    }
}

#[test]
fn an_applied_config_lasts_until_the_file_changes() {
    let applied = start(file("1"), []).apply(file("2"), false).unwrap().desired;
    let same = restart(&applied, file("1")).desired;
    assert_eq!((shown(&same).as_str(), same.is_applied()), ("2", true));
    let edited = restart(&same, file("3"));
    assert_eq!((shown(&edited.desired).as_str(), edited.desired.is_applied()), ("3", false));
    assert_eq!(edited.lapsed, ["the config applied from lb.toml"]);
    assert_eq!(
        shown(&restart(&applied.reload(file("1")).unwrap().desired, file("1")).desired),
        "1"
    );

    // The file itself was edited and applied, and then rolled back.
    let mut applied = applied;
    applied.note_file(&file("2"));
    assert_eq!(shown(&restart(&applied, file("1")).desired), "1");
}

#[test]
fn a_change_meets_the_rules_of_a_file() {
    let mut desired = start(source(web("", "table_size = 5\nbackends = '10.0.2.1'")), []);
    let before = desired.state().clone();
    for (change, says) in [
        (add(address("192.0.2.10")), "is a VIP"),
        (add(address("10.0.2.2:80")), "forward by `nat`"),
        (add(address("224.0.0.1")), "multicast"),
        (weight(1, 65_536), "out of range"),
        (set(&[1, 1]), "twice"),
        (set(&[1, 2, 3]), "too small"),
    ] {
        let refusal = desired.change("web", change).unwrap_err();
        assert!(
            matches!(refusal, Refusal::Invalid(_)) && refusal.to_string().contains(says),
            "{refusal}"
        );
    }
    for change in [drain(b(9)), weight(9, 1), Change::Enable(b(9))] {
        assert!(matches!(desired.change("web", change), Err(Refusal::UnknownBackend(_))));
    }
    let refusal = desired.change("wep", add(b(2))).unwrap_err();
    assert_eq!(refusal.to_string(), "unknown pool `wep`; did you mean `web`?");
    assert_eq!((desired.state(), shown(&desired).as_str()), (&before, "1"));
}

#[test]
fn the_limit_on_all_backends_holds_for_changes_and_answers() {
    let text = large(1, &[4000, 4000, 4000, 4000, 4000, 4000, 4000, 3998])
        + "[pool.web]\nbackends = 'a.test'";
    let mut desired = start(source(text), []);
    let left_out = desired.set_resolved(
        "web",
        &address("a.test"),
        answer(&["10.0.2.3", "10.0.2.2", "10.0.2.1"]),
    );
    assert_eq!((shown(&desired).as_str(), left_out.len()), ("1 2", 1));
    let newcomer = add(address("10.9.9.9"));
    assert!(desired.change("p0", newcomer.clone()).unwrap_err().to_string().contains("32001"));
    desired.change("p1", Change::Remove(b(1))).unwrap();
    assert!(desired.change("p0", newcomer).unwrap().changed);
}

#[test]
fn a_clash_with_a_new_file_is_refused_but_never_stops_a_start() {
    let desired = start(file("1"), [add(b(2)), add(b(3)), drain(b(1))]);
    let vip_moved = source(file("1").text.replace("192.0.2.10", "10.0.2.2"));
    let report = desired.reload(vip_moved.clone()).unwrap_err().to_string();
    assert!(
        report.contains("10.0.2.2 is a VIP") && report.contains("backend reset web"),
        "{report}"
    );
    let started = restart(&desired, vip_moved);
    assert_eq!(shown(&started.desired), "1! 3");
    assert_eq!(started.lapsed, ["the `added` override of 10.0.2.2 in pool web"]);
    assert_eq!(shown(&restart(&desired, source(file("1").text + "table_size = 3")).desired), "1!");
}

#[test]
fn an_address_without_its_port_finds_a_lone_backend() {
    let pool = "backends = ['10.0.2.1:81', '10.0.2.2:81', '10.0.2.2:82']\n[pool.other]\nbackends = '10.0.2.1'";
    let mut desired = start(source(web("forward = 'nat'", pool)), []);
    assert_eq!(desired.pools_with(&b(1)), ["other", "web"]);
    let edit = desired.change("web", Change::Remove(b(1))).unwrap();
    assert_eq!(edit.endpoints, ["10.0.2.1:81".parse().unwrap()]);
    assert_eq!(desired.members("other").len(), 1);
    assert!(desired.change("web", drain(b(2))).unwrap_err().to_string().contains("with its port"));
}

#[test]
fn members_from_dns_follow_their_name_and_can_be_drained() {
    let name = address("_web._tcp.example.com");
    let file =
        source(web("", &format!("backends = ['10.0.2.1', {{ address = '{name}', weight = 2 }}]")));
    let mut desired = start(file.clone(), []);
    let mut records = answer(&["10.0.2.3:80", "10.0.2.2:80", "10.0.2.1:80", "192.0.2.10:80"]);
    records[0].weight = Some(5);
    let left_out = desired.set_resolved("web", &name, records);
    assert!(matches!(&left_out[..], [problem] if problem.cause.contains("is a VIP")));
    desired.change("web", drain(b(2))).unwrap();
    assert_eq!(shown(&desired), "1 2*2! 3*10");
    assert!(desired.change("web", Change::Remove(b(2))).unwrap_err().to_string().contains("DNS"));

    assert_eq!(shown(&desired.reload(file.clone()).unwrap().desired), "1 2*2! 3*10");
    let mut restarted = restart(&desired, file).desired;
    restarted.restore_answers(desired.answers().clone());
    assert_eq!(shown(&restarted), "1 2*2! 3*10");

    let removal = desired.change("web", Change::Remove(name.clone())).unwrap();
    assert_eq!((shown(&desired).as_str(), removal.endpoints.len()), ("1", 2));
    desired.undo(removal);
    assert_eq!(shown(&desired), "1 2*2! 3*10");
    desired.change("web", drain(name)).unwrap();
    assert_eq!(shown(&desired), "1 2*2! 3*10!");
}

fn any_change() -> impl Strategy<Value = Change> {
    (0..7, 1..6u8, 0..3u32, vec(1..6u8, 0..4)).prop_map(|(kind, n, value, list)| match kind {
        0 => add(b(n)),
        1 => Change::Remove(b(n)),
        2 => drain(b(n)),
        3 => Change::Enable(b(n)),
        4 => weight(n, value),
        5 => Change::Reset(b(n)),
        _ => set(&list),
    })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_change_can_be_repeated_undone_and_stored(changes in vec(any_change(), 1..12)) {
        let mut desired = start(file("1 2*2 3"), []);
        for change in changes {
            let before = desired.clone();
            if let Ok(edit) = desired.change("web", change.clone()) {
                let mut undone = desired.clone();
                undone.undo(edit);
                prop_assert_eq!((undone.state(), undone.config()), (before.state(), before.config()));
                prop_assert!(!desired.change("web", change).unwrap().changed);
            } else {
                prop_assert_eq!(desired.state(), before.state());
            }
        }
        let restarted = restart(&desired, file("1 2*2 3")).desired;
        prop_assert_eq!(restarted.members("web"), desired.members("web"));

        // A file that says what the API did leaves only the drains.
        let agreed = desired.reload(file(&shown(&desired).replace('!', ""))).unwrap().desired;
        prop_assert_eq!(shown(&agreed), shown(&desired));
        prop_assert!(agreed.overrides().of("web").all(|(_, labels)| labels == ["drain"]));
    }
}
