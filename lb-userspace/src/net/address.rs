//! The host's addresses, and the VIPs that Lodestone adds to them.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage,
        address::{
            AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, AddressProtocol,
            AddressScope, CacheInfo,
        },
    },
};

use super::{
    Netlink,
    netlink::{family_of, tolerate},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix_length: u8,
    /// Set if Lodestone added it.
    pub holder: Option<Holder>,
    /// It has global scope, and duplicate address detection has not ruled it out.
    pub can_be_source: bool,
    /// The kernel avoids it as a source: a secondary or deprecated address.
    pub is_secondary: bool,
}

/// The mark on an address (`proto` in `ip address`) by which a later process knows it as its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Holder {
    Balancer = 76,
    Agent = 77,
}

impl Netlink {
    pub fn addresses(&self) -> io::Result<Vec<Address>> {
        let messages = self.dump(RouteNetlinkMessage::GetAddress(AddressMessage::default()))?;
        let addresses = messages.iter().filter_map(|message| match message {
            RouteNetlinkMessage::NewAddress(address) => Address::from_message(address),
            _ => None,
        });
        Ok(addresses.collect())
    }

    /// Adds `vip` so that the kernel never picks it as a source. One that is there stays as it is.
    pub fn hold_address(&self, link: u32, vip: IpAddr, holder: Holder) -> io::Result<()> {
        let mut message = host_address(link, vip);
        message.attributes.push(AddressAttribute::Protocol(AddressProtocol::Other(holder as u8)));
        if vip.is_ipv4() {
            message.header.scope = AddressScope::Host;
        } else {
            let mut deprecated = CacheInfo::default();
            deprecated.ifa_valid = u32::MAX;
            message.attributes.extend([
                AddressAttribute::CacheInfo(deprecated),
                AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
            ]);
        }
        let request = RouteNetlinkMessage::NewAddress(message);
        tolerate(self.change(request, NLM_F_CREATE | NLM_F_EXCL), &[libc::EEXIST])
    }

    /// Undoes [`Self::hold_address`]. It is no error if the address or the link has gone.
    pub fn release_address(&self, link: u32, vip: IpAddr) -> io::Result<()> {
        let request = RouteNetlinkMessage::DelAddress(host_address(link, vip));
        tolerate(self.change(request, 0), &[libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENXIO])
    }
}

impl Address {
    pub fn subnet_holds(&self, ip: IpAddr) -> bool {
        IpNet::new(self.ip, self.prefix_length).is_ok_and(|subnet| subnet.contains(&ip))
    }

    pub(super) fn from_message(message: &AddressMessage) -> Option<Self> {
        let (mut local, mut peer, mut holder) = (None, None, None);
        for attribute in &message.attributes {
            match attribute {
                AddressAttribute::Local(ip) => local = Some(*ip),
                AddressAttribute::Address(ip) => peer = Some(*ip),
                AddressAttribute::Protocol(AddressProtocol::Other(mark)) => {
                    holder = [Holder::Balancer, Holder::Agent]
                        .into_iter()
                        .find(|holder| *holder as u8 == *mark);
                }
                _ => {}
            }
        }
        let header = &message.header;
        let unproven = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
        let avoided = AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated;
        Some(Self {
            link: header.index,
            ip: local.or(peer)?,
            prefix_length: header.prefix_len,
            holder,
            can_be_source: matches!(header.scope, AddressScope::Universe | AddressScope::Site)
                && !header.flags.intersects(unproven),
            is_secondary: header.flags.intersects(avoided),
        })
    }
}

fn host_address(link: u32, ip: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family_of(ip);
    message.header.index = link;
    message.header.prefix_len = IpNet::from(ip).prefix_len();
    message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    message
}
