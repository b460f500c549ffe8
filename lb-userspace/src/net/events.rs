//! The kernel's notices of change.

use std::{io, os::fd::OwnedFd};

use ipnet::IpNet;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use rtnetlink::{
    MulticastGroup as Group,
    packet_core::NetlinkPayload,
    packet_route::RouteNetlinkMessage as Message,
    sys::{Socket, protocols::NETLINK_ROUTE},
};
use tokio::io::unix::AsyncFd;

use super::{
    Address, Link, messages,
    neighbours::Entry,
    netlink::{DATAGRAM_SIZE, parse},
    route,
};
use crate::sys::readiness::readiness;

const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const QUEUE_BYTES: usize = 4 << 20;
/// Bounds the work between two looks at everything else.
const DATAGRAMS_PER_BATCH: usize = 1024;

/// Wakes its owner when a link or an address changes.
pub struct LinkChanges(Events);

impl LinkChanges {
    pub fn open() -> io::Result<Self> {
        Events::subscribe(&[Group::Link, Group::Ipv4Ifaddr, Group::Ipv6Ifaddr]).map(Self)
    }

    /// Returns once anything has changed since the last call. Cancel-safe.
    pub async fn changed(&mut self) -> io::Result<()> {
        self.0.next().await.map(drop)
    }
}

pub(super) enum Event {
    Link(Link),
    LinkGone(u32),
    Address(Address),
    AddressGone(Address),
    Neighbour(Entry),
    NeighbourGone(Entry),
    /// A route to this prefix came, went or changed.
    Route(IpNet),
    /// A rule or next-hop object changed, which may affect any route.
    Routing,
    /// Events were lost, and all that came before this one are void.
    Overrun,
}

pub(super) struct Events {
    socket: Socket,
    readiness: AsyncFd<OwnedFd>,
}

impl Events {
    pub fn all() -> io::Result<Self> {
        let events = Self::subscribe(&[
            Group::Link,
            Group::Neigh,
            Group::Ipv4Ifaddr,
            Group::Ipv6Ifaddr,
            Group::Ipv4Route,
            Group::Ipv6Route,
            Group::Ipv4Rule,
            Group::Ipv6Rule,
            Group::Nexthop,
        ])?;
        // Refused in a user namespace, where the default size only means more overruns.
        let _ = setsockopt(&events.socket, RcvBufForce, &QUEUE_BYTES);
        Ok(events)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> io::Result<Vec<Event>> {
        loop {
            if let Ok(events) = self.readiness.readable().await?.try_io(|_| self.read()) {
                return events;
            }
        }
    }

    /// What has already arrived, which may be nothing.
    pub fn pending(&self) -> io::Result<Vec<Event>> {
        match self.read() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Vec::new()),
            other => other,
        }
    }

    fn subscribe(groups: &[Group]) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in groups {
            socket.add_membership(*group as u32)?;
        }
        Ok(Self { readiness: readiness(&socket)?, socket })
    }

    fn read(&self) -> io::Result<Vec<Event>> {
        let socket = &self.socket;
        let mut events = Vec::new();
        let mut datagram = Vec::with_capacity(DATAGRAM_SIZE);
        for count in 0..DATAGRAMS_PER_BATCH {
            datagram.clear();
            match socket.recv(&mut datagram, 0) {
                Ok(_) => events.extend(events_in(&datagram)),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    // What is still queued is older than the gap, and would undo the new dump.
                    while socket.recv(&mut &mut [0u8][..], 0).is_ok() {}
                    return Ok(vec![Event::Overrun]);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && count > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(events)
    }
}

fn events_in(datagram: &[u8]) -> impl Iterator<Item = Event> {
    messages(datagram).filter_map(|raw| {
        if matches!(raw.message_type(), RTM_NEWNEXTHOP | RTM_DELNEXTHOP) {
            return Some(Event::Routing);
        }
        let NetlinkPayload::InnerMessage(message) = parse(raw)? else { return None };
        match message {
            Message::NewLink(link) => Link::from_message(&link).map(Event::Link),
            Message::DelLink(link) => Link::from_message(&link).map(|it| Event::LinkGone(it.index)),
            Message::NewAddress(address) => Address::from_message(&address).map(Event::Address),
            Message::DelAddress(address) => Address::from_message(&address).map(Event::AddressGone),
            Message::NewNeighbour(entry) => Entry::from_message(&entry).map(Event::Neighbour),
            Message::DelNeighbour(entry) => Entry::from_message(&entry).map(Event::NeighbourGone),
            Message::NewRoute(route) | Message::DelRoute(route) => {
                route::prefix(&route).map(Event::Route)
            }
            Message::NewRule(_) | Message::DelRule(_) => Some(Event::Routing),
            _ => None,
        }
    })
}
