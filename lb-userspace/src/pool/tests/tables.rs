use std::collections::BTreeMap;

use fastrand::Rng;
use xxhash_rust::xxh3::xxh3_64;

use super::*;

fn owners(scheduler: Scheduler, size: u32, entries: &[Entry]) -> Vec<u16> {
    Tables::default().owners(&schedule(scheduler, size, entries))
}

fn slots_of(owners: &[u16], member: usize) -> usize {
    owners.iter().filter(|&&owner| usize::from(owner) == member).count()
}

fn moves<'a>(before: &'a [u16], after: &'a [u16]) -> impl Iterator<Item = (usize, usize)> + 'a {
    let pairs = before.iter().zip(after).filter(|(from, to)| from != to);
    pairs.map(|(&from, &to)| (from.into(), to.into()))
}

/// Often with so few usable members that walks run out.
fn random_entries(rng: &mut Rng) -> Vec<Entry> {
    let weights: Vec<_> = (0..rng.usize(3..60)).map(|_| rng.u32(1..6)).collect();
    let mut entries = entries(&weights);
    let down = rng.choice([0.0, 0.3, 0.97]).unwrap();
    for entry in &mut entries[2..] {
        entry.share = if rng.f64() < down { 0 } else { rng.u16(1..=FULL_SHARE) };
    }
    entries[0].share = rng.u16(1..=FULL_SHARE);
    entries
}

fn split(parts: &[(&str, u32)]) -> Vec<u16> {
    split_table(&parts.iter().map(|&(name, part)| (name.into(), part)).collect::<BTreeMap<_, _>>())
}

/// If this fails, balancers of two releases would disagree: undo the change, or raise the version.
#[test]
fn tables_keep_their_stored_format() {
    let digest = |table: Vec<u16>| {
        xxh3_64(&table.into_iter().flat_map(u16::to_be_bytes).collect::<Vec<_>>())
    };
    let mut mixed = entries(&[1, 3, 2, 0, 2, 7]);
    mixed[1].endpoint = "[2001:db8::1]:8080".parse().unwrap();
    mixed[2].endpoint.port = Some(80);
    let whole = [Scheduler::Maglev, RING].map(|kind| digest(owners(kind, 65_537, &mixed)));
    mixed.iter_mut().zip([10, 0, 40, 1000, 25, 3]).for_each(|(entry, share)| entry.share = share);
    let walked = digest(owners(Scheduler::Maglev, 4099, &mixed));
    let split = digest(split(&[("stable", 90), ("canary", 10)]));
    assert_eq!(
        (TABLE_VERSION, whole, walked, split),
        (
            1,
            [9_743_350_718_957_661_368, 6_617_826_645_894_782_366],
            8_748_628_301_075_403_434,
            4_002_791_180_873_527_057
        )
    );
}

#[test]
fn weights_are_ratios() {
    let table = owners(Scheduler::Maglev, 65_537, &entries(&[1, 10]));
    assert_eq!((slots_of(&table, 0), slots_of(&table, 1)), (5958, 59_579));
    assert_eq!(table, owners(Scheduler::Maglev, 65_537, &entries(&[10, 100])));
}

#[test]
fn the_largest_and_most_uneven_pool_leaves_nobody_out() {
    let mut weights = vec![1; 4096];
    weights[7] = 65_535;
    let mut table = owners(Scheduler::Maglev, 65_537, &entries(&weights));
    assert!(slots_of(&table, 7).abs_diff(61_682) < 500);
    table.sort_unstable();
    table.dedup();
    assert_eq!(table, Vec::from_iter(0..4096));
}

#[test]
fn weight_zero_moves_nobody_elses_slots() {
    for scheduler in [Scheduler::Maglev, RING] {
        let before = owners(scheduler, 4099, &entries(&[10, 10, 30, 10, 10]));
        let after = owners(scheduler, 4099, &entries(&[10, 0, 30, 10, 10]));
        assert_eq!(slots_of(&after, 1), 0);
        assert!(moves(&before, &after).all(|(from, _)| from == 1));
    }
}

