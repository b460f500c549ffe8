//! Writes the backends to try for a packet that its first backend handed back.

use std::time::{Duration, Instant};

use anyhow::Result;
use lb_common::maps;

use super::arena::Arena;
use crate::plan::{Holdings, PoolPlan};

/// A former owner may hold connections that it has not reported yet.
const FORMER_OWNERS_KEPT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Candidates {
    /// When slots changed hands: hand-off slots, each with the backend that lost it.
    former_owners: Vec<(Instant, Vec<(u16, u16)>)>,
    /// What the lists were made from, by backend number.
    written: Option<Vec<(u16, Holdings)>>,
}

impl Candidates {
    pub fn note_former_owners(&mut self, changes: &[(u32, u16)], table_size: u32) {
        let first_hash = |slot: u32| (u64::from(slot) << 32).div_ceil(table_size.into());
        let overlapped = |&(slot, owner): &(u32, u16)| {
            let slots = (first_hash(slot) >> 16) as u16..=((first_hash(slot + 1) - 1) >> 16) as u16;
            slots.map(move |slot| (slot, owner))
        };
        let lost: Vec<_> =
            changes.iter().filter(|(_, owner)| *owner != 0).flat_map(overlapped).collect();
        if !lost.is_empty() {
            self.former_owners.push((Instant::now(), lost));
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
        let expired =
            self.former_owners.partition_point(|(at, _)| at.elapsed() > FORMER_OWNERS_KEPT);
        if self.former_owners.drain(..expired).count() == 0
            && self.written.as_ref() == Some(&holdings)
        {
            return Ok(());
        }
        self.written = None;
        arena.replace(&lists.holders, &self.holders(&holdings))?;
        let unreported = holdings.iter().filter(|(_, holdings)| *holdings == Holdings::Unreported);
        arena.replace(
            &lists.unreported,
            &unreported.map(|&(number, _)| number).collect::<Vec<_>>(),
        )?;
        self.written = Some(holdings);
        Ok(())
    }

    pub fn has_holders(&self) -> bool {
        self.written.iter().flatten().any(|(_, holdings)| !holdings.slots().is_empty())
    }

    /// Pairs of slot and backend. Within a slot: holders, former owners, then silent
    /// holders, because a search ends at a backend that does not answer.
    fn holders(&self, holdings: &[(u16, Holdings)]) -> Vec<u16> {
        let is_silent = |holdings: &Holdings| matches!(holdings, Holdings::Silent(_));
        let held = |silent: bool| {
            let backends =
                holdings.iter().filter(move |(_, holdings)| is_silent(holdings) == silent);
            backends
                .flat_map(|(number, holdings)| holdings.slots().iter().map(|&slot| (slot, *number)))
        };
        let mut answering: Vec<u16> = (holdings.iter())
            .filter(|(_, holdings)| !is_silent(holdings) && *holdings != Holdings::Nothing)
            .map(|&(number, _)| number)
            .collect();
        answering.sort_unstable();
        let former = self.former_owners.iter().rev().flat_map(|(_, lost)| lost).copied();
        let former = former.filter(|(_, owner)| answering.binary_search(owner).is_ok());
        grouped_by_slot(&held(false).chain(former).chain(held(true)).collect::<Vec<_>>())
    }
}

pub fn cells_needed(plan: &PoolPlan) -> usize {
    // Twice over, since a new list is written while the old one stands.
    plan.backends.iter().map(|backend| 1 + 4 * backend.holdings.slots().len()).sum()
}

/// A stable counting sort that keeps each pair once: a million pairs come every two seconds.
fn grouped_by_slot(pairs: &[(u16, u16)]) -> Vec<u16> {
    if pairs.is_empty() {
        return Vec::new();
    }
    let mut next = vec![0_u32; (1 << 16) + 1];
    pairs.iter().for_each(|&(slot, _)| next[usize::from(slot) + 1] += 1);
    (1..next.len()).for_each(|slot| next[slot] += next[slot - 1]);
    let mut sorted = vec![[0; 2]; pairs.len()];
    for &(slot, backend) in pairs {
        sorted[next[usize::from(slot)] as usize] = [slot, backend];
        next[usize::from(slot)] += 1;
    }
    let mut last_slot = vec![None; maps::BACKEND_CAPACITY];
    sorted.retain(|&[slot, backend]| last_slot[usize::from(backend)].replace(slot) != Some(slot));
    sorted.into_flattened()
}
