//! Which ports of which VIPs a tunnel may reach: the listens, and the ports of their checks.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    net::IpAddr,
};

use lb_common::{
    agent::{Key, Rule},
    hash,
};

use crate::config::{CheckKind, Config, Forward, PortMap, Protocol, Service, port_map};

/// The services that reach a backend by their VIP, which is all but NAT's.
pub fn services(config: &Config) -> impl Iterator<Item = &Service> + Clone {
    config.services.values().filter(|service| service.forward != Forward::Nat)
}

pub fn vips(config: &Config) -> BTreeSet<IpAddr> {
    services(config).flat_map(|service| &service.listen).map(|listen| listen.address).collect()
}

/// The lowest and the highest.
pub fn tcp_ports(config: &Config) -> (u16, u16) {
    let listens = services(config).flat_map(|service| &service.listen);
    let tcp = listens.filter(|listen| listen.protocol == Protocol::Tcp);
    tcp.fold((u16::MAX, 0), |(low, high), it| (low.min(it.first_port), high.max(it.last_port)))
}

/// The largest TCP segment in a packet of `mtu` bytes.
pub fn largest_segment(mtu: u32, ipv6: bool) -> u32 {
    mtu.min(u16::MAX.into()).saturating_sub(if ipv6 { 60 } else { 40 })
}

/// `mtu` is that of the smallest interface.
pub fn rules(config: &Config, mtu: u32) -> BTreeMap<Key, Rule> {
    let whole_vip =
        |vip: IpAddr| (Key::address(vip.is_ipv6(), hash::address(vip)), Rule::default());
    let mut rules: BTreeMap<_, _> = vips(config).into_iter().map(whole_vip).collect();
    let ports = port_map(&config.services);
    for (&(vip, protocol), ranges) in &ports {
        for range in ranges {
            let service = &config.services[range.service];
            let forward = service.forward;
            if forward == Forward::Nat {
                continue;
            }
            let hands_off = service.hands_off() && protocol == Protocol::Tcp;
            let rule = Rule {
                flags: Rule::ADMITS | if hands_off { Rule::HANDS_OFF } else { 0 },
                // A connection outlasts any one way of reaching this host, so assume the worst.
                overhead: forward.overhead(true) as u16,
                largest_segment: largest_segment(mtu, vip.is_ipv6()) as u16,
            };
            let keys = keys(vip, protocol, range.first_port, range.last_port);
            rules.extend(keys.map(|key| (key, rule)));
        }
    }
    for (vip, protocol, port) in check_ports(config) {
        if !is_listen(config, &ports, vip, protocol, port) {
            let rule = Rule { flags: Rule::ADMITS, ..Rule::default() };
            rules.extend(keys(vip, protocol, port, port).map(|key| (key, rule)));
        }
    }
    rules
}

fn check_ports(config: &Config) -> BTreeSet<(IpAddr, Protocol, u16)> {
    let mut ports = BTreeSet::new();
    for service in services(config) {
        let pools = service.pools.keys().filter_map(|name| config.pools.get(name));
        for check in pools.flat_map(|pool| pool.checks.iter().flatten()) {
            let protocols: &[_] = match check.kind {
                CheckKind::Tcp | CheckKind::Http(_) | CheckKind::Grpc { .. } => &[Protocol::Tcp],
                CheckKind::Udp => &[Protocol::Udp],
                CheckKind::Dns { .. } => &[Protocol::Tcp, Protocol::Udp],
                CheckKind::Ping => &[],
            };
            for listen in &service.listen {
                let Some(port) = check.port.or_else(|| service.check_port(listen)) else {
                    continue;
                };
                ports.extend(protocols.iter().map(|&protocol| (listen.address, protocol, port)));
            }
        }
    }
    ports
}

fn is_listen(config: &Config, ports: &PortMap, vip: IpAddr, protocol: Protocol, port: u16) -> bool {
    let ranges = ports.get(&(vip, protocol)).map_or(&[][..], Vec::as_slice);
    ranges.get(ranges.partition_point(|range| range.last_port < port)).is_some_and(|range| {
        range.first_port <= port && config.services[range.service].forward != Forward::Nat
    })
}

/// The fewest prefixes that cover exactly `first..=last`.
fn keys(vip: IpAddr, protocol: Protocol, first: u16, last: u16) -> impl Iterator<Item = Key> {
    let mut next = u32::from(first);
    iter::from_fn(move || {
        let left = (u32::from(last) + 1).checked_sub(next)?;
        let free_bits = next.trailing_zeros().min(left.checked_ilog2()?);
        let port = (next as u16).to_be();
        let mut key = Key::port(vip.is_ipv6(), hash::address(vip), protocol as u16, port);
        key.bits -= free_bits;
        next += 1 << free_bits;
        Some(key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_tile_their_range() {
        let mut random = fastrand::Rng::with_seed(1);
        let drawn = (0..1000).map(|_| (random.u16(..), random.u16(..)));
        for (a, b) in drawn.chain([(0, 65535), (1, 65535), (65535, 65535), (80, 80)]) {
            let (first, last) = (a.min(b), a.max(b));
            let mut next = u32::from(first);
            for (count, key) in keys([192, 0, 2, 1].into(), Protocol::Tcp, first, last).enumerate()
            {
                let size = 1 << (Key::BITS_BEFORE_PORT + 16 - key.bits);
                assert_eq!((u32::from(u16::from_be(key.port)), next % size), (next, 0));
                assert!(count < 30);
                next += size;
            }
            assert_eq!(next, u32::from(last) + 1);
        }
    }
}
