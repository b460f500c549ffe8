//! Publishes the daemon's pools to the workers, and tells the pools what the workers saw.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use ring::hmac;
use rustls::pki_types::ServerName;

use crate::{
    config::{BackendAddress, Endpoint, Scheduler, http::Upstream},
    daemon::Pools,
    pool::{self, Flows, Picker, Schedule, State, Tables},
    proxy::{
        live::{Backend, Pool, Target, View},
        upstream::Connector,
    },
};

/// For so long after a new config, a pool without members is taken to be waiting for them.
const FIRST_ANSWER: Duration = Duration::from_secs(5);

/// What the config says about reaching one pool's backends.
pub struct Dialling {
    pub pool: Arc<Pool>,
    pub settings: Upstream,
    /// For backends that name none.
    pub port: u16,
    pub connector: Option<Arc<Connector>>,
}

pub struct LivePools {
    configured: BTreeMap<String, Dialling>,
    /// Also of the pools that have left the config, and are finishing their requests.
    listed: BTreeMap<String, Listed>,
    cookie_key: hmac::Key,
    tables: Tables,
    workers: usize,
    configured_at: Instant,
}

#[derive(Default)]
struct Listed {
    backends: BTreeMap<Endpoint, Arc<Backend>>,
    is_ready: bool,
}

/// A pool as it is until the daemon's is published.
pub fn empty() -> Pool {
    let schedule = Schedule::new(Scheduler::RoundRobin, 2, Vec::new()).expect("2 is prime");
    Pool::new(View {
        picker: Picker::new(schedule, &mut Tables::default()),
        targets: Vec::new(),
        by_token: Default::default(),
        settings: Upstream::default(),
        budgets: Arc::default(),
    })
}

impl LivePools {
    pub fn new(workers: usize) -> Self {
        Self {
            configured: BTreeMap::new(),
            listed: BTreeMap::new(),
            cookie_key: hmac::Key::new(hmac::HMAC_SHA256, &[]),
            tables: Tables::default(),
            workers,
            configured_at: Instant::now(),
        }
    }

    pub fn configure(
        &mut self,
        dialling: BTreeMap<String, Dialling>,
        key: hmac::Key,
        pools: &Pools,
    ) {
        (self.configured, self.cookie_key, self.configured_at) = (dialling, key, Instant::now());
        pools.iter().for_each(|(name, _)| self.follow(name, pools));
    }

    pub fn get(&self, name: &str) -> Option<&Pool> {
        self.configured.get(name).map(|dialling| &*dialling.pool)
    }

    pub fn backend(&self, pool: &str, endpoint: Endpoint) -> Option<&Backend> {
        self.listed.get(pool)?.backends.get(&endpoint).map(Arc::as_ref)
    }

    pub fn is_ready(&self, name: &str) -> bool {
        self.listed.get(name).is_some_and(|listed| listed.is_ready)
    }

    /// A pool that has left the config keeps its last view, for requests that were routed before.
    pub fn follow(&mut self, name: &str, pools: &Pools) {
        let mut before = self.listed.remove(name).unwrap_or_default().backends;
        if let Some(pool) = pools.get(name) {
            let backends = pool.backends().iter().map(|backend| {
                let endpoint = backend.endpoint();
                let live =
                    before.remove(&endpoint).unwrap_or_else(|| Backend::new(endpoint).into());
                live.takes_new.store(backend.takes_new(), Relaxed);
                (endpoint, live)
            });
            self.listed
                .insert(name.into(), Listed { backends: backends.collect(), is_ready: false });
            self.publish(name, pool, pools);
            self.note_readiness(name, pool);
        }
        before.values().for_each(|backend| backend.gone.store(true, Relaxed));
    }

    pub fn eject_suspects(&self, pools: &mut Pools, now: Instant) {
        for (name, listed) in &self.listed {
            for backend in listed.backends.values().filter(|backend| backend.take_suspicion()) {
                pools.feed(name, |pool| pool.eject(backend.endpoint, now));
            }
        }
    }

