//! The tunnels between balancers and backends.

/// The UDP port of GUE, and the TCP port on which agents report.
pub const GUE_PORT: u16 = 6080;
/// FOU names no inner protocol, so each inner family has its own port.
pub const FOU_IPV4_PORT: u16 = 6082;
pub const FOU_IPV6_PORT: u16 = 6083;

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
