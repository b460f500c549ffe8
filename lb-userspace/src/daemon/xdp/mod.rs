//! The XDP tier: joins the pools and the host's network into a plan, and runs the dataplane.

mod drift;
mod explain;
mod inspect;
mod meter;
mod reports;
mod roads;
mod rounds;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{File, TryLockError},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout;
use tracing::{info, warn};

use self::{
    meter::{Meter, Reading},
    reports::Reports,
    roads::Roads,
};
use super::{Pools, Reach, Refusal, Tier, wait};
use crate::{
    api::proto::{Explanation, ReasonCount, Status},
    capture::{Order, Source},
    config::{Announce, Config, Forward, Node, Service},
    dataplane::{self, Dataplane},
    doctor::Findings,
    health::Route,
    net::{self, Network, Update},
    plan::{Plan, Road},
    pool::Backend,
    probe_road::ProbeRoad,
    slow_path::SlowPath,
};

pub struct Xdp {
    dataplane: Dataplane,
    network: Network,
    probe_road: ProbeRoad,
    slow_path: Option<SlowPath>,
    roads: Roads,
    meter: Meter,
    reports: Reports,
    plan: Plan,
    /// The dataplane has yet to take `plan`.
    plan_is_new: bool,
    node: Node,
    /// The node settings that the dataplane was last loaded with.
    loaded: Node,
    /// Whether this host has an IPv4 and an IPv6 address to probe from.
    can_probe: [bool; 2],
    announced: BTreeMap<IpAddr, Announce>,
    takes_over: bool,
    /// Until the first survey, and only after an earlier daemon.
    inherited_uses: Option<Uses>,
    undo: Undo,
    _pin_lock: File,
}

/// Whether a pool may hold a service's flows.
type Uses = Box<dyn Fn(&str, &str) -> bool>;

pub enum Event {
    Network(Update),
    Meter(Reading),
    Reports,
}

/// Withdraws and detaches what a daemon left behind. False if there was nothing.
pub fn undo(state_dir: &Path, pin_dir: &Path) -> Result<bool> {
    let _lock = pin_dir.exists().then(|| lock(pin_dir)).transpose()?;
    let withdrew = net::announce::undo(state_dir);
    Ok(dataplane::detach(pin_dir)? | withdrew?)
}

impl Xdp {
    /// Changes nothing for packets. Needs tokio's multi-thread runtime.
    pub fn open(config: &Config, settings: dataplane::Settings, state_dir: &Path) -> Result<Self> {
        net::check(config)?;
        let undo = Undo { state_dir: state_dir.into(), pin_dir: settings.pin_dir.clone() };
        let takes_over = dataplane::is_pinned(&undo.pin_dir);
        let early_lock = undo.pin_dir.exists().then(|| lock(&undo.pin_dir)).transpose()?;
        let dataplane = Dataplane::open(settings)?;
        crate::privilege::give_up_mounting()?;
        let pin_lock = early_lock.map_or_else(|| lock(&undo.pin_dir), Ok)?;
        let network = Network::start(config, state_dir)?;
        Ok(Self {
            probe_road: ProbeRoad::open(dataplane.replay(), network.handle())?,
            can_probe: can_probe(&network),
            inherited_uses: Some(Box::new(dataplane.inherited_uses()?) as Uses)
                .filter(|_| takes_over),
            dataplane,
            network,
            slow_path: None,
            roads: Roads::default(),
            meter: Meter::new(),
            reports: Reports::start().context("cannot start the thread that listens to agents")?,
            plan: Plan::default(),
            plan_is_new: true,
            node: config.node.clone(),
            loaded: config.node.clone(),
            announced: BTreeMap::new(),
            takes_over,
            undo,
            _pin_lock: pin_lock,
        })
    }

    /// The addresses that tunnels come from, which agents must accept.
    pub fn sources(&self) -> BTreeSet<IpAddr> {
        let backends = self.plan.pools.values().flat_map(|pool| &pool.backends);
        let used: BTreeSet<_> = backends
            .filter_map(|backend| match backend.road {
                Some(Road::Via(hop)) => Some(hop.source),
                _ => self.network.handle().source_for(backend.endpoint.ip),
            })
            .collect();
        let own = FAMILIES.into_iter().filter_map(|any| self.network.handle().source_for(any));
        if used.is_empty() { own.collect() } else { used }
    }

    fn follow_network(&mut self, Update { host, roads }: Update, pools: &mut Pools) {
        if let Some(host) = host {
            self.roads.follow_host(&host.addresses, pools);
            (self.plan.host, self.plan_is_new) = (host, true);
            let now_can_probe = can_probe(&self.network);
            if std::mem::replace(&mut self.can_probe, now_can_probe) != now_can_probe {
                pools.doubt_reach();
            }
        }
        self.roads.learn(roads, pools);
    }

