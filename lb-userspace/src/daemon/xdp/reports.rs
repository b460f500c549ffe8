//! Subscribes to the agent of every listed backend, and tells the pools what it reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::OptionFuture;
use tokio::{sync::mpsc, time::sleep_until};
use tracing::{info, warn};

use super::rounds::Rounds;
use crate::{
    agent::reports::{Agents, Heard, Report, Subscription, listens_by_pool},
    api::proto::{AgentStatus, Status},
    config::{Endpoint, Forward, Listen, Protocol, Service},
    daemon::Pools,
    pool::{Agent, AgentReport, AgentState, Backend, Coverage, Pool},
    small_set::SmallSet,
};

/// For all backends together. One that reports more than its part is tried for every slot.
const MOST_SLOTS: usize = 4 << 20;
/// The pools hear of at most this many hosts at once, so that requests get their turn.
const LARGEST_BATCH: usize = 256;
/// After a batch that took all the news.
const BATCH_PAUSE: Duration = Duration::from_millis(20);

pub struct Reports {
    agents: Agents,
    news: mpsc::Receiver<(IpAddr, Heard)>,
    scopes: BTreeMap<String, Scope>,
    hosts: BTreeMap<IpAddr, Host>,
    by_pool: BTreeMap<String, BTreeSet<IpAddr>>,
    /// The sum of the sizes in `by_pool`.
    listed: usize,
    /// Hosts with news that their pools have yet to hear.
    untold: BTreeSet<IpAddr>,
    next_batch: Instant,
    /// Pools whose agents have changed since they were last planned.
    pub unplanned: Rounds,
}

/// What agents are asked about one pool.
struct Scope {
    listens: Arc<[Listen]>,
    services: BTreeSet<String>,
    has_nat: bool,
    hands_off: bool,
}

struct Host {
    pools: SmallSet<String>,
    state: AgentState,
    /// Why it is silent.
    fault: String,
    report: Option<Report>,
}

impl Reports {
    pub fn start() -> io::Result<Self> {
        let (agents, news) = Agents::start()?;
        Ok(Self {
            agents,
            news,
            scopes: BTreeMap::new(),
            hosts: BTreeMap::new(),
            by_pool: BTreeMap::new(),
            listed: 0,
            untold: BTreeSet::new(),
            next_batch: Instant::now(),
            unplanned: Rounds::new(Instant::now()),
        })
    }

    /// A pool that its services have left keeps its scope, since it still holds their connections.
    pub fn configure(&mut self, services: &BTreeMap<String, Service>) {
        let scope = |listens| Scope {
            listens,
            services: BTreeSet::new(),
            has_nat: false,
            hands_off: false,
        };
        let listens = listens_by_pool(services).into_iter();
        let mut scopes: BTreeMap<_, _> = listens.map(|(pool, it)| (pool, scope(it))).collect();
        for (name, service) in services {
            if service.listen.iter().all(|listen| listen.protocol != Protocol::Tcp) {
                continue;
            }
            for pool in service.pools.keys() {
                self.scopes.remove(pool);
                let Some(scope) = scopes.get_mut(pool) else { continue };
                scope.services.insert(name.clone());
                scope.has_nat |= service.forward == Forward::Nat;
                scope.hands_off |= service.hands_off();
            }
        }
        self.scopes.append(&mut scopes);
    }

    /// Gives pools that services left under an earlier daemon their scopes again.
    pub fn inherit(
        &mut self,
        services: &BTreeMap<String, Service>,
        pools: &Pools,
        was_used: impl Fn(&str, &str) -> bool,
    ) {
        let current: BTreeSet<_> =
            services.values().flat_map(|it| it.pools.keys()).map(String::as_str).collect();
        let unused: Vec<_> =
            pools.iter().map(|(name, _)| name).filter(|name| !current.contains(name)).collect();
        let mut former = services.clone();
        for (name, service) in &mut former {
            let left = unused.iter().filter(|pool| was_used(name, pool));
            service.pools = left.map(|&pool| (pool.to_owned(), 1)).collect();
        }
        self.configure(&former);
    }

