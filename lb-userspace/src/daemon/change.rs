//! Changes that operators ask for. Each ends up stored and forwarding, or is undone.

use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use super::{Caller, Daemon, PATIENCE, ROAD_PATIENCE, Refusal, Tier, pools::Checkpoint, wait};
use crate::api::Tcp;
use crate::config::{
    self, Backend, BackendAddress, Change, Desired, Edit, Rebased, Role, Source, State,
};

/// One backend, in one pool or in all that have it.
#[derive(Clone, Debug)]
pub struct Selection {
    pub pool: Option<String>,
    pub address: BackendAddress,
}

/// A change to the config or its overrides.
#[derive(Clone, Debug)]
pub enum Order {
    Edit(Editing),
    Apply { source: Source, prune: bool, dry_run: bool },
}

#[derive(Clone, Debug)]
pub enum Editing {
    /// The change is about the selected backend, and is made in each of its pools.
    Backend(Selection, Change),
    /// Repeating it does not put the deadline off.
    Drain(Selection),
    Remove {
        selection: Selection,
        force: bool,
    },
    SetBackends {
        pool: String,
        backends: Vec<Backend>,
    },
}

/// A line for each thing that changed.
pub type Outcome = Result<Vec<String>, Refusal>;

impl Editing {
    /// The backend that loses its flows, wherever it is no member afterwards.
    pub(super) fn cut(&self) -> Option<&Selection> {
        match self {
            Self::Remove { selection, force: true } => Some(selection),
            _ => None,
        }
    }
}

impl<T: Tier> Daemon<T> {
    pub(super) fn carry_out(&mut self, order: Order, caller: &Caller) -> Outcome {
        let changes = match order {
            Order::Edit(editing) => self.edit(&editing)?,
            Order::Apply { source, prune, dry_run } => {
                let rebased = self.desired.apply(source, prune);
                let mut rebased = rebased.map_err(|error| Refusal::Invalid(error.to_string()))?;
                if let Some(Ok(file)) = self.config_file.as_deref().map(Source::read) {
                    rebased.desired.note_file(&file);
                }
                if dry_run {
                    Tcp::check(rebased.desired.config().node.api.as_ref()).map_err(not_now)?;
                    return self.review(&rebased);
                }
                self.replace(rebased)?
            }
        };
        Ok(self.record(caller, changes))
    }

    pub fn set_withdrawn(&mut self, withdrawn: bool, caller: &Caller) -> Outcome {
        if withdrawn == self.withdrawn {
            return Ok(Vec::new());
        }
        self.store.set_withdrawn(withdrawn).map_err(|error| Refusal::Failed(error.into()))?;
        self.withdrawn = withdrawn;
        self.announce();
        self.tier.catch_up(&mut self.pools, PATIENCE);
        Ok(self.record(
            caller,
            vec![match withdrawn {
                true if T::ROLE != Role::Balancer => {
                    "withdrawn: not ready; clients are still served".into()
                }
                false if T::ROLE != Role::Balancer => "no longer withdrawn".into(),
                true => "withdrawn: not ready, and no VIP is announced; forwarding goes on".into(),
                false => "announcing each VIP while its service is ready".into(),
            }],
        ))
    }

    pub(super) fn reload(&mut self) {
        let Some(path) = self.config_file.clone() else {
            return warn!("there is no file to reload: flags gave the config");
        };
        let outcome = (|| -> Result<_> {
            let rebased = self.desired.reload(Source::read(&path)?)?;
            let changes = self.replace(rebased)?;
            Ok(self.record(&Caller::Signal, changes))
        })();
        self.reload_failed = outcome.is_err();
        let (kind, by) = ("change", Caller::Signal.to_string());
        match outcome {
            Ok(changes) if changes.is_empty() => {
                info!(kind, by, "reloaded {path:?}: nothing to change")
            }
            Ok(_) => info!(kind, by, "reloaded {path:?}"),
            Err(error) => error!(kind, by, "reload refused, and nothing changed: {error:#}"),
        }
    }

    /// Every change that was made passes through here.
    pub(super) fn record(&mut self, caller: &Caller, changes: Vec<String>) -> Vec<String> {
        let by = caller.to_string();
        changes.iter().for_each(|change| info!(kind = "change", by, "{change}"));
        changes
    }

    /// The change to each pool.
    fn spell_out(&self, editing: &Editing) -> Result<Vec<(String, Change)>, Refusal> {
        let in_each = |pools: Vec<String>, change: &Change| {
            pools.into_iter().map(|pool| (pool, change.clone())).collect()
        };
        Ok(match editing {
            Editing::Backend(selection, change) => in_each(self.pools_of(selection)?, change),
            Editing::Drain(selection) => {
                let drain = |pool: String| {
                    let address = selection.address.clone();
                    let deadline = self.drain_deadline(&pool, &address);
                    (pool, Change::Drain { address, deadline })
                };
                self.pools_of(selection)?.into_iter().map(drain).collect()
            }
            Editing::Remove { selection, .. } => {
                // It may be gone already, or be finishing in a pool that has left the config.
                let pools = match &selection.pool {
                    Some(pool) if self.pools.is_retired(pool) => Vec::new(),
                    _ => self.pools_of(selection).unwrap_or_default(),
                };
                in_each(pools, &Change::Remove(selection.address.clone()))
            }
            Editing::SetBackends { pool, backends } => {
                vec![(pool.clone(), Change::SetBackends(backends.clone()))]
            }
        })
    }

