//! What a config asks of this host, given its links and addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use lb_common::agent::{Key, Rule};
use tracing::{info, warn};

use super::rules;
use crate::{
    config::Config,
    net::{Address, Link, Netlink},
};

/// Addresses that nobody uses, so that only a default route leads to them.
pub const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)),
    IpAddr::V6(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0)),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    pub vips: BTreeSet<IpAddr>,
    /// The lowest and highest that any service listens on.
    pub tcp_ports: (u16, u16),
    /// Where tunnels arrive: those of `node.interfaces` that exist. Names by index.
    pub interfaces: BTreeMap<u32, String>,
    /// Where replies leave: the same, and those with a default route.
    pub exits: BTreeMap<u32, String>,
    /// The way to a client may then differ from the way that its packets come.
    pub has_several_networks: bool,
    pub balancers_are_assumed: bool,
    pub tables: Tables,
}

/// All that the programs know.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tables {
    pub balancers: Vec<IpNet>,
    pub own_addresses: BTreeSet<IpAddr>,
    pub rules: BTreeMap<Key, Rule>,
}

/// The host's network at one moment.
pub struct Host {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub default_links: Vec<u32>,
}

/// Refuses a config that this host cannot serve now.
pub fn check(config: &Config) -> Result<()> {
    let interfaces = &config.node.interfaces;
    ensure!(!interfaces.is_empty(), "node.interfaces is empty; name those on which tunnels arrive");
    let netlink = Netlink::open()?;
    for name in interfaces {
        let link = netlink.link(name).context("node.interfaces")?;
        ensure!(link.mac.is_some(), "node.interfaces: {name} is not Ethernet; name one that is");
    }
    Ok(())
}

impl Host {
    pub fn read(netlink: &Netlink) -> Result<Self> {
        let mut default_links = Vec::new();
        for ip in FAR_AWAY {
            default_links.extend(netlink.links_to(ip).context("cannot look up a route")?);
        }
        Ok(Self {
            links: netlink.links().context("cannot list the network interfaces")?,
            addresses: netlink.addresses().context("cannot list the host's addresses")?,
            default_links,
        })
    }
}

impl Setup {
    pub fn new(config: &Config, host: &Host) -> Self {
        let ethernet = || host.links.iter().filter(|link| link.mac.is_some());
        let is_named = |link: &&Link| config.node.interfaces.contains(&link.name);
        let is_exit = |link: &&Link| is_named(link) || host.default_links.contains(&link.index);
        let entry = |link: &Link| (link.index, link.name.clone());
        let interfaces: BTreeMap<_, _> = ethernet().filter(is_named).map(entry).collect();
        let mtu = ethernet().filter(is_named).map(|link| link.mtu).min().unwrap_or(u32::MAX);

        let own = || host.addresses.iter().filter(|it| it.holder.is_none() && is_routable(it.ip));
        let balancers_are_assumed = config.fleet.balancers.is_empty();
        let balancers = if balancers_are_assumed {
            let attached = own().filter(|address| interfaces.contains_key(&address.link));
            attached.filter_map(|it| IpNet::new(it.ip, it.prefix_length).ok()).collect()
        } else {
            config.fleet.balancers.clone()
        };
        let mut networks: BTreeSet<u32> = own().map(|address| address.link).collect();
        networks.extend(interfaces.keys().chain(&host.default_links));
        networks.remove(&crate::net::LOOPBACK);

        Self {
            vips: rules::vips(config),
            tcp_ports: rules::tcp_ports(config),
            exits: ethernet().filter(is_exit).map(entry).collect(),
            interfaces,
            has_several_networks: networks.len() > 1,
            balancers_are_assumed,
            tables: Tables {
                balancers: IpNet::aggregate(&balancers),
                own_addresses: own().map(|address| address.ip).collect(),
                rules: rules::rules(config, mtu),
            },
        }
    }

    /// Logs what an operator would want to know has changed.
    pub fn tell_changes(&self, old: &Self) {
        if (&self.vips, &self.interfaces) != (&old.vips, &old.interfaces) {
            info!("serving {} on {}", list(&self.vips), list(self.interfaces.values()));
        }
        let balancers = &self.tables.balancers;
        if (balancers, self.balancers_are_assumed)
            == (&old.tables.balancers, old.balancers_are_assumed)
        {
            return;
        }
        if self.balancers_are_assumed {
            warn!(
                "fleet.balancers is not set, so tunnels are accepted from the attached subnets: \
                 {}. Set it, or pass --balancers, to narrow that or to admit a balancer behind a router",
                list(balancers)
            );
        } else {
            info!("accepting tunnels from {}", list(balancers));
        }
    }
}

fn is_routable(ip: IpAddr) -> bool {
    !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
