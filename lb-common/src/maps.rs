//! The maps that the daemon fills from its plan. They last for one generation of the
//! program, so their layout is no stored format.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::Address,
    index::Index,
    nat::Fragment,
    packet::{Packet, Punt},
    reason::REASON_CAPACITY,
    shared::Shared,
    wire::{ETHERNET, Forward},
};

/// Backend 0 is nobody, so a zeroed slot has no owner.
pub const BACKEND_CAPACITY: usize = 1 << 15;
/// Pool 0 is none. Twice the limit, since a pool that leaves the config lingers.
pub const POOL_CAPACITY: usize = 1 << 11;
pub const SERVICE_CAPACITY: usize = 1 << 15;
pub const FRAGMENT_CAPACITY: usize = 1 << 16;
pub const PENDING_CAPACITY: usize = 1 << 14;
pub const NEAR_COUNTERS: usize = 1 << 11;

/// Everything of a fixed size, as one array value: a single look-up reaches it all.
#[derive(Zeroable)]
#[repr(C)]
pub struct Control {
    /// Which of `indexes` packets read.
    pub current_index: Shared<u64>,
    pub backends: [Shared<Backend>; BACKEND_CAPACITY],
    pub indexes: [Index; 2],
    /// Each backend has two; the daemon writes the spare, then flips [`Backend::half`].
    pub roads: [[Shared<Road>; BACKEND_CAPACITY]; 2],
    /// Kept for least-connections pools only, and corrected by every sweep.
    pub connections: [Shared<u64>; BACKEND_CAPACITY],
    pub quic_ids: [Shared<u64>; BACKEND_CAPACITY],
    pub pools: [Pool; POOL_CAPACITY],
    /// By destination port in network byte order: the balancer's own uses of host ports.
    pub ports: [Shared<PortUse>; 1 << 16],
    /// By [`crate::index::Vip::number`].
    pub serving: [Shared<u8>; 1 << 16],
    /// The first port that NAT tries, and how many. It takes only those marked in `ports`.
    pub nat_ports: Shared<Span>,
    pub fragments: [Shared<Fragment>; FRAGMENT_CAPACITY],
    /// When a segment first found no holder: a tag above the time in seconds.
    pub misses: [Shared<u64>; 1 << 16],
}

/// Constants of one generation, which the verifier folds into the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Constants {
    /// Keys the hashes that senders must not be able to aim.
    pub secret: u64,
    pub flow_buckets: u32,
    pub nat_sessions: u32,
    /// The number of the extra [`Cpu`] that belongs to replay.
    pub replay_cpu: u32,
    pub jiffies_per_second: u32,
    pub tcp_seconds: u32,
    pub udp_seconds: u32,
}

/// A run of cells in the arena, the map that holds all tables and lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Span(u64);

impl Span {
    #[inline(always)]
    pub fn new(start: u32, len: u32) -> Self {
        Self(u64::from(start) | u64::from(len) << 32)
    }

    #[inline(always)]
    pub fn start(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }
}

/// Array values are padded to eight bytes, so the arena keeps many cells in each.
pub const CELLS_PER_CHUNK: usize = 32;
pub type Chunk = [Shared<u16>; CELLS_PER_CHUNK];

/// In a slot, beside its owner: a recorded flow may have another backend.
pub const UNSETTLED: u16 = 1 << 15;

#[derive(Zeroable)]
#[repr(C)]
pub struct Pool {
    pub table: Shared<Span>,
    /// Backends: one cycle of round robin, or those that least-connections compares.
    pub turns: Shared<Span>,
    /// Sorted pairs of a [`short_hash`] of a QUIC server ID, and a backend.
    pub quic: Shared<Span>,
    /// Sorted pairs of a [`short_hash`] of an address, and a backend.
    pub senders: Shared<Span>,
    /// Sorted pairs of a hand-off slot, and a backend that may hold connections in it.
    pub holders: Shared<Span>,
    /// Backends that report. Any may hold a connection that is newer than its report.
    pub reporters: Shared<Span>,
    /// Backends that report nothing, and so may hold any connection.
    pub unreported: Shared<Span>,
    /// Like `holders`, for backends that have stopped answering.
    pub silent: Shared<Span>,
    pub scheduler: Shared<u64>,
    /// Least-connections always compares this backend: the newest, or a sweep's least loaded.
    pub favourite: Shared<u16>,
}

