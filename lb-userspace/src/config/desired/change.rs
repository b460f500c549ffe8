//! Changes to one pool through the API.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use super::{
    Desired, Resolved,
    overrides::{PoolOverrides, Settings},
};
use crate::config::{
    Backend, BackendAddress, Endpoint, Problem,
    problem::{choose, quote},
    rules::BackendRules,
};

/// Each can be repeated safely. Except in `Add`, an address without a port also
/// finds the one backend that has that address and a port.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Settings that are left out stay as they are, and so does a drain.
    Add {
        address: BackendAddress,
        weight: Option<u32>,
        backup: Option<bool>,
        quic_id: Option<Vec<u8>>,
    },
    Remove(BackendAddress),
    Drain {
        address: BackendAddress,
        deadline: SystemTime,
    },
    Enable(BackendAddress),
    Weight {
        address: BackendAddress,
        weight: u32,
    },
    /// Goes back to what the file says.
    Reset(BackendAddress),
    SetBackends(Vec<Backend>),
}

/// A change that was made. `Desired::undo` takes it back.
#[derive(Debug)]
pub struct Edit {
    pub changed: bool,
    /// The members that it named, before or after; for `SetBackends`, those that left.
    pub endpoints: Vec<Endpoint>,
    pub pool: String,
    overrides: PoolOverrides,
    answers: Option<BTreeMap<BackendAddress, Vec<Resolved>>>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    UnknownPool(Problem),
    #[error(transparent)]
    UnknownBackend(Problem),
    #[error(transparent)]
    Invalid(#[from] Problem),
}

impl Desired {
    /// Makes the change, or refuses it by the rules for a file. The cost follows the pool's size.
    pub fn change(&mut self, pool: &str, mut change: Change) -> Result<Edit, Refusal> {
        let Some(listed) = self.listed.get(pool) else {
            let fix = choose(pool, self.listed.keys().map(String::as_str));
            return Err(Refusal::UnknownPool(Problem::new(
                format!("unknown pool {}", quote(pool)),
                fix,
            )));
        };
        let is_add = matches!(change, Change::Add { .. });
        let mut named = None;
        if let Some(address) = change.address_mut() {
            if !is_add {
                *address = self.find(pool, address)?;
            }
            named = Some(address.clone());
        }

        let mut after = self.overrides().0.get(pool).cloned().unwrap_or_default();
        self.edit(pool, &mut after, change)?;
        after.tidy(listed);
        let backends = after.lay_over(listed);
        self.rules.check_pool(&self.config, pool, &backends)?;
        BackendRules::check_total(self.total_size - self.sizes[pool] + backends.len())?;

        let before = self.endpoints(pool, named.as_ref());
        let edit = self.swap(pool, after);
        let now = self.endpoints(pool, named.as_ref());
        let endpoints = if named.is_some() { &before | &now } else { &before - &now };
        Ok(Edit { endpoints: endpoints.into_iter().collect(), ..edit })
    }

    /// Gives a pool overrides that have been checked.
    pub(super) fn swap(&mut self, pool: &str, after: PoolOverrides) -> Edit {
        let overrides = self.overrides().0.get(pool).cloned().unwrap_or_default();
        let (changed, answers) = (after != overrides, self.answers.get(pool).cloned());
        self.install(pool, after);
        Edit { changed, endpoints: Vec::new(), pool: pool.to_owned(), overrides, answers }
    }

    /// Takes back the latest change to its pool, as when it could not be stored.
    pub fn undo(&mut self, edit: Edit) {
        self.answers.extend(edit.answers.map(|answers| (edit.pool.clone(), answers)));
        self.install(&edit.pool, edit.overrides);
    }

    /// The pools that have `address` as a backend or member, or an override for it.
    pub fn pools_with(&self, address: &BackendAddress) -> Vec<String> {
        let pools = self.config.pools.keys();
        pools.filter(|pool| !self.matches(pool, address).is_empty()).cloned().collect()
    }

