//! One pass over the flow table: expires entries, counts flows, and settles slots.

use std::{collections::HashMap, sync::Arc};

use lb_common::{
    flows::{BUCKET_ENTRIES, Bucket, FlowEntry, UNCONFIRMED_SECONDS, state},
    hash::slot,
    maps::{BACKEND_CAPACITY, Backend, POOL_CAPACITY},
    slot_cache::CachedSlots,
};

use super::{
    directory::{ByBackend, Directory},
    generation::Maps,
    numbering::Numbering,
    replay::Replay,
    write::{Settling, Writer},
};
use crate::config::Endpoint;

/// For this long a flow that is opening or closing still counts.
const FRESH_SECONDS: u32 = 2;

/// Owns all that it needs, so that it can run on another thread.
pub struct Sweep {
    maps: Option<Arc<Maps>>,
    replay: Replay,
    directory: Directory,
    /// What to add to the counts of connections, by backend number.
    corrections: HashMap<u16, i64>,
    retired: Vec<u16>,
    /// By pool number.
    tables: Vec<Option<Settling>>,
}

/// Live flows by backend.
#[derive(Clone, Debug, Default)]
pub struct Census {
    tallies: ByBackend<Tally>,
    total: u64,
    cleared: Vec<u16>,
    is_complete: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flows {
    pub tcp: u64,
    pub udp: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    flows: Flows,
    /// Flows of which one stray segment is all that was seen.
    doubtful: u64,
}

impl Sweep {
    pub(super) fn new(writer: Option<&Writer>, numbering: &Numbering, replay: Replay) -> Self {
        let mut tables: Vec<_> = (0..POOL_CAPACITY).map(|_| None).collect();
        for (pool, table) in writer.into_iter().flat_map(Writer::tables_to_settle) {
            tables[usize::from(pool)] = Some(table);
        }
        Self {
            maps: writer.map(|writer| writer.maps().clone()),
            replay,
            directory: numbering.directory.clone(),
            corrections: HashMap::new(),
            retired: numbering.retired(),
            tables,
        }
    }

    /// Says what to add to a backend's count for least-connections.
    pub fn correct_connections(&mut self, pool: &str, endpoint: Endpoint, by: i64) {
        self.corrections.extend(self.directory.number(pool, endpoint).map(|number| (number, by)));
    }

    /// Blocks for an RCU grace period and one read of the whole table.
    pub fn run(mut self) -> Census {
        let Some(maps) = self.maps.take() else { return Census::default() };
        // Packets that began before the last change may still write entries.
        let now = match maps.grace.wait(maps.grace.mark()).and_then(|()| self.replay.now()) {
            Ok(now) => now,
            Err(error) => {
                tracing::warn!("cannot sweep the flow table: {error:#}");
                return Census::default();
            }
        };
        let tallies = self.visit_entries(&maps, now);
        self.tables.into_iter().flatten().for_each(|table| table.finish(&maps));
        let worn = maps.slot_cache.iter().filter(|word| CachedSlots(word.get()).is_worn());
        worn.for_each(|word| word.set(0));

        let control = maps.control();
        let mut total = 0;
        let mut least_loaded = HashMap::new();
        for number in self.directory.numbers() {
            let (index, tally) = (usize::from(number), tallies[usize::from(number)]);
            let backend = control.backends[index].get();
            if backend.has(Backend::COUNTED) {
                let correction = self.corrections.get(&number).copied().unwrap_or(0);
                let connections =
                    tally.connections().saturating_add_signed(correction) + tally.flows.udp;
                control.connections[index].set(connections);
                if backend.has(Backend::TAKES_NEW) {
                    let candidate = (backend.load(connections), number);
                    let least = least_loaded.entry(backend.pool()).or_insert(candidate);
                    *least = candidate.min(*least);
                }
            }
            total += tally.total();
        }
        for (pool, (_, number)) in least_loaded {
            control.pools[usize::from(pool)].favourite.set(number);
        }
        let tallies = ByBackend { directory: self.directory, by_number: tallies };
        Census { tallies, total, cleared: self.retired, is_complete: true }
    }

