//! The listening sockets: one for UDP and one for TCP on each address.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use anyhow::Result;
use arc_swap::ArcSwap;
use socket2::{Socket, Type};
use tracing::info;

use crate::{
    config::Config,
    dns::serve::{Desk, Door, Sockets},
    socket_tier::sockets::{bind, by_address, check_free, refusal},
};

/// Each server's, by its name.
pub type Desks = BTreeMap<String, Arc<Desk>>;

pub struct Listeners {
    inherited: BTreeMap<SocketAddr, Vec<Socket>>,
    doors: BTreeMap<SocketAddr, Door>,
}

impl Listeners {
    pub fn new(sockets: Vec<OwnedFd>) -> Self {
        Self { inherited: by_address(sockets, |socket| socket), doors: BTreeMap::new() }
    }

    /// Tries the new addresses, in a way that takes no query from those in use.
    pub fn check(&self, config: &Config) -> Result<()> {
        self.wanted(config).try_for_each(|(name, address)| {
            let outcome = self.check_free(address).and_then(|()| bind(address, Type::STREAM));
            outcome.map(drop).map_err(|error| refusal(&format!("dns.{name}"), address, &error))
        })
    }

    /// Binds what `config` needs beyond the sockets in use.
    pub fn bind(&self, config: &Config) -> Result<BTreeMap<SocketAddr, Sockets>> {
        self.check(config)?;
        let bound = self.wanted(config).map(|(name, address)| {
            let sockets = self.sockets_for(address);
            Ok((address, sockets.map_err(|it| refusal(&format!("dns.{name}"), address, &it))?))
        });
        bound.collect()
    }

    /// Gives each address its server, and closes those that have none.
    pub fn serve(&mut self, desks: &Desks, mut bound: BTreeMap<SocketAddr, Sockets>) {
        let mut before = std::mem::take(&mut self.doors);
        for (name, desk) in desks {
            for &address in &desk.server.settings.listen {
                let door = before.remove(&address).unwrap_or_else(|| {
                    info!("dns server {name} listens on {address}");
                    let sockets = bound.remove(&address).expect("`bind` covers every new address");
                    Door::open(sockets, Arc::new(ArcSwap::new(desk.clone())))
                });
                door.desk.store(desk.clone());
                self.doors.insert(address, door);
            }
        }
        before.keys().for_each(|address| info!("no longer listening on {address}"));
        self.inherited.clear();
    }

    pub fn close(&mut self) {
        self.doors.clear();
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pairs = self.doors.values().map(|door| &door.sockets);
        pairs.flat_map(|Sockets { udp, tcp }| [udp.as_fd(), tcp.as_fd()])
    }

    fn wanted<'a>(&self, config: &'a Config) -> impl Iterator<Item = (&'a str, SocketAddr)> {
        let servers = config.dns.iter();
        servers
            .flat_map(|(name, server)| server.listen.iter().map(|it| (name.as_str(), *it)))
            .filter(|(_, address)| !self.doors.contains_key(address))
    }

    fn check_free(&self, address: SocketAddr) -> io::Result<()> {
        let held = || self.doors.keys().chain(self.inherited.keys());
        check_free(address, Type::STREAM, held())?;
        check_free(address, Type::DGRAM, held())
    }

    fn sockets_for(&self, address: SocketAddr) -> io::Result<Sockets> {
        let socket = |kind| {
            let mut inherited = self.inherited.get(&address).into_iter().flatten();
            let found = inherited.find(|socket| socket.r#type().is_ok_and(|it| it == kind));
            found.map_or_else(|| bind(address, kind), Socket::try_clone)
        };
        Sockets::new(socket(Type::DGRAM)?, socket(Type::STREAM)?)
    }
}
