//! The Internet checksum (RFC 1071), on words as they lie in the packet.

use crate::hash::Address;

/// Folds a sum of 16-bit or 32-bit words to 16 bits.
#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    let (low, carry) = (sum as u32).overflowing_add((sum >> 32) as u32);
    fold32(low + u32::from(carry))
}

#[inline(always)]
pub fn fold32(sum: u32) -> u16 {
    // The product's third column holds both halves, and the carry of their sum.
    (u64::from(sum).wrapping_mul(0x1_0001_0001) >> 32) as u16
}

#[inline(always)]
pub fn of_address(address: &Address) -> u64 {
    let halves = |word: u64| (word & 0xffff_ffff) + (word >> 32);
    halves(address[0]) + halves(address[1])
}

/// What a sum gains when words that sum to `old` give way to words that sum to `new`.
#[inline(always)]
pub fn change(old: u64, new: u64) -> u16 {
    fold32(u32::from(!fold(old)) + u32::from(fold(new)))
}

/// A checksum field after its data gained `change` (RFC 1624, equation 3).
#[inline(always)]
pub fn updated(checksum: u16, change: u64) -> u16 {
    !fold(u64::from(!checksum) + change)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_carries_around() {
        assert_eq!(fold(0x2_ddf0), 0xddf2);
        assert_eq!(fold(0xffff_ffff_ffff_ffff), 0xffff);
        assert_eq!(fold(0x1_ffff_0000), 1);
    }

    #[test]
    fn the_example_of_rfc_1624_gives_zero() {
        assert_eq!(updated(0xdd2f, change(0x5555, 0x3285).into()), 0);
    }
}
