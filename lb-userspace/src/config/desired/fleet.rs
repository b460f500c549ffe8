//! In a fleet a config has two parts. `[node]` and `fleet.etcd` come from this machine's file.
//! The rest is shared, and the file's version of it only serves until there is another.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::{Desired, Document, Edit, OnClash, Overrides, Rebased, State};
use crate::config::{Error, Etcd, Problem, Role, Source, rules::BackendRules};

const SHARED_NAME: &str = "the fleet's config";

/// Which fleet a stored copy is of, and how new it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Membership {
    endpoints: BTreeSet<String>,
    prefix: String,
    stamp: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct OwnFile {
    part: OwnPart,
    shared_digest: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct OwnPart {
    node: Option<Value>,
    etcd: Option<Value>,
}

impl Desired {
    /// The shared part of the config in force, without comments and in a fixed order.
    /// Empty outside a fleet.
    pub fn shared_config(&self) -> &str {
        let shared = self.state.fleet.as_ref().and(self.state.document.applied.as_ref());
        shared.map_or("", |source| &source.text)
    }

    /// Orders the fleet's changes. 0 if the copy in force has seen none.
    pub fn stamp(&self) -> u64 {
        self.state.fleet.as_ref().map_or(0, |membership| membership.stamp)
    }

    pub fn set_stamp(&mut self, stamp: u64) {
        self.state.fleet.iter_mut().for_each(|membership| membership.stamp = stamp);
    }

    /// Whether the file, as last read, has another shared part than the one in force.
    pub fn file_differs(&self) -> bool {
        let shared = self.state.document.applied.as_ref();
        shared.is_some_and(|shared| shared.digest() != self.own_file.shared_digest)
    }

    /// Takes the shared part of `source`. Also says whether the rest differs from this machine's.
    pub fn share(&self, source: &Source, overrides: Overrides) -> Result<(Rebased, bool), Error> {
        source.parse()?;
        let (own, shared) = split(source)?;
        Ok((self.follow(&shared.text, overrides)?, own != self.own_file.part))
    }

    /// Takes the fleet's config and overrides.
    pub fn follow(&self, config: &str, overrides: Overrides) -> Result<Rebased, Error> {
        let shared = Source { name: SHARED_NAME.into(), text: config.into() };
        let whole = join(&self.own_file.part, &shared)?;
        let document = Document { applied: Some(shared), overrides };
        let State { file_digest, fleet, .. } = &self.state;
        let state = State { file_digest: file_digest.clone(), document, fleet: fleet.clone() };
        let mut rebased = self.succeed(&whole, state)?;
        rebased.desired.own_file = self.own_file.clone();
        Ok(rebased)
    }

    /// Takes the fleet's overrides, all or nothing. Only the pools that differ are worked out again.
    pub fn follow_overrides(&mut self, wanted: &Overrides) -> Result<Vec<Edit>, Problem> {
        let (mut changed, mut total) = (Vec::new(), 0);
        for (pool, listed) in &self.listed {
            let mut size = self.config.pools[pool].backends.len();
            if wanted.0.get(pool) != self.overrides().0.get(pool) {
                let mut overrides = wanted.0.get(pool).cloned().unwrap_or_default();
                overrides.rebase(listed);
                let backends = overrides.lay_over(listed);
                self.rules.check_pool(&self.config, pool, &backends)?;
                size = backends.len();
                changed.push((pool.clone(), overrides));
            }
            total += size;
        }
        BackendRules::check_total(total)?;
        Ok(changed.into_iter().map(|(pool, overrides)| self.swap(&pool, overrides)).collect())
    }

    /// Starts or reloads from a file that names `etcd`.
    pub(super) fn in_fleet(
        role: Role,
        file: &Source,
        etcd: &Etcd,
        earlier: Option<State>,
        on_clash: OnClash,
    ) -> Result<Rebased, Error> {
        let (part, in_file) = split(file)?;
        let own_file = OwnFile { part, shared_digest: in_file.digest() };
        let (was, Document { applied, overrides }) =
            earlier.map(|state| (state.fleet, state.document)).unwrap_or_default();
        let shared = applied.filter(|_| was.is_some()).unwrap_or(in_file);

        // A copy from another fleet must never pass for a newer state of this one.
        let endpoints = etcd.endpoints.iter().map(ToString::to_string).collect();
        let was =
            was.filter(|it| it.prefix == etcd.prefix && !it.endpoints.is_disjoint(&endpoints));
        let stamp = was.map_or(0, |membership| membership.stamp);
        let fleet = Some(Membership { endpoints, prefix: etcd.prefix.clone(), stamp });

        let whole = join(&own_file.part, &shared)?;
        let document = Document { applied: Some(shared), overrides };
        let state = State { file_digest: file.digest(), document, fleet };
        let mut rebased = Self::build(role, &whole, state, on_clash)?;
        rebased.desired.own_file = own_file;
        Ok(rebased)
    }
}

fn split(source: &Source) -> Result<(OwnPart, Source), Error> {
    let mut table = table(source)?;
    let etcd = table.get_mut("fleet").and_then(|fleet| fleet.as_table_mut()?.remove("etcd"));
    table.retain(|key, value| key != "fleet" || *value != Value::Table(Table::new()));
    let own = OwnPart { node: table.remove("node"), etcd };
    Ok((own, Source { name: SHARED_NAME.into(), text: table.to_string() }))
}

fn join(own: &OwnPart, shared: &Source) -> Result<Source, Error> {
    let mut table = table(shared)?;
    table.remove("node");
    table.extend(own.node.clone().map(|node| ("node".to_owned(), node)));
    if let Value::Table(fleet) = table.entry("fleet").or_insert(Table::new().into()) {
        fleet.extend(own.etcd.clone().map(|etcd| ("etcd".to_owned(), etcd)));
    }
    Ok(Source { name: shared.name.clone(), text: table.to_string() })
}

fn table(source: &Source) -> Result<Table, Error> {
    let text = source.text.trim_start_matches('\u{feff}');
    text.parse().map_err(|error| Error::syntax(&source.name, text, &error))
}
