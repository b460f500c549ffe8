//! Keeps the MACs of next hops fresh.
//!
//! XDP traffic never touches the kernel's neighbour table, so we tell the kernel that an entry is
//! in use whenever it lapses. The entries stay ordinary ones, which age out after we have gone.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io, mem,
    net::IpAddr,
    time::{Duration, Instant},
};

use rtnetlink::{
    packet_core::NLM_F_CREATE,
    packet_route::{
        RouteNetlinkMessage,
        neighbour::{
            NeighbourAddress, NeighbourAttribute, NeighbourExtFlags, NeighbourFlags,
            NeighbourMessage, NeighbourState,
        },
    },
};

use super::{Netlink, netlink::family_of};

/// How long a complete answer waits for a neighbour that has only just been asked.
const PATIENCE: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    pub link: u32,
    pub ip: IpAddr,
}

/// One line of the kernel's table.
pub(super) struct Entry {
    key: Key,
    state: NeighbourState,
    mac: Option<[u8; 6]>,
    /// Set by an operator or a routing daemon. Marking it as in use would strip that status.
    is_foreign: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resolution {
    Known([u8; 6]),
    Pending,
    Silent,
    TableFull,
}

#[derive(Default)]
pub(super) struct Neighbours {
    followed: HashMap<Key, Neighbour>,
    lapsed: HashSet<Key>,
    /// Those that have not had their first answer, and since when.
    awaited: HashMap<Key, Instant>,
    /// Backends whose neighbour's resolution has changed.
    affected: BTreeSet<IpAddr>,
}

struct Neighbour {
    resolution: Resolution,
    has_failed: bool,
    backends: HashSet<IpAddr>,
}

impl Neighbours {
    pub fn resolution(&self, key: Key) -> Resolution {
        self.followed.get(&key).map_or(Resolution::Pending, |neighbour| neighbour.resolution)
    }

    pub fn follow(&mut self, netlink: &Netlink, key: Key, backend: IpAddr, now: Instant) {
        if let Some(neighbour) = self.followed.get_mut(&key) {
            neighbour.backends.insert(backend);
            return;
        }
        let resolution = Resolution::Pending;
        self.followed
            .insert(key, Neighbour { resolution, has_failed: false, backends: [backend].into() });
        self.awaited.insert(key, now);
        self.refresh(netlink, key);
    }

    pub fn unfollow(&mut self, key: Key, backend: IpAddr) {
        let Some(neighbour) = self.followed.get_mut(&key) else { return };
        neighbour.backends.remove(&backend);
        if neighbour.backends.is_empty() {
            self.followed.remove(&key);
            self.lapsed.remove(&key);
            self.awaited.remove(&key);
        }
    }

    pub fn observe(&mut self, entry: &Entry) {
        let Some(neighbour) = self.followed.get_mut(&entry.key) else { return };
        if entry.needs_use() {
            self.lapsed.insert(entry.key);
        }
        if let Some(mac) = entry.mac {
            neighbour.has_failed = false;
            self.resolve(entry.key, Resolution::Known(mac));
        } else if entry.state == NeighbourState::Failed {
            // `ip neighbour flush` also reports a failure, so a known MAC outlasts one.
            let failed_before = mem::replace(&mut neighbour.has_failed, true);
            if failed_before || !matches!(neighbour.resolution, Resolution::Known(_)) {
                self.resolve(entry.key, Resolution::Silent);
            }
        }
    }

    pub fn observe_removal(&mut self, entry: &Entry) {
        if self.followed.contains_key(&entry.key) {
            self.lapsed.insert(entry.key);
        }
    }

    /// For when events were lost.
    pub fn doubt_all(&mut self) {
        self.lapsed.extend(self.followed.keys());
    }

    pub fn any_lapsed(&self) -> bool {
        !self.lapsed.is_empty()
    }