#[test]
fn a_change_of_share_moves_only_that_backends_slots() {
    let mut rng = Rng::with_seed(2);
    for scheduler in [Scheduler::Maglev, RING].repeat(30) {
        let mut entries = random_entries(&mut rng);
        let lowered = rng.usize(..2);
        let before = owners(scheduler, 1009, &entries);
        entries[lowered].share = if rng.bool() { 0 } else { rng.u16(..entries[lowered].share) };
        let after = owners(scheduler, 1009, &entries);
        assert!(moves(&before, &after).all(|(from, _)| from == lowered));
        assert!(after.iter().all(|&owner| entries[usize::from(owner)].share > 0));
    }
}

#[test]
fn load_follows_weight_times_share() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..12 {
        let entries = random_entries(&mut rng);
        let table = owners(Scheduler::Maglev, 16_381, &entries);
        let load = |entry: &Entry| f64::from(entry.weight) * f64::from(entry.share);
        let total: f64 = entries.iter().map(load).sum();
        let weights: u32 = entries.iter().map(|entry| entry.weight).sum();
        // Each accepted base slot stands for this many slots, which scales the variance.
        let gathered = f64::from(weights) * f64::from(FULL_SHARE) / total;
        for (member, entry) in entries.iter().enumerate() {
            let due = 16_381.0 * load(entry) / total;
            let error = (slots_of(&table, member) as f64 - due).abs();
            assert!(error <= 4.0 * (due * gathered).sqrt(), "{entry:?}: {error} off {due}");
        }
    }
}

#[test]
fn the_last_few_backends_of_many_share_by_weight() {
    let mut entries = entries(&[1; 1000]);
    entries[0].weight = 3;
    entries[2..].iter_mut().for_each(|entry| entry.share = 0);
    let table = owners(Scheduler::Maglev, 16_381, &entries);
    assert_eq!(slots_of(&table, 0) + slots_of(&table, 1), 16_381);
    assert!(slots_of(&table, 1).abs_diff(16_381 / 4) < 250);
}

#[test]
fn config_order_never_matters() {
    let mut rng = Rng::with_seed(4);
    for scheduler in [Scheduler::Maglev, RING, Scheduler::RoundRobin].repeat(4) {
        let mut entries = random_entries(&mut rng);
        let sorted = schedule(scheduler, 1009, &entries);
        rng.shuffle(&mut entries);
        assert_eq!(schedule(scheduler, 1009, &entries), sorted);

        let mut members: Vec<_> = (0..20)
            .map(|_| Member { weight: rng.u32(..4), backup: rng.bool(), ..member(rng.usize(..10)) })
            .collect();
        let first = Rig::new(unchecked(), members.clone());
        rng.shuffle(&mut members);
        assert_eq!(Rig::new(unchecked(), members).pool.schedule(), first.pool.schedule());
    }
}

#[test]
fn the_cache_never_changes_a_table() {
    let mut rng = Rng::with_seed(5);
    let mut tables = Tables::default();
    for _ in 0..300 {
        let mut entries = entries(&[1, 2, rng.u32(..3), 1]);
        entries[rng.usize(..4)].backup = true;
        entries[rng.usize(..4)].share = rng.u16(..=FULL_SHARE);
        let scheduler = rng.choice([Scheduler::Maglev, RING]).unwrap();
        let size = rng.choice([11, 13, 101, 103]).unwrap();
        let cached = tables.owners(&schedule(scheduler, size, &entries));
        assert_eq!(cached, owners(scheduler, size, &entries));
    }
}

#[test]
fn backups_have_a_table_of_their_own() {
    let mut all = entries(&[1, 1, 1, 3]);
    all[2..].iter_mut().for_each(|entry| entry.backup = true);
    assert_eq!(owners(Scheduler::Maglev, 101, &all), owners(Scheduler::Maglev, 101, &all[..2]));

    all[..2].iter_mut().for_each(|entry| entry.share = 0);
    let table = owners(Scheduler::Maglev, 101, &all);
    assert_eq!((slots_of(&table, 2), slots_of(&table, 3)), (26, 75));

    all[2..].iter_mut().for_each(|entry| entry.weight = 0);
    assert!(schedule(Scheduler::Maglev, 101, &all).is_empty());
    assert_eq!(owners(Scheduler::Maglev, 101, &all), [NOBODY; 101]);
}

