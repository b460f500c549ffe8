//! What the operator wants now: a config, the overrides on it, and what its names resolve to.

mod change;
mod compare;
mod fleet;
mod members;
mod overrides;

use std::collections::BTreeMap;

pub use change::{Change, Edit, Refusal};
pub use members::{Answers, Member, Resolved};
pub use overrides::Overrides;
use serde::{Deserialize, Serialize};

use super::{
    Backend, BackendAddress, Config, Error, Etcd, Problem, Role, Source, rules::BackendRules,
};

/// Always valid: a change that breaks a rule is refused, and changes nothing.
#[derive(Clone, Debug)]
pub struct Desired {
    role: Role,
    state: State,
    /// Each pool's backends before overrides.
    listed: BTreeMap<String, Vec<Backend>>,
    config: Config,
    rules: BackendRules,
    answers: Answers,
    members: BTreeMap<String, Vec<Member>>,
    /// What counts against the limit on all backends: by pool, and summed.
    sizes: BTreeMap<String, usize>,
    total_size: usize,
    /// Used in a fleet alone.
    own_file: fleet::OwnFile,
}

/// What must be stored before a change is acknowledged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    /// Of this machine's own config file, as last seen.
    file_digest: String,
    pub document: Document,
    /// Set if `document` is a copy of a fleet's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fleet: Option<fleet::Membership>,
}

/// The part of the state that names no machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    /// The config that `apply` put in place of the file; in a fleet, the shared part.
    pub applied: Option<Source>,
    pub overrides: Overrides,
}

#[derive(Debug)]
pub struct Rebased {
    pub desired: Desired,
    /// Each override or applied config that is no longer in force, for the log.
    pub lapsed: Vec<String>,
}

/// What to do when overrides and a new config break a rule together.
#[derive(Clone, Copy, PartialEq)]
enum OnClash {
    Refuse,
    /// At start there is no daemon yet that could reset an override.
    GiveWay,
}

impl Desired {
    /// Starts as a balancer.
    pub fn start(file: Source, stored: Option<State>) -> Result<Rebased, Error> {
        Self::start_as(Role::Balancer, file, stored)
    }

    /// Starts from the config file, or from what `apply` stored if the file has not changed since.
    pub fn start_as(role: Role, file: Source, stored: Option<State>) -> Result<Rebased, Error> {
        if let Some(etcd) = etcd_of(&file) {
            return Self::in_fleet(role, &file, &etcd, stored, OnClash::GiveWay);
        }
        let file_digest = file.digest();
        let file_changed = stored.as_ref().is_some_and(|state| state.file_digest != file_digest);
        let Document { mut applied, overrides } = stored.map(|it| it.document).unwrap_or_default();
        let replaced = applied.take_if(|_| file_changed).filter(|it| it.text != file.text);
        let source = applied.clone().unwrap_or(file);
        let state = State { file_digest, document: Document { applied, overrides }, fleet: None };
        let mut rebased = Self::build(role, &source, state, OnClash::GiveWay)?;
        rebased.lapsed.extend(replaced.map(|it| format!("the config applied from {}", it.name)));
        Ok(rebased)
    }

    /// Puts the config file in force again; in a fleet, only this machine's own part of it.
    pub fn reload(&self, file: Source) -> Result<Rebased, Error> {
        if let Some(etcd) = etcd_of(&file) {
            let earlier = Some(self.state.clone());
            return Ok(self.hand_over(Self::in_fleet(
                self.role,
                &file,
                &etcd,
                earlier,
                OnClash::Refuse,
            )?));
        }
        let document = Document { applied: None, overrides: self.overrides().clone() };
        self.succeed(&file, State { file_digest: file.digest(), document, fleet: None })
    }

    /// Puts `source` in place of the file. `prune` drops every override.
    pub fn apply(&self, source: Source, prune: bool) -> Result<Rebased, Error> {
        let file_digest = self.state.file_digest.clone();
        let applied = Some(source.clone());
        let overrides = if prune { Overrides::default() } else { self.overrides().clone() };
        let document = Document { applied, overrides };
        let rebased = self.succeed(&source, State { file_digest, document, fleet: None })?;
        if rebased.desired.config.fleet.etcd.is_some() {
            let fix = "put it in the daemon's own file, and send SIGHUP";
            return Err(Error::about(
                &source.name,
                Problem::new("`apply` cannot turn fleet.etcd on", fix),
            ));
        }
        Ok(rebased)
    }

