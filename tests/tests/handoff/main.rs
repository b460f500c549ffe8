//! Hand-off, with real TCP through two balancers.

mod backends;
mod counts;
mod failover;
mod rig;

use std::thread;

use lb_tests::chaos::Chaos;

#[test]
fn chaos_breaks_no_connection_unless_hand_off_is_turned_off() {
    let chaos = Chaos {
        seed: 1,
        rounds: 1,
        connections: 1000,
        flood: 3000,
        scheduler: "maglev".into(),
        no_flow_table: false,
    };
    let (outcome, control) = thread::scope(|scope| {
        let control = scope.spawn(|| chaos.run(false, drop));
        (chaos.run(true, |action| println!("{action}")), control.join().unwrap())
    });
    assert_eq!(outcome.broken(), 0, "{outcome}");
    assert!(outcome.handed_back > 0 && outcome.long.requests >= 2000, "{outcome}");
    assert!(!control.long.resets.is_empty(), "{control}");
}
