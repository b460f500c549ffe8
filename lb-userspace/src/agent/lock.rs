//! Lets one process at a time change the host, and lets `detach` find a running agent.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::time::{Instant, sleep};

const FILE: &str = "agent.lock";
const WHOLE: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
const PATIENCE: Duration = Duration::from_secs(30);

/// A record lock, because for those the kernel names the holder.
pub struct Lock(File);

impl Lock {
    pub fn take(state_dir: &Path) -> Result<Self> {
        let lock = Self::open(state_dir)?;
        if let Some(holder) = lock.try_take()? {
            bail!(
                "an agent already runs with {} (process {holder}); send it SIGHUP to reload, \
                 or SIGTERM before you start another",
                state_dir.display()
            );
        }
        Ok(lock)
    }

    /// Interrupts the agent that holds it, and waits for that to end.
    pub async fn take_over(state_dir: &Path) -> Result<Self> {
        let lock = Self::open(state_dir)?;
        let deadline = Instant::now() + PATIENCE;
        let mut interrupted = None;
        while let Some(holder) = lock.try_take()? {
            // A process in another PID namespace has the number 0.
            if holder.as_raw() <= 0 || Instant::now() > deadline {
                bail!(
                    "the agent that runs with {} cannot be stopped from here; stop it first",
                    state_dir.display()
                );
            }
            if interrupted.replace(holder) != Some(holder) {
                match kill(holder, Signal::SIGINT) {
                    Ok(()) | Err(Errno::ESRCH) => {}
                    Err(error) => bail!("cannot stop the agent (process {holder}): {error}"),
                }
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(lock)
    }

    pub fn is_held(state_dir: &Path) -> Result<bool> {
        let path = state_dir.join(FILE);
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self(file).holder()?.is_some())
    }

    fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        fs::create_dir_all(state_dir)
            .and_then(|()| File::options().append(true).create(true).mode(0o600).open(&path))
            .with_context(|| format!("cannot open {}; choose another --state-dir", path.display()))
            .map(Self)
    }

    /// The holder, if another process has it.
    fn try_take(&self) -> Result<Option<Pid>> {
        loop {
            match fcntl(&self.0, FcntlArg::F_SETLK(&WHOLE)) {
                Ok(_) => return Ok(None),
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                Err(error) => return Err(error).context("cannot lock the agent's state"),
            }
            if let Some(holder) = self.holder()? {
                return Ok(Some(holder));
            }
        }
    }

    fn holder(&self) -> Result<Option<Pid>> {
        let mut held = WHOLE;
        fcntl(&self.0, FcntlArg::F_GETLK(&mut held))?;
        Ok((held.l_type == WHOLE.l_type).then(|| Pid::from_raw(held.l_pid)))
    }
}