    /// Records the config file as it is at the time of an `apply`, which only a later edit ends.
    pub fn note_file(&mut self, file: &Source) {
        self.state.file_digest = file.digest();
        self.state.document.applied.take_if(|applied| applied.text == file.text);
    }

    /// The config with its overrides. Backends may still be DNS names; see `members`.
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn overrides(&self) -> &Overrides {
        &self.state.document.overrides
    }

    /// Whether an applied config is in force that differs from the file.
    pub fn is_applied(&self) -> bool {
        let applied = self.state.document.applied.as_ref().filter(|_| self.state.fleet.is_none());
        applied.is_some_and(|it| it.digest() != self.state.file_digest)
    }

    fn succeed(&self, source: &Source, state: State) -> Result<Rebased, Error> {
        Ok(self.hand_over(Self::build(self.role, source, state, OnClash::Refuse)?))
    }

    fn hand_over(&self, Rebased { mut desired, .. }: Rebased) -> Rebased {
        desired.restore_answers(self.answers.clone());
        Rebased { lapsed: self.overrides().lapsed_in(desired.overrides()), desired }
    }

    fn build(
        role: Role,
        source: &Source,
        mut state: State,
        on_clash: OnClash,
    ) -> Result<Rebased, Error> {
        let file = source.parse()?.part_for(role).map_err(|it| Error::about(&source.name, it))?;
        let rules = BackendRules::new(&file);
        let overrides = &mut state.document.overrides;
        let before = overrides.clone();
        let config = loop {
            overrides.rebase(&file);
            let config = lay_over(overrides, &file);
            match rules.check_all(&config) {
                Ok(()) => break config,
                Err(problem)
                    if on_clash == OnClash::GiveWay && give_way(overrides, &rules, &problem) => {}
                Err(problem) => return Err(Error::about(&source.name, clash(problem))),
            }
        };
        let lapsed = before.lapsed_in(overrides);
        let mut desired = Self {
            role,
            state,
            listed: file.pools.into_iter().map(|(name, pool)| (name, pool.backends)).collect(),
            sizes: config
                .pools
                .iter()
                .map(|(name, it)| (name.clone(), it.backends.len()))
                .collect(),
            total_size: config.pools.values().map(|pool| pool.backends.len()).sum(),
            config,
            rules,
            answers: Answers::default(),
            members: BTreeMap::new(),
            own_file: fleet::OwnFile::default(),
        };
        desired.restore_answers(Answers::default());
        Ok(Rebased { desired, lapsed })
    }
}

/// `None` also for a bad file, whose error comes when it is built.
fn etcd_of(file: &Source) -> Option<Etcd> {
    file.parse().ok()?.fleet.etcd
}

fn lay_over(overrides: &Overrides, file: &Config) -> Config {
    let mut config = file.clone();
    for (name, pool) in &mut config.pools {
        if let Some(overrides) = overrides.0.get(name) {
            pool.backends = overrides.lay_over(&pool.backends);
        }
    }
    config
}

/// Gives up as little as may solve `problem`: unusable addresses, else what the pool
/// in question added, else what any pool added. Returns whether anything was left to give.
fn give_way(overrides: &mut Overrides, rules: &BackendRules, problem: &Problem) -> bool {
    let mut give_way_where = |is_suspect: &dyn Fn(&str, &BackendAddress) -> bool| {
        let mut gave = false;
        for (pool, entries) in &mut overrides.0 {
            for (_, entry) in entries.0.iter_mut().filter(|(it, _)| is_suspect(pool, it)) {
                let before = entry.wanted.clone();
                entry.give_way();
                gave |= entry.wanted != before;
            }
        }
        gave
    };
    give_way_where(&|pool, address| rules.check_address(pool, address).is_err())
        || give_way_where(&|pool, _| problem.place.key_at(1) == Some(pool))
        || give_way_where(&|_, _| true)
}

fn clash(problem: Problem) -> Problem {
    let pool = problem.place.key_at(1).unwrap_or("POOL");
    Problem {
        cause: format!("this config clashes with a change made through the API: {}", problem.cause),
        fix: format!(
            "drop the change with `lodestone backend reset {pool} ADDRESS`, or all of them with `lodestone apply --prune`"
        ),
        place: problem.place.clone(),
    }
}
