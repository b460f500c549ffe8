//! The listening sockets: one for each address and worker, among which the kernel spreads clients.

use std::{
    collections::BTreeMap,
    io,
    net::{SocketAddr, TcpListener},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use socket2::Type;
use tokio::sync::mpsc;
use tracing::info;

use crate::{
    config::Config,
    proxy::{
        live::{Entrance, Shared, Site},
        serve::{Door, Worker},
    },
    socket_tier::sockets::{BACKLOG, bind, by_address, check_free, refusal},
};

/// Sockets that no site has yet.
pub type Bound = BTreeMap<SocketAddr, Vec<Arc<TcpListener>>>;

pub struct Listeners {
    shared: Arc<Shared>,
    worker_count: usize,
    /// Empty until `open`.
    workers: Vec<mpsc::UnboundedSender<Door>>,
    inherited: Bound,
    listening: BTreeMap<SocketAddr, Listening>,
}

struct Listening {
    entrance: Arc<Entrance>,
    sockets: Vec<Arc<TcpListener>>,
}

impl Listeners {
    pub fn new(shared: Arc<Shared>, worker_count: usize, sockets: Vec<OwnedFd>) -> Self {
        let inherited = by_address(sockets, |socket| Arc::new(socket.into()));
        Self { shared, worker_count, workers: Vec::new(), inherited, listening: BTreeMap::new() }
    }

    /// Binds what `config` needs beyond the sockets in use. Nothing listens on the new ones yet,
    /// so dropping them disturbs no client.
    pub fn bind(&self, config: &Config) -> Result<Bound> {
        let mut bound = Bound::new();
        for (name, site) in &config.sites {
            for &address in site.listen.iter().filter(|it| !self.listening.contains_key(it)) {
                let sockets = self
                    .sockets_for(address)
                    .map_err(|error| refusal(&format!("http.{name}"), address, &error))?;
                bound.insert(address, sockets);
            }
        }
        Ok(bound)
    }

    /// Gives each address its site, and closes those that have none.
    pub fn serve(&mut self, sites: &BTreeMap<String, Arc<Site>>, mut bound: Bound) {
        let mut before = std::mem::take(&mut self.listening);
        for site in sites.values() {
            for address in &site.settings.listen {
                let listening = before.remove(address).unwrap_or_else(|| {
                    let (site, closed) = (ArcSwap::new(site.clone()), Default::default());
                    let sockets = bound.remove(address).expect("`bind` covers every new address");
                    let listening =
                        Listening { entrance: Entrance { site, closed }.into(), sockets };
                    self.attend(*address, &listening);
                    listening
                });
                listening.entrance.site.store(site.clone());
                self.listening.insert(*address, listening);
            }
        }
        for (address, listening) in before {
            info!("no longer listening on {address}");
            listening.entrance.closed.send_replace(true);
        }
        self.inherited.clear();
    }

    pub fn is_open(&self) -> bool {
        !self.workers.is_empty()
    }

    /// Starts the workers, unless they run.
    pub fn open(&mut self) -> Result<()> {
        if !self.is_open() {
            let workers = (0..self.worker_count).map(|it| Worker::spawn(it, self.shared.clone()));
            self.workers = workers.collect::<io::Result<_>>().context("cannot start a worker")?;
            self.listening.iter().for_each(|(address, listening)| self.attend(*address, listening));
        }
        Ok(())
    }

    /// A socket closes once its worker has let go of it too.
    pub fn close(&mut self) {
        self.listening.clear();
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listening.values().flat_map(|it| &it.sockets).map(|socket| socket.as_fd())
    }

    /// Every inherited socket is kept, even beyond the workers, as clients may be waiting in it.
    fn sockets_for(&self, address: SocketAddr) -> io::Result<Vec<Arc<TcpListener>>> {
        let mut sockets = self.inherited.get(&address).cloned().unwrap_or_default();
        check_free(address, Type::STREAM, self.listening.keys().chain(self.inherited.keys()))?;
        while sockets.len() < self.worker_count {
            sockets.push(Arc::new(bind(address, Type::STREAM)?.into()));
        }
        Ok(sockets)
    }

    fn attend(&self, address: SocketAddr, Listening { entrance, sockets }: &Listening) {
        for (socket, worker) in sockets.iter().zip(self.workers.iter().cycle()) {
            if let Err(error) = socket2::SockRef::from(socket).listen(BACKLOG) {
                return tracing::error!("cannot listen on {address}: {error}");
            }
            // A worker ends only with the process.
            let _ = worker.send(Door::new(socket.clone(), entrance.clone(), self.shared.clone()));
        }
        if self.is_open() {
            info!("site {} listens on {address}", entrance.site.load().name);
        }
    }
}
