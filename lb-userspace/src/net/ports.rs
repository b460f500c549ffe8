//! Which ports the host uses itself, and which are left for NAT.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::IpAddr,
    ops::RangeInclusive,
};

use lb_common::wire::GUE_PORT;

use super::host_sockets;
use crate::config::{Forward, Node, Service};

const FIRST_UNPRIVILEGED: u16 = 1024;

/// The ports from which the kernel numbers the host's outgoing connections, in both families.
pub(super) struct Ephemeral {
    pub range: RangeInclusive<u16>,
    pub reserved: Vec<RangeInclusive<u16>>,
}

impl Ephemeral {
    pub fn read() -> io::Result<Self> {
        let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
        let reserved = fs::read_to_string("/proc/sys/net/ipv4/ip_local_reserved_ports")?;
        Ok(Self {
            range: parse_range(&range)
                .ok_or_else(|| io::Error::other("net.ipv4.ip_local_port_range is not a range"))?,
            reserved: reserved.split(',').filter_map(parse_range).collect(),
        })
    }

    /// Those of `ports` that the kernel may hand out.
    pub fn among(&self, ports: &RangeInclusive<u16>) -> impl Iterator<Item = u16> {
        let both = *ports.start().max(self.range.start())..=*ports.end().min(self.range.end());
        both.filter(|port| !self.reserved.iter().any(|range| range.contains(port)))
    }

    /// The wider of the unprivileged ranges below and above.
    fn widest_gap(&self) -> RangeInclusive<u16> {
        let (first, last) = (*self.range.start(), *self.range.end());
        if first.saturating_sub(FIRST_UNPRIVILEGED) >= u16::MAX - last {
            FIRST_UNPRIVILEGED..=first.saturating_sub(1)
        } else {
            last + 1..=u16::MAX
        }
    }
}

/// `None` unless a service uses NAT.
pub(super) fn nat_range(
    node: &Node,
    services: &BTreeMap<String, Service>,
) -> io::Result<Option<RangeInclusive<u16>>> {
    if !services.values().any(|service| service.forward == Forward::Nat) {
        return Ok(None);
    }
    match node.nat_ports.clone() {
        Some(range) => Ok(Some(range)),
        None => Ok(Some(Ephemeral::read()?.widest_gap())),
    }
}

/// The ports of `range` that neither the host nor a service uses.
pub(super) fn nat_ports(
    range: Option<RangeInclusive<u16>>,
    services: &BTreeMap<String, Service>,
    shared_vips: &BTreeSet<IpAddr>,
) -> io::Result<BTreeSet<u16>> {
    let Some(range) = range else { return Ok(BTreeSet::new()) };
    let mut ports: BTreeSet<u16> = range.collect();
    ports.remove(&GUE_PORT);
    for socket in host_sockets::read()?.iter().filter(|it| !it.local.ip().is_loopback()) {
        ports.remove(&socket.local.port());
    }
    // No other VIP is ever a source, so replies cannot meet its listens.
    for service in services.values() {
        for listen in service.listen.iter().filter(|listen| shared_vips.contains(&listen.address)) {
            for port in service.served_ports(listen).into_iter().flatten() {
                ports.remove(&port);
            }
        }
    }
    Ok(ports)
}

/// Reads `80`, `80-90` or `80 90`.
fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
    let text = text.trim();
    let (first, last) = text.split_once(['-', '\t', ' ']).unwrap_or((text, text));
    Some(first.parse().ok()?..=last.trim().parse().ok()?)
}
