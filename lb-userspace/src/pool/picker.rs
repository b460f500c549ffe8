//! Chooses backends in user space, by the same tables and rules as XDP.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use lb_common::hash::slot;
use xxhash_rust::xxh3::xxh3_64;

use super::{Schedule, Tables};
use crate::config::{Endpoint, Scheduler};

/// Least connections compares this many members, from a random start.
const SCANNED: usize = 16;

/// Picks by one schedule, from any number of threads and without a lock.
#[derive(Debug)]
pub struct Picker {
    schedule: Schedule,
    /// Member numbers: the schedule's turns, or else its table.
    choices: Vec<u16>,
    turn: Arc<AtomicUsize>,
    in_flight: Vec<Arc<AtomicU64>>,
}

/// A chosen backend. It counts as one connection for as long as it is held.
#[derive(Debug)]
pub struct Picked {
    member: u16,
    endpoint: Endpoint,
    in_flight: Arc<AtomicU64>,
}

/// Every tier and client hashes a key this way, so that all choose the same backend for it.
pub fn hash_key(key: &[u8]) -> u32 {
    xxh3_64(key) as u32
}

pub fn hash_address(address: IpAddr) -> u32 {
    match address {
        IpAddr::V4(address) => hash_key(&address.octets()),
        IpAddr::V6(address) => hash_key(&address.octets()),
    }
}

impl Picker {
    pub fn new(schedule: Schedule, tables: &mut Tables) -> Self {
        let choices = match schedule.scheduler() {
            Scheduler::RoundRobin | Scheduler::LeastConnections => schedule.turns(),
            _ => tables.owners(&schedule),
        };
        let in_flight = schedule.entries().iter().map(|_| Arc::default()).collect();
        Self { schedule, choices, turn: Arc::default(), in_flight }
    }

    /// A picker for the pool's next schedule, which goes on with this one's turn and counts.
    pub fn successor(&self, schedule: Schedule, tables: &mut Tables) -> Self {
        let mut next = Self { turn: self.turn.clone(), ..Self::new(schedule, tables) };
        let entries = self.schedule.entries();
        for (entry, in_flight) in next.schedule.entries().iter().zip(&mut next.in_flight) {
            if let Ok(member) = entries.binary_search_by_key(&entry.endpoint, |old| old.endpoint) {
                *in_flight = self.in_flight[member].clone();
            }
        }
        next
    }

    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The schedulers that hash give one key one backend; the others ignore the key.
    /// `None` if nobody takes new flows.
    pub fn pick(&self, key: &[u8]) -> Option<Picked> {
        self.pick_by_hash(hash_key(key))
    }

    /// Given a flow's hash, the schedulers that hash agree with XDP. A random one spreads
    /// requests that have no key.
    pub fn pick_by_hash(&self, hash: u32) -> Option<Picked> {
        if self.schedule.is_empty() {
            return None;
        }
        let count = self.choices.len();
        let member = match self.schedule.scheduler() {
            Scheduler::Maglev | Scheduler::Ring { .. } | Scheduler::LeastLatency => {
                self.choices[slot(hash, count as u32) as usize]
            }
            Scheduler::Random => self.choices[fastrand::usize(..count)],
            Scheduler::RoundRobin => self.choices[self.turn.fetch_add(1, Relaxed) % count],
            Scheduler::LeastConnections => self.least_loaded()?,
        };
        Some(self.take(member))
    }

    /// Counts a connection to a member that the caller chose, by its number in the schedule.
    pub fn take(&self, member: u16) -> Picked {
        let in_flight = self.in_flight[usize::from(member)].clone();
        in_flight.fetch_add(1, Relaxed);
        let endpoint = self.schedule.entries()[usize::from(member)].endpoint;
        Picked { member, endpoint, in_flight }
    }

    fn least_loaded(&self) -> Option<u16> {
        let (before, after) = self.choices.split_at(fastrand::usize(..self.choices.len()));
        let loads = after.iter().chain(before).take(SCANNED).map(|&member| {
            let connections = self.in_flight[usize::from(member)].load(Relaxed);
            (member, connections, u64::from(self.schedule.effective_weight(member)))
        });
        let least =
            loads.min_by(|(_, a, a_weight), (_, b, b_weight)| (a * b_weight).cmp(&(b * a_weight)));
        least.map(|(member, ..)| member)
    }
}

impl Picked {
    /// Its number in the picker's schedule.
    pub fn member(&self) -> u16 {
        self.member
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }
}

impl Drop for Picked {
    fn drop(&mut self) {
        self.in_flight.fetch_sub(1, Relaxed);
    }
}
