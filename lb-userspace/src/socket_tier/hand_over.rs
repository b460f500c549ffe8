//! An upgrade: the installed binary starts beside this process, and takes its listening sockets.
//!
//! A connection's TLS and HTTP/2 state cannot move, so the old process finishes what it has. The
//! first process then stays as the *keeper*, because its id is the one that systemd, a container
//! or a shell knows. It passes signals to its successors' process group, and ends when they do.

use std::{
    cell::Cell,
    env,
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::{
    errno::Errno,
    sys::{
        prctl::set_child_subreaper,
        signal::{Signal, kill, killpg},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{daemon::Installed, sys::descriptors, task::Task};

/// Holds the version of this exchange, which runs over the successor's standard input.
const VARIABLE: &str = "LODESTONE_HAND_OVER";
const VERSION: &str = "1";
/// Comes with a socket that only the keeper and the serving process hold, so each sees the other end.
const LIFELINE: u8 = b'K';
const LISTENER: u8 = b'L';
const END: u8 = b'.';
/// The successor's answer; any other is the text of its error.
const SERVING: &str = "+";
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Predecessor {
    channel: Option<UnixStream>,
    lifeline: OwnedFd,
    _watcher: Task,
}

pub struct Successor {
    /// Only in the keeper: the process group of all successors, and their lifeline.
    kept: Option<(Pid, tokio::net::UnixStream)>,
    /// How one of them failed, if any has.
    failure: Cell<Option<WaitStatus>>,
}

impl Predecessor {
    /// The process that started this one, if an upgrade did, and its listening sockets.
    pub fn find() -> Result<Option<(Self, Vec<OwnedFd>)>> {
        let Some(version) = env::var_os(VARIABLE) else { return Ok(None) };
        ensure!(
            version == VERSION,
            "the running process hands over in a newer way; restart it instead"
        );
        let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let (mut lifeline, mut listeners) = (None, Vec::new());
        loop {
            match descriptors::receive(&channel)
                .context("cannot take over the listening sockets")?
            {
                (LIFELINE, Some(file)) => lifeline = Some(file),
                (LISTENER, Some(file)) => listeners.push(file),
                (END, _) => break,
                (tag, _) => bail!("the running process sent the unknown message {tag}"),
            }
        }
        let lifeline = lifeline.context("the running process sent no lifeline")?;
        let watched = tokio::net::UnixStream::from_std(lifeline.try_clone()?.into())?;
        let watcher = Task::spawn(async move {
            let _ = watched.readable().await;
            let _ = kill(Pid::this(), Signal::SIGTERM);
        });
        Ok(Some((Self { channel: Some(channel), lifeline, _watcher: watcher }, listeners)))
    }

    /// Says that this process serves, or why it cannot. Only the first word counts.
    pub fn tell(&mut self, outcome: Result<(), &anyhow::Error>) {
        let Some(mut channel) = self.channel.take() else { return };
        let answer = outcome.map_or_else(|error| format!("{error:#}"), |()| SERVING.into());
        // If it has died, there is nobody to tell.
        let _ = channel.write_all(answer.as_bytes());
        let _ = channel.shutdown(std::net::Shutdown::Write);
    }
}

impl Successor {
    /// Returns once the new process serves.
    pub fn start<'a>(
        installed: &Installed,
        predecessor: Option<&Predecessor>,
        listeners: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Result<Self> {
        let (channel, theirs) = UnixStream::pair()?;
        let (own_end, their_end) = tokio::net::UnixStream::pair()?;
        let mut command = installed.command();
        command.env(VARIABLE, VERSION).stdin(OwnedFd::from(theirs));
        if predecessor.is_none() {
            set_child_subreaper(true)?;
            command.process_group(0);
        }
        let path = installed.path().display();
        let mut child = command.spawn().with_context(|| format!("cannot run {path}"))?;
        drop(command);

        let lifeline = predecessor.map_or(their_end.as_fd(), |it| it.lifeline.as_fd());
        let error = match exchange(channel, lifeline, listeners) {
            Ok(answer) if answer == SERVING => {
                let group = Pid::from_raw(child.id().cast_signed());
                let kept = predecessor.is_none().then_some((group, own_end));
                return Ok(Self { kept, failure: Cell::new(None) });
            }
            Ok(answer) if !answer.is_empty() => anyhow!("{path} cannot start: {answer}"),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                anyhow!("{path} did not start within {} s", PATIENCE.as_secs())
            }
            _ => anyhow!("{path} ended before it served"),
        };
        child.kill()?;
        child.wait()?;
        Err(error)
    }

    pub fn pass_on(&self, signal: Signal) {
        if let Some((group, _)) = &self.kept {
            // It fails only when all of them have ended.
            let _ = killpg(*group, signal);
        }
    }

    pub fn is_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// In the keeper, waits until no process serves any more, and tells the rest to stop.
    pub async fn deserted(&self) {
        let Some((_, lifeline)) = &self.kept else { return };
        tokio::select! {
            _ = lifeline.readable() => self.pass_on(Signal::SIGTERM),
            _ = self.ended() => {}
        }
    }

    /// In the keeper, waits for every successor, and fails if any did.
    pub async fn ended(&self) -> Result<()> {
        let Some((group, _)) = &self.kept else { return Ok(()) };
        let mut endings = signal(SignalKind::child())?;
        loop {
            match waitpid(Pid::from_raw(-group.as_raw()), Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => drop(endings.recv().await),
                Ok(WaitStatus::Exited(_, 0)) => {}
                Ok(failure) => self.failure.set(Some(failure)),
                Err(Errno::ECHILD) => break,
                Err(error) => return Err(error.into()),
            }
        }
        self.failure
            .get()
            .map_or(Ok(()), |failure| bail!("an upgraded process failed: {failure:?}"))
    }
}

fn exchange<'a>(
    mut channel: UnixStream,
    lifeline: BorrowedFd,
    mut listeners: impl Iterator<Item = BorrowedFd<'a>>,
) -> io::Result<String> {
    channel.set_read_timeout(Some(PATIENCE))?;
    channel.set_write_timeout(Some(PATIENCE))?;
    descriptors::send(&channel, LIFELINE, lifeline)?;
    listeners.try_for_each(|listener| descriptors::send(&channel, LISTENER, listener))?;
    channel.write_all(&[END])?;
    io::read_to_string(channel)
}
