//! What `doctor` reads of the host's network. Nothing here changes it, or sends a packet.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    link::{LinkAttribute, LinkInfo, LinkMessage, LinkXdp, XdpAttached},
};

use super::{
    Address, Link, Netlink, NoRoad, check,
    host::{Mirror, View},
    host_sockets, offloads, roads,
};
use crate::{
    config::{Config, Protocol, Service, XdpMode},
    plan::{Interface, Road},
};

/// The host's network at one moment.
pub struct Survey {
    netlink: Netlink,
    mirror: Mirror,
    view: View,
    details: BTreeMap<u32, Details>,
}

#[derive(Clone, Debug, Default)]
pub struct Details {
    /// As in `ip link add type`; empty for hardware.
    pub kind: String,
    pub xdp_mode: Option<XdpMode>,
    pub xdp_program: u32,
    pub receive_queues: u32,
}

/// A TCP listener, or a UDP socket that takes datagrams from anyone.
pub struct Listener(host_sockets::HostSocket);

impl Survey {
    pub fn read(interfaces: &[String], services: &BTreeMap<String, Service>) -> Result<Self> {
        let read = || {
            let netlink = Netlink::open()?;
            let mirror = Mirror::read(&netlink)?;
            let links = netlink.dump(RouteNetlinkMessage::GetLink(LinkMessage::default()))?;
            let details = links.iter().filter_map(|message| match message {
                RouteNetlinkMessage::NewLink(link) => Some((link.header.index, Details::of(link))),
                _ => None,
            });
            let (view, details) = (View::new(&mirror, interfaces, services), details.collect());
            std::io::Result::Ok(Self { netlink, mirror, view, details })
        };
        read().context("cannot read the host's interfaces and addresses")
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.mirror.links.values()
    }

    pub fn name_of(&self, link: u32) -> String {
        self.mirror.name_of(link)
    }

    pub fn details(&self, link: u32) -> Details {
        self.details.get(&link).cloned().unwrap_or_default()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.mirror.addresses()
    }

    pub fn places_of(&self, ip: IpAddr) -> impl Iterator<Item = &Address> {
        self.mirror.places_of(ip)
    }

    /// The interface on whose subnet `ip` lies.
    pub fn subnet_of(&self, ip: IpAddr) -> Option<u32> {
        let mut others = self.view.sources.iter().filter(|own| own.ip != ip);
        others.find(|own| own.subnet_holds(ip)).map(|own| own.link)
    }

    /// An error if the balancer cannot use it.
    pub fn interface(&self, name: &str) -> Result<(Interface, Link)> {
        self.mirror.interface(name)
    }

    /// The devices whose drivers receive the interface's packets.
    pub fn hardware(&self, interface: &Interface) -> Vec<&Link> {
        offloads::hardware_of(&self.mirror, &self.mirror.links[&interface.device.index])
    }

    pub fn check_offloads(&self, interface: &Interface, mode: XdpMode) -> Result<()> {
        offloads::check(&self.mirror, interface, mode)
    }

    /// What may make a driver refuse native XDP, each with its fix.
    pub fn xdp_obstacles(&self, link: &Link) -> Vec<String> {
        offloads::obstacles(link, 0)
    }

    /// An error if a service would take ports that the host needs.
    pub fn check_ports(&self, config: &Config) -> Result<()> {
        check::check_ports(config, &self.mirror)
    }

    /// By the neighbours that the kernel happens to know.
    pub fn road(&self, to: IpAddr) -> Result<Result<Road, NoRoad>> {
        let route = self.netlink.route_to(to).context("cannot look up a route")?;
        Ok(roads::road(to, &route, |key| self.netlink.resolution(key), &self.mirror, &self.view))
    }

    pub fn listeners(&self) -> Result<Vec<Listener>> {
        let sockets = host_sockets::read().context("cannot list the host's sockets")?;
        Ok(sockets.into_iter().filter(|socket| socket.is_listener).map(Listener).collect())
    }
}

impl Listener {
    pub fn protocol(&self) -> Protocol {
        self.0.protocol
    }

    pub fn local(&self) -> std::net::SocketAddr {
        self.0.local
    }

    pub fn covers(&self, ip: IpAddr) -> bool {
        self.0.covers(ip)
    }
}

impl Details {
    fn of(link: &LinkMessage) -> Self {
        let mut details = Self::default();
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::NumRxQueues(queues) => details.receive_queues = *queues,
                LinkAttribute::LinkInfo(items) => {
                    details.kind.extend(items.iter().filter_map(|item| match item {
                        LinkInfo::Kind(kind) => Some(kind.to_string()),
                        _ => None,
                    }));
                }
                LinkAttribute::Xdp(items) => items.iter().for_each(|item| match item {
                    LinkXdp::Attached(XdpAttached::None) => {}
                    LinkXdp::Attached(XdpAttached::SocketBuffer) => {
                        details.xdp_mode = Some(XdpMode::Generic);
                    }
                    LinkXdp::Attached(_) => details.xdp_mode = Some(XdpMode::Native),
                    LinkXdp::ProgId(id) => details.xdp_program = *id,
                    _ => {}
                }),
                _ => {}
            }
        }
        details
    }
}
