//! Why a packet went where it did. Every packet is counted under exactly one reason.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    Forwarded,
    /// Left to the host, unchanged.
    Passed,
    /// The balancer replied in its place.
    Answered,
    /// Given to the daemon.
    SlowPath,
    Dropped,
}

impl Verdict {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Passed => "passed",
            Self::Answered => "answered",
            Self::SlowPath => "slow_path",
            Self::Dropped => "dropped",
        }
    }
}

macro_rules! reasons {
    ($($verdict:ident $variant:ident $name:literal $meaning:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $meaning] $variant,)*
        }

        impl Reason {
            /// In the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub const fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }

            #[inline(always)]
            pub const fn verdict(self) -> Verdict {
                match self { $(Self::$variant => Verdict::$verdict,)* }
            }
        }
    };
}

pub(crate) use reasons;

reasons! {
    Forwarded Forwarded "forwarded" "sent to its backend",
    Forwarded IcmpError "icmp_error" "an ICMP error, sent to the backend of the flow that it quotes",
    Forwarded NatReply "nat_reply" "a backend's reply, translated and sent to the client",
    Forwarded HandedOn "handed_on" "handed back by an agent, and sent to the next candidate",
    Passed NotForService "not_for_service" "no service listens for it",
    Passed OtherInterface "other_interface" "it came by a VLAN or device that is not in node.interfaces",
    Passed LocalBackend "local_backend" "its backend is this host",
    Answered Ping "ping" "an echo request to a VIP that can serve",
    Answered TooBig "too_big" "too big for the path to its backend, and the sender was told so",
    SlowPath Oversize "oversize" "too big for the path to its backend, so the daemon splits it",
    SlowPath EarlyFragment "early_fragment" "a fragment that overtook its first, so the daemon holds it",
    SlowPath ProbeReply "probe_reply" "a backend's reply to a health check",
    Dropped Malformed "malformed" "addressed to a service, but cut off or contradicting itself",
    Dropped NoBackend "no_backend" "no backend of the pool takes new flows",
    Dropped NoRoad "no_road" "no next hop is known for its backend",
    Dropped NotServing "not_serving" "an echo request to a VIP that cannot serve",
    Dropped TooBigUntold "too_big_untold" "too big, and handed back, itself an error or past the rate limit on errors",
    Dropped SlowPathFull "slow_path_full" "past the slow path's rate limit, or no daemon is reading",
    Dropped NatExhausted "nat_exhausted" "no NAT port is free towards its backend",
    Dropped NatUnknown "nat_unknown" "it belongs to no NAT flow and cannot start one",
    Dropped NoHolder "no_holder" "handed back by every backend that might hold its connection",
    Dropped Stranger "stranger" "handed back by a host that is no backend of its service",
    Dropped NoRoom "no_room" "the driver left no room for the tunnel header",
    Dropped Internal "internal" "a map look-up that cannot fail did",
}

/// Room for every reason; a power of two, so that a mask bounds the index.
pub const REASON_CAPACITY: usize = 32;
const _: () = assert!(Reason::ALL.len() <= REASON_CAPACITY);
