//! The thread that turns the kernel's events and the daemon's wishes into updates.

use std::{
    collections::BTreeMap,
    io, mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Netlink, Update,
    announce::Announcer,
    events::{Event, Events},
    host::{Mirror, View},
    ports,
    roads::Roads,
};
use crate::{
    config::{Announce, Config, Node, Service},
    plan::Host,
};

/// Events come in bursts, and a route that is replaced may vanish for a moment.
const DEBOUNCE: Duration = Duration::from_millis(10);
/// Under endless churn, we rest this many times as long as we work.
const REST_FACTOR: u32 = 4;
const NEIGHBOUR_PAUSE: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// For what sends no event: the host's sockets, and the age of learnt MTUs.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(10);

pub(super) enum Command {
    Configure(Box<Settings>),
    ChangeBackends { added: Vec<IpAddr>, removed: Vec<IpAddr> },
    Announce(BTreeMap<IpAddr, Announce>),
    Settle(oneshot::Sender<()>),
}

pub(super) struct Settings {
    node: Node,
    services: BTreeMap<String, Service>,
}

pub(super) struct TooBig {
    pub source: IpAddr,
    pub backend: IpAddr,
    pub mtu: u32,
}

pub(super) struct Follower {
    netlink: Netlink,
    events: Events,
    settings: Settings,
    mirror: Mirror,
    view: watch::Sender<View>,
    host: Option<Arc<Host>>,
    roads: Roads,
    announcer: Announcer,
    updates: mpsc::UnboundedSender<Update>,
    waiters: Vec<oneshot::Sender<()>>,
    stale: Stale,
    review_at: Option<Instant>,
    rested_at: Instant,
    refresh_at: Option<Instant>,
    upkeep_at: Instant,
}

#[derive(Default)]
struct Stale {
    mirror: bool,
    host: bool,
    announcements: bool,
}

impl From<&Config> for Settings {
    fn from(config: &Config) -> Self {
        Self { node: config.node.clone(), services: config.services.clone() }
    }
}

impl Follower {
    pub fn open(
        settings: Settings,
        announcer: Announcer,
        updates: mpsc::UnboundedSender<Update>,
        view: watch::Sender<View>,
    ) -> io::Result<Self> {
        let now = Instant::now();
        let mut follower = Self {
            netlink: Netlink::open()?,
            // Subscribed before the first dump, so that nothing falls between them.
            events: Events::all()?,
            settings,
            mirror: Mirror::default(),
            view,
            host: None,
            roads: Roads::default(),
            announcer,
            updates,
            waiters: Vec::new(),
            stale: Stale { mirror: true, ..Stale::default() },
            review_at: None,
            rested_at: now,
            refresh_at: None,
            upkeep_at: now + UPKEEP_INTERVAL,
        };
        follower.review(now)?;
        Ok(follower)
    }

