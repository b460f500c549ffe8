//! Refuses a config that cannot work on this host, or that would cut the host off.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use anyhow::{Context, bail, ensure};

use super::{
    Netlink,
    host::{Mirror, View},
    host_sockets::{self, HostSocket},
    offloads,
    ports::{self, Ephemeral},
};
use crate::config::{BackendAddress, Config, Forward, Listen, Protocol, Service};

const SSH_PORT: u16 = 22;

/// Reads the host's state and changes nothing.
pub fn check(config: &Config) -> anyhow::Result<()> {
    let mirror = Netlink::open()
        .and_then(|netlink| Mirror::read(&netlink))
        .context("cannot read the host's interfaces and addresses")?;
    for name in &config.node.interfaces {
        let (interface, _) = mirror.interface(name).context("node.interfaces")?;
        offloads::check(&mirror, &interface, config.node.xdp_mode)?;
    }
    check_ports(config, &mirror)
}

pub(super) fn check_ports(config: &Config, mirror: &Mirror) -> anyhow::Result<()> {
    let view = View::new(mirror, &config.node.interfaces, &config.services);
    let is_the_hosts =
        |listen: &&Listen| mirror.places_of(listen.address).any(|place| place.holder.is_none());
    // The list is long: a balancer has a connection to each backend's agent.
    let mut listens = config.services.values().flat_map(|service| &service.listen);
    let sockets = listens.find(is_the_hosts).map(|_| host_sockets::read()).transpose();
    let sockets = sockets.context("cannot list the host's sockets")?.unwrap_or_default();
    let ephemeral = Ephemeral::read().context("cannot read the host's ephemeral ports")?;
    for (name, service) in &config.services {
        for listen in service.listen.iter().filter(is_the_hosts) {
            let is_main_address = is_main_address(listen.address, mirror, &view);
            let host_is_backend = host_is_backend(config, service, mirror);
            let ports = service.served_ports(listen);
            let claim = Claim { listen, ports, is_main_address, host_is_backend };
            claim
                .spares_sockets(&sockets)
                .and_then(|()| claim.spares_ephemeral_ports(&ephemeral))
                .with_context(|| format!("service.{name}"))?;
        }
    }
    warn_of_unanswerable_sources(config, &view);
    check_nat_ports(config, &view, &ephemeral)
}

/// A listen on an address that the host has apart from Lodestone.
struct Claim<'a> {
    listen: &'a Listen,
    ports: Vec<RangeInclusive<u16>>,
    /// The host is known by this address, and connects from it.
    is_main_address: bool,
    host_is_backend: bool,
}

impl Claim<'_> {
    fn spares_sockets(&self, sockets: &[HostSocket]) -> anyhow::Result<()> {
        let Some(socket) = sockets.iter().find(|socket| self.swallows(socket)) else {
            return Ok(());
        };
        let port = socket.local.port();
        let program = socket.program().unwrap_or_else(|| "a program".to_owned());
        let protocol = if socket.protocol == Protocol::Tcp { "tcp" } else { "udp" };
        let fix = if self.listen.is_range() {
            format!("add {port} to the service's except_ports")
        } else {
            "use another port or address, stop that program, or list this host as a backend".into()
        };
        bail!(
            "it would take {}/{protocol} away from {program} on this host, which is bound to {}; {fix}",
            SocketAddr::new(self.listen.address, port),
            socket.local,
        )
    }

    fn swallows(&self, socket: &HostSocket) -> bool {
        let port = socket.local.port();
        if socket.protocol != self.listen.protocol
            || !socket.covers(self.listen.address)
            || !self.ports.iter().any(|range| range.contains(&port))
        {
            return false;
        }
        // A wildcard listener can still be reached at the main address.
        let depends_on_vip = self.is_main_address || !socket.local.ip().is_unspecified();
        let is_ssh = socket.protocol == Protocol::Tcp && port == SSH_PORT;
        if self.listen.is_range() {
            depends_on_vip && (is_ssh || socket.is_listener && !self.host_is_backend)
        } else {
            // A port that is named on a floating address is meant, whoever listens there.
            self.is_main_address && socket.is_listener && !self.host_is_backend
        }
    }

    fn spares_ephemeral_ports(&self, ephemeral: &Ephemeral) -> anyhow::Result<()> {
        if !self.is_main_address {
            return Ok(());
        }
        let mut taken = self.ports.iter().flat_map(|range| ephemeral.among(range));
        let Some(first) = taken.next() else { return Ok(()) };
        let (ports, fix) = match taken.last() {
            Some(last) => (
                format!("ports {first}-{last}"),
                format!("add \"{first}-{last}\" to the service's except_ports"),
            ),
            None => (
                format!("port {first}"),
                format!("add {first} to the sysctl net.ipv4.ip_local_reserved_ports"),
            ),
        };
        bail!(
            "it would take the replies to this host's outgoing connections, which use {ports} of {}; {fix}",
            self.listen.address
        )
    }
}

fn host_is_backend(config: &Config, service: &Service, mirror: &Mirror) -> bool {
    let pools = service.pools.keys().filter_map(|name| config.pools.get(name));
    pools.flat_map(|pool| &pool.backends).any(|backend| match &backend.address {
        BackendAddress::Ip(endpoint) => mirror.places_of(endpoint.ip).next().is_some(),
        BackendAddress::Name { .. } => false,
    })
}

fn is_main_address(vip: IpAddr, mirror: &Mirror, view: &View) -> bool {
    // The first IPv4 address of a subnet is the source of all that the host sends there.
    let leads_subnet = mirror.places_of(vip).any(|place| {
        let has_followers =
            view.sources.iter().any(|own| own.is_secondary && place.subnet_holds(own.ip));
        vip.is_ipv4() && !place.is_secondary && has_followers
    });
    leads_subnet || view.shared_vips.contains(&vip)
}

/// Under direct return the backends hold the VIP too, so they cannot answer a host that sends from it.
fn warn_of_unanswerable_sources(config: &Config, view: &View) {
    let direct = config.services.values().filter(|service| service.forward != Forward::Nat);
    let vips: BTreeSet<_> = direct.flat_map(|it| &it.listen).map(|listen| listen.address).collect();
    for vip in vips.intersection(&view.shared_vips) {
        tracing::warn!(
            "{vip} is both a VIP and this host's only address, so backends that hold it cannot \
             answer this host's health checks or ARP; add a second address, or use forward = \"nat\""
        );
    }
}

fn check_nat_ports(config: &Config, view: &View, ephemeral: &Ephemeral) -> anyhow::Result<()> {
    let range = ports::nat_range(&config.node, &config.services)?;
    if range.is_none() {
        return Ok(());
    }
    let (first, last) = (ephemeral.range.start(), ephemeral.range.end());
    if let Some(chosen) = &config.node.nat_ports {
        ensure!(
            ephemeral.among(chosen).next().is_none(),
            "node.nat_ports overlaps the ports of this host's outgoing connections, {first}-{last}; \
             choose others, or add them to the sysctl net.ipv4.ip_local_reserved_ports"
        );
    }
    ensure!(
        !ports::nat_ports(range, &config.services, &view.shared_vips)?.is_empty(),
        "no port is left for NAT; narrow the sysctl net.ipv4.ip_local_port_range (now {first}-{last}), \
         or set node.nat_ports to ports that neither the host nor a service uses"
    );
    Ok(())
}
