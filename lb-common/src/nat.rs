//! NAT's table of sessions, and the table that leads later fragments after their first.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::{Flow, slot},
    maps::{Constants, Link},
    shared::Shared,
};

/// One translated flow. It sits where the hash of its reply leads, so replies find it
/// at once. It outlives the daemon, so this is a stored format.
#[derive(Zeroable)]
#[repr(C, align(64))]
pub struct Session {
    /// The second in which it expires, above a [`phase`]. Swapping this word claims it.
    pub lease: Shared<u64>,
    /// From the client to the VIP.
    pub outside: Shared<Flow>,
    /// From the balancer to the backend.
    pub inside: Shared<Flow>,
    /// The way that the client's last packet came, reversed.
    pub back: Shared<Link>,
}

impl Session {
    /// The number of the session for a flow from the balancer to a backend.
    #[inline(always)]
    pub fn place(inside: &Flow, constants: &Constants) -> u32 {
        slot((inside.keyed_hash(constants.secret) >> 32) as u32, constants.nat_sessions)
    }

    /// Starts both cache lines on their way. eBPF has no prefetch instruction.
    #[inline(always)]
    #[allow(unsafe_code, reason = "map access")]
    pub fn touch(&self) {
        self.lease.get();
        // SAFETY: the pointer comes from a reference.
        unsafe { (&raw const (*self.back.as_ptr()).device).read_volatile() };
    }

    #[inline(always)]
    pub fn is_live(&self, now: u32) -> bool {
        (self.lease.get() >> 32) as u32 >= now
    }
}

/// Bits of [`Session::lease`].
pub mod phase {
    pub const REPLIED: u64 = 1;
    /// The client spoke again after the reply, so its address is not spoofed.
    pub const ESTABLISHED: u64 = 2;
    pub const CLIENT_DONE: u64 = 4;
    pub const BACKEND_DONE: u64 = 8;
    /// Until the backend speaks again, which shows that the reset was stray or forged.
    pub const RESET: u64 = 16;
}

/// From the top: a tag (22 bits), the time in seconds (8), a road (4), and its target (30).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Fragment(u64);

impl Fragment {
    /// Lower kinds are a [`crate::wire::Forward`], whose target is a service and a backend.
    pub const HOST: u8 = 8;
    pub const ECHO: u8 = 9;
    /// The target is a session's number.
    pub const NAT_REPLY: u8 = 10;

    const LIFETIME_SECONDS: u8 = 3;

    #[inline(always)]
    pub fn new(hash: u64, now: u32, kind: u8, target: u32) -> Self {
        let low = u64::from(now as u8) << 34 | u64::from(kind) << 30 | u64::from(target);
        Self(hash >> 42 << 42 | low)
    }

    #[inline(always)]
    pub fn is_for(self, hash: u64, now: u32) -> bool {
        let age = (now as u8).wrapping_sub((self.0 >> 34) as u8);
        self.0 >> 42 == hash >> 42 && age <= Self::LIFETIME_SECONDS
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        (self.0 >> 30) as u8 & 15
    }

    #[inline(always)]
    pub fn target(self) -> u32 {
        self.0 as u32 & ((1 << 30) - 1)
    }
}

#[cfg(test)]
#[test]
fn the_stored_layout_is_fixed() {
    assert_eq!(size_of::<Session>(), 128);
    assert_eq!(core::mem::offset_of!(Session, back), 88);
}
