//! Weighted rendezvous hashing: each bidder draws a waiting time for a slot, shorter on
//! average the more it weighs, and the earliest wins. A change of one bidder's weight
//! moves slots only to or from that bidder.

use super::{NOBODY, draw};

pub struct Bidder {
    number: u16,
    key: u64,
    weight: f64,
}

impl Bidder {
    /// `weight` must be positive.
    pub fn new(number: u16, key: u64, weight: u64) -> Self {
        Self { number, key, weight: weight as f64 }
    }
}

pub fn winner(slot: u32, bidders: &[Bidder]) -> u16 {
    let (mut winner, mut earliest) = (NOBODY, f64::INFINITY);
    for bidder in bidders {
        let uniform = (f64::from(draw(bidder.key, slot)) + 0.5) / (1_u64 << 32) as f64;
        // -ln(u) is at least 1 - u, which rules most bidders out cheaply.
        if 1.0 - uniform < earliest * bidder.weight {
            let time = negative_log(uniform) / bidder.weight;
            if time < earliest {
                (winner, earliest) = (bidder.number, time);
            }
        }
    }
    winner
}

/// -ln(x) for x between 0 and 1, to five digits. `f64::ln` may round differently from one
/// machine to the next, and plain arithmetic does not.
fn negative_log(x: f64) -> f64 {
    const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
    let halvings = (0.5_f64.to_bits() >> FRACTION_BITS) - (x.to_bits() >> FRACTION_BITS);
    let mantissa = f64::from_bits(x.to_bits() + (halvings << FRACTION_BITS));
    let z = (1.0 - mantissa) / (1.0 + mantissa);
    let square = z * z;
    let series = 2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0)));
    halvings as f64 * std::f64::consts::LN_2 + z * series
}
