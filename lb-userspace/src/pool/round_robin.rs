//! Smooth weighted round robin: weights 5, 1, 1 give a a b a c a a.

use std::{cmp::Reverse, collections::BTreeMap};

const MAX_TURNS: u64 = 65_536;

/// One full cycle for members with positive weights, given in ascending order of number.
///
/// At each turn every member earns its weight, and the richest goes and pays the total. Members
/// of one weight simply rotate, so a turn costs one step for each distinct weight, and a cycle
/// has room for no more than 361 of those.
pub fn cycle(members: impl Iterator<Item = (u16, u64)>) -> Vec<u16> {
    let (numbers, mut weights): (Vec<u16>, Vec<u64>) = members.unzip();
    shorten(&mut weights);
    let total = weights.iter().sum::<u64>() as i64;

    let mut by_weight = BTreeMap::<u64, Vec<u16>>::new();
    for (number, weight) in numbers.into_iter().zip(weights) {
        by_weight.entry(weight).or_default().push(number);
    }
    let mut rotations: Vec<_> = by_weight
        .into_iter()
        .map(|(weight, members)| Rotation { weight: weight as i64, members, next: 0, paid: 0 })
        .collect();

    (1..=total)
        .filter_map(|turn| {
            let richest = rotations.iter_mut().max_by_key(|rotation| {
                (turn * rotation.weight - rotation.paid, Reverse(rotation.members[rotation.next]))
            })?;
            Some(richest.take_turn(total))
        })
        .collect()
}

/// The members that share one weight.
struct Rotation {
    weight: i64,
    members: Vec<u16>,
    next: usize,
    /// What the next member has paid so far.
    paid: i64,
}

impl Rotation {
    fn take_turn(&mut self, price: i64) -> u16 {
        let member = self.members[self.next];
        self.next += 1;
        if self.next == self.members.len() {
            self.next = 0;
            self.paid += price;
        }
        member
    }
}

/// Reduces weights to their lowest terms, and rounds them only if the cycle is still too long.
fn shorten(weights: &mut [u64]) {
    let divisor = weights.iter().copied().fold(0, greatest_common_divisor);
    weights.iter_mut().for_each(|weight| *weight /= divisor);
    let total: u64 = weights.iter().sum();
    if total > MAX_TURNS {
        let room = MAX_TURNS - weights.len() as u64;
        weights.iter_mut().for_each(|weight| *weight = (*weight * room).div_ceil(total));
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
