//! Consistent hashing on a ring (Karger et al., STOC 1997), sampled once for each slot.

use lb_common::hash::slot;

use super::{Claim, draw};

/// Past this, all members' points are halved until they fit, which bounds the time.
const MAX_POINTS: u128 = 1 << 21;

/// Each member has `virtual_nodes` x weight points, and a slot goes to the first point at or
/// after its start. `claims` must not be empty.
pub fn fill(size: u32, virtual_nodes: u32, claims: &[Claim]) -> Vec<u16> {
    let points = |claim: &Claim| u128::from(virtual_nodes) * u128::from(claim.weight);
    let total: u128 = claims.iter().map(points).sum();
    let divisor = total.div_ceil(MAX_POINTS).next_power_of_two();

    // Only the first point within each slot can win anything, so nothing needs sorting.
    const EMPTY: u64 = u64::MAX;
    let mut firsts = vec![EMPTY; size as usize];
    for claim in claims {
        for index in 0..(points(claim) / divisor).max(1) as u32 {
            let point = draw(claim.key, index);
            let first = &mut firsts[slot(point, size) as usize];
            *first = (*first).min(u64::from(point) << 16 | u64::from(claim.member));
        }
    }

    let mut successor = firsts.iter().copied().find(|&first| first != EMPTY).unwrap_or(EMPTY);
    let mut table = vec![0; size as usize];
    for (owner, &first) in table.iter_mut().zip(&firsts).rev() {
        if first != EMPTY {
            successor = first;
        }
        *owner = successor as u16;
    }
    table
}
