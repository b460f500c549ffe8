//! Passive health under simulated clients and floods.

use fastrand::Rng;

use super::*;
use crate::config::{AllDown, Passive};

const PASSIVE: Passive = Passive { eject_for: Duration::from_secs(30), max_ejected_percent: 50 };

/// One second's traffic.
#[derive(Clone, Default)]
struct Traffic {
    /// Real connections.
    rate: f64,
    /// How they fall on the backends, if not by weight.
    parts: Option<Vec<f64>>,
    /// Spoofed SYNs at each backend.
    flood: Vec<u64>,
    /// Spoofed SYNs followed by spoofed ACKs.
    forged: Vec<u64>,
    /// Backends that complete only `leak` of their handshakes.
    broken: Vec<usize>,
    leak: f64,
    /// The part of real SYNs that goes unrecorded.
    unrecorded: f64,
}

struct Network {
    rig: Rig,
    rng: Rng,
    counters: Vec<Handshakes>,
}

impl Network {
    fn new(scheduler: Scheduler, source_affinity: bool, weights: &[u32], seed: u64) -> Self {
        let settings =
            Settings { scheduler, source_affinity, passive: Some(PASSIVE), ..unchecked() };
        let members = weights.iter().enumerate().map(|(n, &weight)| Member { weight, ..member(n) });
        let counters = vec![Handshakes::default(); weights.len()];
        Self { rig: Rig::new(settings, members), rng: Rng::with_seed(seed), counters }
    }

    fn maglev(weights: &[u32], seed: u64) -> Self {
        Self::new(Scheduler::Maglev, false, weights, seed)
    }

    fn second(&mut self, traffic: &Traffic) {
        let backends = self.rig.pool.backends();
        let part = |number: usize| {
            let weight = backends[number].member().weight.into();
            let part = traffic.parts.as_ref().map_or(weight, |parts| parts[number]);
            if backends[number].takes_new() { part } else { 0.0 }
        };
        let total: f64 = (0..backends.len()).map(part).sum();
        for (number, counters) in self.counters.iter_mut().enumerate() {
            let rate = traffic.rate * (1.0 - traffic.unrecorded) * part(number) / total.max(1e-9);
            let success = if traffic.broken.contains(&number) { traffic.leak } else { 1.0 };
            let completed =
                poisson(&mut self.rng, rate * success) + traffic.forged.get(number).unwrap_or(&0);
            let failed = poisson(&mut self.rng, rate * (1.0 - success))
                + traffic.flood.get(number).unwrap_or(&0);
            counters.opened += completed + failed;
            counters.confirmed += completed;
        }
        self.rig.now += SECOND;
        let mut counters = self.counters.iter();
        self.rig.input(|pool, now| pool.count_handshakes(now, |_| *counters.next().unwrap()));
    }

    fn ejected(&self) -> Vec<usize> {
        (0..self.counters.len()).filter(|&n| self.rig.backend(n).is_ejected()).collect()
    }

    #[track_caller]
    fn run_without_ejection(&mut self, seconds: u32, traffic: &Traffic) {
        for second in 0..seconds {
            self.second(traffic);
            assert_eq!(self.ejected(), [0; 0], "second {second}, flood {:?}", traffic.flood);
        }
    }

    fn seconds_until_ejection(&mut self, traffic: &Traffic) -> u32 {
        let ejection = (1..100).find(|_| {
            self.second(traffic);
            !self.ejected().is_empty()
        });
        assert_eq!(self.ejected(), traffic.broken);
        ejection.unwrap()
    }
}

fn poisson(rng: &mut Rng, mean: f64) -> u64 {
    let mut time = 0.0;
    let arrivals = std::iter::repeat_with(|| {
        time -= (1.0 - rng.f64()).ln();
        time
    });
    arrivals.take_while(|&time| time < mean).count() as u64
}

fn clients(rate: f64) -> Traffic {
    Traffic { rate, ..Traffic::default() }
}

#[test]
fn floods_even_or_aimed_eject_nobody() {
    for (seed, rate) in (0..).zip([0.0, 0.5, 5.0, 40.0, 400.0]) {
        for weights in [&[1, 1][..], &[1; 10], &[100, 1, 1], &[1, 20, 20]] {
            let mut network = Network::maglev(weights, seed);
            for size in [1_000_000, 3, 50] {
                for flood in [vec![size], vec![size; 10], vec![]] {
                    network.run_without_ejection(60, &Traffic { flood, ..clients(rate) });
                }
            }
        }
    }
}

#[test]
fn a_flood_that_exhausts_the_recording_budget_ejects_nobody() {
    for (scheduler, source_affinity) in [
        (Scheduler::Maglev, false),
        (Scheduler::Maglev, true),
        (Scheduler::LeastConnections, false),
    ] {
        for flood in [vec![300], vec![100; 4], vec![100_000]] {
            let mut network = Network::new(scheduler, source_affinity, &[1; 4], 1);
            network.run_without_ejection(30, &clients(800.0));
            let flood =
                if scheduler == Scheduler::LeastConnections { vec![flood[0]; 4] } else { flood };
            network
                .run_without_ejection(60, &Traffic { flood, unrecorded: 0.98, ..clients(800.0) });
        }
    }
}

#[test]
fn forged_completions_at_the_others_do_not_frame_a_busy_backend() {
    let mut network = Network::maglev(&[1; 4], 2);
    network.run_without_ejection(30, &clients(40.0));
    let forged = vec![0, 9999, 9999, 9999];
    network.run_without_ejection(600, &Traffic { flood: vec![9999], forged, ..clients(40.0) });
}