    fn edit(
        &self,
        pool: &str,
        overrides: &mut PoolOverrides,
        change: Change,
    ) -> Result<(), Refusal> {
        let listed = &self.listed[pool];
        match change {
            Change::Add { address, weight, backup, quic_id } => {
                let entry = overrides.entry(&address, listed);
                let old = entry.wanted.take().or_else(|| entry.file.clone());
                let old = old.unwrap_or_else(|| Settings::of(&Backend::new(address)));
                entry.wanted = Some(Settings {
                    weight: weight.unwrap_or(old.weight),
                    backup: backup.unwrap_or(old.backup),
                    quic_id: quic_id.or(old.quic_id),
                });
            }
            Change::Remove(address) => {
                self.refuse_resolved(pool, &address)?;
                let entry = overrides.entry(&address, listed);
                (entry.wanted, entry.drain_deadline) = (None, None);
            }
            Change::Drain { address, deadline } => {
                let entry = overrides.entry(&address, listed);
                if entry.wanted.is_none() && self.origin(pool, &address).is_none() {
                    return Err(unknown_backend(pool, &address));
                }
                entry.drain_deadline = Some(deadline);
            }
            Change::Enable(address) => {
                let entry = overrides.entry(&address, listed);
                let was_drained = entry.drain_deadline.take().is_some();
                if !was_drained && entry.wanted.is_none() && self.origin(pool, &address).is_none() {
                    return Err(unknown_backend(pool, &address));
                }
            }
            Change::Weight { address, weight } => {
                self.refuse_resolved(pool, &address)?;
                let wanted = overrides.entry(&address, listed).wanted.as_mut();
                wanted.ok_or_else(|| unknown_backend(pool, &address))?.weight = weight;
            }
            Change::Reset(address) => drop(overrides.0.remove(&address)),
            Change::SetBackends(backends) => {
                // Checked as given, since duplicates would not survive in a map.
                self.rules.check_pool(&self.config, pool, &backends)?;
                overrides.replace(&backends, listed);
            }
        }
        Ok(())
    }

    fn install(&mut self, pool: &str, overrides: PoolOverrides) {
        if let Some(settings) = self.config.pools.get_mut(pool) {
            settings.backends = overrides.lay_over(&self.listed[pool]);
        }
        let all = &mut self.state.document.overrides.0;
        if overrides.0.is_empty() {
            all.remove(pool);
        } else {
            all.insert(pool.to_owned(), overrides);
        }
        self.refresh(pool);
    }

    /// The backend that `address` means, or else `address` itself.
    fn find(&self, pool: &str, address: &BackendAddress) -> Result<BackendAddress, Problem> {
        let matches = self.matches(pool, address);
        match (matches.first(), matches.last()) {
            (Some(first), Some(last)) if first != last && !matches.contains(address) => {
                Err(Problem::new(
                    format!("pool `{pool}` has {} backends at {address}", matches.len()),
                    format!("name one with its port, such as {first}"),
                ))
            }
            // No port sorts first, so an exact match wins.
            (first, _) => Ok(first.unwrap_or(address).clone()),
        }
    }

    fn matches(&self, pool: &str, wanted: &BackendAddress) -> BTreeSet<BackendAddress> {
        let is_match = |known: &BackendAddress| wanted.means(known);
        let backends = self.config.pools[pool].backends.iter().map(|backend| &backend.address);
        let overridden = self.overrides().0.get(pool).into_iter().flat_map(|it| it.0.keys());
        let members = self.members(pool).iter().map(|member| member.endpoint.into());
        let known = backends.chain(overridden).filter(|known| is_match(known)).cloned();
        known.chain(members.filter(is_match)).collect()
    }

    /// The members that are `address` or came from it; without an address, all.
    fn endpoints(&self, pool: &str, address: Option<&BackendAddress>) -> BTreeSet<Endpoint> {
        let members = self.members(pool).iter().filter(|member| {
            address.is_none_or(|it| {
                it.endpoint() == Some(member.endpoint) || member.name.as_ref() == address
            })
        });
        members.map(|member| member.endpoint).collect()
    }

    /// The DNS name that gave the member `address`.
    fn origin(&self, pool: &str, address: &BackendAddress) -> Option<&BackendAddress> {
        let endpoint = address.endpoint()?;
        self.members(pool).iter().find(|member| member.endpoint == endpoint)?.name.as_ref()
    }

    fn refuse_resolved(&self, pool: &str, address: &BackendAddress) -> Result<(), Problem> {
        let Some(name) = self.origin(pool, address) else { return Ok(()) };
        Err(Problem::new(
            format!("{address} is in pool `{pool}` because {name} resolves to it"),
            format!("drain it, change the DNS record, or make this change to {name}"),
        ))
    }
}

impl Change {
    fn address_mut(&mut self) -> Option<&mut BackendAddress> {
        match self {
            Self::Add { address, .. }
            | Self::Remove(address)
            | Self::Drain { address, .. }
            | Self::Enable(address)
            | Self::Weight { address, .. }
            | Self::Reset(address) => Some(address),
            Self::SetBackends(_) => None,
        }
    }
}

fn unknown_backend(pool: &str, address: &BackendAddress) -> Refusal {
    Refusal::UnknownBackend(Problem::new(
        format!("pool `{pool}` has no backend {address}"),
        "`lodestone status` lists its backends, and `lodestone backend add` adds one",
    ))
}
