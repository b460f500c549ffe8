//! A pool's members: its backends, with each DNS name replaced by its answer.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Desired, overrides::Override};
use crate::config::{Backend, BackendAddress, Endpoint, Problem, limits, rules::BackendRules};

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub endpoint: Endpoint,
    pub weight: u32,
    pub backup: bool,
    pub quic_id: Option<Vec<u8>>,
    /// Set while it is drained, also after the deadline.
    pub drain_deadline: Option<SystemTime>,
    /// The DNS name that it came from.
    pub name: Option<BackendAddress>,
    /// What the API changed: `added`, `weight`, `backup`, `quic_id` or `drain`.
    pub overrides: Vec<&'static str>,
}

/// One address in a DNS answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resolved {
    pub endpoint: Endpoint,
    /// From an SRV record. It multiplies the weight that the config gives the name.
    pub weight: Option<u32>,
    pub backup: bool,
}

/// The last good answer for each pool's names.
pub type Answers = BTreeMap<String, BTreeMap<BackendAddress, Vec<Resolved>>>;

impl Desired {
    /// Sorted by endpoint. An unknown pool has none.
    pub fn members(&self, pool: &str) -> &[Member] {
        self.members.get(pool).map_or(&[], Vec::as_slice)
    }

    /// Takes a new answer for `name`, and says which of its addresses the pool cannot use.
    pub fn set_resolved(
        &mut self,
        pool: &str,
        name: &BackendAddress,
        mut answer: Vec<Resolved>,
    ) -> Vec<Problem> {
        if !self.config.pools.contains_key(pool) {
            return Vec::new();
        }
        // Servers rotate their answers, and every balancer must keep the same ones.
        answer.sort_unstable();
        self.answers.entry(pool.to_owned()).or_default().insert(name.clone(), answer);
        let left_out = self.refresh(pool).into_iter();
        left_out.filter(|(origin, _)| origin == name).map(|(_, problem)| problem).collect()
    }

    pub fn answers(&self) -> &Answers {
        &self.answers
    }

    /// Takes up an earlier daemon's answers, so that a start does not depend on DNS.
    pub fn restore_answers(&mut self, answers: Answers) {
        self.answers = answers;
        self.answers.retain(|pool, _| self.config.pools.contains_key(pool));
        for pool in self.config.pools.keys().cloned().collect::<Vec<_>>() {
            self.refresh(&pool);
        }
    }

    /// Works out one pool's members again. Returns what each name had to leave out.
    pub(super) fn refresh(&mut self, pool: &str) -> Vec<(BackendAddress, Problem)> {
        let settings = &self.config.pools[pool];
        let (addresses, names): (Vec<_>, Vec<_>) =
            settings.backends.iter().partition(|backend| backend.address.endpoint().is_some());
        let names: BTreeMap<_, _> = names.into_iter().map(|it| (&it.address, it)).collect();
        if let Some(answers) = self.answers.get_mut(pool) {
            answers.retain(|name, _| names.contains_key(name));
        }

        let listed = addresses.into_iter().filter_map(|it| Some((it.address.endpoint()?, it)));
        let mut members: BTreeMap<_, _> =
            listed.map(|(endpoint, it)| (endpoint, self.member(pool, endpoint, it))).collect();
        let elsewhere = self.total_size - self.sizes[pool];
        let mut left_out = Vec::new();
        for (name, answer) in self.answers.get(pool).into_iter().flatten() {
            for resolved in answer {
                let member = self.resolved_member(pool, names[name], resolved);
                if members.contains_key(&member.endpoint) {
                    continue;
                }
                let room = BackendRules::check_size(settings.table_size, members.len() + 1)
                    .and_then(|()| BackendRules::check_total(elsewhere + members.len() + 1));
                if let Err(problem) = room {
                    left_out.push((name.clone(), problem));
                    break;
                }
                match self.rules.check_address(pool, &member.endpoint.into()) {
                    Ok(()) => drop(members.insert(member.endpoint, member)),
                    Err(problem) => left_out.push((name.clone(), problem)),
                }
            }
        }

        let size = members.len().max(settings.backends.len());
        self.total_size = elsewhere + size;
        self.sizes.insert(pool.to_owned(), size);
        self.members.insert(pool.to_owned(), members.into_values().collect());
        left_out
    }

    fn member(&self, pool: &str, endpoint: Endpoint, backend: &Backend) -> Member {
        let entry = self.override_of(pool, &backend.address);
        Member {
            endpoint,
            weight: backend.weight,
            backup: backend.backup,
            quic_id: backend.quic_id.clone(),
            drain_deadline: entry.and_then(|entry| entry.drain_deadline),
            name: None,
            overrides: entry.map(Override::labels).unwrap_or_default(),
        }
    }

    fn resolved_member(&self, pool: &str, backend: &Backend, resolved: &Resolved) -> Member {
        // An SRV record always has a port, even where no service can use it.
        let port = resolved.endpoint.port.filter(|_| self.rules.takes_ports(pool));
        let endpoint = Endpoint { ip: resolved.endpoint.ip.to_canonical(), port };
        let mut member = self.member(pool, endpoint, backend);
        member.name = Some(backend.address.clone());
        member.weight =
            member.weight.saturating_mul(resolved.weight.unwrap_or(1)).min(limits::WEIGHT);
        member.backup |= resolved.backup;
        let own_drain = self.override_of(pool, &endpoint.into()).and_then(|it| it.drain_deadline);
        if own_drain.is_some() && std::mem::replace(&mut member.drain_deadline, own_drain).is_none()
        {
            member.overrides.push("drain");
        }
        member
    }

    fn override_of(&self, pool: &str, address: &BackendAddress) -> Option<&Override> {
        self.overrides().0.get(pool)?.0.get(address)
    }
}
