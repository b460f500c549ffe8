//! Network devices.

use std::io;

use anyhow::{Context, anyhow};
use rtnetlink::packet_route::{
    AddressFamily, RouteNetlinkMessage,
    link::{
        InfoData, InfoKind, InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType,
        LinkMessage, VlanProtocol,
    },
};

use super::Netlink;

/// The index of `lo` in every network namespace.
pub const LOOPBACK: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `None` unless the link is Ethernet.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    pub kind: LinkKind,
    /// The bond, bridge or VRF that it belongs to.
    pub controller: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// An 802.1Q VLAN whose parent is in this namespace.
    Vlan {
        parent: u32,
        id: u16,
    },
    /// An 802.1ad VLAN, or one whose parent is in another namespace.
    ForeignVlan,
    Bond,
    Veth,
    #[default]
    Other,
}

impl Netlink {
    pub fn links(&self) -> io::Result<Vec<Link>> {
        let messages = self.dump(RouteNetlinkMessage::GetLink(LinkMessage::default()))?;
        let links = messages.iter().filter_map(|message| match message {
            RouteNetlinkMessage::NewLink(link) => Link::from_message(link),
            _ => None,
        });
        Ok(links.collect())
    }

    pub fn link(&self, name: &str) -> anyhow::Result<Link> {
        let links = self.links().context("cannot list the network interfaces")?;
        find(links.iter(), name).cloned()
    }

    pub(crate) fn set_up(&self, link: u32, queued_packets: u32) -> io::Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = link;
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        message.attributes.push(LinkAttribute::TxQueueLen(queued_packets));
        self.change(RouteNetlinkMessage::SetLink(message), 0)
    }
}

impl Link {
    pub fn is_running(&self) -> bool {
        self.is_up && self.has_carrier
    }

    pub(super) fn from_message(message: &LinkMessage) -> Option<Self> {
        let header = &message.header;
        // Bridges report on their ports in messages of the same type.
        if header.interface_family != AddressFamily::Unspec {
            return None;
        }
        let mut link = Self {
            index: header.index,
            is_up: header.flags.contains(LinkFlags::Up),
            has_carrier: header.flags.contains(LinkFlags::LowerUp),
            ..Self::default()
        };
        let (mut parent, mut parent_is_here, mut details) = (None, true, &[][..]);
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name.clone_from(name),
                LinkAttribute::Address(mac) if header.link_layer_type == LinkLayerType::Ether => {
                    link.mac = mac.as_slice().try_into().ok();
                }
                LinkAttribute::Mtu(mtu) => link.mtu = *mtu,
                LinkAttribute::Controller(index) => link.controller = Some(*index),
                LinkAttribute::Link(index) => parent = Some(*index),
                LinkAttribute::LinkNetNsId(_) => parent_is_here = false,
                LinkAttribute::LinkInfo(info) => details = info,
                _ => {}
            }
        }
        link.kind = LinkKind::from_details(details, parent.filter(|_| parent_is_here));
        // Wireless events name a link but do not describe it.
        (link.mtu != 0).then_some(link)
    }
}

impl LinkKind {
    fn from_details(details: &[LinkInfo], parent: Option<u32>) -> Self {
        let kind = details.iter().find_map(|detail| match detail {
            LinkInfo::Kind(InfoKind::Bond) => Some(Self::Bond),
            LinkInfo::Kind(InfoKind::Veth) => Some(Self::Veth),
            LinkInfo::Data(InfoData::Vlan(vlan)) => {
                let is_plain = !vlan.contains(&InfoVlan::Protocol(VlanProtocol::Ieee8021Ad));
                let id = vlan.iter().find_map(|item| match item {
                    InfoVlan::Id(id) => Some(*id),
                    _ => None,
                });
                Some(match (parent, id) {
                    (Some(parent), Some(id)) if is_plain => Self::Vlan { parent, id },
                    _ => Self::ForeignVlan,
                })
            }
            _ => None,
        });
        kind.unwrap_or_default()
    }
}

pub(super) fn find<'a>(
    links: impl Iterator<Item = &'a Link> + Clone,
    name: &str,
) -> anyhow::Result<&'a Link> {
    links.clone().find(|link| link.name == name).ok_or_else(|| {
        let ethernet = links.filter(|link| link.mac.is_some()).take(16);
        let names: Vec<&str> = ethernet.map(|link| link.name.as_str()).collect();
        match names.as_slice() {
            [] => {
                anyhow!("there is no interface {name:?}, and this host has no Ethernet interface")
            }
            _ => anyhow!("there is no interface {name:?}; name one of: {}", names.join(", ")),
        }
    })
}