    pub fn refresh_lapsed(&mut self, netlink: &Netlink) {
        for key in mem::take(&mut self.lapsed) {
            self.refresh(netlink, key);
        }
    }

    /// Until when first answers are still worth waiting for.
    pub fn awaited_until(&self) -> Option<Instant> {
        self.awaited.values().max().map(|asked| *asked + PATIENCE)
    }

    pub fn take_affected(&mut self) -> BTreeSet<IpAddr> {
        mem::take(&mut self.affected)
    }

    fn refresh(&mut self, netlink: &Netlink, key: Key) {
        let entry = netlink.neighbour(key);
        if let Some(entry) = entry.as_ref().filter(|entry| entry.mac.is_some()) {
            self.observe(entry);
        }
        self.lapsed.remove(&key);
        if entry.is_none_or(|entry| entry.needs_use())
            && let Err(error) = netlink.use_neighbour(key)
        {
            tracing::debug!("cannot resolve {}: {error}", key.ip);
            self.lapsed.insert(key);
            let is_full = error.raw_os_error() == Some(libc::ENOBUFS);
            if is_full && self.resolution(key) == Resolution::Pending {
                self.resolve(key, Resolution::TableFull);
            }
        }
    }

    fn resolve(&mut self, key: Key, resolution: Resolution) {
        self.awaited.remove(&key);
        if let Some(neighbour) = self.followed.get_mut(&key)
            && mem::replace(&mut neighbour.resolution, resolution) != resolution
        {
            self.affected.extend(&neighbour.backends);
        }
    }
}

impl Entry {
    pub fn from_message(message: &NeighbourMessage) -> Option<Self> {
        let header = &message.header;
        if header.flags.contains(NeighbourFlags::Proxy) {
            return None;
        }
        let mut is_foreign = header.flags.contains(NeighbourFlags::ExtLearned);
        let (mut ip, mut mac) = (None, None);
        for attribute in &message.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => {
                    ip = Some((*v4).into())
                }
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => {
                    ip = Some((*v6).into())
                }
                NeighbourAttribute::LinkLayerAddress(bytes) => {
                    mac = bytes.as_slice().try_into().ok()
                }
                NeighbourAttribute::ExtFlags(flags) => {
                    is_foreign |= flags
                        .intersects(NeighbourExtFlags::Managed | NeighbourExtFlags::ExtValidated);
                }
                _ => {}
            }
        }
        Some(Self {
            key: Key { link: header.ifindex, ip: ip? },
            state: header.state,
            mac,
            is_foreign,
        })
    }

    fn needs_use(&self) -> bool {
        use NeighbourState::{Failed, None, Stale};
        !self.is_foreign && matches!(self.state, None | Stale | Failed)
    }
}

impl Netlink {
    /// What the kernel's table says now. It asks no neighbour.
    pub(super) fn resolution(&self, key: Key) -> Resolution {
        match self.neighbour(key) {
            Some(Entry { mac: Some(mac), .. }) => Resolution::Known(mac),
            Some(Entry { state: NeighbourState::Failed, .. }) => Resolution::Silent,
            _ => Resolution::Pending,
        }
    }

    fn neighbour(&self, key: Key) -> Option<Entry> {
        match self.get(RouteNetlinkMessage::GetNeighbour(message_for(key))) {
            Ok(RouteNetlinkMessage::NewNeighbour(message)) => Entry::from_message(&message),
            _ => None,
        }
    }

    /// Has the kernel do what it would for a packet to this neighbour: resolve or confirm it.
    fn use_neighbour(&self, key: Key) -> io::Result<()> {
        let mut message = message_for(key);
        message.header.flags = NeighbourFlags::Use;
        self.change(RouteNetlinkMessage::NewNeighbour(message), NLM_F_CREATE)
    }
}

fn message_for(key: Key) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family_of(key.ip);
    message.header.ifindex = key.link;
    message.attributes.push(NeighbourAttribute::Destination(match key.ip {
        IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
        IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
    }));
    message
}
