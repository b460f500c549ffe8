mod agent;
mod drain;
mod feedback;
mod health;
mod passive;
mod picker;
mod tables;

use std::{
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use super::*;
use crate::config::{self, Check, CheckKind, Endpoint, Scheduler};

const SECOND: Duration = Duration::from_secs(1);
const RING: Scheduler = Scheduler::Ring { virtual_nodes: 150 };

/// Sorts as its number does.
fn endpoint(number: usize) -> Endpoint {
    IpAddr::V4(Ipv4Addr::from_bits(0x0a00_0001 + number as u32)).into()
}

fn entries(weights: &[u32]) -> Vec<Entry> {
    let entry = |(number, &weight)| Entry {
        endpoint: endpoint(number),
        weight,
        share: FULL_SHARE,
        backup: false,
    };
    weights.iter().enumerate().map(entry).collect()
}

fn schedule(scheduler: Scheduler, size: u32, entries: &[Entry]) -> Schedule {
    Schedule::new(scheduler, size, entries.to_vec()).unwrap()
}

fn member(number: usize) -> Member {
    Member { endpoint: endpoint(number), weight: 1, backup: false, quic_id: None }
}

fn check() -> Check {
    Check { kind: CheckKind::Tcp, port: None, interval: SECOND, timeout: SECOND, rise: 2, fall: 3 }
}

fn checked() -> Settings {
    Settings::new(&config::Pool::default(), vec![check()], false)
}

fn unchecked() -> Settings {
    Settings { probes: Vec::new(), ..checked() }
}

fn pass() -> ProbeResult {
    ProbeResult::Pass { latency: Duration::from_millis(1), load: None }
}

fn error_500() -> ProbeResult {
    ProbeResult::Fail { reason: "HTTP 500".into(), answered: true }
}

fn timeout() -> ProbeResult {
    ProbeResult::Fail { reason: "no answer".into(), answered: false }
}

/// A pool and its clock. Every input is followed by `advance`.
struct Rig {
    pool: Pool,
    now: Instant,
}

impl Rig {
    fn new(settings: Settings, members: impl IntoIterator<Item = Member>) -> Self {
        let now = Instant::now();
        let mut rig = Self { pool: Pool::new(settings, now), now };
        rig.set_members(members);
        rig
    }

    /// With every member past its first check.
    fn up(settings: Settings, members: impl IntoIterator<Item = Member>) -> Self {
        let mut rig = Self::new(settings, members);
        for number in 0..rig.pool.backends().len() {
            rig.probe(number, &pass(), 1);
        }
        rig
    }

    fn input(&mut self, input: impl FnOnce(&mut Pool, Instant)) -> Changes {
        input(&mut self.pool, self.now);
        self.pool.advance(self.now)
    }

    fn set_members(&mut self, members: impl IntoIterator<Item = Member>) -> Changes {
        self.input(|pool, now| pool.set_members(members, now).unwrap())
    }

    fn probe(&mut self, number: usize, result: &ProbeResult, times: usize) -> Changes {
        self.input(|pool, now| {
            (0..times).for_each(|_| pool.record(endpoint(number), 0, result, now))
        })
    }

    fn wait(&mut self, time: Duration) -> Changes {
        self.now += time;
        self.pool.advance(self.now)
    }

    fn backend(&self, number: usize) -> &Backend {
        self.pool.backend(endpoint(number)).unwrap()
    }

    /// Takes new flows, keeps TCP, keeps UDP.
    fn treatment(&self, number: usize) -> (bool, bool, bool) {
        let backend = self.backend(number);
        (backend.takes_new(), backend.keeps_tcp(), backend.keeps_udp())
    }

    fn usable(&self) -> Vec<u16> {
        self.pool.schedule().usable().collect()
    }
}
