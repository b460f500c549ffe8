//! Paces the planning that agents' reports call for. Under load, every report differs from the last.
//!
//! A round takes all the pools that wait, a few at each step, so that no drain or failed check
//! waits long behind it. Then comes a pause, in which the reports of one pool add up.

use std::{
    collections::BTreeSet,
    iter, mem,
    time::{Duration, Instant},
};

const POOLS_PER_STEP: usize = 4;
/// A pause is this many times as long as the work of the round before it.
const PAUSE_FACTOR: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Rounds {
    /// For the next round.
    waiting: BTreeSet<String>,
    /// What is left of this one.
    round: BTreeSet<String>,
    /// For the next [`Rounds::take`].
    step: BTreeSet<String>,
    work: Duration,
    not_before: Instant,
}

impl Rounds {
    pub fn new(now: Instant) -> Self {
        let (waiting, round, step, work) = Default::default();
        Self { waiting, round, step, work, not_before: now }
    }

    pub fn add(&mut self, pools: BTreeSet<String>) {
        self.waiting.extend(pools.into_iter().filter(|pool| !self.round.contains(pool)));
    }

    /// These wait for no round.
    pub fn add_urgent(&mut self, pools: BTreeSet<String>) {
        self.step.extend(pools);
    }

    /// When [`Rounds::advance`] has a step to take.
    pub fn due(&self) -> Option<Instant> {
        (!self.round.is_empty() || !self.waiting.is_empty()).then_some(self.not_before)
    }

    pub fn advance(&mut self, now: Instant) {
        if now < self.not_before {
            return;
        }
        if self.round.is_empty() {
            self.round = mem::take(&mut self.waiting);
        }
        self.step.extend(iter::from_fn(|| self.round.pop_first()).take(POOLS_PER_STEP));
    }

    /// The pools to plan now.
    pub fn take(&mut self) -> BTreeSet<String> {
        mem::take(&mut self.step)
    }

    /// Notes the work on what was taken. Urgent work does not draw a pause out.
    pub fn note_work(&mut self, began: Instant, now: Instant) {
        if began < self.not_before {
            return;
        }
        self.work += now - began;
        if self.round.is_empty() {
            let work = mem::take(&mut self.work);
            let pause = (work * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.not_before = now + pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pools(names: &str) -> BTreeSet<String> {
        names.chars().map(String::from).collect()
    }

    #[test]
    fn a_round_goes_in_steps_and_its_work_sets_the_pause() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let mut rounds = Rounds::new(start);
        assert_eq!(rounds.due(), None);
        rounds.add(pools("abcdef"));
        assert_eq!(rounds.take(), pools(""));
        rounds.advance(start);
        assert_eq!(rounds.take(), pools("abcd"));
        rounds.note_work(start, start + ms(4));

        // One that has had its turn waits for the next round, so it cannot starve the others.
        rounds.add(pools("af"));
        rounds.advance(start + ms(4));
        assert_eq!(rounds.take(), pools("ef"));
        rounds.note_work(start + ms(4), start + ms(6));
        assert_eq!(rounds.due(), Some(start + ms(126)));

        rounds.add_urgent(pools("z"));
        rounds.advance(start + ms(125));
        assert_eq!(rounds.take(), pools("z"));
        rounds.note_work(start + ms(125), start + ms(126));
        rounds.advance(start + ms(126));
        assert_eq!((rounds.take(), rounds.due()), (pools("a"), None));
    }
}
