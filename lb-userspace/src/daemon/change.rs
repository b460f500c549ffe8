//! Changes that operators ask for. Each ends up stored and forwarding, or is undone.

use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use super::{Daemon, PATIENCE, ROAD_PATIENCE, Refusal, Tier, pools::Checkpoint, wait};
use crate::config::{self, Backend, BackendAddress, Change, Edit, Rebased, Role, Source, State};

/// One backend, in one pool or in all that have it.
#[derive(Clone, Debug)]
pub struct Selection {
    pub pool: Option<String>,
    pub address: BackendAddress,
}

/// A line for each thing that changed.
type Outcome = Result<Vec<String>, Refusal>;

impl<T: Tier> Daemon<T> {
    /// Makes `change`, which is about `selection`'s backend, in each of its pools.
    pub fn change_backend(&mut self, selection: &Selection, change: &Change) -> Outcome {
        let pools = self.pools_of(selection)?;
        self.edit(pools.into_iter().map(|pool| (pool, change.clone())).collect(), None)
    }

    /// Repeating it does not put the deadline off.
    pub fn drain_backend(&mut self, selection: &Selection) -> Outcome {
        let address = &selection.address;
        let drain = |pool: String| {
            let settings = self.desired.config().pools.get(&pool);
            let timeout = settings.map(|pool| pool.drain_timeout).unwrap_or_default();
            let earlier = self.desired.members(&pool).iter().filter(|member| {
                address.means(&member.endpoint.into()) || member.name.as_ref() == Some(address)
            });
            let deadlines = earlier.map(|member| member.drain_deadline);
            let deadline = deadlines.min().flatten().unwrap_or(SystemTime::now() + timeout);
            (pool, Change::Drain { address: address.clone(), deadline })
        };
        self.edit(self.pools_of(selection)?.into_iter().map(drain).collect(), None)
    }

    pub fn remove_backend(&mut self, selection: &Selection, force: bool) -> Outcome {
        // It may be gone already, or be finishing in a pool that has left the config.
        let pools = match &selection.pool {
            Some(pool) if self.pools.is_retired(pool) => Vec::new(),
            _ => self.pools_of(selection).unwrap_or_default(),
        };
        let remove = |pool| (pool, Change::Remove(selection.address.clone()));
        self.edit(pools.into_iter().map(remove).collect(), force.then_some(selection))
    }

    pub fn set_backends(&mut self, pool: String, backends: Vec<Backend>) -> Outcome {
        self.edit(vec![(pool, Change::SetBackends(backends))], None)
    }

    pub fn apply(&mut self, source: Source, prune: bool, dry_run: bool) -> Outcome {
        let rebased = self.desired.apply(source, prune);
        let mut rebased = rebased.map_err(|error| Refusal::Invalid(error.to_string()))?;
        if let Some(Ok(file)) = self.config_file.as_deref().map(Source::read) {
            rebased.desired.note_file(&file);
        }
        self.replace(rebased, dry_run)
    }

    pub fn set_withdrawn(&mut self, withdrawn: bool) -> Outcome {
        if withdrawn == self.withdrawn {
            return Ok(Vec::new());
        }
        self.store.set_withdrawn(withdrawn).map_err(|error| Refusal::Failed(error.into()))?;
        self.withdrawn = withdrawn;
        self.announce();
        self.tier.catch_up(&mut self.pools, PATIENCE);
        Ok(logged(vec![match withdrawn {
            true if T::ROLE != Role::Balancer => {
                "withdrawn: not ready; clients are still served".into()
            }
            false if T::ROLE != Role::Balancer => "no longer withdrawn".into(),
            true => "withdrawn: not ready, and no VIP is announced; forwarding goes on".into(),
            false => "announcing each VIP while its service is ready".into(),
        }]))
    }

    pub(super) fn reload(&mut self) {
        let Some(path) = self.config_file.clone() else {
            return warn!("there is no file to reload: flags gave the config");
        };
        let outcome = (|| -> Result<_> {
            let rebased = self.desired.reload(Source::read(&path)?)?;
            Ok(self.replace(rebased, false)?)
        })();
        match outcome {
            Ok(changes) if changes.is_empty() => info!("reloaded {path:?}: nothing to change"),
            Ok(_) => info!("reloaded {path:?}"),
            Err(error) => error!("reload refused, and nothing changed: {error:#}"),
        }
    }

    fn pools_of(&self, Selection { pool, address }: &Selection) -> Result<Vec<String>, Refusal> {
        let pools = match pool {
            Some(pool) => vec![pool.clone()],
            None => self.desired.pools_with(address),
        };
        if pools.is_empty() {
            let message =
                format!("no pool has the backend {address}; `lodestone status` lists them");
            return Err(Refusal::NotFound(message));
        }
        Ok(pools)
    }

