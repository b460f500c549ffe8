//! The tap: how `capture` tells a program what to copy, and what the program sends back.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::{Address, Flow},
    maps::BACKEND_CAPACITY,
    packet::MAX_PUNT,
    shared::Shared,
};

/// The ring to the reader, in bytes.
pub const TAP_RING: u32 = 1 << 20;
/// The most that is copied of a frame.
pub const MAX_SNAP: usize = MAX_PUNT;

/// Times are nanoseconds of the monotonic clock.
#[derive(Zeroable)]
#[repr(C)]
pub struct Orders {
    /// The end of a lease that the reader keeps renewing, so that a dead one costs nothing.
    /// Zero is off, and the program makes it so once the time has passed.
    pub until: Shared<u64>,
    /// When the packets copied so far are paid for, at `interval` each.
    pub paid_until: Shared<u64>,
    pub interval: Shared<u64>,
    pub snap_length: Shared<u32>,
    /// A bit for each reason's number.
    pub reasons: Shared<u32>,
    pub client: Shared<End>,
    pub destination: Shared<End>,
    /// Zero for any.
    pub service: Shared<u32>,
    /// 1 for each backend number that is wanted.
    pub backends: [Shared<u8>; BACKEND_CAPACITY],
}

/// One end of a flow, to be matched. All zeros match anything.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct End {
    pub address: Address,
    pub mask: Address,
    /// See [`End::rest`].
    pub rest: u32,
    pub rest_mask: u32,
}

impl End {
    /// The port, in network byte order, and the family.
    #[inline(always)]
    pub fn rest(port: u16, ipv6: u16) -> u32 {
        u32::from(port) | u32::from(ipv6) << 16
    }

    #[inline(always)]
    fn difference(&self, address: &Address, rest: u32) -> u64 {
        (address[0] ^ self.address[0]) & self.mask[0]
            | (address[1] ^ self.address[1]) & self.mask[1]
            | u64::from((rest ^ self.rest) & self.rest_mask)
    }

    #[inline(always)]
    pub fn both_match(client: &Self, destination: &Self, flow: &Flow) -> bool {
        let (from, to) = (flow.ports as u16, flow.destination_port());
        client.difference(&flow.source, Self::rest(from, flow.ipv6))
            | destination.difference(&flow.destination, Self::rest(to, flow.ipv6))
            == 0
    }
}

/// A frame as it arrived. Only as much of `frame` is sent as was copied.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tapped {
    pub header: TappedHeader,
    pub frame: [u8; MAX_SNAP],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TappedHeader {
    pub time: u64,
    /// The index of the interface that it came by.
    pub receiver: u32,
    /// Of the whole frame.
    pub length: u32,
    /// The program's own note of how much waits to be sent.
    pub copied: u32,
    /// The balancer's numbers; zero for none.
    pub service: u16,
    pub backend: u16,
    pub reason: u64,
}

/// Why a packet that matched was not sent; an index into the counters.
#[derive(Clone, Copy)]
pub enum Miss {
    OverRate,
    RingFull,
}

impl Miss {
    pub const ALL: [Self; 2] = [Self::OverRate, Self::RingFull];
}