    fn drain_deadline(&self, pool: &str, address: &BackendAddress) -> SystemTime {
        let settings = self.desired.config().pools.get(pool);
        let timeout = settings.map(|pool| pool.drain_timeout).unwrap_or_default();
        let earlier = self.desired.members(pool).iter().filter(|member| {
            address.means(&member.endpoint.into()) || member.name.as_ref() == Some(address)
        });
        let deadlines = earlier.map(|member| member.drain_deadline);
        deadlines.min().flatten().unwrap_or(SystemTime::now() + timeout)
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

    fn edit(&mut self, editing: &Editing) -> Outcome {
        let (edits, mut lines) = self.edit_desired(editing)?;
        if !edits.is_empty()
            && let Err(refusal) = self.save(self.desired.state().clone())
        {
            self.undo(edits);
            return Err(refusal);
        }
        lines.extend(self.forward_edits(edits, editing.cut())?);
        Ok(lines)
    }

    /// Changes `desired` alone, all or nothing. Returns what to undo, and what to report.
    pub(super) fn edit_desired(
        &mut self,
        editing: &Editing,
    ) -> Result<(Vec<Edit>, Vec<String>), Refusal> {
        let (mut edits, mut lines) = (Vec::new(), Vec::new());
        for (pool, change) in self.spell_out(editing)? {
            let line = format!("pool {pool}: {}", describe(&change));
            match self.desired.change(&pool, change) {
                Ok(edit) if edit.changed => {
                    edits.push(edit);
                    lines.push(line);
                }
                Ok(_) => {}
                Err(refusal) => {
                    self.undo(edits);
                    return Err(refusal.into());
                }
            }
        }
        Ok((edits, lines))
    }

    /// Carries edits through to forwarding, or undoes them. Reports the flows that it cut.
    pub(super) fn forward_edits<'a>(
        &mut self,
        edits: Vec<Edit>,
        cuts: impl IntoIterator<Item = &'a Selection>,
    ) -> Outcome {
        let mut checkpoint = Checkpoint::default();
        for Edit { pool, .. } in &edits {
            self.pools.record(pool, &mut checkpoint);
            self.pools.follow_members(pool, &mut self.desired, Instant::now());
        }
        let lines = cuts.into_iter().flat_map(|cut| self.pools.cut(cut, &mut checkpoint)).collect();
        if edits.iter().any(|edit| self.waits_only_for_roads(&edit.pool)) {
            self.tier.catch_up(&mut self.pools, ROAD_PATIENCE);
        }
        if let Err(error) = self.settle() {
            self.undo(edits);
            return Err(self.roll_back(checkpoint, error));
        }
        Ok(lines)
    }

    /// Says what a new config would change, or why it cannot work here.
    pub(super) fn review(&self, Rebased { desired, lapsed }: &Rebased) -> Outcome {
        self.tier.admit(desired.config()).map_err(not_now)?;
        let difference = config::diff(self.desired.config(), desired.config()).to_string();
        let lapsed = lapsed.iter().map(|lapse| format!("- {lapse}"));
        Ok(difference.lines().map(String::from).chain(lapsed).collect())
    }

    fn replace(&mut self, rebased: Rebased) -> Outcome {
        let lines = self.review(&rebased)?;
        self.admit_metrics(rebased.desired.config()).map_err(not_now)?;
        let tcp = self.tcp.prepare(rebased.desired.config().node.api.as_ref()).map_err(not_now)?;
        self.save(rebased.desired.state().clone())?;
        self.forward_config(rebased.desired)?;
        self.tcp.commit(tcp);
        self.reload_failed = false;
        Ok(lines)
    }

    /// Carries a new config through to forwarding, or goes back to the old one.
    pub(super) fn forward_config(&mut self, desired: Desired) -> Result<(), Refusal> {
        let affected = desired.pools_that_differ(&self.desired);
        let mut checkpoint = Checkpoint::default();
        affected.iter().for_each(|pool| self.pools.record(pool, &mut checkpoint));
        let previous = std::mem::replace(&mut self.desired, desired);
        self.announced_open = None;
        self.tier.configure(self.desired.config());
        self.tier.catch_up(&mut self.pools, PATIENCE);
        self.pools.follow_config(&affected, &mut self.desired, &self.tier, Instant::now());
        self.tier.catch_up(&mut self.pools, ROAD_PATIENCE);
        if let Err(error) = self.settle() {
            self.desired = previous;
            return Err(self.roll_back(checkpoint, error));
        }
        Ok(())
    }

    /// A busy disk holds up the next request, but not the news of a failed check.
    pub(super) fn save(&mut self, state: State) -> Result<(), Refusal> {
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

    pub(super) fn undo(&mut self, edits: Vec<Edit>) {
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

fn not_now(error: anyhow::Error) -> Refusal {
    Refusal::NotNow(format!("{error:#}"))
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
