use lb_common::hash::slot;

use super::*;

fn picker(scheduler: Scheduler, weights: &[u32]) -> Picker {
    Picker::new(schedule(scheduler, 1009, &entries(weights)), &mut Tables::default())
}

fn hold(picker: &Picker, count: u32) -> Vec<Picked> {
    (0..count).map(|key| picker.pick(&key.to_be_bytes()).unwrap()).collect()
}

fn held_by(held: &[Picked], number: usize) -> usize {
    held.iter().filter(|picked| picked.endpoint() == endpoint(number)).count()
}

#[test]
fn every_scheduler_follows_weights() {
    use Scheduler::*;
    fastrand::seed(8);
    for scheduler in [Maglev, RING, RoundRobin, Random, LeastConnections, LeastLatency] {
        let held = hold(&picker(scheduler, &[1, 0, 3]), 4000);
        assert!(held_by(&held, 0).abs_diff(1000) < 200, "{scheduler:?}");
        assert_eq!(held_by(&held, 1), 0, "{scheduler:?}");
        assert!(picker(scheduler, &[0]).pick(b"key").is_none());
        assert!(picker(scheduler, &[]).pick(b"key").is_none());
    }
}

#[test]
fn a_hash_picks_what_the_data_path_picks() {
    let picker = picker(Scheduler::Maglev, &[1, 2, 3]);
    let owners = Tables::default().owners(picker.schedule());
    for hash in (0..=u32::MAX).step_by(5_000_011) {
        let owner = owners[slot(hash, 1009) as usize];
        assert_eq!(picker.pick_by_hash(hash).unwrap().endpoint(), endpoint(owner.into()));
    }
}

#[test]
fn round_robin_keeps_its_turn_over_a_change() {
    let first = picker(Scheduler::RoundRobin, &[5, 1, 1]);
    let second = first.successor(first.schedule().clone(), &mut Tables::default());
    let picks = hold(&first, 3).into_iter().chain(hold(&second, 4));
    assert!(picks.map(|picked| picked.endpoint()).eq([0, 0, 1, 0, 2, 0, 0].map(endpoint)));
}

#[test]
fn least_connections_fills_an_empty_backend_and_counts_releases() {
    let first = picker(Scheduler::LeastConnections, &[1]);
    let old = hold(&first, 200);
    let grown = schedule(Scheduler::LeastConnections, 1009, &entries(&[1, 1]));
    let second = first.successor(grown, &mut Tables::default());
    let new = hold(&second, 100);
    assert_eq!(held_by(&new, 1), 100);
    drop(old);
    assert_eq!(held_by(&hold(&second, 100), 0), 100);
}

#[test]
fn least_connections_stays_level_in_a_pool_too_large_to_scan() {
    fastrand::seed(9);
    let held = hold(&picker(Scheduler::LeastConnections, &[1; 100]), 5000);
    assert!((0..100).all(|number| held_by(&held, number).abs_diff(50) <= 3));
}
