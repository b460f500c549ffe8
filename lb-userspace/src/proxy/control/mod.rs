//! The proxy's part of the daemon: it turns the config and the pools into what the workers read.

mod follow;
mod listeners;
mod load;
mod pools;
mod server_tls;
mod status;
mod tier;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    os::fd::OwnedFd,
    path::Path,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tokio::time::sleep;
use tracing::{info, warn};

use self::{
    follow::Followers,
    listeners::Listeners,
    load::{Loaded, Loader},
    pools::LivePools,
};
use super::live::{Phase, Shared, Site};
use crate::{
    config::Config,
    daemon::{Installed, Pools},
    socket_tier::{Lineage, Predecessor, SocketTier, Successor},
};

const IDLE_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Proxy(Rc<RefCell<Control>>);

struct Control {
    shared: Arc<Shared>,
    /// What is in force, and what the next `apply` is to put in its place.
    config: Config,
    next_config: Option<Config>,
    loader: Loader,
    sites: BTreeMap<String, Arc<Site>>,
    pools: LivePools,
    followers: Followers,
    listeners: Listeners,
    lineage: Lineage,
    last_event: Instant,
    last_round: Instant,
    next_count: Instant,
    file_fault: Option<String>,
}

impl SocketTier for Proxy {
    fn new(config: &Config, state_dir: &Path, inherited: Option<Vec<OwnedFd>>) -> Self {
        let shared = Arc::<Shared>::default();
        Self(Rc::new(RefCell::new(Control {
            config: config.clone(),
            next_config: None,
            loader: Loader::new(state_dir),
            sites: BTreeMap::new(),
            pools: LivePools::new(workers(config)),
            followers: Followers::default(),
            lineage: Lineage::new(inherited.is_some()),
            listeners: Listeners::new(
                shared.clone(),
                workers(config),
                inherited.unwrap_or_default(),
            ),
            last_event: Instant::now(),
            last_round: Instant::now(),
            next_count: Instant::now(),
            file_fault: None,
            shared,
        })))
    }

    fn preflight(config: &Config, state_dir: &Path) -> Result<()> {
        Loader::new(state_dir).load(config).map(drop)
    }

    fn hand_over(
        &self,
        installed: &Installed,
        predecessor: Option<&Predecessor>,
    ) -> Result<Successor> {
        let control = &mut *self.0.borrow_mut();
        let sockets = control.listeners.sockets();
        let successor = control.lineage.hand_over(installed, predecessor, sockets)?;
        control.wind_down(Phase::Retiring);
        Ok(successor)
    }

    async fn stop(&self) {
        self.0.borrow_mut().wind_down(Phase::Stopping);
        let patience = self.0.borrow().config.proxy.stop_timeout;
        if tokio::time::timeout(patience, self.idle()).await.is_err() {
            let connections = self.0.borrow().shared.connections.get();
            warn!("cutting the connections that outlasted `stop_timeout`: {connections}");
        }
    }

    async fn idle(&self) {
        let shared = self.0.borrow().shared.clone();
        while shared.doors.get() > 0 || shared.connections.get() > 0 {
            sleep(IDLE_POLL).await;
        }
    }
}

impl Control {
    fn admit(&mut self, config: &Config) -> Result<()> {
        ensure!(
            config.proxy.workers == self.config.proxy.workers,
            "`proxy.workers` cannot change in a running process. Write it in the config file, \
             and run `lodestone upgrade`"
        );
        self.loader.load(config)?;
        self.listeners.bind(config).map(drop)
    }

    /// All or nothing.
    fn put_in_force(&mut self, config: Config, pools: &Pools) -> Result<()> {
        let Loaded { sites, dialling, cookie_key, files } = self.loader.load(&config)?;
        let bound = self.listeners.bind(&config)?;
        self.loader.watch(files);
        self.shared.max_connections.store(config.proxy.max_connections, Relaxed);
        // A new site must never meet a pool that has yet to be filled.
        self.pools.configure(dialling, cookie_key, pools);
        self.listeners.serve(&sites, bound);
        (self.sites, self.config, self.file_fault) = (sites, config, None);
        Ok(())
    }

    /// Certificates and keys take effect when their files change.
    fn follow_files(&mut self, pools: &Pools) {
        let Some(path) = self.loader.take_changed_file() else { return };
        match self.put_in_force(self.config.clone(), pools) {
            Ok(()) => info!(kind = "config", "{path:?} changed, and is in force"),
            Err(error) => {
                let fault =
                    format!("a file changed, and the earlier ones stay in force: {error:#}");
                warn!("{fault}");
                self.file_fault = Some(fault);
            }
        }
    }

    fn wind_down(&mut self, phase: Phase) {
        self.shared.phase.send_replace(phase);
        self.listeners.close();
        self.followers = Followers::default();
    }
}

fn workers(config: &Config) -> usize {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    config.proxy.workers.unwrap_or_else(cores)
}
