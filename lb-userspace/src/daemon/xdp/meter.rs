//! Reads the counters and sweeps the flow table, for rates, passive health and drains.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Interval, MissedTickBehavior, interval},
};

use super::drift::Drift;
use crate::{
    api::proto::{self, Status},
    daemon::Pools,
    dataplane::{Census, Counters, Dataplane, Traffic},
    pool::{Flows, Handshakes},
};

const TICK: Duration = Duration::from_secs(1);
/// Between sweeps, while nothing waits for one.
const IDLE_SWEEP: Duration = Duration::from_secs(10);

pub struct Meter {
    ticks: Interval,
    /// The two newest readings, the older first.
    samples: [(Instant, Counters); 2],
    sweep: Option<JoinHandle<Census>>,
    sweep_began: Instant,
    /// Somebody looks at the flow counts, so they are kept fresh.
    watched: Cell<bool>,
    flows: u64,
    drift: Drift,
}

pub enum Reading {
    Tick,
    Census(Census),
}

impl Meter {
    pub fn new() -> Self {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let now = Instant::now();
        let samples = [(); 2].map(|()| (now, Counters::default()));
        Self {
            ticks,
            samples,
            sweep: None,
            sweep_began: now,
            watched: Cell::new(true),
            flows: 0,
            drift: Drift::default(),
        }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Reading {
        let census = async { Some(self.sweep.as_mut()?.await.expect("a sweep does not panic")) };
        tokio::select! {
            _ = self.ticks.tick() => Reading::Tick,
            Some(census) = census => {
                self.sweep = None;
                Reading::Census(census)
            }
        }
    }

    pub fn take(
        &mut self,
        reading: Reading,
        dataplane: &mut Dataplane,
        pools: &mut Pools,
        now: Instant,
    ) {
        match reading {
            Reading::Tick => {
                dataplane.follow_local_agent();
                self.sample(dataplane.counters(), pools, now);
                self.start_sweep_if_due(dataplane, pools, now);
            }
            Reading::Census(census) if census.is_complete() => {
                dataplane.settle(&census);
                self.flows = census.total();
                self.drift.measure(&census, pools, now);
                pools.feed_all(|name, pool| {
                    let flows_of = census.flows_in(name);
                    pool.count_flows(self.sweep_began, |backend| {
                        let flows = flows_of(backend);
                        Flows { tcp: flows.tcp, udp: flows.udp }
                    });
                });
            }
            Reading::Census(_) => {}
        }
    }

    /// Totals are those of `counters`; rates are over the last whole second.
    pub fn describe(&self, status: &mut Status, counters: &Counters) {
        self.watched.set(true);
        status.flows = self.flows;
        let readings = [&self.samples[0].1, &self.samples[1].1, counters];
        for service in &mut status.services {
            service.traffic = Some(self.traffic(readings.map(|it| it.service(&service.name))));
        }
        for pool in &mut status.pools {
            let readings = readings.map(|it| it.backends_of(&pool.name));
            for backend in &mut pool.backends {
                backend.traffic = (backend.address.parse().ok()).map(|endpoint| {
                    self.traffic(readings.each_ref().map(|of| of(endpoint).traffic))
                });
            }
        }
    }

    fn sample(&mut self, counters: Counters, pools: &mut Pools, now: Instant) {
        pools.feed_all(|name, pool| {
            let counters_of = counters.backends_of(name);
            pool.count_handshakes(now, |backend| {
                let counters = counters_of(backend);
                Handshakes { opened: counters.opened, confirmed: counters.confirmed }
            });
        });
        self.samples[0] = std::mem::replace(&mut self.samples[1], (now, counters));
    }

    fn start_sweep_if_due(&mut self, dataplane: &Dataplane, pools: &Pools, now: Instant) {
        let is_due = || {
            self.watched.take()
                || now >= self.sweep_began + IDLE_SWEEP
                || dataplane.wants_sweep()
                || pools.iter().any(|(_, pool)| pool.wants_flow_counts())
        };
        if self.sweep.is_none() && is_due() {
            let mut sweep = dataplane.sweep();
            self.drift.correct(&mut sweep);
            (self.sweep, self.sweep_began) = (Some(spawn_blocking(|| sweep.run())), now);
        }
    }

    fn traffic(&self, [older, newer, total]: [Traffic; 3]) -> proto::Traffic {
        let [(then, _), (now, _)] = &self.samples;
        let seconds = now.duration_since(*then).max(TICK).as_secs_f64();
        proto::Traffic {
            packets: total.packets,
            bytes: total.bytes,
            packets_per_second: newer.packets.saturating_sub(older.packets) as f64 / seconds,
            bytes_per_second: newer.bytes.saturating_sub(older.bytes) as f64 / seconds,
        }
    }
}