#[test]
fn under_source_affinity_a_flood_at_a_quiet_backend_ejects_nobody() {
    for size in [2, 20, 100_000] {
        let mut network = Network::new(Scheduler::Maglev, true, &[1; 4], size);
        let flooded = |own| Traffic {
            parts: Some(vec![own, 0.0, 1.0, 8.0]),
            flood: vec![size, size],
            ..clients(90.0)
        };
        network.run_without_ejection(30, &Traffic { flood: vec![], ..flooded(1.0) });
        // The one client of backend 0 comes and goes during the flood.
        for own in [1.0, 0.0, 1.0, 0.0] {
            network.run_without_ejection(100, &flooded(own));
        }
    }
}

#[test]
fn under_least_connections_a_flood_ejects_nobody() {
    for (rate, size) in [(0.0, 50), (40.0, 1), (40.0, 2), (40.0, 10), (40.0, 10_000)] {
        let mut network = Network::new(Scheduler::LeastConnections, false, &[1; 4], size);
        network.run_without_ejection(30, &clients(rate));
        // Real and spoofed SYNs alike go to whichever backend has the fewest connections.
        for emptiest in [0, 1, 2, 3].repeat(5) {
            let flood: Vec<_> = (0..4).map(|n| u64::from(n == emptiest) * size * 20).collect();
            let parts = Some(flood.iter().map(|&syns| syns as f64).collect());
            network.run_without_ejection(10, &Traffic { parts, flood, ..clients(rate) });
        }
    }
}

#[test]
fn a_failing_backend_is_ejected_within_seconds() {
    for seed in 0..20 {
        let broken = Traffic { broken: vec![1], ..clients(40.0) };
        let black_hole = Traffic { parts: Some(vec![0.0, 1.0, 0.0, 0.0]), ..broken.clone() };
        let flooded = Traffic { flood: vec![9999; 4], ..broken.clone() };
        let leaking = Traffic { leak: 0.05, ..broken.clone() };
        for (scheduler, source_affinity, warm_up, traffic, limit) in [
            (Scheduler::Maglev, false, 30, &broken, 5),
            (Scheduler::Maglev, false, 1, &broken, 5),
            (Scheduler::Maglev, false, 30, &flooded, 5),
            (Scheduler::Maglev, false, 30, &leaking, 8),
            (Scheduler::Maglev, true, 30, &broken, 8),
            (Scheduler::LeastConnections, false, 30, &broken, 8),
            (Scheduler::LeastConnections, false, 30, &black_hole, 5),
        ] {
            let mut network = Network::new(scheduler, source_affinity, &[1; 4], seed);
            network.run_without_ejection(warm_up, &clients(40.0));
            let seconds = network.seconds_until_ejection(traffic);
            assert!((3..=limit).contains(&seconds), "{scheduler:?}: {seconds} s, not {limit}");
        }
    }
}

#[test]
fn ejections_grow_and_are_forgiven() {
    let mut network = Network::maglev(&[1; 4], 3);
    let broken = Traffic { broken: vec![0], ..clients(40.0) };
    let eject_and_release = |network: &mut Network| {
        network.seconds_until_ejection(&broken);
        assert_eq!(network.rig.backend(0).state(), State::Down);
        assert!(network.rig.backend(0).reason().ends_with("clients cannot finish the handshake"));
        assert_eq!(network.rig.treatment(0), (false, true, false));
        let length = network.rig.pool.next_deadline().unwrap() - network.rig.now;
        (0..length.as_secs()).for_each(|_| network.second(&broken));
        assert_eq!(network.rig.usable(), [0, 1, 2, 3]);
        length.as_secs()
    };
    assert_eq!([(); 6].map(|()| eject_and_release(&mut network)), [30, 60, 120, 240, 480, 480]);
    network.run_without_ejection(480, &clients(40.0));
    assert_eq!(eject_and_release(&mut network), 30);
}

#[test]
fn never_more_than_the_set_part_is_ejected() {
    let mut network = Network::maglev(&[1; 5], 4);
    for _ in 0..20 {
        network.second(&Traffic { broken: vec![0, 1, 2], ..clients(200.0) });
    }
    assert_eq!(network.ejected().len(), 2);
    network.rig.input(|pool, now| (3..5).for_each(|n| pool.drain(endpoint(n), now, now)));
    assert_eq!(network.ejected().len(), 1);
    network.rig.input(|pool, _| pool.configure(Settings { passive: None, ..unchecked() }));
    assert_eq!(network.rig.usable(), [0, 1, 2]);
}

#[test]
fn ejection_never_empties_a_pool() {
    let mut network = Network::maglev(&[1; 2], 5);
    let passive = Some(Passive { max_ejected_percent: 100, ..PASSIVE });
    network.rig.pool.configure(Settings { passive, all_down: AllDown::Drop, ..unchecked() });
    network.seconds_until_ejection(&Traffic { broken: vec![0], ..clients(40.0) });
    network.rig.input(|pool, now| pool.drain(endpoint(1), now, now));
    assert_eq!(network.rig.usable(), [0]);
}

#[test]
fn counters_may_restart() {
    let mut network = Network::maglev(&[1; 4], 6);
    network.run_without_ejection(30, &clients(40.0));
    network.counters.fill(Handshakes::default());
    network.run_without_ejection(30, &clients(40.0));
    assert!(network.seconds_until_ejection(&Traffic { broken: vec![2], ..clients(40.0) }) <= 5);
}
