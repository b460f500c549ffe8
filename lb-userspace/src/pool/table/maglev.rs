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
    for &turn in turns {
        let preference = &mut preferences[usize::from(turn)];
        let mut position = preference.next;
        while table[position as usize] != NOBODY {
            position = step(position, preference.skip, size);
        }
        table[position as usize] = preference.member;
        preference.next = step(position, preference.skip, size);
    }
    table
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
        (0..(rounds * weight).div_ceil(heaviest)).map(move |k| (k * heaviest / weight) as usize)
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
