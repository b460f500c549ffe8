//! The plan that `dataplane` carries out.
//!
//! Parts sit behind `Arc`, and an unchanged pointer is skipped unread, so the cost
//! of applying a plan follows the size of the change.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use crate::{
    config::{Endpoint, Service},
    pool::Schedule,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub host: Arc<Host>,
    pub services: Arc<BTreeMap<String, Service>>,
    /// Includes pools that left the config while their backends still hold flows.
    pub pools: BTreeMap<String, Arc<PoolPlan>>,
}

/// What the data path must know about the machine that it runs on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub interfaces: Vec<Interface>,
    /// Every address that the kernel treats as local, held VIPs included.
    pub addresses: BTreeSet<IpAddr>,
    /// VIPs that double as the host's own address, because it has no other of that family.
    pub shared_vips: BTreeSet<IpAddr>,
    /// The range that NAT hashes into, which stays put when the host binds a port. `None` without NAT.
    pub nat_range: Option<RangeInclusive<u16>>,
    /// Source ports that NAT may use; none that the host or a service uses.
    pub nat_ports: BTreeSet<u16>,
}

/// One entry of `node.interfaces`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// The device that carries the program: the interface itself, or a VLAN's parent.
    pub device: Device,
    /// The indices on which its packets arrive: the device's own, and a bond's members.
    pub receivers: Vec<u32>,
    pub vlan: Option<u16>,
    pub mtu: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub name: String,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PoolPlan {
    /// Members first, in the order by which `schedule` numbers them; then those that
    /// were removed and still hold flows. One that is left out loses its flows at once.
    pub backends: Vec<BackendPlan>,
    pub schedule: Schedule,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackendPlan {
    pub endpoint: Endpoint,
    /// `None` while the kernel knows no way there.
    pub road: Option<Road>,
    pub takes_new: bool,
    pub keeps_tcp: bool,
    pub keeps_udp: bool,
    pub quic_id: Option<Vec<u8>>,
    pub holdings: Holdings,
}

/// Where a backend may hold TCP connections, for hand-off. Slots are the top 16 bits of
/// the flow hash.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Holdings {
    Reported(Arc<[u16]>),
    /// It has an agent, which has stopped reporting or holds too many slots to list.
    Anywhere,
    /// Anywhere, and nobody knows whether it has an agent.
    Unheard,
    /// Anywhere, and it seems to have no agent.
    #[default]
    Unreported,
    /// The last report of a backend that has stopped answering.
    Silent(Arc<[u16]>),
    /// Nowhere: never try this backend.
    Nothing,
}

impl Holdings {
    pub fn slots(&self) -> &[u16] {
        match self {
            Self::Reported(slots) | Self::Silent(slots) => slots,
            Self::Anywhere | Self::Unheard | Self::Unreported | Self::Nothing => &[],
        }
    }
}

/// The way to one backend address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Road {
    /// The backend is this host.
    Local,
    Via(NextHop),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHop {
    /// The index of an [`Interface::device`].
    pub device: u32,
    pub vlan: Option<u16>,
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
    /// The outer source address, of the backend's family.
    pub source: IpAddr,
    /// The path's MTU, before any tunnel header.
    pub mtu: u32,
    /// No router lies between, which `forward = "l2"` needs.
    pub on_link: bool,
}
