//! The agent's map layouts, and its reasons.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::Address,
    reason::{REASON_CAPACITY, Verdict, reasons},
};

/// Names the pinned maps. Raise it when [`Promise`], [`Translated`] or a reason's number changes.
pub const LAYOUT_VERSION: u32 = 1;

reasons! {
    Passed NotTunnel "not_tunnel" "not a tunnel packet for this host",
    Passed NotForVip "not_for_vip" "a tunnel packet that holds nothing for a VIP",
    Passed Unwrapped "unwrapped" "unwrapped, and given to the host",
    Passed LastTry "last_try" "of no connection here, but unwrapped because the balancer insists",
    Forwarded HandedBack "handed_back" "of no connection here, so sent back to the balancer",
    Dropped Stranger "stranger" "for a VIP, but wrapped by a host that is no balancer",
    Dropped NotForService "not_for_service" "for a VIP, but for no listen or health check",
    Dropped Malformed "malformed" "cut off or contradicting itself",
    Dropped Congested "congested" "marked as congested on the way, which its sender would not understand",
    Dropped Stray "stray" "handed back by another agent, and of no connection here",
    Dropped NoMemory "no_memory" "the kernel could not rewrite it",
}
const _: () = assert!(Reason::ALL.len() <= REASON_CAPACITY);

/// A prefix of family, address, protocol and port, in the form that the kernel's tries take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    /// How many of the bits below count.
    pub bits: u32,
    pub ipv6: u32,
    pub address: Address,
    pub protocol: u16,
    /// In network byte order.
    pub port: u16,
    pub padding: u32,
}

/// A [`Key`] after its `bits`.
pub type KeyData = [u8; size_of::<Key>() - 4];

impl Key {
    pub const BITS_BEFORE_ADDRESS: u32 = 32;
    pub const BITS_BEFORE_PORT: u32 = Self::BITS_BEFORE_ADDRESS + 128 + 16;

    #[inline(always)]
    pub fn address(ipv6: bool, address: Address) -> Self {
        Self { bits: Self::BITS_BEFORE_ADDRESS + 128, ..Self::port(ipv6, address, 0, 0) }
    }

    #[inline(always)]
    pub fn port(ipv6: bool, address: Address, protocol: u16, port: u16) -> Self {
        let bits = Self::BITS_BEFORE_PORT + 16;
        Self { bits, ipv6: ipv6.into(), address, protocol, port, padding: 0 }
    }
}

/// What holds for a port of a VIP. The VIP as a whole has the default, which admits nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    pub flags: u32,
    /// The most that a tunnel adds to a packet.
    pub overhead: u16,
    /// The largest TCP segment that the interfaces take without a tunnel.
    pub largest_segment: u16,
}

impl Rule {
    pub const ADMITS: u32 = 1;
    pub const HANDS_OFF: u32 = 2;

    #[inline(always)]
    pub fn has(self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// The MSS to advertise in place of `offered`.
    #[inline(always)]
    pub fn lowered_mss(self, offered: u16) -> u16 {
        const DEFAULT_MSS: u16 = 536;
        let lowered = offered.min(self.largest_segment).saturating_sub(self.overhead);
        lowered.max(offered.min(DEFAULT_MSS))
    }
}

/// The acknowledgement that this host's latest SYN or FIN in a flow calls for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Promise {
    pub acknowledgement: u32,
    /// 1 for a SYN from a socket that a look-up of the flow does not find.
    pub is_translated: u32,
}

pub const MAX_PROMISES: u32 = 1 << 16;

/// A connection that DNAT or the like leads to a socket with another address or namespace.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Translated {
    /// The time of its latest packet, in nanoseconds of the coarse monotonic clock.
    pub seen: u64,
    /// The acknowledgements of the server's SYN, and of its FIN.
    pub opening: u32,
    pub closing: u32,
    /// Each is 0 or 1. They are apart because the two directions run on different CPUs.
    pub client_finished: u8,
    pub server_finished: u8,
    pub reset: u8,
    pub padding: [u8; 5],
}

pub const MAX_TRANSLATED: u32 = 1 << 19;

/// The sender of a tunnel packet that was not unwrapped. Its value is the inner flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Refusal {
    pub source: Address,
    pub ipv6: u32,
    /// A [`Reason`].
    pub reason: u32,
}

pub const MAX_REFUSALS: u32 = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mss_leaves_room_for_the_tunnel_and_never_rises() {
        let rule = Rule { flags: 0, overhead: 52, largest_segment: 1460 };
        let lowered = [8960, 1460, 1400, 560, 100].map(|offered| rule.lowered_mss(offered));
        assert_eq!(lowered, [1408, 1408, 1348, 536, 100]);
    }
}