    /// `cut` loses its flows, wherever it is no member once the changes are made.
    fn edit(&mut self, changes: Vec<(String, Change)>, cut: Option<&Selection>) -> Outcome {
        let (mut edits, mut edited, mut lines) = (Vec::new(), Vec::new(), Vec::new());
        for (pool, change) in changes {
            let line = format!("pool {pool}: {}", describe(&change));
            match self.desired.change(&pool, change) {
                Ok(edit) if edit.changed => {
                    edits.push(edit);
                    edited.push(pool);
                    lines.push(line);
                }
                Ok(_) => {}
                Err(refusal) => {
                    self.undo(edits);
                    return Err(refusal.into());
                }
            }
        }
        if !edits.is_empty()
            && let Err(refusal) = self.save(self.desired.state().clone())
        {
            self.undo(edits);
            return Err(refusal);
        }

        let mut checkpoint = Checkpoint::default();
        for pool in &edited {
            self.pools.record(pool, &mut checkpoint);
            self.pools.follow_members(pool, &mut self.desired, Instant::now());
        }
        if let Some(selection) = cut {
            lines.extend(self.pools.cut(selection, &mut checkpoint));
        }
        if edited.iter().any(|pool| self.waits_only_for_roads(pool)) {
            self.tier.catch_up(&mut self.pools, ROAD_PATIENCE);
        }
        if let Err(error) = self.settle() {
            self.undo(edits);
            return Err(self.roll_back(checkpoint, error));
        }
        Ok(logged(lines))
    }

    fn replace(&mut self, Rebased { desired, lapsed }: Rebased, dry_run: bool) -> Outcome {
        self.tier.admit(desired.config()).map_err(|error| Refusal::NotNow(format!("{error:#}")))?;
        let difference = config::diff(self.desired.config(), desired.config()).to_string();
        let lapsed = lapsed.into_iter().map(|lapse| format!("- {lapse}"));
        let lines = difference.lines().map(String::from).chain(lapsed).collect();
        if dry_run {
            return Ok(lines);
        }
        self.save(desired.state().clone())?;

        let checkpoint = self.pools.checkpoint(desired.config());
        let previous = std::mem::replace(&mut self.desired, desired);
        self.announced_open = None;
        self.tier.configure(self.desired.config());
        self.tier.catch_up(&mut self.pools, PATIENCE);
        self.pools.follow_config(&mut self.desired, &self.tier, Instant::now());
        self.tier.catch_up(&mut self.pools, ROAD_PATIENCE);
        if let Err(error) = self.settle() {
            self.desired = previous;
            return Err(self.roll_back(checkpoint, error));
        }
        Ok(logged(lines))
    }

    /// A busy disk holds up the next request, but not the news of a failed check.
    fn save(&mut self, state: State) -> Result<(), Refusal> {
        let store = self.store.clone();
        let mut saving = spawn_blocking(move || store.save(&state));
        let saved = wait(async {
            loop {
                tokio::select! {
                    saved = &mut saving => return saved.expect("saving does not panic"),
                    input = self.pools.next_probe(), if self.fault.is_none() => {
                        self.pools.take(input, &mut self.desired, Instant::now());
                        let outcome = self.settle();
                        self.note_fault(outcome);
                        self.announce();
                    }
                }
            }
        });
        saved.map_err(|error| Refusal::Failed(error.into()))
    }

    /// With no check to pass, a new backend is due to forward when the reply goes out.
    fn waits_only_for_roads(&self, pool: &str) -> bool {
        let unchecked = self.pools.get(pool).filter(|pool| pool.settings().probes.is_empty());
        let mut backends = unchecked.into_iter().flat_map(|pool| pool.backends());
        backends.any(|backend| self.tier.is_pending(backend.endpoint().ip))
    }

    fn undo(&mut self, edits: Vec<Edit>) {
        edits.into_iter().rev().for_each(|edit| self.desired.undo(edit));
    }

    /// Brings all else back in step with `desired`, after the kernel refused a change.
    fn roll_back(&mut self, checkpoint: Checkpoint, cause: anyhow::Error) -> Refusal {
        self.pools.restore(checkpoint, self.desired.config());
        self.announced_open = None;
        let stored = self.store.save(self.desired.state()).context("the refused change is stored");
        self.tier.configure(self.desired.config());
        self.tier.catch_up(&mut self.pools, PATIENCE);
        match stored.and(self.settle()) {
            Ok(()) => Refusal::Failed(cause.context("nothing changed")),
            Err(also) => {
                Refusal::Failed(cause.context(format!("undoing it failed too ({also:#})")))
            }
        }
    }
}

impl From<config::Refusal> for Refusal {
    fn from(refusal: config::Refusal) -> Self {
        let message = refusal.to_string();
        match refusal {
            config::Refusal::UnknownPool(_) | config::Refusal::UnknownBackend(_) => {
                Self::NotFound(message)
            }
            config::Refusal::Invalid(_) => Self::Invalid(message),
        }
    }
}

fn describe(change: &Change) -> String {
    match change {
        Change::Add { address, weight: Some(weight), .. } => {
            format!("added {address} with weight {weight}")
        }
        Change::Add { address, .. } => format!("added {address}"),
        Change::Remove(address) => format!("removed {address}"),
        Change::Drain { address, .. } => format!("draining {address}"),
        Change::Enable(address) => format!("enabled {address}"),
        Change::Weight { address, weight } => format!("{address} now has weight {weight}"),
        Change::Reset(address) => format!("dropped the overrides of {address}"),
        Change::SetBackends(backends) => format!("replaced the backends; now {}", backends.len()),
    }
}

fn logged(lines: Vec<String>) -> Vec<String> {
    lines.iter().for_each(|line| info!("{line}"));
    lines
}