#[test]
fn a_ring_moves_slots_only_to_a_new_or_heavier_backend() {
    let before = owners(RING, 16_381, &entries(&[1, 2, 1]));
    assert!(slots_of(&before, 1).abs_diff(16_381 / 2) < 1300);
    for (weights, grown) in [(&[1, 2, 1, 1][..], 3), (&[5, 2, 1], 0)] {
        let after = owners(RING, 16_381, &entries(weights));
        assert!(slots_of(&after, grown) > slots_of(&before, grown));
        assert!(moves(&before, &after).all(|(_, to)| to == grown));
    }
}

#[test]
fn raising_a_split_moves_clients_one_way() {
    let mut before = split(&[("canary", 0), ("stable", 100)]);
    assert_eq!(slots_of(&before, 1), 65_537);
    for canary in [1, 10, 50, 99, 100] {
        let after = split(&[("canary", canary), ("stable", 100 - canary)]);
        assert!(moves(&before, &after).all(|(_, to)| to == 0));
        assert!(slots_of(&after, 0).abs_diff(65_537 * canary as usize / 100) < 400);
        before = after;
    }
    let [before, after] = [10, 30].map(|part| split(&[("a", 70), ("b", part), ("c", 20)]));
    assert!(moves(&before, &after).all(|(_, to)| to == 1));
}

#[test]
fn round_robin_is_smooth() {
    let turns = |weights: &[u32]| schedule(Scheduler::RoundRobin, 101, &entries(weights)).turns();
    assert_eq!(turns(&[5, 1, 1]), [0, 0, 1, 0, 2, 0, 0]);
    assert_eq!(turns(&[500, 100, 0, 100]), [0, 0, 1, 0, 3, 0, 0]);
    assert_eq!(turns(&[0]), [0; 0]);

    let mut rng = Rng::with_seed(6);
    for _ in 0..50 {
        let weights: Vec<_> = (0..rng.usize(..12)).map(|_| rng.u32(1..5)).chain([1]).collect();
        let total: u32 = weights.iter().sum();
        let mut credits = vec![0_i64; weights.len()];
        let plain = (0..total).map(|_| {
            credits.iter_mut().zip(&weights).for_each(|(credit, &w)| *credit += i64::from(w));
            let richest = (0..credits.len()).rev().max_by_key(|&member| credits[member]).unwrap();
            credits[richest] -= i64::from(total);
            richest as u16
        });
        assert_eq!(turns(&weights), plain.collect::<Vec<_>>());
    }

    let long = turns(&[65_535, 32_767, 1]);
    assert!(long.len() <= 65_536);
    assert!(slots_of(&long, 0).abs_diff(2 * slots_of(&long, 1)) < 4);
    assert_eq!(slots_of(&long, 2), 1);
}

#[test]
fn effective_weights_keep_their_ratios_and_never_round_to_zero() {
    let mut entries = entries(&[60_000, 60_000, 1, 9, 9]);
    (entries[1].share, entries[2].share, entries[3].share) = (200, 1, 0);
    entries[4].backup = true;
    let schedule = schedule(Scheduler::LeastConnections, 101, &entries);
    let weights = [0, 1, 2, 3, 4, NOBODY].map(|member| schedule.effective_weight(member));
    assert_eq!(weights, [65_535, 13_107, 1, 0, 0, 0]);
    assert_eq!(schedule.turns(), [0, 1, 2]);
}

#[test]
fn a_schedule_refuses_bad_data() {
    let refusal = |size, entries| Schedule::new(Scheduler::Maglev, size, entries).unwrap_err();
    for size in [0, 1, 49, 65_536, 1_000_003] {
        assert_eq!(refusal(size, Vec::new()), ScheduleError::TableSize(size));
    }
    assert_eq!(refusal(7, entries(&[1; 4097])), ScheduleError::TooManyMembers(4097));
    assert_eq!(refusal(7, entries(&[1, 1]).repeat(2)), ScheduleError::Duplicate(endpoint(0)));
    let excessive = Entry { share: 1001, ..entries(&[1])[0] };
    assert_eq!(refusal(7, vec![excessive]), ScheduleError::Share(1001));
}