    /// Follows the backends of the `regrouped` pools.
    pub fn survey(&mut self, regrouped: &BTreeSet<String>, pools: &mut Pools) {
        let mut affected = BTreeSet::new();
        for name in regrouped {
            if pools.get(name).is_none() {
                self.scopes.remove(name);
            }
            let backends = pools.get(name).map(Pool::backends).unwrap_or_default();
            let mut now: BTreeSet<_> = backends.iter().map(|it| it.endpoint().ip).collect();
            if !self.scopes.contains_key(name) {
                now.clear();
            }
            let before = self.by_pool.remove(name).unwrap_or_default();
            for &ip in now.difference(&before) {
                self.hosts.entry(ip).or_insert_with(Host::new).pools.insert(name.clone());
            }
            for ip in before.difference(&now) {
                self.hosts.get_mut(ip).expect("it was listed").pools.remove(name);
                pools.feed(name, |pool| pool.set_agent(endpoint(*ip), Agent::default()));
            }
            affected.extend(now.union(&before));
            self.listed = self.listed + now.len() - before.len();
            if !now.is_empty() {
                self.by_pool.insert(name.clone(), now);
            }
        }
        let changed = self.tell(affected, pools);
        self.unplanned.add_urgent(changed);
    }

    /// Returns when there is work for [`Reports::pass_on`]. Cancel-safe.
    pub async fn next(&mut self) {
        let round = OptionFuture::from(self.unplanned.due().map(|due| sleep_until(due.into())));
        let news = async {
            sleep_until(self.next_batch.into()).await;
            self.news.recv().await
        };
        tokio::select! {
            Some(()) = round => {}
            Some((ip, heard)) = news => self.note(ip, heard),
        }
    }

    pub fn pass_on(&mut self, pools: &mut Pools, now: Instant) {
        for _ in 0..LARGEST_BATCH {
            let Ok((ip, heard)) = self.news.try_recv() else {
                self.next_batch = now + BATCH_PAUSE;
                break;
            };
            self.note(ip, heard);
        }
        let untold = mem::take(&mut self.untold);
        let changed = self.tell(untold, pools);
        self.unplanned.add(changed);
        self.unplanned.advance(now);
    }

    /// Returns when something has been heard of every backend that matters to hand-off and
    /// that `may_answer`.
    pub async fn hear_all(&mut self, pools: &Pools, may_answer: impl Fn(&Backend) -> bool) {
        let hands_off = |name: &str| self.scopes.get(name).is_some_and(|scope| scope.hands_off);
        let backends = pools.iter().filter(|it| hands_off(it.0)).flat_map(|it| it.1.backends());
        let mut awaited: BTreeSet<_> = backends
            .filter(|backend| backend.agent().state == AgentState::Awaited && may_answer(backend))
            .map(|backend| backend.endpoint().ip)
            .collect();
        while !awaited.is_empty() {
            let (ip, heard) = self.news.recv().await.expect("`agents` holds a sender");
            awaited.remove(&ip);
            self.note(ip, heard);
        }
    }

    /// Passes on all that was heard, to be planned at once.
    pub fn pass_on_all(&mut self, pools: &mut Pools) {
        let untold = mem::take(&mut self.untold);
        let changed = self.tell(untold, pools);
        self.unplanned.add_urgent(changed);
    }

    pub fn describe(&self, status: &mut Status) {
        for pool in &mut status.pools {
            for backend in &mut pool.backends {
                let host = backend.address.parse().ok().and_then(|ip| self.hosts.get(&ip));
                let host = host.filter(|host| host.pools.contains(&pool.name));
                backend.agent = host.map(|host| host.describe(&pool.name));
            }
        }
    }

    fn note(&mut self, ip: IpAddr, heard: Heard) {
        let Some(host) = self.hosts.get_mut(&ip) else { return };
        let before = host.state;
        match heard {
            Heard::Report(report) => {
                (host.state, host.report) = (AgentState::Reporting, Some(report))
            }
            Heard::NoAgent => host.state = AgentState::Refused,
            Heard::Silent(fault) => (host.state, host.fault) = (AgentState::Silent, fault),
        }
        match (before, host.state) {
            (AgentState::Reporting | AgentState::Awaited, AgentState::Silent) => {
                warn!(kind = "health", backend = %ip, reason = host.fault, "no reports from {ip}")
            }
            (AgentState::Silent | AgentState::Refused, AgentState::Reporting) => {
                info!(kind = "health", backend = %ip, "the agent on {ip} is reporting")
            }
            _ => {}
        }
        self.untold.insert(ip);
    }

