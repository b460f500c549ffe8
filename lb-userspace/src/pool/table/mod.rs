//! Turns a schedule into a table of slots.
//!
//! A *base table* follows from addresses and weights alone, so it is the same on every balancer.
//! Shares never rebuild it: the walk hands on the slots that their backend does not accept.

mod maglev;
mod rendezvous;
mod ring;
mod walk;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
};

use xxhash_rust::xxh3::xxh3_64;

use super::Schedule;
use crate::config::{Endpoint, Scheduler};
use rendezvous::Bidder;

/// Balancers of one version build the same table from the same schedule. Whatever changes
/// a single slot (a hash, the order of turns, the walk) needs a new version.
pub const TABLE_VERSION: u32 = 1;

/// The owner of every slot while no member takes new flows.
pub const NOBODY: u16 = u16::MAX;

pub const SPLIT_SLOTS: u32 = 65_537;

/// Builds tables, and keeps the base tables that it used last.
#[derive(Default)]
pub struct Tables {
    /// The most recently used comes first.
    cache: VecDeque<(Recipe, Vec<u16>)>,
}

impl Tables {
    /// For each slot, the number of the member that owns it, or [`NOBODY`].
    pub fn owners(&mut self, schedule: &Schedule) -> Vec<u16> {
        if schedule.usable().nth(1).is_none() {
            let owner = schedule.usable().next().unwrap_or(NOBODY);
            return vec![owner; schedule.table_size() as usize];
        }
        walk::owners(self.base(Recipe::of(schedule)), schedule)
    }

    fn base(&mut self, recipe: Recipe) -> &[u16] {
        let position = self.cache.iter().position(|(cached, _)| *cached == recipe);
        let entry =
            position.and_then(|position| self.cache.remove(position)).unwrap_or_else(|| {
                let table = recipe.build();
                (recipe, table)
            });
        self.cache.push_front(entry);
        let mut slots = 0;
        self.cache.truncate(CACHED_TABLES);
        self.cache.retain(|(_, table)| {
            slots += table.len();
            slots <= CACHED_SLOTS
        });
        &self.cache[0].1
    }
}

/// For each of [`SPLIT_SLOTS`] slots, the position in `parts` of the pool that gets it, or
/// [`NOBODY`] if all parts are zero. Raising one part moves slots only to that pool.
pub fn split_table(parts: &BTreeMap<String, u32>) -> Vec<u16> {
    let bidders: Vec<_> = (0..)
        .zip(parts)
        .filter(|&(_, (_, &part))| part > 0)
        .map(|(number, (name, &part))| Bidder::new(number, xxh3_64(name.as_bytes()), part.into()))
        .collect();
    (0..SPLIT_SLOTS).map(|slot| rendezvous::winner(slot, &bidders)).collect()
}

const CACHED_TABLES: usize = 64;
/// 8 MiB, which is six of the largest tables.
const CACHED_SLOTS: usize = 4 << 20;

/// All that a base table depends on.
#[derive(PartialEq)]
struct Recipe {
    size: u32,
    virtual_nodes: Option<u32>,
    claims: Vec<Claim>,
}

/// One member's claim on a base table.
#[derive(Clone, Copy, PartialEq)]
struct Claim {
    member: u16,
    key: u64,
    /// Never zero.
    weight: u32,
}

impl Recipe {
    fn of(schedule: &Schedule) -> Self {
        let tier = || {
            (0..).zip(schedule.entries()).filter(|(_, entry)| entry.backup == schedule.on_backups())
        };
        // A member of weight 0 keeps a claim, which the walk hands on. It most likely had the
        // commonest weight before, and then nobody else's slots move.
        let usual = commonest(tier().map(|(_, entry)| entry.weight).filter(|&weight| weight > 0));
        let claims = tier().map(|(member, entry)| Claim {
            member,
            key: key(entry.endpoint),
            weight: if entry.weight == 0 { usual } else { entry.weight },
        });
        let virtual_nodes = match schedule.scheduler() {
            Scheduler::Ring { virtual_nodes } => Some(virtual_nodes),
            _ => None,
        };
        Self { size: schedule.table_size(), virtual_nodes, claims: claims.collect() }
    }

    fn build(&self) -> Vec<u16> {
        match self.virtual_nodes {
            Some(virtual_nodes) => ring::fill(self.size, virtual_nodes, &self.claims),
            None => maglev::fill(self.size, &self.claims),
        }
    }
}

/// XXH3 of the address and then the port, if there is one, in network byte order.
fn key(endpoint: Endpoint) -> u64 {
    let mut bytes = match endpoint.ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    bytes.extend(endpoint.port.into_iter().flat_map(u16::to_be_bytes));
    xxh3_64(&bytes)
}

/// The `index`-th of a series of independent random numbers that `key` names.
fn draw(key: u64, index: u32) -> u32 {
    use lb_common::hash::mix;
    (mix(mix(key ^ u64::from(index))) >> 32) as u32
}

/// `position + stride` around a table, for two values below `size`.
fn step(position: u32, stride: u32, size: u32) -> u32 {
    let next = position + stride;
    next.min(next.wrapping_sub(size))
}

fn commonest(weights: impl Iterator<Item = u32>) -> u32 {
    let mut counts = BTreeMap::<u32, usize>::new();
    weights.for_each(|weight| *counts.entry(weight).or_default() += 1);
    let commonest = counts.into_iter().max_by_key(|&(weight, count)| (count, Reverse(weight)));
    commonest.map_or(1, |(weight, _)| weight)
}
