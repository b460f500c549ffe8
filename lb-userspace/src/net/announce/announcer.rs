//! Makes the kernel's addresses and routes match the VIPs that should be announced.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Context;
use ipnet::IpNet;

use super::{frames, record::Record};
use crate::{
    config::{Announce, Node},
    net::{
        Holder, Link, Netlink,
        host::{Mirror, View},
        route::OwnRoute,
    },
    sys::packet_socket::PacketSocket,
};

/// Frames get lost, and a switch port may take seconds to start forwarding.
const ADVERTISE_AFTER: [Duration; 3] =
    [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

/// Withdraws all that the daemon with this state folder announced. Returns whether there was any.
pub fn undo(state_dir: &Path) -> anyhow::Result<bool> {
    let mut announcer = Announcer::open(state_dir)?;
    let had_any = !announcer.record.interfaces.is_empty();
    let (view, table) = (View::default(), Node::default().route_table);
    announcer.apply(&Netlink::open()?, &view, table, &BTreeMap::new(), Instant::now())?;
    Ok(had_any)
}

pub(in crate::net) struct Announcer {
    record: Record,
    /// `None` until the daemon knows, so that a restart withdraws nothing.
    wanted: Option<BTreeMap<IpAddr, Announce>>,
    /// The addresses that neighbours have been told of, or soon will be.
    advertised: BTreeSet<Holding>,
    advertisements: BTreeSet<(Instant, Holding)>,
    has_failed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Holding {
    link: u32,
    vip: IpAddr,
    mac: [u8; 6],
}

impl Announcer {
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            record: Record::read(state_dir)?,
            wanted: None,
            advertised: BTreeSet::new(),
            advertisements: BTreeSet::new(),
            has_failed: false,
        })
    }

    /// Returns whether this is news.
    pub fn want(&mut self, mut vips: BTreeMap<IpAddr, Announce>) -> bool {
        vips.retain(|_, how| *how != Announce::None);
        let is_news = self.wanted.as_ref() != Some(&vips);
        self.wanted = Some(vips);
        is_news
    }

    pub fn routes(&self, prefix: IpNet) -> bool {
        self.wanted.as_ref().and_then(|vips| vips.get(&prefix.addr())) == Some(&Announce::Route)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// After even the shortest loss of link, the cable may lead somewhere else.
    pub fn observe_link(&mut self, link: &Link) {
        if !link.is_running() {
            self.advertised.retain(|holding| holding.link != link.index);
        }
    }

    pub fn reconcile(&mut self, netlink: &Netlink, view: &View, table: u8, now: Instant) {
        let Some(wanted) = self.wanted.take() else { return };
        let outcome = self.apply(netlink, view, table, &wanted, now);
        self.wanted = Some(wanted);
        self.has_failed = outcome.is_err();
        if let Err(error) = outcome {
            tracing::error!("{error:#}");
        }
    }

    pub fn next_advertisement(&self) -> Option<Instant> {
        self.advertisements.first().map(|(at, _)| *at)
    }

    /// Sends the gratuitous ARP and neighbour advertisements that are due.
    pub fn advertise(&mut self, now: Instant) {
        if self.next_advertisement().is_none_or(|at| at > now) {
            return;
        }
        let due: Vec<_> = self.advertisements.extract_if(.., |(at, _)| *at <= now).collect();
        let mut due = due.iter().map(|(_, it)| it).filter(|it| self.advertised.contains(it));
        let sent = PacketSocket::sender().and_then(|socket| {
            due.try_for_each(|it| socket.send(it.link, &frames::advertisement(it.mac, it.vip)))
        });
        if let Err(error) = sent {
            tracing::warn!("cannot tell the neighbours that a VIP is here: {error}");
        }
    }

    /// Does all that it can, and returns the first error.
    fn apply(
        &mut self,
        netlink: &Netlink,
        view: &View,
        table: u8,
        wanted: &BTreeMap<IpAddr, Announce>,
        now: Instant,
    ) -> anyhow::Result<()> {
        let configured = || view.interfaces.iter().map(|(interface, _)| interface.name.clone());
        let in_use: BTreeSet<String> = configured().filter(|_| !wanted.is_empty()).collect();
        // A full disk must not keep a VIP from being announced.
        let recorded = self.record.set(&in_use | &self.record.interfaces);

        let mirror = Mirror::read(netlink).context("cannot read the host's addresses")?;
        let names: BTreeSet<String> = configured().chain(self.record.interfaces.clone()).collect();
        let own_links = mirror.links.values().filter(|link| names.contains(&link.name));
        let own_links: BTreeSet<u32> = own_links.map(|link| link.index).collect();
        let vips = |how| wanted.iter().filter(move |(_, it)| **it == how).map(|(vip, _)| *vip);

        let held = self.hold(netlink, &mirror, view, &own_links, vips(Announce::Address), now);
        let routed = route(netlink, view, table, &own_links, vips(Announce::Route));
        held.and(routed).and(recorded)?;
        self.record.set(in_use)
    }

    fn hold(
        &mut self,
        netlink: &Netlink,
        mirror: &Mirror,
        view: &View,
        own_links: &BTreeSet<u32>,
        vips: impl Iterator<Item = IpAddr>,
        now: Instant,
    ) -> anyhow::Result<()> {
        let homes: BTreeMap<IpAddr, &Link> =
            vips.filter_map(|vip| Some((vip, home(view, vip)?))).collect();
        let mut outcome = Ok(());
        for address in mirror.addresses().filter(|it| it.holder == Some(Holder::Balancer)) {
            let belongs = homes.get(&address.ip).is_some_and(|link| link.index == address.link);
            if own_links.contains(&address.link) && !belongs {
                let released = netlink.release_address(address.link, address.ip);
                outcome =
                    outcome.and(released.with_context(|| format!("cannot release {}", address.ip)));
            }
        }

        let mut holdings = BTreeSet::new();
        for (vip, link) in homes {
            if !mirror.places_of(vip).any(|place| place.link == link.index)
                && let Err(error) = netlink.hold_address(link.index, vip, Holder::Balancer)
            {
                outcome =
                    outcome.and(Err(error).context(format!("cannot add {vip} to {}", link.name)));
            } else if let Some(mac) = link.mac.filter(|_| link.is_running()) {
                holdings.insert(Holding { link: link.index, vip, mac });
            }
        }
        for holding in holdings.difference(&self.advertised) {
            self.advertisements.extend(ADVERTISE_AFTER.map(|delay| (now + delay, *holding)));
        }
        self.advertised = holdings;
        outcome
    }
}