/// Values of [`Pool::scheduler`].
pub mod scheduler {
    pub const HASH: u64 = 0;
    pub const ROUND_ROBIN: u64 = 1;
    pub const RANDOM: u64 = 2;
    pub const LEAST_CONNECTIONS: u64 = 3;
}

/// The sort key of a pool's look-up lists. Equal keys are told apart by the full value.
#[inline(always)]
pub fn short_hash(value: &Address) -> u16 {
    use crate::hash::mix;
    (mix(mix(value[0]) ^ value[1]) >> 48) as u16
}

/// A backend's state, in one word so that it changes at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Backend(u64);

impl Backend {
    pub const TAKES_NEW: u8 = 1;
    pub const KEEPS_TCP: u8 = 2;
    pub const KEEPS_UDP: u8 = 4;
    /// Its pool schedules by [`Control::connections`].
    pub const COUNTED: u8 = 8;

    pub fn new(pool: u16, weight: u16, flags: u8, half: usize) -> Self {
        Self(u64::from(pool) << 32 | u64::from(weight) << 16 | u64::from(flags) << 8 | half as u64)
    }

    /// Which of its two roads is in use.
    #[inline(always)]
    pub fn half(self) -> usize {
        self.0 as usize & 1
    }

    #[inline(always)]
    pub fn has(self, flag: u8) -> bool {
        self.0 & u64::from(flag) << 8 != 0
    }

    /// What least-connections compares: connections for its weight, were it given one more.
    #[inline(always)]
    pub fn load(self, connections: u64) -> u32 {
        let weight = ((self.0 >> 16) as u16).max(1);
        (((connections + 1) << 22) / u64::from(weight)).min(u64::from(u32::MAX - 1)) as u32
    }

    /// Zero if the number is not in use.
    #[inline(always)]
    pub fn pool(self) -> u16 {
        (self.0 >> 32) as u16
    }
}

/// The prepared parts of the headers that lead to one backend; one cache line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Road {
    pub link: Link,
    pub source: Address,
    pub destination: Address,
    /// The longest frame that fits `link.mtu` once the outer IP header is added. Zero if the
    /// fast path may not use this road.
    pub fast_room: u16,
    /// The folded sum of both addresses.
    pub address_sum: u16,
    /// Where NAT sends to, in network byte order; zero keeps the client's choice.
    pub port: u16,
    pub ipv6: u8,
    pub flags: u8,
}

impl Road {
    pub const LOCAL: u8 = 1;
    pub const ON_LINK: u8 = 2;

    /// Whether the fast path may send an untagged frame of this length.
    #[inline(always)]
    pub fn is_fast_for(&self, frame_length: u32, forward: Forward) -> bool {
        let room = u32::from(self.fast_room);
        match forward {
            Forward::L2 | Forward::Nat => room != 0 && frame_length - ETHERNET <= self.link.mtu,
            _ => frame_length + (forward.overhead(false) - Forward::Ipip.overhead(false)) <= room,
        }
    }
}

/// How to put a frame on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Link {
    /// The destination's MAC, then the source's.
    pub macs: [u32; 3],
    pub device: u32,
    /// Zero if there is no way.
    pub mtu: u32,
    /// Zero for none.
    pub vlan: u32,
}

/// Why packets to one of the host's ports may be the balancer's; zero if they are not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct PortUse(pub u16);

