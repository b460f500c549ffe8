//! The share walk: applies health, drain, slow start and feedback to a base table.
//!
//! A member accepts a fixed, random part of its base slots, as large as its share. Each slot
//! strides through the base table from its own position until it meets an accepted one. So load
//! follows weight x share, and a change of one share moves slots only to or from that member.

use lb_common::hash::slot;

use super::{
    draw, key,
    rendezvous::{self, Bidder},
    step,
};
use crate::pool::{FULL_SHARE, Schedule};

/// A slot that finds nothing in this many strides is drawn among the usable members instead.
/// That happens only when they are few, which is when drawing is cheap.
const MAX_STRIDES: usize = 32;

const STRIDE_KEY: u64 = u64::from_be_bytes(*b"lodewalk");

pub fn owners(base: &[u16], schedule: &Schedule) -> Vec<u16> {
    let size = schedule.table_size();
    let entries = schedule.entries();
    let keys: Vec<_> = entries.iter().map(|entry| key(entry.endpoint)).collect();
    let shares: Vec<_> =
        entries.iter().map(|entry| if entry.weight == 0 { 0 } else { entry.share }).collect();
    if shares.iter().all(|&share| share == FULL_SHARE) {
        return base.to_vec();
    }
    // Placing, accepting and bidding each vary the key, so that their draws are independent.
    let bidders: Vec<_> = schedule
        .usable()
        .map(|member| {
            Bidder::new(member, keys[usize::from(member)].swap_bytes(), schedule.load(member))
        })
        .collect();

    let accepted = |position: u32| {
        let member = usize::from(base[position as usize]);
        match shares[member] {
            FULL_SHARE => true,
            0 => false,
            share => slot(draw(!keys[member], position), FULL_SHARE.into()) < share.into(),
        }
    };
    let walk = |start: u32| {
        let stride = 1 + slot(draw(STRIDE_KEY, start), size - 1);
        let mut position = start;
        for _ in 0..MAX_STRIDES {
            position = step(position, stride, size);
            if accepted(position) {
                return base[position as usize];
            }
        }
        rendezvous::winner(start, &bidders)
    };

    let mut owners = base.to_vec();
    for (position, owner) in (0..size).zip(&mut owners) {
        if !accepted(position) {
            *owner = walk(position);
        }
    }
    owners
}
