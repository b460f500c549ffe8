//! Writes the backends to try for a packet that its first backend handed back.

use std::time::{Duration, Instant};

use anyhow::Result;
use lb_common::{hash, maps};

use super::arena::Arena;
use crate::plan::{Holdings, PoolPlan};

/// A former owner may hold connections that it has not reported yet.
const FORMER_OWNERS_KEPT: Duration = Duration::from_secs(4);
/// For when no new report has come with the expiry. The last one written may be seconds old.
const KEPT_WITHOUT_NEWS: Duration = Duration::from_secs(10);
const MERGED_WITHIN: Duration = Duration::from_secs(2);
/// For all pools together; it fits the arena's spare room. When hundreds of pools change at once,
/// the rest do without, and a search finds their newest connections among all that report.
pub const MOST_FORMER_OWNERS: usize = 1 << 20;
const SLOTS: usize = 1 << 16;

/// A hand-off slot, and a backend's number.
type Pair = [u16; 2];

#[derive(Default)]
pub struct Candidates {
    /// When slots changed hands, each with the backend that lost it.
    former_owners: Vec<(Instant, Vec<Pair>)>,
    /// What the lists were made from, by backend number.
    written: Option<Vec<(u16, Holdings)>>,
}

impl Candidates {
    pub fn note_former_owners(&mut self, changes: &[(u32, u16)], table_size: u32) {
        let first_hash = |slot: u32| hash::first_hash(slot, table_size);
        let overlapped = |&(slot, owner): &(u32, u16)| {
            let slots = (first_hash(slot) >> 16) as u16..=((first_hash(slot + 1) - 1) >> 16) as u16;
            slots.map(move |slot| [slot, owner])
        };
        let mut lost: Vec<_> =
            changes.iter().filter(|(_, owner)| *owner != 0).flat_map(overlapped).collect();
        if !lost.is_empty() {
            let now = Instant::now();
            // Merging drops repeats, so a burst of changes costs no more than its distinct pairs.
            let (began, earlier) = self
                .former_owners
                .pop_if(|it| now - it.0 < MERGED_WITHIN)
                .unwrap_or((now, Vec::new()));
            lost.extend(earlier);
            let mut merged = grouped_by_slot(lost);
            merged.shrink_to_fit();
            self.former_owners.push((began, merged));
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
        if !self.drop_expired(FORMER_OWNERS_KEPT) && self.written.as_ref() == Some(&holdings) {
            return Ok(());
        }
        self.written = None;
        let such =
            |is_such: fn(&Holdings) -> bool| holdings.iter().filter(move |it| is_such(&it.1));
        arena.replace(&lists.holders, &self.holders(&holdings))?;
        let reporters = such(|it| matches!(it, Holdings::Reported(_)));
        arena.replace(&lists.reporters, &reporters.map(|it| it.0).collect::<Vec<_>>())?;
        // A backend without an agent ends the search with a reset, so the likeliest come last.
        let unreported = such(|it| *it == Holdings::Anywhere)
            .chain(such(|it| *it == Holdings::Unheard))
            .chain(such(|it| *it == Holdings::Unreported));
        arena.replace(&lists.unreported, &unreported.map(|it| it.0).collect::<Vec<_>>())?;
        let silent = such(|it| matches!(it, Holdings::Silent(_)));
        arena.replace(&lists.silent, grouped_by_slot(pairs(silent).collect()).as_flattened())?;
        self.written = Some(holdings);
        Ok(())
    }

    /// For a pool that does not change again.
    pub fn expire(&mut self, lists: &maps::Pool, arena: &mut Arena) -> Result<()> {
        if self.drop_expired(KEPT_WITHOUT_NEWS)
            && let Some(holdings) = &self.written
        {
            arena.replace(&lists.holders, &self.holders(holdings))?;
        }
        Ok(())
    }

    pub fn former_owners(&self) -> usize {
        self.former_owners.iter().map(|(_, lost)| lost.len()).sum()
    }

    pub fn has_holders(&self) -> bool {
        let holds = |it: &Holdings| *it == Holdings::Anywhere || !it.slots().is_empty();
        self.written.iter().flatten().any(|(_, holdings)| holds(holdings))
    }

    fn drop_expired(&mut self, kept: Duration) -> bool {
        let is_expired = |(at, _): &(Instant, _)| at.elapsed() > kept + MERGED_WITHIN;
        self.former_owners.drain(..self.former_owners.partition_point(is_expired)).count() > 0
    }

    /// Those that report each slot, and then its former owners, the latest first.
    fn holders(&self, holdings: &[(u16, Holdings)]) -> Vec<u16> {
        // A search ends at a backend that does not answer.
        let mut answers = vec![false; maps::BACKEND_CAPACITY];
        for (number, holdings) in holdings {
            answers[usize::from(*number)] =
                !matches!(holdings, Holdings::Silent(_) | Holdings::Nothing);
        }
        let reporters = holdings.iter().filter(|it| matches!(it.1, Holdings::Reported(_)));
        let mut holders: Vec<_> = pairs(reporters).collect();
        for (_, lost) in self.former_owners.iter().rev() {
            holders.extend(lost.iter().filter(|[_, owner]| answers[usize::from(*owner)]));
        }
        grouped_by_slot(holders).into_flattened()
    }
}

pub fn cells_needed(plan: &PoolPlan) -> usize {
    // Twice over, since a new list is written while the old one stands.
    plan.backends.iter().map(|backend| 2 + 4 * backend.holdings.slots().len()).sum()
}

fn pairs<'a>(backends: impl Iterator<Item = &'a (u16, Holdings)>) -> impl Iterator<Item = Pair> {
    backends.flat_map(|(number, holdings)| holdings.slots().iter().map(|&slot| [slot, *number]))
}

/// A stable sort that keeps each pair once.
fn grouped_by_slot(mut pairs: Vec<Pair>) -> Vec<Pair> {
    match pairs.len() {
        0 => return pairs,
        // They come in sorted runs, which this merges.
        1..SLOTS => pairs.sort_by_key(|[slot, _]| *slot),
        SLOTS.. => pairs = sorted_by_counting(&pairs),
    }
    let mut last_slot = vec![None; maps::BACKEND_CAPACITY];
    pairs.retain(|&[slot, backend]| last_slot[usize::from(backend)].replace(slot) != Some(slot));
    pairs
}

/// A million pairs may come every two seconds.
fn sorted_by_counting(pairs: &[Pair]) -> Vec<Pair> {
    let mut next = vec![0_u32; SLOTS + 1];
    pairs.iter().for_each(|&[slot, _]| next[usize::from(slot) + 1] += 1);
    (1..next.len()).for_each(|slot| next[slot] += next[slot - 1]);
    let mut sorted = vec![[0; 2]; pairs.len()];
    for &pair @ [slot, _] in pairs {
        sorted[next[usize::from(slot)] as usize] = pair;
        next[usize::from(slot)] += 1;
    }
    sorted
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn few_pairs_and_many_keep_their_order_within_a_slot() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in [0, 1, 5000, SLOTS + 1] {
            let pairs: Vec<_> =
                (0..count).map(|_| [!random.u16(..999), random.u16(1..9)]).collect();
            let (mut expected, mut seen) = (pairs.clone(), HashSet::new());
            expected.retain(|&pair| seen.insert(pair));
            expected.sort_by_key(|[slot, _]| *slot);
            assert_eq!(grouped_by_slot(pairs), expected);
        }
    }
}