impl PortUse {
    pub const NAT: u16 = 1 << 15;
    pub const HAND_BACK: u16 = 1 << 14;
    /// The bits that name the VIP from which a probe awaits replies.
    pub const PROBE: u16 = Self::HAND_BACK - 1;

    #[inline(always)]
    pub fn probe_tag(vip: &Address) -> u16 {
        short_hash(vip) & Self::PROBE | 1
    }
}

#[derive(Clone, Copy)]
pub enum Counted {
    Backend,
    Service,
}

/// The totals of one backend or service on one CPU.
#[derive(Zeroable)]
#[repr(C, align(32))]
pub struct Counter {
    pub packets: Shared<u64>,
    /// Of IP packets as the client sent them.
    pub bytes: Shared<u64>,
    /// SYNs that were recorded, and how many of those flows were seen again.
    pub opened: Shared<u64>,
    pub confirmed: Shared<u64>,
}

/// What one CPU keeps to itself.
#[derive(Zeroable)]
#[repr(C, align(64))]
pub struct Cpu {
    pub reasons: [Shared<u64>; REASON_CAPACITY],
    pub budgets: [Budget; Spending::COUNT],
    /// By [`Counted`]: where this CPU's further counters begin, in the map that holds those.
    pub far_counters: [Shared<u32>; 2],
    /// The packet in hand, once it has left the fast path.
    pub packet: Shared<Packet>,
    /// Hashes of flows whose next packet must confirm their entry, even in a settled slot.
    pub pending: [Shared<u32>; PENDING_CAPACITY],
    /// By [`Counted`], the first numbers: most configs need no others, nor their look-up.
    pub near_counters: [[Counter; NEAR_COUNTERS]; 2],
    /// Each pool's place in its round robin.
    pub turns: [Shared<u32>; POOL_CAPACITY],
    pub punt: Shared<Punt>,
    /// A capture has kept a copy of the packet in hand.
    pub is_tapped: Shared<u32>,
}

impl Cpu {
    /// `far` looks into the map of further counters.
    #[inline(always)]
    pub fn counter<'a>(
        &'a self,
        counted: Counted,
        number: u16,
        far: impl FnOnce(u32) -> Option<&'a Counter>,
    ) -> Option<&'a Counter> {
        match u32::from(number).checked_sub(NEAR_COUNTERS as u32) {
            None => self.near_counters[counted as usize].get(usize::from(number)),
            Some(beyond) => far(self.far_counters[counted as usize].get() + beyond),
        }
    }
}

/// A rate limit that starts afresh with every jiffy.
#[derive(Zeroable)]
#[repr(C)]
pub struct Budget {
    /// The last jiffy in which it ran out.
    pub exhausted_in: Shared<u32>,
    pub jiffy: Shared<u32>,
    pub spent: Shared<u32>,
    /// Roughly how many SYNs it turned away in `jiffy`.
    pub refused: Shared<u32>,
}

/// Kinds of costly work. Each has its own budget, so a flood of one cannot starve another.
#[derive(Clone, Copy)]
pub enum Spending {
    /// Recording a SYN.
    Open,
    /// Noting a FIN or RST in a settled slot.
    Close,
    /// Refreshing an entry in a settled slot.
    Refresh,
    /// Recording a flow that did not start with a SYN.
    Adopt,
    TooBig,
    SlowPath,
    /// Trips to backends that have not reported a segment's slot.
    Canvass,
    /// The same for a segment that has found no holder before.
    CanvassAgain,
}

impl Spending {
    pub const COUNT: usize = 8;

    /// For each CPU.
    #[inline(always)]
    pub const fn per_second(self) -> u32 {
        match self {
            Self::Open | Self::Close | Self::Adopt => 250_000,
            Self::Refresh | Self::SlowPath => 100_000,
            Self::Canvass | Self::CanvassAgain => 20_000,
            Self::TooBig => 10_000,
        }
    }
}
