//! The daemon's loop, and how it ends.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::OptionFuture;
use nix::sys::signal::{SIGHUP, SIGINT, SIGTERM};
use tokio::{
    net::UnixListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    time::{sleep_until, timeout},
};
use tracing::{error, info};

use super::{Caller, Daemon, Handle, Installed, Tier, handle::Request};
use crate::{
    api,
    config::{Desired, Role},
    observe,
};

/// How often a failed write to the kernel is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// How long the last replies get to reach their callers.
const LAST_REPLIES: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Withdraw the VIPs and stop forwarding.
    Detach,
    /// Leave forwarding as it is.
    Leave,
    /// Leave forwarding as it is, for the installed binary to take over.
    Upgrade,
}

/// Made before anything is attached, so that no signal ends a start half-way.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// For the time before and after a daemon. Cancel-safe.
    pub async fn next(&mut self) -> nix::sys::signal::Signal {
        tokio::select! {
            _ = self.interrupt.recv() => SIGINT,
            _ = self.terminate.recv() => SIGTERM,
            _ = self.hangup.recv() => SIGHUP,
        }
    }
}

/// Runs a daemon and its API until a signal or a request ends it.
pub async fn serve<T: Tier>(
    daemon: Daemon<T>,
    listener: UnixListener,
    installed: Installed,
    signals: &mut Signals,
) -> Result<Exit> {
    serve_resumably(daemon, listener, installed, signals).await.map(|(exit, _)| exit)
}

/// Also returns what was in force, for a process that runs on if its upgrade fails.
pub async fn serve_resumably<T: Tier>(
    mut daemon: Daemon<T>,
    listener: UnixListener,
    installed: Installed,
    signals: &mut Signals,
) -> Result<(Exit, Desired)> {
    let (handle, mut requests) = Handle::new();
    let web = observe::serve(daemon.metrics.subscribe(), handle.clone());
    let connections = daemon.tcp.take_connections();
    let server = tokio::spawn(api::server(listener, connections, handle.clone(), installed).await?);
    tell_service_manager();
    let exit = daemon.run(&handle, &mut requests, signals).await;
    drop(web);
    let outcome = daemon.finish(exit).await;
    drop(requests);
    if let Ok(Ok(Err(fault))) = timeout(LAST_REPLIES, server).await {
        error!("the API failed: {fault}");
    }
    outcome.map(|desired| (exit, desired))
}

/// Ends the start. Lets systemd, if it started this process, go on with the units that wait for it.
pub fn tell_service_manager() {
    Installed::note_start();
    if let Err(fault) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell the service manager that the start is complete: {fault}");
    }
}

impl<T: Tier> Daemon<T> {
    async fn run(
        &mut self,
        handle: &Handle<T>,
        requests: &mut mpsc::Receiver<Request<T>>,
        signals: &mut Signals,
    ) -> Exit {
        self.keep_link(handle);
        let mut retry_at = None;
        loop {
            if retry_at.is_none_or(|due| due <= Instant::now()) {
                let outcome = self.settle();
                retry_at = outcome.is_err().then(|| Instant::now() + RETRY);
                self.note_fault(outcome);
            }
            self.announce();
            self.follow_metrics();
            self.scribe.keep_up(&mut self.pools, &self.desired);
            if let Some(exit) = self.exit {
                return exit;
            }

            let deadlines = [retry_at.or(self.pools.next_deadline()), self.scribe.due()];
            let wake = deadlines.into_iter().flatten().min();
            tokio::select! {
                Some(request) = requests.recv() => request(self),
                input = self.pools.next_input() => {
                    self.pools.take(input, &mut self.desired, Instant::now());
                }
                event = self.tier.next_event() => {
                    self.tier.handle(event, &mut self.pools, Instant::now());
                }
                Some(()) = OptionFuture::from(wake.map(|at| sleep_until(at.into()))) => {}
                _ = signals.hangup.recv() => {
                    self.reload();
                    self.keep_link(handle);
                }
                _ = signals.interrupt.recv() => self.stop(Exit::Detach, &Caller::Signal),
                _ = signals.terminate.recv() => self.stop(Exit::Leave, &Caller::Signal),
            }
        }
    }

    async fn finish(self, exit: Exit) -> Result<Desired> {
        self.scribe.finish(&self.pools, &self.desired).await;
        drop(self.pools);
        match exit {
            // Only XDP forwards without a process.
            Exit::Detach | Exit::Leave if T::ROLE != Role::Balancer => {
                info!(kind = "daemon", "stopping")
            }
            Exit::Detach => {
                self.tier.detach()?;
                info!(kind = "daemon", "withdrawn and detached");
            }
            Exit::Leave => {
                info!(kind = "daemon", "stopping; forwarding goes on until `lodestone detach`")
            }
            Exit::Upgrade => info!(kind = "daemon", "upgrading; forwarding goes on"),
        }
        self.keeper.finish().await;
        Ok(self.desired)
    }
}
