//! Asks the kernel how it would reach an address, and adds routes of our own.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NLM_F_APPEND, NLM_F_CREATE},
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        route::{
            RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags,
            RouteProtocol, RouteScope, RouteType, RouteVia,
        },
    },
};

use super::{
    Holder, Netlink,
    netlink::{family_of, tolerate},
};

/// Marks our routes. It must not be `kernel`, which BIRD ignores.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(Holder::Balancer as u8);

/// The kernel's answer for one destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Local,
    /// No route, or one that discards.
    Unreachable,
    /// It adds MPLS labels or another header.
    Encapsulated,
    Unicast {
        /// The kernel's choice first, then the other live hops of a multipath route.
        hops: Vec<Hop>,
        source: Option<IpAddr>,
        mtu: Option<u32>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hop {
    pub link: u32,
    /// May be of the other family (RFC 8950).
    pub gateway: Option<IpAddr>,
}

/// A route of ours, straight out of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OwnRoute {
    pub table: u32,
    pub prefix: IpNet,
    pub link: u32,
}

impl Netlink {
    /// The links by which the kernel may send to `destination`.
    pub fn links_to(&self, destination: IpAddr) -> io::Result<Vec<u32>> {
        Ok(self.route_to(destination)?.hops().iter().map(|hop| hop.link).collect())
    }

    pub(super) fn route_to(&self, destination: IpAddr) -> io::Result<Route> {
        let Some(chosen) = self.look_up(destination, RouteFlags::empty())? else {
            return Ok(Route::Unreachable);
        };
        match chosen.header.kind {
            RouteType::Local => return Ok(Route::Local),
            RouteType::Unicast => {}
            _ => return Ok(Route::Unreachable),
        }
        if is_encapsulated(&chosen.attributes) {
            return Ok(Route::Encapsulated);
        }
        let Some(link) = output_link(&chosen) else { return Ok(Route::Unreachable) };
        let first = Hop { link, gateway: gateway(&chosen.attributes) };
        let source = chosen.attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::PrefSource(address) => ip(address),
            _ => None,
        });

        // The table's entry lists the other hops. Its MTU is also free of what the host's own
        // sockets have learnt, which would expire without an event.
        let (mut hops, mut mtu) = (vec![first], None);
        if (first.gateway.is_some() || route_mtu(&chosen).is_some())
            && let Some(entry) = self.look_up(destination, RouteFlags::FibMatch)?
        {
            hops.extend(live_hops(&entry).filter(|hop| *hop != first));
            mtu = route_mtu(&entry);
        }
        Ok(Route::Unicast { hops, source, mtu })
    }

    pub(crate) fn add_route(&self, route: OwnRoute) -> io::Result<()> {
        let request = RouteNetlinkMessage::NewRoute(route.to_message());
        tolerate(self.change(request, NLM_F_CREATE | NLM_F_APPEND), &[libc::EEXIST])
    }

    pub(crate) fn remove_route(&self, route: OwnRoute) -> io::Result<()> {
        let request = RouteNetlinkMessage::DelRoute(route.to_message());
        tolerate(self.change(request, 0), &[libc::ESRCH, libc::ENODEV])
    }

    /// Of every table, since the config may have named another before.
    pub(super) fn own_routes(&self) -> io::Result<Vec<OwnRoute>> {
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut filter = RouteMessage::default();
            filter.header.address_family = family;
            filter.header.protocol = PROTOCOL;
            let messages = self.dump(RouteNetlinkMessage::GetRoute(filter))?;
            routes.extend(messages.iter().filter_map(|message| match message {
                RouteNetlinkMessage::NewRoute(route) if route.header.address_family == family => {
                    let table = route.header.table.into();
                    Some(OwnRoute { table, prefix: prefix(route)?, link: output_link(route)? })
                }
                _ => None,
            }));
        }
        Ok(routes)
    }

    fn look_up(&self, destination: IpAddr, flags: RouteFlags) -> io::Result<Option<RouteMessage>> {
        // What the kernel says for: no route, `unreachable`, `prohibit`, `blackhole`, no IPv6.
        const NO_WAY: [i32; 5] =
            [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL, libc::EOPNOTSUPP];
        let mut request = message_for(destination.into());
        request.header.flags = flags;
        match self.get(RouteNetlinkMessage::GetRoute(request)) {
            Ok(RouteNetlinkMessage::NewRoute(route)) => Ok(Some(route)),
            Err(error) if !error.raw_os_error().is_some_and(|code| NO_WAY.contains(&code)) => {
                Err(error)
            }
            _ => Ok(None),
        }
    }
}

impl Route {
    pub fn hops(&self) -> &[Hop] {
        match self {
            Self::Unicast { hops, .. } => hops,
            _ => &[],
        }
    }
}

impl OwnRoute {
    fn to_message(self) -> RouteMessage {
        let mut message = message_for(self.prefix);
        message.header.protocol = PROTOCOL;
        message.header.kind = RouteType::Unicast;
        message.header.scope = RouteScope::Link;
        message
            .attributes
            .extend([RouteAttribute::Table(self.table), RouteAttribute::Oif(self.link)]);
        message
    }
}

pub(super) fn prefix(route: &RouteMessage) -> Option<IpNet> {
    let default = match route.header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let destination = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(address) => ip(address),
        _ => None,
    });
    IpNet::new(destination.unwrap_or(default), route.header.destination_prefix_length).ok()
}

fn message_for(prefix: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family_of(prefix.addr());
    message.header.destination_prefix_length = prefix.prefix_len();
    message.attributes.push(RouteAttribute::Destination(prefix.addr().into()));
    message
}

fn live_hops(route: &RouteMessage) -> impl Iterator<Item = Hop> {
    let hops = route.attributes.iter().flat_map(|attribute| match attribute {
        RouteAttribute::MultiPath(hops) => hops.as_slice(),
        _ => &[],
    });
    hops.filter(|hop| !hop.flags.contains(RouteNextHopFlags::Dead))
        .filter(|hop| !is_encapsulated(&hop.attributes))
        .map(|hop| Hop { link: hop.interface_index, gateway: gateway(&hop.attributes) })
}

fn output_link(route: &RouteMessage) -> Option<u32> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(link) => Some(*link),
        _ => None,
    })
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(ip)) => Some((*ip).into()),
        RouteAttribute::Via(RouteVia::Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}

fn is_encapsulated(attributes: &[RouteAttribute]) -> bool {
    attributes.iter().any(|attribute| matches!(attribute, RouteAttribute::Encap(_)))
}

fn route_mtu(route: &RouteMessage) -> Option<u32> {
    let mut metrics = route.attributes.iter().flat_map(|attribute| match attribute {
        RouteAttribute::Metrics(metrics) => metrics.as_slice(),
        _ => &[],
    });
    metrics.find_map(|metric| match metric {
        RouteMetric::Mtu(mtu) if *mtu != 0 => Some(*mtu),
        _ => None,
    })
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}