    fn unprobed_families(&self) -> impl Iterator<Item = String> {
        let tunnelled = self.plan.services.values().filter(|it| it.forward != Forward::Nat);
        let vips = tunnelled.flat_map(|service| &service.listen).map(|listen| listen.address);
        let lacking = vips.filter(|&vip| !self.can_send_to(vip));
        let versions: BTreeSet<_> = lacking.map(|vip| if vip.is_ipv4() { 4 } else { 6 }).collect();
        versions.into_iter().map(|version| {
            format!(
                "checks cannot take the clients' road to IPv{version} VIPs, as this host has no \
                 other IPv{version} address to probe from; add one"
            )
        })
    }
}

impl Reach for Xdp {
    fn can_send_to(&self, vip: IpAddr) -> bool {
        self.can_probe[usize::from(vip.is_ipv6())]
    }

    fn is_this_host(&self, backend: IpAddr) -> bool {
        self.roads.to(backend) == Some(Road::Local)
    }

    fn is_pending(&self, backend: IpAddr) -> bool {
        self.roads.is_pending(backend)
    }
}

impl Tier for Xdp {
    type Event = Event;

    fn route(&self) -> Arc<dyn Route> {
        Arc::new(self.probe_road.clone())
    }

    fn takes_over(&self) -> bool {
        self.takes_over
    }

    fn admit(&self, config: &Config) -> Result<()> {
        net::check(config)
    }

    fn configure(&mut self, config: &Config) {
        self.network.set_config(config);
        self.node.clone_from(&config.node);
        if *self.plan.services != config.services {
            self.roads.configure(config);
            self.reports.configure(&config.services);
            (self.plan.services, self.plan_is_new) = (Arc::new(config.services.clone()), true);
        }
    }

    fn survey(&mut self, pools: &mut Pools) {
        if let Some(was_used) = self.inherited_uses.take() {
            self.reports.inherit(&self.plan.services, pools, was_used);
        }
        let regrouped = pools.take_regrouped();
        self.reports.survey(&regrouped, pools);
        let (added, removed) = self.roads.survey(regrouped, pools);
        if !added.is_empty() || !removed.is_empty() {
            self.network.change_backends(added, removed);
        }
    }

    fn catch_up(&mut self, pools: &mut Pools, patience: Duration) {
        self.survey(pools);
        let update = wait(timeout(patience, self.network.settled()));
        if let Some(update) = update.ok().or_else(|| self.network.next().now_or_never()) {
            self.follow_network(update, pools);
        }
    }

    fn hands_off(&self) -> bool {
        self.plan.services.values().any(Service::hands_off)
    }

    fn prepare(&mut self, pools: &mut Pools, patience: Duration) -> Result<()> {
        // Loads the program and builds the tables while the agents answer.
        self.apply(pools)?;
        let may_answer = |backend: &Backend| {
            backend.keeps_tcp() && self.roads.to(backend.endpoint().ip).is_some()
        };
        // Whoever has not answered by then is tried for every connection.
        let _ = wait(timeout(patience, self.reports.hear_all(pools, may_answer)));
        self.reports.pass_on_all(pools);
        Ok(())
    }

