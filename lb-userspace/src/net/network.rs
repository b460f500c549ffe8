//! The daemon's side of the thread that follows the network.

use std::{collections::BTreeMap, net::IpAddr, path::Path, sync::Arc, thread};

use anyhow::Context;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    NoRoad,
    announce::Announcer,
    follower::{Command, Follower, Settings, TooBig},
    host::View,
};
use crate::{
    config::{Announce, Config},
    plan::{Host, Road},
};

const QUEUED_TOO_BIG_ERRORS: usize = 256;

/// Is told what matters, and reports what changes. Dropping it undoes nothing.
pub struct Network {
    commands: mpsc::UnboundedSender<Command>,
    updates: mpsc::UnboundedReceiver<Update>,
    handle: Handle,
}

/// What has changed since the last update. A new backend always counts as changed.
#[derive(Debug, Default)]
pub struct Update {
    pub host: Option<Arc<Host>>,
    pub roads: BTreeMap<IpAddr, Result<Road, NoRoad>>,
}

/// What the slow path and probes need of the network.
#[derive(Clone)]
pub struct Handle {
    too_big: mpsc::Sender<TooBig>,
    view: watch::Receiver<View>,
}

impl Network {
    /// Follows the calling thread's network namespace, on a thread of its own.
    pub fn start(config: &Config, state_dir: &Path) -> anyhow::Result<Self> {
        let (commands, command_queue) = mpsc::unbounded_channel();
        let (too_big, too_big_queue) = mpsc::channel(QUEUED_TOO_BIG_ERRORS);
        let (update_sender, updates) = mpsc::unbounded_channel();
        let (view_sender, view) = watch::channel(View::default());
        let (settings, announcer) = (Settings::from(config), Announcer::open(state_dir)?);

        let (started, outcome) = std::sync::mpsc::channel();
        thread::Builder::new().name("network".into()).spawn(move || {
            let opened = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .and_then(|runtime| {
                    let _context = runtime.enter();
                    Ok((Follower::open(settings, announcer, update_sender, view_sender)?, runtime))
                });
            match opened {
                Ok((follower, runtime)) => {
                    let _ = started.send(Ok(()));
                    runtime.block_on(follower.run(command_queue, too_big_queue));
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        outcome.recv()?.context("cannot read the host's interfaces and addresses")?;
        Ok(Self { commands, updates, handle: Handle { too_big, view } })
    }

    pub fn set_config(&self, config: &Config) {
        self.send(Command::Configure(Box::new(config.into())));
    }

    pub fn change_backends(&self, added: Vec<IpAddr>, removed: Vec<IpAddr>) {
        self.send(Command::ChangeBackends { added, removed });
    }

    /// Announces these VIPs and withdraws all others. Until the first call, what an earlier
    /// daemon announced stays as it is.
    pub fn announce(&self, vips: BTreeMap<IpAddr, Announce>) {
        self.send(Command::Announce(vips));
    }

    /// Waits for a change. Cancel-safe.
    pub async fn next(&mut self) -> Update {
        let first = self.updates.recv().await.expect("the network thread runs until it is dropped");
        self.merge_queued(first)
    }

    /// Waits until all that was said so far has been carried out, giving new neighbours
    /// about a second to answer. Cancel-safe.
    pub async fn settled(&mut self) -> Update {
        let (done, wait) = oneshot::channel();
        self.send(Command::Settle(done));
        wait.await.expect("the network thread runs until it is dropped");
        self.merge_queued(Update::default())
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    fn send(&self, command: Command) {
        // Fails only if the thread has panicked, which `next` reports.
        let _ = self.commands.send(command);
    }

    fn merge_queued(&mut self, mut update: Update) -> Update {
        while let Ok(later) = self.updates.try_recv() {
            update.host = later.host.or(update.host);
            update.roads.extend(later.roads);
        }
        update
    }
}

impl Handle {
    /// An address of this host, of the VIP's family, that is not a VIP.
    pub fn source_for(&self, vip: IpAddr) -> Option<IpAddr> {
        self.source_near(vip, vip)
    }

    /// Like [`Self::source_for`], but on the subnet of `backend` if there is a choice.
    pub fn source_near(&self, vip: IpAddr, backend: IpAddr) -> Option<IpAddr> {
        let view = self.view.borrow();
        let own = view.sources.iter().filter(|own| own.ip.is_ipv4() == vip.is_ipv4());
        let is_running = |link| view.interface_on(link).is_none_or(|(_, link)| link.is_running());
        own.min_by_key(|own| (!is_running(own.link), !own.subnet_holds(backend))).map(|own| own.ip)
    }

    /// Reports a too-big error about a tunnel packet. It counts only if `source` is the address
    /// from which we send to `backend`.
    pub fn lower_mtu(&self, source: IpAddr, backend: IpAddr, mtu: u32) {
        // When the queue is full, the next packet that is too big draws the error again.
        let _ = self.too_big.try_send(TooBig { source, backend, mtu });
    }
}
