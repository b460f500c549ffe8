//! The small numbers by which maps name backends, pools and services.
//!
//! Flow entries hold backend numbers, so those are kept in the pinned register, and
//! one is used again only after a sweep has cleared its entries.

use std::{
    borrow::Borrow,
    collections::{BTreeSet, HashMap},
    hash::Hash,
    sync::Arc,
};

use bytemuck::Zeroable;
use lb_common::{flows::Identity, hash};
use xxhash_rust::xxh3::xxh3_64;

use super::{directory::Directory, generation::Maps};
use crate::config::Endpoint;

/// A backend is an endpoint within one pool.
pub type Member = (Arc<str>, Endpoint);

const RETIRED: u32 = 1;

#[derive(Default)]
pub struct Numbering {
    pub backends: Numbers<Member>,
    /// The same numbers, by pool.
    pub directory: Directory,
    pub pools: Numbers<Arc<str>>,
    pub services: Numbers<Arc<str>>,
    /// What an earlier daemon numbered, until the first plan has claimed its part.
    adopted: HashMap<Identity, u16>,
    retired: BTreeSet<u16>,
}

impl Numbering {
    pub fn adopt(&mut self, maps: &Maps) {
        for (number, identity) in (0..).zip(&maps.register().backends) {
            let identity = identity.get();
            if identity.family == 0 {
                continue;
            }
            self.backends.reserve(number);
            if identity.family == RETIRED || self.adopted.contains_key(&identity) {
                self.retired.insert(number);
            } else {
                self.adopted.insert(identity, number);
            }
        }
    }

    /// The backend's number, and whether it is new to this daemon. `None` if all below
    /// `limit` are taken.
    pub fn backend(&mut self, member: &Member, limit: usize, maps: &Maps) -> Option<(u16, bool)> {
        if let Some(number) = self.backends.get(member) {
            return Some((number, false));
        }
        let identity = identity(member);
        let number = match self.adopted.remove(&identity) {
            Some(number) => number,
            None => self.backends.take_free(limit)?,
        };
        maps.register().backends[usize::from(number)].set(identity);
        self.backends.assign(member.clone(), number);
        self.directory.insert(member, number);
        Some((number, true))
    }

    pub fn retire(&mut self, number: u16, maps: &Maps) {
        if let Some(member) = self.backends.key(number) {
            self.directory.remove(member);
        }
        self.backends.unassign(number);
        self.retired.insert(number);
        let retired = Identity { family: RETIRED, ..Identity::zeroed() };
        maps.register().backends[usize::from(number)].set(retired);
    }

    /// Retires the backends that no pool in `maps` has.
    pub fn retire_unclaimed(&mut self, maps: &Maps) {
        let known = self.backends.iter().map(|(_, number)| number);
        let numbers: Vec<u16> =
            known.chain(self.adopted.drain().map(|(_, number)| number)).collect();
        for number in numbers {
            if maps.control().backends[usize::from(number)].get().pool() == 0 {
                self.retire(number, maps);
            }
        }
    }

    pub fn retired(&self) -> Vec<u16> {
        self.retired.iter().copied().collect()
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Frees retired numbers whose entries are gone.
    pub fn release(&mut self, cleared: &[u16], maps: &Maps) {
        for &number in cleared.iter().filter(|number| self.retired.remove(number)) {
            maps.register().backends[usize::from(number)].set(Identity::zeroed());
            self.backends.free(number);
        }
    }
}

/// Stands for a pool's or service's name in the pinned register.
pub fn name_hash(name: &str) -> u64 {
    xxh3_64(name.as_bytes())
}

fn identity((pool, endpoint): &Member) -> Identity {
    Identity {
        pool: name_hash(pool),
        address: hash::address(endpoint.ip),
        port: endpoint.port.unwrap_or(0).into(),
        family: if endpoint.ip.is_ipv6() { 6 } else { 4 },
    }
}

/// Gives keys the lowest free numbers from 1 up.
pub struct Numbers<K> {
    by_key: HashMap<K, u16>,
    by_number: Vec<Option<K>>,
    free: BTreeSet<u16>,
}

impl<K> Default for Numbers<K> {
    fn default() -> Self {
        Self { by_key: HashMap::new(), by_number: vec![None], free: BTreeSet::new() }
    }
}

impl<K: Clone + Eq + Hash> Numbers<K> {
    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<u16>
    where
        K: Borrow<Q>,
    {
        self.by_key.get(key).copied()
    }

    pub fn key(&self, number: u16) -> Option<&K> {
        self.by_number.get(usize::from(number))?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, u16)> {
        self.by_key.iter().map(|(key, &number)| (key, number))
    }

    /// One more than the highest number ever taken.
    pub fn end(&self) -> u16 {
        self.by_number.len() as u16
    }

    pub fn insert(&mut self, key: K, limit: usize) -> Option<u16> {
        let number = self.take_free(limit)?;
        self.assign(key, number);
        Some(number)
    }

    pub fn remove(&mut self, number: u16) {
        self.unassign(number);
        self.free(number);
    }

    fn take_free(&mut self, limit: usize) -> Option<u16> {
        let number = self.free.first().copied().unwrap_or(self.end());
        (usize::from(number) < limit).then(|| self.reserve(number))?;
        Some(number)
    }

    fn reserve(&mut self, number: u16) {
        while self.end() <= number {
            self.free.insert(self.end());
            self.by_number.push(None);
        }
        self.free.remove(&number);
    }

    fn assign(&mut self, key: K, number: u16) {
        self.by_number[usize::from(number)] = Some(key.clone());
        self.by_key.insert(key, number);
    }

    fn unassign(&mut self, number: u16) {
        if let Some(key) = self.by_number[usize::from(number)].take() {
            self.by_key.remove(&key);
        }
    }

    fn free(&mut self, number: u16) {
        self.free.insert(number);
    }
}
