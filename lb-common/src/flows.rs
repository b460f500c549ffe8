//! The flow table. It outlives the daemon, so this is a stored format.

use bytemuck::{Pod, Zeroable};

use crate::{hash::Address, shared::Shared};

/// The layout of the pinned maps: this file and [`crate::nat::Session`].
pub const PINNED_VERSION: u32 = 1;

/// Two cache lines. Entries fill from the front, so most hits read only the first.
pub const BUCKET_ENTRIES: usize = 16;
pub type Bucket = [Shared<u64>; BUCKET_ENTRIES];

/// The table is half full at `node.max_flows`, which makes 16 bytes a flow.
pub const fn buckets_for(max_flows: u32) -> u32 {
    max_flows.div_ceil(BUCKET_ENTRIES as u32 / 2)
}

/// How long an entry lasts that has been seen once, or has seen a FIN or RST.
pub const UNCONFIRMED_SECONDS: u32 = 120;

const TIME_MASK: u32 = (1 << 14) - 1;
/// The longest timeout that the wrapping clock can tell from a time in the past.
pub const MAX_SECONDS: u32 = 12_000;

/// From the top: the flow hash (32 bits), backend (15), state (3) and expiry in seconds (14).
///
/// The bucket comes from a keyed hash; holding the plain one lets a sweep find the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowEntry(pub u64);

/// States. The odd ones are provisional: a new flow may take their place.
pub mod state {
    pub const EMPTY: u8 = 0;
    pub const TCP_OPENING: u8 = 1;
    pub const TCP_OPEN: u8 = 2;
    /// First met in the middle of its life.
    pub const TCP_ADOPTED: u8 = 3;
    pub const UDP_OPEN: u8 = 4;
    pub const UDP_OPENING: u8 = 5;
    /// Not a flow, but a client address's backend.
    pub const AFFINITY: u8 = 6;
    pub const TCP_CLOSING: u8 = 7;
}

impl FlowEntry {
    #[inline(always)]
    pub fn new(hash: u32, backend: u16, state: u8, expiry: u32) -> Self {
        let low = u32::from(backend) << 17 | u32::from(state) << 14 | expiry & TIME_MASK;
        Self(u64::from(hash) << 32 | u64::from(low))
    }

    #[inline(always)]
    pub fn hash(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn backend(self) -> u16 {
        (self.0 as u32 >> 17) as u16
    }

    #[inline(always)]
    pub fn state(self) -> u8 {
        (self.0 >> 14) as u8 & 7
    }

    #[inline(always)]
    pub fn is_provisional(self) -> bool {
        self.state() & 1 != 0
    }

    /// An open connection's entry as a guess: one of several, in neighbouring buckets, that
    /// a resized table starts with. Its next packet turns the right one back.
    pub fn as_guess(self) -> Self {
        let state = if self.state() == state::TCP_OPEN { state::TCP_ADOPTED } else { self.state() };
        Self::new(self.hash(), self.backend(), state, self.0 as u32)
    }

    pub fn is_guess(self) -> bool {
        self.state() == state::TCP_ADOPTED
    }

    /// `None` once it has expired.
    #[inline(always)]
    pub fn seconds_left(self, now: u32) -> Option<u32> {
        let left = (self.0 as u32).wrapping_sub(now) & TIME_MASK;
        (self.0 != 0 && left <= MAX_SECONDS).then_some(left)
    }
}

/// What the numbers in flow entries mean, for the next daemon. No program reads it.
#[derive(Zeroable)]
#[repr(C)]
pub struct Register {
    pub secret: Shared<u64>,
    pub backends: [Shared<Identity>; crate::maps::BACKEND_CAPACITY],
    /// XXH3 of a service's name, and of a pool that may hold its flows. Zeros end the list.
    pub uses: [Shared<[u64; 2]>; 1 << 16],
}

impl Register {
    pub fn uses(&self) -> impl Iterator<Item = [u64; 2]> {
        self.uses.iter().map(Shared::get).take_while(|&pair| pair != [0, 0])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Identity {
    /// XXH3 of the pool's name.
    pub pool: u64,
    pub address: Address,
    pub port: u32,
    /// 4 or 6; 0 if the number is free, and 1 while entries may still name it.
    pub family: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_layout_is_fixed() {
        let entry = FlowEntry::new(0x1234_5678, 0x7001, state::UDP_OPEN, 0x1_0005);
        assert_eq!(entry.0, 0x1234_5678_e003_0005);
        assert_eq!((entry.hash(), entry.backend()), (0x1234_5678, 0x7001));
        assert_eq!((size_of::<Bucket>(), size_of::<Identity>()), (128, 32));
    }

    #[test]
    fn expiry_survives_the_clock_wrapping() {
        let now = TIME_MASK - 2;
        let entry = FlowEntry::new(1, 1, state::TCP_OPEN, now + 10);
        assert_eq!(entry.seconds_left(now), Some(10));
        assert_eq!(entry.seconds_left(now + 10), Some(0));
        assert_eq!(entry.seconds_left(now + 11), None);
    }
}
