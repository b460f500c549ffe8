//! The DNS tier's part of the daemon: it turns the config and the pools into servers that answer.

mod databases;
mod drains;
mod listeners;
mod offers;
mod status;
mod tier;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    os::fd::OwnedFd,
    path::Path,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::timeout;

use self::{
    databases::Databases,
    drains::Drains,
    listeners::{Desks, Listeners},
    offers::Offers,
};
use super::{
    answer::{Regions, Server, Source, Zones},
    serve::{Desk, Work},
};
use crate::{
    config::{self, Config},
    daemon::{Installed, Pools},
    socket_tier::{Lineage, Predecessor, SocketTier, Successor},
};

/// How long a stop waits for the queries in hand, and for TCP clients to leave.
const STOP_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Dns(Rc<RefCell<Control>>);

struct Control {
    /// What the next `apply` is to put in force.
    next_config: Option<Config>,
    desks: Desks,
    /// Of each server's names.
    queries: BTreeMap<(String, String), Arc<AtomicU64>>,
    offers: Offers,
    drains: Drains,
    databases: Databases,
    listeners: Listeners,
    work: Work,
    /// Whether each pool has a backend that answers.
    readiness: BTreeMap<String, bool>,
    obstacle: Option<String>,
    lineage: Lineage,
    next_round: Instant,
}

impl SocketTier for Dns {
    fn new(_: &Config, _: &Path, inherited: Option<Vec<OwnedFd>>) -> Self {
        Self(Rc::new(RefCell::new(Control {
            next_config: None,
            desks: Desks::new(),
            queries: BTreeMap::new(),
            offers: Offers::default(),
            drains: Drains::default(),
            databases: Databases::default(),
            lineage: Lineage::new(inherited.is_some()),
            listeners: Listeners::new(inherited.unwrap_or_default()),
            work: Work::default(),
            readiness: BTreeMap::new(),
            obstacle: None,
            next_round: Instant::now(),
        })))
    }

    fn preflight(config: &Config, _: &Path) -> Result<()> {
        Databases::default().load(config)
    }

    fn hand_over(
        &self,
        installed: &Installed,
        predecessor: Option<&Predecessor>,
    ) -> Result<Successor> {
        let control = &mut *self.0.borrow_mut();
        let sockets = control.listeners.sockets();
        let successor = control.lineage.hand_over(installed, predecessor, sockets)?;
        control.wind_down();
        Ok(successor)
    }

    async fn stop(&self) {
        self.0.borrow_mut().wind_down();
        // Clients ask again after a connection is cut (RFC 7766, 6.2.4).
        let _ = timeout(STOP_TIME, self.idle()).await;
    }

    async fn idle(&self) {
        let work = self.0.borrow().work.clone();
        work.finished().await;
    }
}

impl Control {
    /// All or nothing.
    fn put_in_force(&mut self, config: &Config, pools: &Pools, now: Instant) -> Result<()> {
        self.databases.load(config)?;
        let bound = self.listeners.bind(config)?;
        self.offers.configure(config, pools, now);
        self.drains.configure(config, now);
        let names = config.dns.iter().flat_map(|(section, server)| {
            server.names.keys().map(move |name| (section.clone(), name.clone()))
        });
        let mut before = std::mem::take(&mut self.queries);
        self.queries =
            names.map(|it| (it.clone(), before.remove(&it).unwrap_or_default())).collect();
        let desks = config.dns.iter().map(|(name, it)| (name.clone(), self.desk(name, it).into()));
        self.desks = desks.collect();
        self.listeners.serve(&self.desks, bound);
        self.readiness.clear();
        Ok(())
    }

    /// It goes on with the counters and the TCP clients of the one that it replaces.
    fn desk(&self, section: &str, settings: &config::dns::Server) -> Desk {
        let source = |owner: &str| {
            let name = &settings.names[owner];
            let queries = self.queries[&(section.into(), owner.into())].clone();
            Source::new(name, queries, |pool| self.offers.get(pool, name.policy))
        };
        let database = settings.geo_database.as_ref().map(|path| self.databases.get(path));
        let before = self.desks.get(section);
        Desk {
            server: Server {
                settings: settings.clone(),
                zones: Zones::new(settings, source),
                regions: Regions::new(&settings.regions, database),
                counters: before.map(|it| it.server.counters.clone()).unwrap_or_default(),
            },
            clients: before.map(|it| it.clients.clone()).unwrap_or_default(),
            work: self.work.clone(),
        }
    }

    /// A server is of use while any of its names has a backend, so one dead pool never takes all
    /// the other names off the air.
    fn judge_readiness(&mut self, pools: &Pools) {
        let known = self.readiness.iter().map(|(name, is_ready)| (name.as_str(), *is_ready));
        let current = || pools.iter().map(|(name, pool)| (name, pool.is_ready()));
        if known.eq(current()) {
            return;
        }
        self.readiness = current().map(|(name, is_ready)| (name.into(), is_ready)).collect();
        let is_ready = |pool: &str| self.readiness.get(pool) == Some(&true);
        let idle = self.desks.iter().find(|(_, it)| !it.server.settings.pools().any(is_ready));
        self.obstacle = idle
            .map(|(name, _)| format!("dns server {name}: no backend of any of its pools answers"));
    }

    fn wind_down(&mut self) {
        self.listeners.close();
        self.desks.clear();
        self.databases = Databases::default();
    }
}
