//! Maglev hashing (Eisenbud et al., NSDI 2016, section 3.4), with weights.

use lb_common::hash::slot;

use super::{Claim, NOBODY, step};

/// `size` must be prime, and `claims` not empty.
pub fn fill(size: u32, claims: &[Claim]) -> Vec<u16> {
    let mut preferences: Vec<_> = claims
        .iter()
        .map(|claim| Preference {
            member: claim.member,
            next: slot((claim.key >> 32) as u32, size),
            skip: 1 + slot(claim.key as u32, size - 1),
        })
        .collect();
    let weights: Vec<_> = claims.iter().map(|claim| claim.weight).collect();
    populate(size, &mut preferences, &turns(size, &weights))
}

/// A member's way through all the slots: `next`, `next + skip`, and so on.
struct Preference {
    member: u16,
    next: u32,
    skip: u32,
}

/// At each turn, one member takes the first free slot on its way.
fn populate(size: u32, preferences: &mut [Preference], turns: &[u16]) -> Vec<u16> {
    let mut table = vec![NOBODY; size as usize];
    // Half the size of the table, so that more of it stays in the cache.
    let mut vacant = vec![true; size as usize];
    // The last few slots would cost almost half of all steps, so they are found by arithmetic.
    let (early, late) = turns.split_at((size - size.isqrt()) as usize);
    for &turn in early {
        let preference = &mut preferences[usize::from(turn)];
        let position = preference.step_to_free(&vacant);
        vacant[position as usize] = false;
        table[position as usize] = preference.member;
    }
    let mut free: Vec<_> = (0..size).filter(|&slot| vacant[slot as usize]).collect();
    for &turn in late {
        let preference = &preferences[usize::from(turn)];
        let position = free.swap_remove(preference.nearest(&free, size));
        table[position as usize] = preference.member;
    }
    table
}

impl Preference {
    /// Looks at four slots at a time, because the cost is in mispredicted branches.
    fn step_to_free(&mut self, vacant: &[bool]) -> u32 {
        let size = vacant.len() as u32;
        let double = step(self.skip, self.skip, size);
        let quadruple = step(double, double, size);
        loop {
            let third = step(self.next, double, size);
            let way =
                [self.next, step(self.next, self.skip, size), third, step(third, self.skip, size)];
            let free = way
                .iter()
                .rfold(0_u32, |bits, &position| bits << 1 | u32::from(vacant[position as usize]));
            if free != 0 {
                let position = way[free.trailing_zeros() as usize];
                self.next = step(position, self.skip, size);
                return position;
            }
            self.next = step(self.next, quadruple, size);
        }
    }

    /// The index in `slots` of the one that the way reaches first.
    fn nearest(&self, slots: &[u32], size: u32) -> usize {
        let inverse = inverse(self.skip, size);
        let steps = |slot: u32| u64::from(slot + size - self.next) * inverse % u64::from(size);
        (0..slots.len()).min_by_key(|&index| steps(slots[index])).unwrap_or(0)
    }
}

/// 1 / `number` modulo a prime, which is `number` to the power of `prime - 2` (Fermat).
fn inverse(number: u32, prime: u32) -> u64 {
    (0..=prime.ilog2()).rfold(1, |power, bit| {
        let factor = if (prime - 2) >> bit & 1 == 1 { number } else { 1 };
        power * power * u64::from(factor) % u64::from(prime)
    })
}

/// Who goes at each of `size` turns, as positions in `weights`.
///
/// The heaviest goes in every round, and another has its k-th turn in round
/// `k * heaviest / weight`. Sorting the turns by round costs the same however uneven the weights.
fn turns(size: u32, weights: &[u32]) -> Vec<u16> {
    let heaviest = weights.iter().copied().max().map_or(1, u64::from);
    let total: u64 = weights.iter().copied().map(u64::from).sum();
    let rounds = (u64::from(size) * heaviest).div_ceil(total);
    let rounds_of = |weight: u32| {
        let weight = u64::from(weight);
        // In fixed point, as a division for each turn would take a quarter of the time.
        let period = (u128::from(heaviest) << 64).div_ceil(weight.into());
        let count = (rounds * weight).div_ceil(heaviest);
        (0..count).map(move |k| ((u128::from(k) * period) >> 64) as usize)
    };

    let mut starts = vec![0_u32; rounds as usize];
    weights.iter().flat_map(|&weight| rounds_of(weight)).for_each(|round| starts[round] += 1);
    let mut count = 0;
    for start in &mut starts {
        count += std::mem::replace(start, count);
    }
    let mut turns = vec![0; count as usize];
    for (position, &weight) in (0..).zip(weights) {
        for round in rounds_of(weight) {
            turns[starts[round] as usize] = position;
            starts[round] += 1;
        }
    }
    turns.truncate(size as usize);
    turns
}

#[cfg(test)]
mod tests {
    use super::*;

    fn preferences(ways: &[(u16, u32, u32)]) -> Vec<Preference> {
        ways.iter().map(|&(member, next, skip)| Preference { member, next, skip }).collect()
    }

    #[test]
    fn the_papers_example() {
        let mut all = preferences(&[(0, 3, 4), (1, 0, 2), (2, 3, 1)]);
        assert_eq!(populate(7, &mut all, &turns(7, &[1; 3])), [1, 0, 1, 0, 2, 2, 0]);
        let mut fewer = preferences(&[(0, 3, 4), (2, 3, 1)]);
        assert_eq!(populate(7, &mut fewer, &turns(7, &[1; 2])), [0, 0, 0, 0, 2, 2, 2]);
    }

    #[test]
    fn the_shortcuts_change_no_slot() {
        let mut rng = fastrand::Rng::with_seed(1);
        for size in [2, 3, 5, 13, 251, 1009].repeat(10) {
            let ways: Vec<_> = (0..rng.u16(1..20))
                .map(|member| (member, rng.u32(..size), rng.u32(1..size)))
                .collect();
            let weights: Vec<_> = ways.iter().map(|_| rng.u32(1..30)).collect();

            let heaviest = *weights.iter().max().unwrap();
            let mut order: Vec<_> = (0..ways.len())
                .flat_map(|member| (0..size).map(move |k| (member, k)))
                .map(|(member, k)| (k * heaviest / weights[member], member))
                .collect();
            order.sort_unstable();
            let mut plain = vec![NOBODY; size as usize];
            for &(_, member) in &order[..size as usize] {
                let (number, offset, skip) = ways[member];
                let mut way = (0..size).map(|steps| ((offset + steps * skip) % size) as usize);
                let free = way.find(|&slot| plain[slot] == NOBODY).unwrap();
                plain[free] = number;
            }

            assert_eq!(populate(size, &mut preferences(&ways), &turns(size, &weights)), plain);
        }
    }
}
