//! Writes the backends to try for a packet that its first backend handed back.

use std::time::{Duration, Instant};

use anyhow::Result;
use lb_common::{hash, maps};

use super::arena::Arena;
use crate::plan::{Holdings, PoolPlan};

/// A former owner may hold connections that it has not reported yet.
const FORMER_OWNERS_KEPT: Duration = Duration::from_secs(4);
const MERGED_WITHIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Candidates {
    /// When slots changed hands: hand-off slots, each with the backend that lost it.
    former_owners: Vec<(Instant, Vec<(u16, u16)>)>,
    /// What the lists were made from, by backend number.
    written: Option<Vec<(u16, Holdings)>>,
}

impl Candidates {
    pub fn note_former_owners(&mut self, changes: &[(u32, u16)], table_size: u32) {
        let first_hash = |slot: u32| hash::first_hash(slot, table_size);
        let overlapped = |&(slot, owner): &(u32, u16)| {
            let slots = (first_hash(slot) >> 16) as u16..=((first_hash(slot + 1) - 1) >> 16) as u16;
            slots.map(move |slot| (slot, owner))
        };
        let lost: Vec<_> =
            changes.iter().filter(|(_, owner)| *owner != 0).flat_map(overlapped).collect();
        if !lost.is_empty() {
            let now = Instant::now();
            // Merging drops repeats, so a burst of changes costs no more than its distinct pairs.
            let (began, earlier) = self
                .former_owners
                .pop_if(|it| now - it.0 < MERGED_WITHIN)
                .unwrap_or((now, Vec::new()));
            let merged = grouped_by_slot(lost.into_iter().chain(earlier));
            let merged = merged.chunks_exact(2).map(|pair| (pair[0], pair[1]));
            self.former_owners.push((began, merged.collect()));
            self.written = None;
        }
    }

    pub fn write(
        &mut self,
        plan: &PoolPlan,
        numbers: &[u16],
        lists: &maps::Pool,
        arena: &mut Arena,
    ) -> Result<()> {
        let holdings = plan.backends.iter().map(|backend| backend.holdings.clone());
        let holdings: Vec<_> = numbers.iter().copied().zip(holdings).collect();
        let expired = self
            .former_owners
            .partition_point(|(at, _)| at.elapsed() > FORMER_OWNERS_KEPT + MERGED_WITHIN);
        if self.former_owners.drain(..expired).count() == 0
            && self.written.as_ref() == Some(&holdings)
        {
            return Ok(());
        }
        self.written = None;
        let such =
            |is_such: fn(&Holdings) -> bool| holdings.iter().filter(move |it| is_such(&it.1));
        let reporters = such(|it| matches!(it, Holdings::Reported(_)));
        let holders = pairs(reporters.clone()).chain(self.former_owners(&holdings));
        arena.replace(&lists.holders, &grouped_by_slot(holders))?;
        arena.replace(&lists.reporters, &reporters.map(|it| it.0).collect::<Vec<_>>())?;
        // A backend without an agent ends the search with a reset, so the likeliest come last.
        let unreported = such(|it| *it == Holdings::Anywhere)
            .chain(such(|it| *it == Holdings::Unheard))
            .chain(such(|it| *it == Holdings::Unreported));
        arena.replace(&lists.unreported, &unreported.map(|it| it.0).collect::<Vec<_>>())?;
        let silent = such(|it| matches!(it, Holdings::Silent(_)));
        arena.replace(&lists.silent, &grouped_by_slot(pairs(silent)))?;
        self.written = Some(holdings);
        Ok(())
    }

    pub fn has_holders(&self) -> bool {
        let holds = |it: &Holdings| *it == Holdings::Anywhere || !it.slots().is_empty();
        self.written.iter().flatten().any(|(_, holdings)| holds(holdings))
    }

    /// Latest first, and only those that answer, because a search ends at one that does not.
    fn former_owners(&self, holdings: &[(u16, Holdings)]) -> impl Iterator<Item = (u16, u16)> {
        let mut answering: Vec<u16> = (holdings.iter())
            .filter(|(_, holdings)| !matches!(holdings, Holdings::Silent(_) | Holdings::Nothing))
            .map(|&(number, _)| number)
            .collect();
        answering.sort_unstable();
        let former = self.former_owners.iter().rev().flat_map(|(_, lost)| lost).copied();
        former.filter(move |(_, owner)| answering.binary_search(owner).is_ok())
    }
}

pub fn cells_needed(plan: &PoolPlan) -> usize {
    // Twice over, since a new list is written while the old one stands.
    plan.backends.iter().map(|backend| 2 + 4 * backend.holdings.slots().len()).sum()
}

fn pairs<'a>(
    backends: impl Iterator<Item = &'a (u16, Holdings)>,
) -> impl Iterator<Item = (u16, u16)> {
    backends.flat_map(|(number, holdings)| holdings.slots().iter().map(|&slot| (slot, *number)))
}

/// A stable counting sort that keeps each pair once: a million pairs come every two seconds.
fn grouped_by_slot(pairs: impl Iterator<Item = (u16, u16)>) -> Vec<u16> {
    let pairs: Vec<_> = pairs.collect();
    if pairs.is_empty() {
        return Vec::new();
    }
    let mut next = vec![0_u32; (1 << 16) + 1];
    pairs.iter().for_each(|&(slot, _)| next[usize::from(slot) + 1] += 1);
    (1..next.len()).for_each(|slot| next[slot] += next[slot - 1]);
    let mut sorted = vec![[0; 2]; pairs.len()];
    for (slot, backend) in pairs {
        sorted[next[usize::from(slot)] as usize] = [slot, backend];
        next[usize::from(slot)] += 1;
    }
    let mut last_slot = vec![None; maps::BACKEND_CAPACITY];
    sorted.retain(|&[slot, backend]| last_slot[usize::from(backend)].replace(slot) != Some(slot));
    sorted.into_flattened()
}
