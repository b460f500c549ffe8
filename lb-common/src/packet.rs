//! What the balancer learns and decides about one packet off the fast path.
//!
//! It lives in a map, not on the stack: the verifier does not track a map's contents,
//! so each stage is checked once, and after a replay the daemon can read it all.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::Flow,
    index::{Interface, Listen},
    maps::Link,
};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Packet {
    pub ip: Headers,
    /// The packet that an ICMP error quotes.
    pub quoted: Headers,
    /// The flow that decides the packet's way: its own, or the reverse of the quoted one.
    pub flow: Flow,
    /// `flow` as NAT rewrites it.
    pub translated: Flow,
    pub listen: Listen,
    /// The way back to the sender.
    pub back: Link,
    pub ingress: Interface,
    /// The flow table's entry before this packet.
    pub entry: u64,
    /// The index of the interface that it came by.
    pub receiver: u32,
    /// The device that it leaves by; zero for the one that it came by.
    pub egress: u32,
    /// In seconds, and in jiffies.
    pub now: u32,
    pub jiffy: u32,
    pub hash: u32,
    pub slot: u32,
    /// The place of `slot` in the arena.
    pub cell: u32,
    /// The largest packet that its road takes, after the tunnel header.
    pub mtu: u32,
    /// A place in the flow table: the bucket, then the entry.
    pub position: u32,
    pub session: u32,
    pub pool: u16,
    pub owner: u16,
    pub backend: u16,
    /// The outer UDP source port.
    pub tunnel_port: u16,
    /// An [`order`], set by the daemon before a replay.
    pub order: u8,
    /// A [`choice`].
    pub choice: u8,
    /// It is an ICMP error, and `quoted` is filled in.
    pub is_error: u8,
    pub reason: u8,
    /// The host gets it too, whatever the reason says.
    pub pass_too: u8,
    /// It is a SYN, or UDP: it may start a flow.
    pub may_open: u8,
    /// In a hand-off, the candidates tried so far.
    pub tries: u16,
    /// The best score so far, in a search for a place or a backend.
    pub best: u32,
    /// In a hand-off, the backend that handed it back.
    pub sender: u16,
    /// Its backend is to be found by hand-off.
    pub needs_holder: u8,
    /// It is known not to be for a backend on this host.
    pub is_disowned: u8,
    /// Its slot is settled.
    pub is_settled: u8,
    pub padding: [u8; 7],
}

/// Values of [`Packet::order`].
pub mod order {
    /// It came from the wire.
    pub const WIRE: u8 = 0;
    /// From the slow path: treat it like any other.
    pub const RUN: u8 = 1;
    /// Decide, and change no state.
    pub const EXPLAIN: u8 = 2;
    /// A probe: send it to `backend` by `listen.forward`.
    pub const SEND: u8 = 3;
}

/// Values of [`Packet::choice`]: what picked the backend.
pub mod choice {
    pub const SLOT: u8 = 0;
    pub const FLOW_TABLE: u8 = 1;
    pub const AFFINITY: u8 = 2;
    pub const QUIC_ID: u8 = 3;
    pub const SCHEDULER: u8 = 4;
}

/// One IP packet's headers.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Headers {
    /// For an ICMP echo, both ports are its identifier.
    pub flow: Flow,
    /// Offsets in the frame.
    pub start: u32,
    pub transport: u32,
    /// As the IP header states it.
    pub length: u32,
    pub fragment_id: u32,
    pub flags: u16,
    pub traffic_class: u8,
    /// TCP's flags, or ICMP's type.
    pub control: u8,
    pub padding: u32,
}

impl Headers {
    pub const FIRST_FRAGMENT: u16 = 1;
    pub const LATER_FRAGMENT: u16 = 2;
    pub const FRAGMENT: u16 = Self::FIRST_FRAGMENT | Self::LATER_FRAGMENT;
    /// IPv4 without the DF bit.
    pub const MAY_FRAGMENT: u16 = 4;
    /// The first eight bytes of the transport header could be read.
    pub const HAS_PORTS: u16 = 8;
    pub const MALFORMED: u16 = 16;

    #[inline(always)]
    pub fn has(&self, flags: u16) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    pub fn is_ipv6(&self) -> bool {
        self.flow.ipv6 != 0
    }
}

/// The longest frame that the slow path takes.
pub const MAX_PUNT: usize = 10_240;

/// A frame on its way to the daemon. Only as much of `frame` is sent as is used.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Punt {
    pub header: PuntHeader,
    pub frame: [u8; MAX_PUNT],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PuntHeader {
    /// A [`PuntKind`].
    pub kind: u32,
    pub receiver: u32,
    pub mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PuntKind {
    /// Split the IP packet or fragment to the given MTU, and replay each piece.
    Oversize,
    /// Hold it until a replay no longer calls it early.
    EarlyFragment,
    ProbeReply,
    /// A copy of an ICMP too-big error for the host, which may be about a tunnel.
    TunnelTooBig,
}

impl PuntKind {
    pub const ALL: [Self; 4] =
        [Self::Oversize, Self::EarlyFragment, Self::ProbeReply, Self::TunnelTooBig];
}

/// The ring to the daemon, in bytes.
pub const PUNT_RING: u32 = 4 << 20;
