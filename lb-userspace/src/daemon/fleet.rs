//! The daemon's part in a fleet: it follows what etcd holds, and works out what a change makes of
//! that. Nothing here waits for etcd.

use std::time::SystemTime;

use tracing::{error, info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::{Caller, Daemon, Handle, Order, Outcome, Refusal, Selection, Tier};
use crate::{
    api::proto::{FleetStatus, Status},
    config::{Etcd, Overrides},
    fleet::{Cut, Digests, Found, Head, Link, Member, Shared, Unreadable},
};

/// The other members are told this much of a fault.
const LONGEST_FAULT: usize = 300;

#[derive(Default)]
pub(super) struct Seat {
    pub link: Option<Link>,
    /// Why what etcd holds is not in force here.
    behind: Option<String>,
    /// Why the stored copy is not of what is in force.
    unsaved: Option<String>,
    config_digest: Option<String>,
}

/// What to write to etcd, if anything, and what to tell the caller once it is written.
type Proposal = (Option<Shared>, Vec<String>);

/// What the link asks.
impl<T: Tier> Daemon<T> {
    pub(crate) fn etcd(&self) -> Option<&Etcd> {
        self.desired.config().fleet.etcd.as_ref()
    }

    /// Follows `found`, or else returns this member's copy to be put in its place.
    pub(crate) fn meet(&mut self, found: &Found) -> Option<Shared> {
        let stamp = self.desired.stamp();
        let outcome = match found {
            Found::Unreadable(error) => Err(error.to_string()),
            Found::Shared(shared) if shared.head.stamp >= stamp => {
                let outcome = self.follow(shared).map_err(|refusal| refusal.to_string());
                let caller = Caller::Fleet(shared.head.by.clone());
                outcome.map(|(changes, cuts)| drop(self.record(&caller, [changes, cuts].concat())))
            }
            _ => {
                let head =
                    Head { stamp, overrides: self.desired.overrides().clone(), ..Head::default() };
                return Some(Shared { config: self.desired.shared_config().into(), head });
            }
        };
        self.note_behind(outcome.err());
        None
    }

    /// Changes nothing. `found` has been met.
    pub(crate) fn propose(&mut self, order: Order, found: &Found) -> Result<Proposal, Refusal> {
        let old = found.shared();
        let after = old.map_or(self.desired.stamp(), |old| old.head.stamp);
        let cuts = old.map_or(&[][..], |old| &old.head.cuts);
        let head =
            |overrides: &Overrides| Head::next(after, SystemTime::now(), overrides.clone(), cuts);
        let is_repair = matches!(
            (&order, found),
            (Order::Apply { .. }, Found::Shared(_))
                | (Order::Apply { prune: true, .. }, Found::Unreadable(Unreadable::Damaged { .. }))
        );
        if let Some(behind) = self.seat.behind.as_ref().filter(|_| !is_repair) {
            return Err(Refusal::NotNow(format!("nothing changed, as {behind}")));
        }
        match order {
            Order::Edit(editing) => {
                let (edits, changes) = self.edit_desired(&editing)?;
                let mut head = head(self.desired.overrides());
                self.undo(edits);
                let (stamp, cut) = (head.stamp, editing.cut().cloned());
                let is_change = cut.is_some() || !changes.is_empty();
                head.cuts.extend(cut.map(|Selection { pool, address }| Cut {
                    stamp,
                    pool,
                    address,
                }));
                let config = self.desired.shared_config().into();
                Ok((is_change.then_some(Shared { config, head }), changes))
            }
            Order::Apply { source, prune, dry_run } => {
                let overrides = old.filter(|_| !prune).map(|old| old.head.overrides.clone());
                let shared = self.desired.share(&source, overrides.unwrap_or_default());
                let (rebased, has_other_node) =
                    shared.map_err(|it| Refusal::Invalid(it.to_string()))?;
                let mut changes = self.review(&rebased)?;
                if self.seat.behind.is_some() {
                    changes.push("~ what etcd holds, which was not in force here".into());
                }
                if has_other_node {
                    changes.push("left out: [node] and fleet.etcd, which each machine takes from its own file".into());
                }
                let (config, overrides) =
                    (rebased.desired.shared_config(), rebased.desired.overrides());
                let is_change =
                    old.is_none_or(|old| old.config != config || old.head.overrides != *overrides);
                let shared = Shared { config: config.into(), head: head(overrides) };
                Ok(((is_change && !dry_run).then_some(shared), changes))
            }
        }
    }

    /// Puts a proposal in force, now that etcd has it.
    pub(crate) fn confirm(
        &mut self,
        shared: &Shared,
        changes: Vec<String>,
        caller: &Caller,
    ) -> Outcome {
        let outcome = self.follow(shared);
        self.note_behind(outcome.as_ref().err().map(ToString::to_string));
        let (_, cuts) = outcome.map_err(|refusal| {
            let context = "the change is in etcd and reaches the others, but is not in force here";
            Refusal::Failed(anyhow::Error::from(refusal).context(context))
        })?;
        Ok(self.record(caller, [changes, cuts].concat()))
    }

    /// Whether meeting etcd's value again could clear a fault.
    pub(crate) fn owes_fleet(&self) -> bool {
        self.seat.behind.is_some() || self.seat.unsaved.is_some()
    }

    /// The link knows the name.
    pub(crate) fn as_member(&mut self) -> Member {
        let config =
            self.seat.config_digest.get_or_insert_with(|| Digests::of_config(&self.desired));
        let fault = self.seat.behind.as_ref().and_then(|fault| fault.lines().next());
        Member {
            name: String::new(),
            release: env!("CARGO_PKG_VERSION").into(),
            fault: fault.map(|fault| fault.chars().take(LONGEST_FAULT).collect()),
            digests: Digests::new(config.clone(), self.pools.iter().map(|(_, pool)| pool)),
        }
    }
}

impl<T: Tier> Daemon<T> {
    /// Starts, replaces or ends the link, as the file now says.
    pub(super) fn keep_link(&mut self, handle: &Handle<T>) {
        if self.etcd() != self.seat.link.as_ref().map(|link| &link.settings) {
            let instance = xxh3_64(self.store.dir().as_os_str().as_encoded_bytes());
            let start =
                |settings| Link::start(settings, format!("{instance:016x}"), handle.clone());
            self.seat = Seat { link: self.etcd().cloned().map(start), ..Seat::default() };
        }
        self.seat.config_digest = None;
        if self.etcd().is_some() && self.desired.file_differs() {
            warn!(
                "the fleet's config stays in force, and only [node] and fleet.etcd come from the \
                 file. To give the fleet the rest of it, run `lodestone apply`"
            );
        }
    }

    pub(super) fn describe_fleet(&self, status: &mut Status) {
        let Some((fleet, outage)) = self.seat.link.as_ref().map(Link::status) else { return };
        status.fleet = Some(FleetStatus { file_differs: self.desired.file_differs(), ..fleet });
        let outage = outage.map(|it| format!("{it}: forwarding goes on, and changes are refused"));
        let faults = [outage, self.seat.behind.clone(), self.seat.unsaved.clone()];
        status.warnings.extend(faults.into_iter().flatten());
    }

    /// All or nothing. Returns what changed, and which flows were cut.
    fn follow(
        &mut self,
        Shared { config, head }: &Shared,
    ) -> Result<(Vec<String>, Vec<String>), Refusal> {
        let cuts = head.cuts.iter().filter(|cut| cut.stamp > self.desired.stamp());
        let cuts: Vec<_> = cuts
            .map(|cut| Selection { pool: cut.pool.clone(), address: cut.address.clone() })
            .collect();
        let mut changes = self.desired.overrides().changes_in(&head.overrides);
        let is_new_config = config != self.desired.shared_config();
        let is_news = is_new_config
            || head.stamp != self.desired.stamp()
            || head.overrides != *self.desired.overrides();

        let mut edits = Vec::new();
        if is_new_config {
            let rebased = self.desired.follow(config, head.overrides.clone());
            let mut rebased = rebased.map_err(|error| Refusal::Invalid(error.to_string()))?;
            rebased.lapsed.clear();
            changes.splice(..0, self.review(&rebased)?);
            self.forward_config(rebased.desired)?;
        } else if is_news {
            let followed = self.desired.follow_overrides(&head.overrides);
            edits = followed.map_err(|problem| Refusal::Invalid(problem.to_string()))?;
        }
        let mut cut = Vec::new();
        if is_news {
            self.seat.config_digest = None;
            cut = self.forward_edits(edits, &cuts)?;
            self.desired.set_stamp(head.stamp);
        }
        if is_news || self.seat.unsaved.is_some() {
            self.store_copy();
        }
        Ok((changes, cut))
    }

    /// etcd has the change, so a full disk here is no reason to stay behind.
    fn store_copy(&mut self) {
        let failure = self.save(self.desired.state().clone()).err();
        let fault = failure.map(|it| format!("a start without etcd would use an older copy: {it}"));
        if let Some(fault) = fault.as_ref().filter(|_| self.seat.unsaved.is_none()) {
            warn!("{fault}");
        }
        self.seat.unsaved = fault;
    }

    fn note_behind(&mut self, cause: Option<String>) {
        let behind = cause.map(|cause| format!("what etcd holds is not in force here: {cause}"));
        match &behind {
            _ if behind == self.seat.behind => {}
            Some(reason) => error!(reason, "cannot follow etcd, and nothing changed"),
            None => info!(kind = "config", "in step with etcd again"),
        }
        self.seat.behind = behind;
    }
}