    /// Brings these hosts' subscriptions and pools up to date. Returns the pools to plan again.
    fn tell(&mut self, hosts: BTreeSet<IpAddr>, pools: &mut Pools) -> BTreeSet<String> {
        let most_slots = MOST_SLOTS / self.listed.max(1);
        let mut changed = BTreeSet::new();
        for ip in hosts {
            let Some(host) = self.hosts.get(&ip).filter(|host| !host.pools.is_empty()) else {
                self.hosts.remove(&ip);
                self.agents.forget(ip);
                continue;
            };
            let listed: Vec<_> = (host.pools.iter())
                .filter_map(|name| {
                    let backend = pools.get(name)?.backend(endpoint(ip))?;
                    Some((name, self.scopes.get(name)?, backend))
                })
                .collect();
            // For each service, the number of its pools in which the host is in service.
            let mut serving = BTreeMap::<_, usize>::new();
            for (_, scope, _) in listed.iter().filter(|it| it.2.drain_deadline().is_none()) {
                scope.services.iter().for_each(|name| *serving.entry(name).or_default() += 1);
            }

            let mut subscription =
                Subscription { pools: Vec::with_capacity(listed.len()), is_draining: false };
            let mut agents = Vec::new();
            for (name, scope, backend) in listed {
                let is_drained = backend.drain_deadline().is_some();
                subscription.is_draining |= backend.is_finishing();
                subscription.pools.push((name.clone(), scope.listens.clone()));
                let serves_elsewhere =
                    |name| serving.get(name).is_some_and(|&count| count > usize::from(!is_drained));
                let coverage = match scope.services.iter().any(serves_elsewhere) {
                    true => Coverage::Shared,
                    false if scope.has_nat => Coverage::Partial,
                    false => Coverage::Exact,
                };
                let agent = host.for_pool(name, coverage, most_slots);
                if !agent.holds_as(backend.agent()) {
                    changed.insert(name.clone());
                }
                agents.push((name, agent));
            }
            for (name, agent) in agents {
                pools.feed(name, |pool| pool.set_agent(endpoint(ip), agent));
            }
            self.agents.subscribe(ip, subscription);
        }
        changed
    }
}

impl Host {
    fn new() -> Self {
        let (pools, fault, report) = Default::default();
        Self { pools, state: AgentState::Awaited, fault, report }
    }

    fn for_pool(&self, pool: &str, coverage: Coverage, most_slots: usize) -> Agent {
        let report = self.report.as_ref().and_then(|report| {
            let holding = report.holding(pool)?;
            let slots: Vec<_> = holding.slots.iter().take(most_slots + 1).collect();
            Some(AgentReport {
                taken: report.taken,
                connections: holding.connections.into(),
                load: report.load,
                slots: (slots.len() <= most_slots).then(|| slots.into()),
            })
        });
        let is_newly_asked = self.state == AgentState::Reporting && report.is_none();
        let state = if is_newly_asked { AgentState::Awaited } else { self.state };
        Agent { state, report, coverage }
    }

    fn describe(&self, pool: &str) -> AgentStatus {
        let report = self.report.as_ref().filter(|_| self.state == AgentState::Reporting);
        let holding = report.and_then(|report| report.holding(pool));
        let (state, reason) = match self.state {
            AgentState::Reporting if holding.is_some() => ("reporting", ""),
            AgentState::Refused if self.report.is_some() => ("stopped", ""),
            AgentState::Refused => ("none", ""),
            AgentState::Silent => ("silent", self.fault.as_str()),
            _ => ("awaited", ""),
        };
        AgentStatus {
            state: state.into(),
            reason: reason.into(),
            connections: holding.map_or(0, |holding| holding.connections.into()),
            load: report.map_or(0.0, |report| report.load),
        }
    }
}

/// Only NAT's backends have a port, and they have no agent.
fn endpoint(ip: IpAddr) -> Endpoint {
    Endpoint { ip, port: None }
}