    fn apply(&mut self, pools: &Pools) -> Result<()> {
        let (began, reported) = (Instant::now(), self.reports.unplanned.take());
        for name in
            pools.changed().chain(reported.iter().map(String::as_str)).collect::<BTreeSet<_>>()
        {
            self.plan.set_pool(name, pools.get(name), |backend| self.roads.to(backend));
            self.plan_is_new = true;
        }
        if needs_new_generation(&self.loaded, &self.node) {
            self.dataplane.reconfigure(&self.node, &self.plan)?;
            self.loaded.clone_from(&self.node);
        } else if self.plan_is_new {
            self.dataplane.apply(&self.plan)?;
        }
        self.plan_is_new = false;
        if !reported.is_empty() {
            self.reports.unplanned.note_work(began, Instant::now());
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        let (punts, replay) = (self.dataplane.punts()?, self.dataplane.replay());
        let slow_path =
            SlowPath::spawn(punts, replay, self.probe_road.clone(), self.network.handle());
        self.slow_path = Some(slow_path?);
        self.dataplane.attach()?;
        let how = if self.takes_over { "took over" } else { "attached to" };
        info!(
            kind = "daemon",
            "{how} {} in {} mode",
            self.node.interfaces.join(", "),
            self.node.xdp_mode
        );
        self.unprobed_families().for_each(|warning| warn!("{warning}"));
        Ok(())
    }

    fn announce(&mut self, services: BTreeSet<String>) {
        let services = services.iter().filter_map(|name| self.plan.services.get(name));
        self.announced = services
            .filter(|service| service.announce != Announce::None)
            .flat_map(|service| service.listen.iter().map(|it| (it.address, service.announce)))
            .collect();
        self.network.announce(self.announced.clone());
    }

    async fn next_event(&mut self) -> Event {
        tokio::select! {
            update = self.network.next() => Event::Network(update),
            reading = self.meter.next() => Event::Meter(reading),
            () = self.reports.next() => Event::Reports,
        }
    }

    fn handle(&mut self, event: Event, pools: &mut Pools, now: Instant) {
        if let Err(error) = self.dataplane.untap_if_over() {
            warn!("the program for captures is still attached: {error:#}");
        }
        match event {
            Event::Network(update) => self.follow_network(update, pools),
            Event::Meter(reading) => self.meter.take(reading, &mut self.dataplane, pools, now),
            Event::Reports => self.reports.pass_on(pools, now),
        }
    }

    fn obstacle(&self) -> Option<String> {
        let interfaces = || self.node.interfaces.join(", ");
        (!self.dataplane.is_attached())
            .then(|| format!("the program is not on all of {}", interfaces()))
    }

    fn describe(&self, status: &mut Status) {
        status.interfaces.clone_from(&self.node.interfaces);
        status.xdp_mode = self.node.xdp_mode.to_string();
        status.attached = self.dataplane.is_attached();
        status.warnings.extend(self.obstacle().into_iter().chain(self.unprobed_families()));
        for service in &mut status.services {
            service.announced = self.plan.services.get(&service.name).is_some_and(|service| {
                let mut ways = service.listen.iter().map(|it| self.announced.get(&it.address));
                ways.all(|way| way == Some(&service.announce))
            });
        }
        let drops = self.slow_path.iter().flat_map(SlowPath::drops);
        status.slow_path_drops = drops.map(|(reason, packets)| (reason.into(), packets)).collect();

        let counters = self.dataplane.counters();
        let count = |&(reason, packets): &(dataplane::Reason, u64)| ReasonCount {
            reason: reason.name().into(),
            verdict: reason.verdict().name().into(),
            packets,
            meaning: reason.meaning().into(),
        };
        status.packets = counters.reasons.iter().map(count).collect();
        self.meter.describe(status, &counters);
        self.reports.describe(status);
    }

    fn explain(
        &self,
        client: &str,
        destination: &str,
        pools: &Pools,
    ) -> Result<Explanation, Refusal> {
        explain::explain(client, destination, &self.dataplane.replay(), &self.plan, pools)
    }

    fn examine(
        &self,
        config: &Config,
        pools: &Pools,
        only: Option<&str>,
    ) -> Result<BoxFuture<'static, Findings>, Refusal> {
        Ok(inspect::examine(self, config.clone(), pools, only).boxed())
    }

    fn tap(&mut self, order: &Order) -> Result<Source, Refusal> {
        inspect::tap(&mut self.dataplane, order)
    }

    fn detach(mut self) -> Result<()> {
        // The follower would put back a VIP that vanished behind its back.
        self.network.announce(BTreeMap::new());
        wait(self.network.settled());
        let Undo { state_dir, pin_dir } = std::mem::take(&mut self.undo);
        drop(self);
        undo(&state_dir, &pin_dir).map(drop)
    }
}

#[derive(Default)]
struct Undo {
    state_dir: PathBuf,
    pin_dir: PathBuf,
}

const FAMILIES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

fn can_probe(network: &Network) -> [bool; 2] {
    FAMILIES.map(|any| network.handle().source_for(any).is_some())
}

/// The other settings reach the dataplane through the plan, or not at all.
fn needs_new_generation(loaded: &Node, wanted: &Node) -> bool {
    let Node { interfaces, nat_ports, route_table, resolvers, api, metrics, .. } = loaded.clone();
    *loaded
        != Node { interfaces, nat_ports, route_table, resolvers, api, metrics, ..wanted.clone() }
}

/// Two daemons with state of their own could still be given the same pins.
fn lock(pin_dir: &Path) -> Result<File> {
    let shown = pin_dir.display();
    let folder =
        File::open(pin_dir).with_context(|| format!("cannot open {shown}; run as root"))?;
    match folder.try_lock() {
        Ok(()) => Ok(folder),
        Err(TryLockError::WouldBlock) => bail!(
            "a running daemon is using {shown}; reach it with --socket, or give this one its own \
             --pin-dir"
        ),
        Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {shown}")),
    }
}
