//! The slot cache: the settled slots that flows are using, in an eighth of the space.
//!
//! Hundreds of tables outgrow the processor's caches, yet few slots of each cache line have
//! a flow. Each chunk of the arena has one word here, which holds up to three of its slots.

use bytemuck::{Pod, Zeroable};

use crate::maps::{CELLS_PER_CHUNK, UNSETTLED};

/// Tables of fewer slots in all stay in the processor's caches, and are read directly.
pub const WORTHWHILE_SLOTS: u64 = 4 << 20;

/// From the top: how many slots it has taken (4 bits), then three times a cell's place in
/// its chunk (5) and its owner (15).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct CachedSlots(pub u64);

const LANE_BITS: u32 = 20;
const COUNT_SHIFT: u32 = 3 * LANE_BITS;

impl CachedSlots {
    /// The owner of the arena's cell `position`, or zero. Without branches, since no
    /// processor could predict the lane.
    #[inline(always)]
    pub fn owner(self, position: u32) -> u16 {
        self.owner_in(0, position) | self.owner_in(1, position) | self.owner_in(2, position)
    }

    /// With this slot in place of the oldest.
    #[inline(always)]
    pub fn with(self, position: u32, owner: u16) -> Self {
        let lanes = (self.0 << LANE_BITS | tag(position) | u64::from(owner)) % (1 << COUNT_SHIFT);
        Self(((self.0 >> COUNT_SHIFT) + 1) << COUNT_SHIFT | lanes)
    }

    /// It takes no more until a sweep empties it, or busy slots would keep CPUs fighting over it.
    #[inline(always)]
    pub fn is_worn(self) -> bool {
        self.0 >> COUNT_SHIFT == u64::MAX >> COUNT_SHIFT
    }

    #[inline(always)]
    fn owner_in(self, lane: u32, position: u32) -> u16 {
        let rest = (self.0 >> (lane * LANE_BITS) ^ tag(position)) % (1 << LANE_BITS);
        // All ones if the tag has cancelled out, so that only an owner is left.
        let is_match = rest.wrapping_sub(UNSETTLED.into()) >> LANE_BITS;
        (rest & is_match) as u16
    }
}

#[inline(always)]
fn tag(position: u32) -> u64 {
    u64::from(position % CELLS_PER_CHUNK as u32) * u64::from(UNSETTLED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_knows_its_last_three_slots_and_no_others() {
        for first in 0..32 {
            let taken: [_; 15] =
                core::array::from_fn(|n| ((first + 7 * n as u32) % 32, 0x7fff - 2340 * n as u16));
            let mut word = CachedSlots::default();
            for (count, &(position, owner)) in taken.iter().enumerate() {
                assert!(!word.is_worn());
                word = word.with(position + 64, owner);
                let last_three = &taken[count.saturating_sub(2)..=count];
                for asked in 0..32 {
                    let due = last_three.iter().find(|it| it.0 == asked).map_or(0, |it| it.1);
                    assert_eq!(word.owner(asked + 64), due);
                }
            }
            assert!(word.is_worn());
        }
    }
}
