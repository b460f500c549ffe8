//! API changes, kept as differences from the file.
//!
//! Each remembers what the file said when it was made. Meeting a new file is then a
//! three-way merge, in which the file wins every value that it changed.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use crate::config::{Backend, BackendAddress, Config};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides(pub(super) BTreeMap<String, PoolOverrides>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct PoolOverrides(pub BTreeMap<BackendAddress, Override>);

/// In `file` and `wanted`, `None` means that the pool does not list the backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Override {
    pub file: Option<Settings>,
    pub wanted: Option<Settings>,
    pub drain_deadline: Option<SystemTime>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    pub weight: u32,
    pub backup: bool,
    pub quic_id: Option<Vec<u8>>,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The overridden backends of a pool, removed ones included, and what is overridden.
    pub fn of(&self, pool: &str) -> impl Iterator<Item = (&BackendAddress, Vec<&'static str>)> {
        let entries = self.0.get(pool).into_iter().flat_map(|pool| &pool.0);
        entries.map(|(address, entry)| (address, entry.labels()))
    }

    /// Lets lapse what `file` now agrees with, changes itself, or has no place for.
    pub(super) fn rebase(&mut self, file: &Config) {
        self.0.retain(|name, overrides| {
            let Some(pool) = file.pools.get(name) else { return false };
            overrides.rebase(&pool.backends);
            !overrides.0.is_empty()
        });
    }

    /// Describes each backend that `newer` overrides otherwise.
    pub fn changes_in(&self, newer: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for pool in self.0.keys().chain(newer.0.keys()).collect::<BTreeSet<_>>() {
            let none = PoolOverrides::default();
            let [old, new] = [self, newer].map(|all| &all.0.get(pool).unwrap_or(&none).0);
            let gone = old.keys().filter(|address| !new.contains_key(address));
            changes.extend(gone.map(|address| format!("pool {pool}: {address} has no overrides")));
            for (address, entry) in new.iter().filter(|(it, entry)| old.get(it) != Some(entry)) {
                let labels = entry.labels().join(", ");
                let weight = entry.wanted.as_ref().map(|it| format!(", and weight {}", it.weight));
                changes.push(format!(
                    "pool {pool}: {address} has the overrides [{labels}]{}",
                    weight.unwrap_or_default()
                ));
            }
        }
        changes
    }

    /// Describes each override that `newer` no longer has.
    pub(super) fn lapsed_in(&self, newer: &Self) -> Vec<String> {
        let mut lapsed = Vec::new();
        for (pool, overrides) in &self.0 {
            for (address, entry) in &overrides.0 {
                let kept = newer.0.get(pool).and_then(|pool| pool.0.get(address));
                let kept = kept.map(Override::labels).unwrap_or_default();
                let gone = entry.labels().into_iter().filter(|label| !kept.contains(label));
                lapsed.extend(
                    gone.map(|label| format!("the `{label}` override of {address} in pool {pool}")),
                );
            }
        }
        lapsed
    }
}

impl PoolOverrides {
    pub fn rebase(&mut self, file: &[Backend]) {
        let listed = settings_by_address(file);
        for (address, entry) in &mut self.0 {
            entry.rebase(listed.get(address).cloned());
        }
        self.tidy(file);
    }

    /// The file's backends in their order, then the added ones.
    pub fn lay_over(&self, file: &[Backend]) -> Vec<Backend> {
        let listed = file.iter().filter_map(|backend| match self.0.get(&backend.address) {
            Some(entry) => entry.backend(&backend.address),
            None => Some(backend.clone()),
        });
        let added = self.0.iter().filter(|(_, entry)| entry.file.is_none());
        listed.chain(added.filter_map(|(address, entry)| entry.backend(address))).collect()
    }

    pub fn entry(&mut self, address: &BackendAddress, file: &[Backend]) -> &mut Override {
        self.0.entry(address.clone()).or_insert_with(|| {
            Override::none(
                file.iter().find(|backend| backend.address == *address).map(Settings::of),
            )
        })
    }

    /// Makes `wanted` the pool's list. Backends that stay keep their drains.
    pub fn replace(&mut self, wanted: &[Backend], file: &[Backend]) {
        for backend in file {
            let unchanged = || Override::none(Some(Settings::of(backend)));
            self.0.entry(backend.address.clone()).or_insert_with(unchanged);
        }
        for backend in wanted {
            self.0.entry(backend.address.clone()).or_insert(Override::none(None));
        }
        let mut wanted = settings_by_address(wanted);
        for (address, entry) in &mut self.0 {
            let was_listed = entry.wanted.is_some();
            entry.wanted = wanted.remove(address);
            if was_listed && entry.wanted.is_none() {
                entry.drain_deadline = None;
            }
        }
    }

    /// Drops the drains of backends that are gone, and entries that change nothing.
    pub fn tidy(&mut self, file: &[Backend]) {
        // An address that is not listed may still come from DNS.
        let has_names = self.lay_over(file).iter().any(|it| it.address.endpoint().is_none());
        self.0.retain(|address, entry| {
            if entry.wanted.is_none() && !(has_names && address.endpoint().is_some()) {
                entry.drain_deadline = None;
            }
            entry.wanted != entry.file || entry.drain_deadline.is_some()
        });
    }
}

impl Override {
    pub fn labels(&self) -> Vec<&'static str> {
        let mut labels = match (&self.file, &self.wanted) {
            (None, None) => vec![],
            (None, Some(_)) => vec!["added"],
            (Some(_), None) => vec!["removed"],
            (Some(file), Some(wanted)) => [
                (file.weight != wanted.weight).then_some("weight"),
                (file.backup != wanted.backup).then_some("backup"),
                (file.quic_id != wanted.quic_id).then_some("quic_id"),
            ]
            .into_iter()
            .flatten()
            .collect(),
        };
        labels.extend(self.drain_deadline.map(|_| "drain"));
        labels
    }

    /// Gives up what can clash with a file: an addition, or another QUIC ID.
    pub fn give_way(&mut self) {
        match (&self.file, &mut self.wanted) {
            (Some(file), Some(wanted)) => wanted.quic_id = file.quic_id.clone(),
            _ => self.wanted = None,
        }
    }

    fn none(file: Option<Settings>) -> Self {
        Self { wanted: file.clone(), file, drain_deadline: None }
    }

    fn backend(&self, address: &BackendAddress) -> Option<Backend> {
        let Settings { weight, backup, quic_id } = self.wanted.clone()?;
        Some(Backend { address: address.clone(), weight, backup, quic_id })
    }

    fn rebase(&mut self, file: Option<Settings>) {
        fn merge<T: Clone + PartialEq>(wanted: &mut T, old: &T, new: &T) {
            if old != new {
                *wanted = new.clone();
            }
        }
        match (&mut self.wanted, &self.file, &file) {
            (Some(wanted), Some(old), Some(new)) => {
                merge(&mut wanted.weight, &old.weight, &new.weight);
                merge(&mut wanted.backup, &old.backup, &new.backup);
                merge(&mut wanted.quic_id, &old.quic_id, &new.quic_id);
            }
            (None, Some(_), Some(_)) => {}
            (wanted, old, new) => merge(wanted, old, new),
        }
        self.file = file;
    }
}

impl Settings {
    pub fn of(backend: &Backend) -> Self {
        Self { weight: backend.weight, backup: backend.backup, quic_id: backend.quic_id.clone() }
    }
}

fn settings_by_address(backends: &[Backend]) -> HashMap<&BackendAddress, Settings> {
    backends.iter().map(|backend| (&backend.address, Settings::of(backend))).collect()
}