    /// Counts the requests of the pools that drain, or in a round of all. Says whether any drains.
    pub fn count(&mut self, pools: &mut Pools, is_round: bool, now: Instant) -> bool {
        let mut any_drains = false;
        for (name, Listed { backends, .. }) in &self.listed {
            let drains = pools.get(name).is_some_and(pool::Pool::wants_flow_counts);
            any_drains |= drains;
            if !drains && !is_round {
                continue;
            }
            pools.feed(name, |pool| {
                let in_flight =
                    |endpoint| backends.get(&endpoint).map_or(0, |it| it.in_flight.get());
                pool.count_flows(now, |endpoint| Flows { tcp: in_flight(endpoint), udp: 0 });
                for backend in backends.values().filter(|_| is_round) {
                    if let Some(latency) = backend.take_latency() {
                        pool.time_requests(backend.endpoint, latency, now);
                    }
                }
            });
        }
        if is_round {
            pools.iter().for_each(|(name, pool)| self.note_readiness(name, pool));
        }
        any_drains
    }

    fn note_readiness(&mut self, name: &str, pool: &pool::Pool) {
        if let Some(listed) = self.listed.get_mut(name) {
            listed.is_ready = pool.is_ready();
        }
        let is_unfilled = pool.schedule().entries().is_empty();
        let is_warming = pool.backends().iter().any(|backend| backend.state() == State::Unknown)
            || is_unfilled && self.configured_at.elapsed() < FIRST_ANSWER;
        self.get(name).inspect(|pool| pool.warming.store(is_warming, Relaxed));
    }

    fn publish(&mut self, name: &str, pool: &pool::Pool, pools: &Pools) {
        let Some(dialling) = self.configured.get(name) else { return };
        let (before, schedule) = (dialling.pool.view.load(), pool.schedule());
        let targets = schedule.entries().iter().map(|entry| {
            let backend = self.listed[name].backends[&entry.endpoint].clone();
            let target = self.target(name, backend, pools.origin(name, entry.endpoint));
            let known =
                before.targets.binary_search_by_key(&entry.endpoint, |it| it.backend.endpoint);
            let known = known.ok().map(|member| &before.targets[member]);
            known.filter(|known| is_same(known, &target)).cloned().unwrap_or_else(|| target.into())
        });
        let targets: Vec<_> = targets.collect();
        let keeps_budgets = !before.budgets.is_empty()
            && before.settings.retry_budget_percent == dialling.settings.retry_budget_percent;
        // Set first, so that no request finds the pool empty and not warming for an instant.
        dialling.pool.warming.store(true, Relaxed);
        dialling.pool.view.store(Arc::new(View {
            picker: before.picker.successor(schedule.clone(), &mut self.tables),
            by_token: targets.iter().map(|target| target.token).zip(0..).collect(),
            targets,
            settings: dialling.settings.clone(),
            budgets: match keeps_budgets {
                true => before.budgets.clone(),
                false => (0..self.workers).map(|_| OnceLock::new()).collect(),
            },
        }));
    }

    fn target(&self, pool: &str, backend: Arc<Backend>, origin: Option<&BackendAddress>) -> Target {
        let Dialling { pool: live, settings, port, connector } = &self.configured[pool];
        let endpoint = backend.endpoint;
        let address = SocketAddr::new(endpoint.ip, endpoint.port.unwrap_or(*port));
        let name = match origin {
            Some(origin @ BackendAddress::Name { name, .. }) if !origin.is_srv() => Some(name),
            _ => None,
        };
        let authority =
            name.map_or(address.to_string(), |name| format!("{name}:{}", address.port()));
        let usual_port = if connector.is_some() { ":443" } else { ":80" };
        let authority = authority.strip_suffix(usual_port).unwrap_or(&authority);
        let expected = settings.tls.as_ref().and_then(|tls| tls.server_name.as_ref()).or(name);
        let expected = expected.and_then(|name| ServerName::try_from(name.clone()).ok());
        let tag = hmac::sign(&self.cookie_key, format!("{pool} {endpoint}").as_bytes());
        Target {
            pool: Arc::downgrade(live),
            backend,
            address,
            authority: authority.parse().expect("the config checks names"),
            tls: connector.clone().zip(Some(expected.unwrap_or(endpoint.ip.into()))),
            token: u64::from_be_bytes(*tag.as_ref().first_chunk().expect("32 bytes")),
        }
    }
}

fn is_same(one: &Target, other: &Target) -> bool {
    let [one, other] =
        [one, other].map(|Target { backend, address, authority, tls, token, .. }| {
            let tls = tls.as_ref().map(|(connector, name)| (Arc::as_ptr(connector), name));
            (Arc::as_ptr(backend), address, authority, tls, token)
        });
    one == other
}