    fn visit_entries(&mut self, maps: &Maps, now: u32) -> Vec<Tally> {
        let mut tallies = vec![Tally::default(); BACKEND_CAPACITY];
        let backends = &maps.control().backends;
        for (number, bucket) in maps.flows.iter().enumerate().filter(|(_, it)| !is_blank(it)) {
            for cell in bucket {
                let entry = FlowEntry(cell.get());
                if entry.0 == 0 {
                    continue;
                }
                let pool = backends[usize::from(entry.backend())].get().pool();
                let Some(left) = entry.seconds_left(now).filter(|_| pool != 0) else {
                    cell.replace(entry.0, 0);
                    continue;
                };
                if entry.is_guess() && !resolve_guesses(&maps.flows, number, entry) {
                    continue;
                }
                tallies[usize::from(entry.backend())].add(entry, left, maps.constants.udp_seconds);
                if let Some(table) = &mut self.tables[usize::from(pool)]
                    && entry.state() != state::AFFINITY
                {
                    table.note_flow(slot(entry.hash(), table.size()), entry.backend(), maps);
                }
            }
        }
        tallies
    }
}

impl Tally {
    fn total(&self) -> u64 {
        self.flows.tcp + self.flows.udp
    }

    fn connections(&self) -> u64 {
        self.flows.tcp - self.doubtful
    }

    fn add(&mut self, entry: FlowEntry, seconds_left: u32, udp_seconds: u32) {
        let is_fresh = |lifetime| u64::from(seconds_left + FRESH_SECONDS > lifetime);
        match entry.state() {
            state::TCP_OPEN => self.flows.tcp += 1,
            state::TCP_ADOPTED => {
                (self.flows.tcp, self.doubtful) = (self.flows.tcp + 1, self.doubtful + 1)
            }
            state::TCP_OPENING => self.flows.tcp += is_fresh(UNCONFIRMED_SECONDS),
            state::TCP_CLOSING => {
                // A download may go on after the client's FIN, but least-connections has let go.
                self.flows.tcp += is_fresh(UNCONFIRMED_SECONDS);
                self.doubtful += is_fresh(UNCONFIRMED_SECONDS);
            }
            state::UDP_OPEN => self.flows.udp += 1,
            state::UDP_OPENING => self.flows.udp += is_fresh(udp_seconds),
            _ => {}
        }
    }
}

impl Census {
    /// False if the sweep failed, so that zeros mean nothing.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn flows(&self, pool: &str, endpoint: Endpoint) -> Flows {
        self.tally(pool, endpoint).flows
    }

    /// For looking up many backends of one pool.
    pub fn flows_in<'a>(&'a self, pool: &str) -> impl Fn(Endpoint) -> Flows + use<'a> {
        let tally = self.tallies.of_pool(pool);
        move |endpoint| tally(endpoint).flows
    }

    /// The TCP flows that least-connections counts.
    pub fn connections(&self, pool: &str, endpoint: Endpoint) -> u64 {
        self.tally(pool, endpoint).connections()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// `None` if the pool is newer than the sweep.
    pub(super) fn pool_total(&self, pool: &str) -> Option<u64> {
        Some(self.tallies.all_of(pool)?.map(|tally| tally.total()).sum())
    }

    /// Retired backend numbers that no entry names any more.
    pub(super) fn cleared(&self) -> &[u16] {
        &self.cleared
    }

    fn tally(&self, pool: &str, endpoint: Endpoint) -> Tally {
        self.tallies.of_pool(pool)(endpoint)
    }
}

/// Whether this guess, in bucket `number`, is the one to count for its flow. The first of
/// a run removes them all once a packet has shown which was right.
fn resolve_guesses(flows: &[Bucket], number: usize, guess: FlowEntry) -> bool {
    let twin_in = |number: usize| {
        let mut entries = flows.get(number)?.iter().map(|cell| (cell, FlowEntry(cell.get())));
        entries.find(|(_, entry)| entry.0 != 0 && entry.hash() == guess.hash())
    };
    let before = number.checked_sub(1).and_then(twin_in);
    if before.is_some_and(|(_, entry)| entry.is_guess()) {
        return false;
    }
    let run = || (number..).map_while(twin_in);
    if before.is_none() && run().all(|(_, entry)| entry.is_guess()) {
        return true;
    }
    for (cell, entry) in run().filter(|(_, entry)| entry.is_guess()) {
        cell.replace(entry.0, 0);
    }
    false
}

fn is_blank(bucket: &Bucket) -> bool {
    lb_common::shared::Shared::snapshot(bucket) == [0; BUCKET_ENTRIES]
}
