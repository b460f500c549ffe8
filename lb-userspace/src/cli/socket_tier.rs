//! `lodestone proxy` and `lodestone dns`.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use nix::sys::signal::Signal;
use tokio::{net::UnixListener, time::timeout};
use tracing::{error, info};

use super::{Options, output, run::begin};
use crate::{
    api::{self, SocketFile},
    config::{Desired, Rebased, Source},
    daemon::{self, Daemon, Exit, Signals},
    socket_tier::{Predecessor, SocketTier, Successor},
    store::{self, Store},
};

const RESUME_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    /// The config file. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// Only check that this binary could take over from the running process
    #[arg(long = &daemon::PREFLIGHT_FLAG[2..], hide = true)]
    preflight: bool,
}

struct Started<T> {
    daemon: Daemon<T>,
    listener: UnixListener,
    socket_file: SocketFile,
}

pub async fn run<T: SocketTier>(arguments: Arguments, options: &Options) -> Result<()> {
    if arguments.preflight {
        let (source, stored) = (Source::read(&arguments.config)?, store::peek(&options.state_dir)?);
        let rebased = Desired::start_as(T::ROLE, source, stored)?;
        T::preflight(rebased.desired.config(), &options.state_dir)?;
        return output::print(daemon::CAN_START);
    }
    let (mut signals, installed) = begin()?;
    let (mut predecessor, inherited) = Predecessor::find()?.unzip();
    let outcome = start::<T>(&arguments.config, options, inherited);
    predecessor.iter_mut().for_each(|it| it.tell(outcome.as_ref().map(drop)));
    let mut started = Some(outcome?);
    while let Some(Started { daemon, listener, socket_file }) = started.take() {
        let tier = daemon.tier().clone();
        let (exit, desired) =
            daemon::serve_resumably(daemon, listener, installed.clone(), &mut signals).await?;
        drop(socket_file);
        if exit == Exit::Upgrade {
            match tier.hand_over(&installed, predecessor.as_ref()) {
                Ok(successor) => {
                    drop(predecessor);
                    return retire(&tier, &successor, &mut signals).await;
                }
                Err(error) => error!("not upgraded, and the old process runs on: {error:#}"),
            }
            started = resume(&tier, desired, &arguments.config, options, &mut signals).await;
        }
        if started.is_none() {
            stop(&tier, &mut signals, |_| ()).await;
        }
    }
    Ok(())
}

/// `inherited` are the listening sockets that an upgrade hands over.
fn start<T: SocketTier>(
    file: &Path,
    options: &Options,
    inherited: Option<Vec<OwnedFd>>,
) -> Result<Started<T>> {
    let source = Source::read(file)?;
    Desired::start_as(T::ROLE, source.clone(), None)?;
    let store = Store::open(&options.state_dir)?;
    let rebased = Desired::start_as(T::ROLE, source, store.load()?)?;
    let tier = T::new(rebased.desired.config(), &options.state_dir, inherited);
    drive(tier, rebased, store, file, options)
}

fn drive<T: SocketTier>(
    tier: T,
    rebased: Rebased,
    store: Store,
    file: &Path,
    options: &Options,
) -> Result<Started<T>> {
    let (listener, socket_file) = api::listen(&options.socket)?;
    let daemon = Daemon::start(Some(file.into()), rebased, store, tier)?;
    Ok(Started { daemon, listener, socket_file })
}

/// Starts the daemon again after a failed upgrade, unless a signal says to stop.
async fn resume<T: SocketTier>(
    tier: &T,
    desired: Desired,
    file: &Path,
    options: &Options,
    signals: &mut Signals,
) -> Option<Started<T>> {
    loop {
        let rebased = Rebased { desired: desired.clone(), lapsed: Vec::new() };
        let store = Store::open(&options.state_dir).map_err(anyhow::Error::from);
        match store.and_then(|store| drive(tier.clone(), rebased, store, file, options)) {
            Ok(started) => return Some(started),
            Err(error) => error!("clients are served, but with no checks and no API: {error:#}"),
        }
        if timeout(RESUME_PAUSE, signal_to_stop(signals, |_| ())).await.is_ok() {
            return None;
        }
    }
}

/// Finishes this process's connections, however long they last, and outlives those that it keeps.
async fn retire(
    tier: &impl SocketTier,
    successor: &Successor,
    signals: &mut Signals,
) -> Result<()> {
    info!("the new process serves; this one finishes its connections");
    let pass_on = |signal| successor.pass_on(signal);
    tokio::select! {
        () = successor.deserted(), if successor.is_kept() => {}
        () = tier.idle(), if !successor.is_kept() => {}
        () = signal_to_stop(signals, pass_on) => {}
    }
    stop(tier, signals, pass_on).await;
    loop {
        tokio::select! {
            outcome = successor.ended() => return outcome,
            () = signal_to_stop(signals, pass_on) => {}
        }
    }
}

/// A second signal ends the wait.
async fn stop(tier: &impl SocketTier, signals: &mut Signals, pass_on: impl Fn(Signal)) {
    tokio::select! {
        () = tier.stop() => {}
        () = signal_to_stop(signals, pass_on) => {}
    }
}

async fn signal_to_stop(signals: &mut Signals, pass_on: impl Fn(Signal)) {
    loop {
        let signal = signals.next().await;
        pass_on(signal);
        if signal != Signal::SIGHUP {
            return;
        }
    }
}
