//! What the host's links and addresses mean for a config. Pure, apart from [`Mirror::read`].

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
};

use anyhow::{Context, bail, ensure};

use super::{Address, LOOPBACK, Link, LinkKind, Netlink, link};
use crate::{
    config::Service,
    plan::{Device, Interface},
};

/// A copy of the kernel's links and addresses.
#[derive(Default)]
pub(super) struct Mirror {
    pub links: BTreeMap<u32, Link>,
    addresses: BTreeMap<(IpAddr, u32, u8), Address>,
}

/// The mirror, read in the light of a config.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct View {
    /// Those of `node.interfaces` that can be used, each with its own link.
    pub interfaces: Vec<(Interface, Link)>,
    pub vips: BTreeSet<IpAddr>,
    pub shared_vips: BTreeSet<IpAddr>,
    /// The host's own addresses on those interfaces and on `lo`, best first. None is a VIP.
    pub sources: Vec<Address>,
}

impl Mirror {
    pub fn read(netlink: &Netlink) -> io::Result<Self> {
        let links = netlink.links()?.into_iter().map(|link| (link.index, link)).collect();
        let mut mirror = Self { links, ..Self::default() };
        for address in netlink.addresses()? {
            mirror.insert_address(address);
        }
        Ok(mirror)
    }

    /// Returns whether this is news.
    pub fn insert_address(&mut self, address: Address) -> bool {
        self.addresses.insert(key(&address), address) != Some(address)
    }

    pub fn remove_address(&mut self, address: &Address) {
        self.addresses.remove(&key(address));
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.values()
    }

    /// Every place where the host has `ip`.
    pub fn places_of(&self, ip: IpAddr) -> impl Iterator<Item = &Address> {
        self.addresses.range((ip, 0, 0)..=(ip, u32::MAX, u8::MAX)).map(|(_, address)| address)
    }

    pub fn name_of(&self, link: u32) -> String {
        self.links.get(&link).map_or_else(|| format!("interface {link}"), |link| link.name.clone())
    }

    pub fn interface(&self, name: &str) -> anyhow::Result<(Interface, Link)> {
        let link = link::find(self.links.values(), name)?;
        ensure!(
            link.mac.is_some(),
            "{name} is not an Ethernet interface; name the one on which clients' packets arrive"
        );
        let (device, vlan) = match link.kind {
            LinkKind::Vlan { parent, id } => (
                self.links.get(&parent).with_context(|| format!("{name} has no parent"))?,
                Some(id),
            ),
            _ => (link, None),
        };
        if matches!(device.kind, LinkKind::Vlan { .. } | LinkKind::ForeignVlan) {
            bail!(
                "{name} is a stacked or 802.1ad VLAN, or its parent is in another namespace; \
                 use a single 802.1Q VLAN on an interface of this host"
            );
        }
        let controller = device.controller.and_then(|index| self.links.get(&index));
        if let Some(bond) = controller.filter(|link| link.kind == LinkKind::Bond) {
            bail!("{} is a member of the bond {1}; name {1} instead", device.name, bond.name);
        }
        let members = self.members_of(device).map(|member| member.index);
        let interface = Interface {
            name: name.to_owned(),
            device: Device { name: device.name.clone(), index: device.index },
            receivers: [device.index].into_iter().chain(members).collect(),
            vlan,
            mtu: link.mtu,
        };
        Ok((interface, link.clone()))
    }

    /// Empty unless `bond` is one.
    pub fn members_of(&self, bond: &Link) -> impl Iterator<Item = &Link> {
        let is_member = |link: &&Link| link.controller == Some(bond.index);
        self.links.values().filter(is_member).filter(|_| bond.kind == LinkKind::Bond)
    }
}

