//! Least latency against simulated queues, with noisy probes.

use fastrand::Rng;

use super::*;

/// A queue this long, in seconds of work, sheds what else arrives.
const LONGEST_QUEUE: f64 = 0.5;

#[derive(Clone, Copy)]
struct Server {
    /// Requests a second.
    capacity: f64,
    round_trip: f64,
    backlog: f64,
}

struct Farm {
    rig: Rig,
    rng: Rng,
    servers: Vec<Server>,
    reports_load: bool,
}

/// What a stretch of time looked like.
struct Stretch {
    rewrites: usize,
    /// The part of all traffic that was ever moved between backends, at most.
    swing: f64,
    /// Each backend's mean arrivals over its capacity.
    utilization: Vec<f64>,
}

impl Farm {
    fn new(capacities: &[f64], reports_load: bool, seed: u64) -> Self {
        let settings = Settings { scheduler: Scheduler::LeastLatency, ..checked() };
        let server = |&capacity| Server { capacity, round_trip: 0.0002, backlog: 0.0 };
        Self {
            rig: Rig::new(settings, (0..capacities.len()).map(member)),
            rng: Rng::with_seed(seed),
            servers: capacities.iter().map(server).collect(),
            reports_load,
        }
    }

    /// Offers `demand` times the farm's whole capacity.
    fn run(&mut self, seconds: u32, demand: f64) -> Stretch {
        let count = self.servers.len();
        let rate = demand * self.servers.iter().map(|server| server.capacity).sum::<f64>();
        let (mut rewrites, mut utilization) = (0, vec![0.0; count]);
        let mut ranges = vec![(f64::MAX, 0.0_f64); count];
        for _ in 0..seconds {
            let shares: Vec<_> =
                (0..count).map(|n| f64::from(self.rig.backend(n).share())).collect();
            let total = shares.iter().sum::<f64>().max(1.0);
            for (number, share) in shares.into_iter().enumerate() {
                let part = share / total;
                ranges[number] = (ranges[number].0.min(part), ranges[number].1.max(part));
                let busy = rate * part / self.servers[number].capacity;
                utilization[number] += busy / f64::from(seconds);
                let result = self.serve(number, busy);
                self.rig.pool.record(endpoint(number), 0, &result, self.rig.now);
            }
            rewrites += usize::from(self.rig.wait(SECOND).forwarding);
        }
        let swing = ranges.iter().map(|(lowest, highest)| highest - lowest).sum::<f64>() / 2.0;
        Stretch { rewrites, swing, utilization }
    }

    /// An M/M/1 queue below capacity, and a backlog that builds up and drains above it.
    fn serve(&mut self, number: usize, busy: f64) -> ProbeResult {
        let server = &mut self.servers[number];
        server.backlog = (server.backlog + busy - 1.0).clamp(0.0, LONGEST_QUEUE);
        let wait = 1.0 / (server.capacity * (1.0 - busy.min(0.98))) + server.backlog;
        let jitter = 0.75 + 0.5 * self.rng.f64();
        ProbeResult::Pass {
            latency: Duration::from_secs_f64((server.round_trip + wait) * jitter),
            load: self.reports_load.then_some(wait * server.capacity),
        }
    }
}

#[test]
fn equal_backends_are_left_alone() {
    for demand in [0.1, 0.9, 3.0] {
        let mut farm = Farm::new(&[500.0; 10], false, 1);
        farm.run(30, demand);
        let stretch = farm.run(300, demand);
        assert!(stretch.rewrites <= 3, "{} rewrites at {demand}", stretch.rewrites);
        assert!((0..10).all(|number| farm.rig.backend(number).share() >= 700));
    }
}

#[test]
fn shares_settle_at_any_demand() {
    let mixed: Vec<_> = (0..20).map(|number| 200.0 + 50.0 * f64::from(number)).collect();
    for capacities in [&[1000.0, 250.0][..], &[1000.0, 1000.0, 500.0, 200.0], &mixed] {
        for (seed, demand) in (0..).zip([0.2, 0.6, 0.8, 0.9, 1.0, 1.2, 1.5, 3.0].repeat(3)) {
            for reports_load in [false, true] {
                let mut farm = Farm::new(capacities, reports_load, seed);
                farm.run(180, demand);
                let Stretch { rewrites, swing, utilization } = farm.run(200, demand);
                let served = capacities.iter().zip(utilization).map(|(c, busy)| c * busy.min(1.0));
                let possible = capacities.iter().sum::<f64>() * demand.min(1.0);
                let goodput = served.sum::<f64>() / possible;
                let case = format!("{} at {demand}, load: {reports_load}", capacities.len());
                assert!(swing < 0.1, "{case}: {swing} of the traffic swings");
                assert!(rewrites <= 40, "{case}: {rewrites} rewrites");
                assert!(goodput > 0.98, "{case}: only {goodput} is served");
            }
        }
    }
}

#[test]
fn a_slow_backend_keeps_a_little_and_wins_its_share_back() {
    let mut farm = Farm::new(&[5000.0; 4], false, 2);
    farm.run(30, 0.3);
    farm.servers[0].round_trip = 0.2;
    farm.run(30, 0.3);
    assert!((50..=70).contains(&farm.rig.backend(0).share()));
    assert!(farm.rig.backend(0).reason().ends_with("% by its latency and load"));
    farm.servers[0].round_trip = 0.0002;
    farm.run(45, 0.3);
    assert!(farm.rig.backend(0).share() >= 700);
}

#[test]
fn reported_load_counts_and_nonsense_does_not() {
    let settings = Settings { scheduler: Scheduler::LeastLatency, ..checked() };
    let mut rig = Rig::up(settings, (0..5).map(member));
    for _ in 0..60 {
        for (number, load) in [1.0, 1.0, 7.0, f64::NAN, -5.0].into_iter().enumerate() {
            rig.probe(number, &ProbeResult::Pass { latency: SECOND / 100, load: Some(load) }, 1);
        }
        rig.wait(SECOND);
    }
    assert!((250..=325).contains(&rig.backend(2).share()));
    assert_eq!([0, 1, 3, 4].map(|number| rig.backend(number).share()), [FULL_SHARE; 4]);

    rig.input(|pool, _| pool.configure(checked()));
    assert_eq!(rig.backend(2).share(), FULL_SHARE);
}