/// The interface whose subnet holds `vip`, or else the first.
fn home(view: &View, vip: IpAddr) -> Option<&Link> {
    let mut on_link = view.sources.iter().filter(|own| own.subnet_holds(vip));
    let interface = on_link.find_map(|own| view.interface_on(own.link)).or(view.interfaces.first());
    interface.map(|(_, link)| link)
}

/// The routes lead out of a running interface, so that they go when the last one fails.
fn route(
    netlink: &Netlink,
    view: &View,
    table: u8,
    own_links: &BTreeSet<u32>,
    vips: impl Iterator<Item = IpAddr>,
) -> anyhow::Result<()> {
    let link = view.interfaces.iter().map(|(_, link)| link).find(|link| link.is_running());
    let wanted: BTreeSet<OwnRoute> = vips
        .filter_map(|vip| {
            Some(OwnRoute { table: table.into(), prefix: vip.into(), link: link?.index })
        })
        .collect();
    let present = netlink.own_routes().context("cannot read the announced routes")?;
    let present: BTreeSet<OwnRoute> =
        present.into_iter().filter(|it| own_links.contains(&it.link)).collect();

    let mut outcome = Ok(());
    for route in wanted.difference(&present) {
        let added = netlink.add_route(*route);
        outcome = outcome.and(added.with_context(|| format!("cannot announce {}", route.prefix)));
    }
    for route in present.difference(&wanted) {
        let removed = netlink.remove_route(*route);
        outcome = outcome.and(removed.with_context(|| format!("cannot withdraw {}", route.prefix)));
    }
    outcome
}