impl View {
    pub fn new(mirror: &Mirror, names: &[String], services: &BTreeMap<String, Service>) -> Self {
        let interfaces: Vec<_> =
            names.iter().filter_map(|name| mirror.interface(name).ok()).collect();
        let listens = services.values().flat_map(|service| &service.listen);
        let vips: BTreeSet<IpAddr> = listens.map(|listen| listen.address).collect();

        let position = |index| interfaces.iter().position(|(_, link)| link.index == index);
        let is_the_hosts = |address: &&Address| {
            address.can_be_source
                && address.holder.is_none()
                && (address.link == LOOPBACK || position(address.link).is_some())
        };
        let (listened_on, mut sources): (Vec<Address>, Vec<Address>) =
            mirror.addresses().filter(is_the_hosts).partition(|address| vips.contains(&address.ip));
        sources.sort_by_key(|it| (position(it.link).unwrap_or(usize::MAX), it.is_secondary));

        let has_substitute = |vip: &Address| {
            sources.iter().any(|own| {
                own.ip.is_ipv4() == vip.ip.is_ipv4()
                    && (own.link == vip.link || own.link == LOOPBACK || vip.link == LOOPBACK)
            })
        };
        let shared_vips =
            listened_on.iter().filter(|vip| !has_substitute(vip)).map(|vip| vip.ip).collect();
        Self { interfaces, vips, shared_vips, sources }
    }

    pub fn interface_on(&self, link: u32) -> Option<&(Interface, Link)> {
        self.interfaces.iter().find(|(_, own)| own.index == link)
    }

    /// The source address for packets to `backend` out of `link`, given the kernel's choice.
    pub fn source(&self, backend: IpAddr, link: u32, kernels: Option<IpAddr>) -> Option<IpAddr> {
        let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let fits = |ip: &IpAddr| {
            ip.is_ipv4() == backend.is_ipv4() && is_link_local(*ip) == is_link_local(backend)
        };
        let kernels = kernels.filter(fits);
        let nearest = || {
            let own = self.sources.iter().filter(|own| fits(&own.ip));
            own.min_by_key(|own| {
                (!own.subnet_holds(backend), own.link != link, own.link != LOOPBACK)
            })
        };
        kernels
            .filter(|ip| !self.vips.contains(ip))
            .or_else(|| nearest().map(|own| own.ip))
            .or(kernels.filter(|ip| self.shared_vips.contains(ip)))
            .or_else(|| self.shared_vips.iter().copied().find(fits))
    }
}

fn key(address: &Address) -> (IpAddr, u32, u8) {
    (address.ip, address.link, address.prefix_length)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// eth0 and eth1 in bond0, VLAN 3 on that, VLAN 4 on the VLAN, VLAN 5 on eth0, and a TUN.
    fn mirror() -> Mirror {
        let link = |index, name: &str, kind, controller| Link {
            index,
            name: name.into(),
            mac: (name != "tun0").then_some([2, 0, 0, 0, 0, 1]),
            mtu: 1500 - index,
            kind,
            controller,
            ..Link::default()
        };
        let links = [
            link(2, "eth0", LinkKind::Other, Some(4)),
            link(3, "eth1", LinkKind::Other, Some(4)),
            link(4, "bond0", LinkKind::Bond, None),
            link(5, "bond0.3", LinkKind::Vlan { parent: 4, id: 3 }, None),
            link(6, "bond0.3.4", LinkKind::Vlan { parent: 5, id: 4 }, None),
            link(7, "eth0.5", LinkKind::Vlan { parent: 2, id: 5 }, None),
            link(8, "tun0", LinkKind::Other, None),
        ];
        Mirror { links: links.map(|link| (link.index, link)).into(), ..Mirror::default() }
    }

    #[test]
    fn a_vlan_on_a_bond_is_served_on_the_bond_and_received_on_its_members() {
        let expected = Interface {
            name: "bond0.3".into(),
            device: Device { name: "bond0".into(), index: 4 },
            receivers: vec![4, 2, 3],
            vlan: Some(3),
            mtu: 1495,
        };
        assert_eq!(mirror().interface("bond0.3").unwrap().0, expected);
    }

    #[test]
    fn unusable_interfaces_are_refused_with_the_fix() {
        for (name, expected) in [
            ("eth1", "name bond0 instead"),
            ("eth0.5", "name bond0 instead"),
            ("bond0.3.4", "single 802.1Q VLAN"),
            ("tun0", "not an Ethernet interface"),
            ("eth9", "name one of: eth0, eth1, bond0"),
        ] {
            let error = mirror().interface(name).unwrap_err().to_string();
            assert!(error.contains(expected), "{name}: {error}");
        }
    }
}