    pub async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut too_big: mpsc::Receiver<TooBig>,
    ) {
        loop {
            let deadline = self.deadline();
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => self.obey(command),
                    None => return,
                },
                events = self.events.next() => self.observe(events),
                Some(TooBig { source, backend, mtu }) = too_big.recv() => {
                    self.roads.lower_mtu(source, backend, mtu, Instant::now());
                }
                () = tokio::time::sleep_until(deadline.into()) => {}
            }
            self.work(Instant::now());
        }
    }

    fn deadline(&self) -> Instant {
        let patience = self.waiters.first().and_then(|_| self.roads.neighbours.awaited_until());
        [self.review_at, self.refresh_at, self.announcer.next_advertisement(), patience]
            .into_iter()
            .flatten()
            .fold(self.upkeep_at, Instant::min)
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Configure(settings) => {
                self.settings = *settings;
                self.stale.host = true;
            }
            Command::ChangeBackends { added, removed } => {
                removed.into_iter().for_each(|backend| self.roads.remove(backend));
                added.into_iter().for_each(|backend| self.roads.add(backend));
            }
            Command::Announce(vips) => self.stale.announcements |= self.announcer.want(vips),
            Command::Settle(waiter) => self.waiters.push(waiter),
        }
        self.observe(self.events.pending());
        self.review_at = Some(Instant::now());
    }

    fn observe(&mut self, events: io::Result<Vec<Event>>) {
        let events = events.unwrap_or_else(|error| {
            tracing::warn!("cannot read the kernel's network events: {error}");
            vec![Event::Overrun]
        });
        for event in events {
            let host_changed = match event {
                Event::Link(link) => {
                    self.announcer.observe_link(&link);
                    self.mirror.links.insert(link.index, link.clone()) != Some(link)
                }
                Event::LinkGone(index) => self.mirror.links.remove(&index).is_some(),
                Event::Address(address) => self.mirror.insert_address(address),
                Event::AddressGone(address) => {
                    self.mirror.remove_address(&address);
                    true
                }
                other => {
                    self.observe_routing(other);
                    false
                }
            };
            if host_changed {
                self.stale.host = true;
                // IPv4 routes go without notice when their link or address does.
                self.roads.doubt_all();
            }
        }
    }

    fn observe_routing(&mut self, event: Event) {
        match event {
            Event::Neighbour(entry) => self.roads.neighbours.observe(&entry),
            Event::NeighbourGone(entry) => self.roads.neighbours.observe_removal(&entry),
            Event::Route(prefix) => {
                self.roads.doubt(prefix);
                self.stale.announcements |= self.announcer.routes(prefix);
            }
            Event::Routing => self.roads.doubt_all(),
            _ => self.stale.mirror = true,
        }
    }

    fn work(&mut self, now: Instant) {
        if self.upkeep_at <= now {
            self.upkeep_at = now + UPKEEP_INTERVAL;
            self.roads.expire_mtus(now);
            self.stale.host |= self.host.as_ref().is_some_and(|host| host.nat_range.is_some());
            self.stale.announcements |= self.announcer.has_failed();
        }
        if self.refresh_at.take_if(|at| *at <= now).is_some() {
            self.roads.neighbours.refresh_lapsed(&self.netlink);
        }
        if self.review_at.take_if(|at| *at <= now).is_some()
            && let Err(error) = self.review(now)
        {
            tracing::warn!("cannot read the host's network, and will try again: {error}");
            self.stale.mirror = true;
            self.review_at = Some(now + RETRY_PAUSE);
        }
        self.announcer.advertise(now);
        self.report(None);

        let Stale { mirror, host, announcements } = self.stale;
        if mirror || host || announcements || self.roads.any_doubted() {
            self.review_at.get_or_insert(self.rested_at.max(now + DEBOUNCE));
        }
        if self.roads.neighbours.any_lapsed() {
            self.refresh_at.get_or_insert(now + NEIGHBOUR_PAUSE);
        }
        if !self.waiters.is_empty()
            && self.roads.neighbours.awaited_until().is_none_or(|until| until <= now)
        {
            self.waiters.drain(..).for_each(|waiter| waiter.send(()).unwrap_or(()));
        }
    }

    /// Brings everything that is stale up to date.
    fn review(&mut self, now: Instant) -> io::Result<()> {
        let stale = mem::take(&mut self.stale);
        if stale.mirror {
            self.mirror = Mirror::read(&self.netlink)?;
            self.roads.doubt_all();
            self.roads.neighbours.doubt_all();
        }
        let host_is_stale = stale.mirror || stale.host;
        let host = if host_is_stale { Some(self.review_host()?) } else { None };
        self.roads.ask(&self.netlink, &self.view.borrow(), now)?;
        let host = host.filter(|host| self.host.as_deref() != Some(host)).map(Arc::new);
        self.report(host);
        if host_is_stale || stale.announcements {
            let table = self.settings.node.route_table;
            self.announcer.reconcile(&self.netlink, &self.view.borrow(), table, now);
        }
        self.rested_at = Instant::now() + now.elapsed() * REST_FACTOR;
        Ok(())
    }

    fn review_host(&mut self) -> io::Result<Host> {
        let Settings { node, services } = &self.settings;
        let view = View::new(&self.mirror, &node.interfaces, services);
        let nat_range = ports::nat_range(node, services)?;
        let host = Host {
            interfaces: view.interfaces.iter().map(|(interface, _)| interface.clone()).collect(),
            addresses: self.mirror.addresses().map(|address| address.ip).collect(),
            shared_vips: view.shared_vips.clone(),
            nat_ports: ports::nat_ports(nat_range.clone(), services, &view.shared_vips)?,
            nat_range,
        };
        if *self.view.borrow() != view {
            for (interface, _) in &self.view.send_replace(view).interfaces {
                if let Err(error) = self.mirror.interface(&interface.name) {
                    tracing::warn!("waiting for {} to return: {error}", interface.name);
                }
            }
            self.roads.doubt_all();
        }
        Ok(host)
    }

    fn report(&mut self, host: Option<Arc<Host>>) {
        let roads = self.roads.take_changes(&self.mirror, &self.view.borrow());
        if host.is_some() {
            self.host.clone_from(&host);
        }
        if host.is_some() || !roads.is_empty() {
            // Fails only when the daemon is stopping.
            let _ = self.updates.send(Update { host, roads });
        }
    }
}
