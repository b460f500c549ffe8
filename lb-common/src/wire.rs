//! The tunnels between balancers and backends.

/// The UDP port of GUE, and the TCP port on which agents report.
pub const GUE_PORT: u16 = 6080;
/// FOU names no inner protocol, so each inner family has its own port.
pub const FOU_IPV4_PORT: u16 = 6082;
pub const FOU_IPV6_PORT: u16 = 6083;

/// The length of an untagged Ethernet header.
pub const ETHERNET: u32 = 14;

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const IPV4: u8 = 4;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const IPV6: u8 = 41;
    pub const GRE: u8 = 47;
    pub const ICMPV6: u8 = 58;
}

/// How a packet travels from the balancer to its backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Forward {
    #[default]
    Gue,
    Ipip,
    Fou,
    Gre,
    L2,
    Nat,
}

impl Forward {
    /// The inverse of `as u8`.
    #[inline(always)]
    pub const fn from_number(number: u8) -> Self {
        match number {
            0 => Self::Gue,
            1 => Self::Ipip,
            2 => Self::Fou,
            3 => Self::Gre,
            4 => Self::L2,
            _ => Self::Nat,
        }
    }

    /// The bytes that this mode adds to a packet, given the backend's family.
    #[inline(always)]
    pub const fn overhead(self, outer_ipv6: bool) -> u32 {
        let ip = if outer_ipv6 { 40 } else { 20 };
        match self {
            Self::Gue => ip + 12,
            Self::Ipip => ip,
            Self::Fou => ip + 8,
            Self::Gre => ip + 4,
            Self::L2 | Self::Nat => 0,
        }
    }
}

/// Where a GUE packet stands in a hand-off. It rides in the outer UDP source port,
/// so it costs no MTU and stock Linux ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Try(u16);

impl Try {
    /// The most candidates that one packet can try.
    pub const MAX: u16 = 0x1fff;

    const KIND: u16 = !Self::MAX;
    const FIRST: u16 = 0xc000;
    const RETRY: u16 = 0x8000;
    const HANDED_BACK: u16 = 0x4000;
    const LAST: u16 = 0x2000;

    /// Varies with the flow, to spread a backend's receive queues.
    #[inline(always)]
    pub fn first(hash: u32) -> Self {
        Self(Self::FIRST | hash as u16)
    }

    #[inline(always)]
    pub fn retry(number: u16) -> Self {
        Self(Self::RETRY | number & Self::MAX)
    }

    /// To be delivered whatever the backend knows, so that the client gets a reset.
    #[inline(always)]
    pub fn last() -> Self {
        Self(Self::LAST)
    }

    #[inline(always)]
    pub fn handed_back(self) -> Self {
        Self(Self::HANDED_BACK | self.number())
    }

    /// The candidates tried before this packet came back, not counting the first.
    #[inline(always)]
    pub fn number(self) -> u16 {
        if self.0 & Self::FIRST == Self::FIRST { 0 } else { self.0 & Self::MAX }
    }

    #[inline(always)]
    pub fn is_handed_back(self) -> bool {
        self.0 & Self::KIND == Self::HANDED_BACK
    }

    #[inline(always)]
    pub fn is_last(self) -> bool {
        self.0 & Self::KIND == Self::LAST
    }

    /// From a port in network byte order.
    #[inline(always)]
    pub fn from_port(port: u16) -> Self {
        Self(u16::from_be(port))
    }

    /// In network byte order.
    #[inline(always)]
    pub fn port(self) -> u16 {
        self.0.to_be()
    }
}
