//! Holds fragments that overtook their first.
//!
//! XDP forwards the first without telling us, so each is tried again after ever longer waits.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;

const FIRST_WAIT: Duration = Duration::from_millis(1);
/// With the waits that went before, a fragment is held for twice this.
const LAST_WAIT: Duration = Duration::from_millis(512);
const MAX_FRAGMENTS: usize = 4096;
const MAX_BYTES: usize = 4 << 20;

pub struct Fragment {
    pub frame: Bytes,
    pub ingress: u32,
    wait: Duration,
}

#[derive(Default)]
pub struct EarlyFragments {
    /// By when they are due, then by arrival.
    held: BTreeMap<(Instant, u64), Fragment>,
    bytes: usize,
    arrivals: u64,
}

impl EarlyFragments {
    /// Returns how many others had to go. Those that have waited in vain the longest go first, so a
    /// flood of orphans does not crowd out a fragment whose first is close behind.
    pub fn hold(&mut self, frame: Bytes, ingress: u32, now: Instant) -> u64 {
        let mut evicted = 0;
        while (self.held.len() >= MAX_FRAGMENTS || self.bytes + frame.len() > MAX_BYTES)
            && let Some((_, oldest)) = self.held.pop_last()
        {
            self.bytes -= oldest.frame.len();
            evicted += 1;
        }
        self.insert(Fragment { frame, ingress, wait: FIRST_WAIT }, now);
        evicted
    }

    /// Takes back one that is still early. Returns false if it has waited long enough.
    pub fn hold_again(&mut self, fragment: Fragment, now: Instant) -> bool {
        let may_wait = fragment.wait < LAST_WAIT;
        if may_wait {
            self.insert(Fragment { wait: fragment.wait * 2, ..fragment }, now);
        }
        may_wait
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.held.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Fragment> {
        let fragment = self.held.first_entry().filter(|first| first.key().0 <= now)?.remove();
        self.bytes -= fragment.frame.len();
        Some(fragment)
    }

    fn insert(&mut self, fragment: Fragment, now: Instant) {
        self.bytes += fragment.frame.len();
        self.arrivals += 1;
        self.held.insert((now + fragment.wait, self.arrivals), fragment);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn an_orphan_is_tried_ten_times_and_given_up_after_a_second() {
        let (mut early, start) = (EarlyFragments::default(), Instant::now());
        early.hold(Bytes::from_static(b"orphan"), 2, start);
        assert!(early.take_due(start).is_none());
        let mut tries = Vec::new();
        while let Some(due) = early.next_due() {
            let fragment = early.take_due(due).unwrap();
            tries.push((due - start).as_millis());
            early.hold_again(fragment, due);
        }
        assert_eq!(tries, [1, 3, 7, 15, 31, 63, 127, 255, 511, 1023]);
        assert_eq!(early.bytes, 0);
    }

    #[test]
    fn a_flood_stays_within_bounds_and_evicts_those_that_waited_longest() {
        for (size, capacity) in [(64, MAX_FRAGMENTS), (8192, MAX_BYTES / 8192)] {
            let (mut early, start) = (EarlyFragments::default(), Instant::now());
            let frame = Bytes::from(vec![0; size]);
            (0..capacity).for_each(|_| assert_eq!(early.hold(frame.clone(), 1, start), 0));
            let now = start + FIRST_WAIT;
            while let Some(orphan) = early.take_due(now) {
                early.hold_again(orphan, now);
            }
            (0..capacity).for_each(|_| assert_eq!(early.hold(frame.clone(), 2, now), 1));
            assert_eq!(early.bytes, capacity * size);
            assert!(early.held.values().all(|fragment| fragment.ingress == 2));
        }
    }

    proptest! {
        #![proptest_config(crate::fuzz::seeded(100))]

        #[test]
        fn fuzz_each_fragment_is_held_or_counted(steps in vec((0..1_usize << 18, 0..300_u64), 1..100)) {
            static ZEROS: [u8; 1 << 18] = [0; _];
            let (mut early, mut now, mut lost) = (EarlyFragments::default(), Instant::now(), 0);
            for (arrived, (size, pause)) in (1..).zip(steps) {
                lost += early.hold(Bytes::from_static(&ZEROS[..size]), 1, now);
                now += Duration::from_millis(pause * pause / 1000);
                while let Some(fragment) = early.take_due(now) {
                    lost += u64::from(!early.hold_again(fragment, now));
                }
                let bytes: usize = early.held.values().map(|it| it.frame.len()).sum();
                prop_assert!(bytes == early.bytes && bytes <= MAX_BYTES);
                prop_assert_eq!(early.held.len() as u64 + lost, arrived);
            }
        }
    }
}
