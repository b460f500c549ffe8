//! The index: a perfect hash table of listens, VIPs and interfaces.
//!
//! A key's hash picks a pilot, and the pilot displaces the hash to the one entry that
//! can hold the key. The daemon chooses multiplier and pilots so that no two keys collide.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::{Address, Flow, mix},
    maps::Span,
    shared::Shared,
};

pub const INDEX_CAPACITY: usize = 1 << 16;
/// A listen's pools: those of its split, then former ones that still hold its flows.
pub const LISTEN_POOLS: usize = 8;

/// There are two. The daemon fills one while packets read the other.
#[derive(Zeroable)]
#[repr(C)]
pub struct Index {
    pub root: Shared<Root>,
    pub pilots: [Shared<u16>; INDEX_CAPACITY],
    pub entries: [Shared<Entry>; INDEX_CAPACITY],
}

/// How an index hashes, and what holds for all of its entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Root {
    multiplier: u64,
    pilot_shift: u16,
    position_shift: u16,
    flags: u32,
}

impl Root {
    /// Some listen covers more than one port.
    pub const PORT_RANGES: u8 = 1;
    /// There are several devices or a VLAN, so it matters where a packet came in.
    pub const CHECK_INGRESS: u8 = 2;
    pub const NAT: u8 = 4;

    /// For an index of `size` entries, which is a power of two above one.
    pub fn new(seed: u64, size: usize, flags: u8) -> Self {
        let bits = size.ilog2() as u16;
        let (pilot_shift, position_shift) = (64 - bits, 64 - 2 * bits);
        Self { multiplier: seed | 1, pilot_shift, position_shift, flags: flags.into() }
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & u32::from(flag) != 0
    }

    /// The pilot's position, and the entry's position before the pilot is applied.
    ///
    /// Both come from the top of one product. The second may keep bits of the first,
    /// which the pilot cancels.
    #[inline(always)]
    pub fn positions(&self, key: &Key) -> (u16, u16) {
        let mut address = key.address[0];
        if key.is_ipv6() {
            address = mix(mix(address ^ self.multiplier) ^ key.address[1]);
        }
        let hash = (u64::from(key.kind) << 32 ^ address).wrapping_mul(self.multiplier);
        let top = |shift: u16| hash.wrapping_shr(shift.into()) as u16;
        (top(self.pilot_shift), top(self.position_shift))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    pub address: Address,
    /// A port or VLAN, then a protocol, then what kind of key this is. Never zero.
    pub kind: u32,
    padding: u32,
}

impl Key {
    const IPV4: u32 = 1 << 24;
    const IPV6: u32 = 2 << 24;
    const INTERFACE: u32 = 4 << 24;
    const VIP: u32 = 8 << 24;

    /// `port` is in network byte order. A range of ports is filed under its first.
    #[inline(always)]
    pub fn listen(address: Address, ipv6: bool, protocol: u8, port: u16) -> Self {
        let family = if ipv6 { Self::IPV6 } else { Self::IPV4 };
        Self { address, kind: family | u32::from(protocol) << 16 | u32::from(port), padding: 0 }
    }

    #[inline(always)]
    pub fn of_flow(flow: &Flow) -> Self {
        Self::listen(flow.destination, flow.ipv6 != 0, flow.protocol as u8, flow.destination_port())
    }

    #[inline(always)]
    pub fn vip(address: Address, ipv6: bool) -> Self {
        let listen = Self::listen(address, ipv6, 0, 0);
        Self { kind: listen.kind | Self::VIP, ..listen }
    }

    #[inline(always)]
    pub fn interface(receiver: u32, vlan: u16) -> Self {
        Self { address: [receiver.into(), 0], kind: Self::INTERFACE | u32::from(vlan), padding: 0 }
    }

    #[inline(always)]
    pub fn matches(&self, stored: &Self) -> bool {
        self.kind == stored.kind
            && self.address[0] == stored.address[0]
            && (!self.is_ipv6() || self.address[1] == stored.address[1])
    }

    #[inline(always)]
    fn is_ipv6(&self) -> bool {
        self.kind & Self::IPV6 != 0
    }
}

/// One cache line. The kind of key says whether the value is a [`Listen`], a [`Vip`]
/// or an [`Interface`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Entry {
    pub key: Key,
    value: [u64; 5],
}

impl Entry {
    pub fn new<T: Pod>(key: Key, value: &T) -> Self {
        let mut entry = Self { key, value: [0; 5] };
        bytemuck::bytes_of_mut(&mut entry.value)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(value));
        entry
    }

    #[inline(always)]
    #[allow(unsafe_code, reason = "map access")]
    pub fn value<T: Pod>(&self) -> &T {
        const { assert!(size_of::<T>() <= 40 && align_of::<T>() <= 8) };
        // SAFETY: checked above. bytemuck would test the address, which the verifier forbids.
        unsafe { &*self.value.as_ptr().cast() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Listen {
    /// The pool's slots; for a split, slots that hold positions in `pools`.
    pub table: Span,
    pub service: u16,
    /// A [`crate::wire::Forward`].
    pub forward: u8,
    pub flags: u8,
    /// Stands for the service in source-affinity entries, alike in every generation.
    pub affinity_key: u32,
    /// Pool numbers; zero is none.
    pub pools: [u16; LISTEN_POOLS],
    /// Zero without source affinity.
    pub affinity_seconds: u16,
    /// Zero without QUIC affinity.
    pub quic_id_length: u16,
    pub padding: u32,
}

impl Listen {
    pub const FLOW_TABLE: u8 = 1;
    pub const SPLIT: u8 = 2;
    /// Neither NAT nor QUIC has a say, so the fast path may take its packets.
    pub const FAST: u8 = 4;
    /// The flow hash picks a slot in `table`, and that names a backend.
    pub const FLOW_SLOTS: u8 = 8;
    /// Every flow in a settled slot is with that backend.
    pub const HASHED: u8 = 16;
    pub const HAND_OFF: u8 = 32;
    /// A listen that is `FAST` and `HASHED` has one of these: where packets look for their slots.
    pub const READS_TABLE: u8 = 64;
    pub const READS_CACHE: u8 = 128;

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Vip {
    /// Pairs of last and first port, sorted.
    pub tcp_ranges: Span,
    pub udp_ranges: Span,
    /// Where [`crate::maps::Control::serving`] says whether it can serve.
    pub number: u16,
    /// The kernel takes this address as its own.
    pub held: u8,
    /// The host has no other address, so pings are the host's to answer.
    pub shared: u8,
    pub padding: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Interface {
    pub device: u32,
    pub mtu: u32,
}
