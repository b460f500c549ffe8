//! What a daemon keeps on disk for the next one.
//!
//! `state.json` holds acknowledged changes. `memory.json` holds what was only observed;
//! it is written lazily, and losing it costs a round of probes.

mod file;
#[cfg(test)]
mod fuzz;
mod history;
mod memory;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

pub use history::peek_events;
pub use memory::{Memory, Remembered};

use crate::config::State;

const STATE: &str = "state.json";
const MEMORY: &str = "memory.json";
const WITHDRAWN: &str = "withdrawn";
const LOCK: &str = "lock";

/// A state directory, locked until the last clone is dropped or the process ends or re-executes.
#[derive(Clone, Debug)]
pub struct Store {
    dir: PathBuf,
    _lock: Arc<File>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another daemon{} is using {}; stop it, or give this one its own --state-dir",
        pid.map(|pid| format!(" (process {pid})")).unwrap_or_default(), dir.display())]
    Locked { dir: PathBuf, pid: Option<u32> },
    #[error("cannot {action} {}: {error}; {}", path.display(), fix(error))]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error("{} is damaged: {reason}; restore it from a copy, or move it away to start without it",
        path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{} has format {version}, and this lodestone reads format {}; run the newer lodestone \
        that wrote it, or move it away to start without it", path.display(), file::VERSION)]
    Newer { path: PathBuf, version: u32 },
}

/// Reads the state of a directory that a running daemon may hold, and writes nothing.
pub fn peek(dir: &Path) -> Result<Option<State>, Error> {
    file::read(&dir.join(STATE))
}

impl Store {
    /// Creates the directory if need be, and refuses if another daemon has it.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let dir = dir.as_ref();
        DirBuilder::new()
            .recursive(true)
            .mode(0o750)
            .create(dir)
            .map_err(Error::io("create", dir))?;
        let lock = lock(dir)?;
        for name in [STATE, MEMORY] {
            file::remove_leftovers(dir, name).map_err(Error::io("clean up", dir))?;
        }
        Ok(Self { dir: dir.to_owned(), _lock: Arc::new(lock) })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// `None` if nothing was ever saved. A file that cannot be read is left as it is.
    pub fn load(&self) -> Result<Option<State>, Error> {
        peek(&self.dir)
    }

    /// Returns once the state would survive a power cut. If it fails, the old state stands.
    pub fn save(&self, state: &State) -> Result<(), Error> {
        file::write(&self.dir.join(STATE), state)
    }

    pub fn recall(&self) -> Result<Memory, Error> {
        file::read(&self.dir.join(MEMORY)).map(Option::unwrap_or_default)
    }

    pub fn remember(&self, memory: &Memory) -> Result<(), Error> {
        file::write_lazily(&self.dir.join(MEMORY), memory)
    }

    pub fn is_withdrawn(&self) -> bool {
        self.dir.join(WITHDRAWN).exists()
    }

    /// Kept as an empty file, which needs no free block, so a full disk can still be withdrawn.
    pub fn set_withdrawn(&self, withdrawn: bool) -> Result<(), Error> {
        let path = self.dir.join(WITHDRAWN);
        let set = match (withdrawn, self.is_withdrawn()) {
            (true, false) => fs::write(&path, ""),
            (false, true) => fs::remove_file(&path),
            _ => Ok(()),
        };
        set.and_then(|()| File::open(&self.dir)?.sync_all()).map_err(Error::io("write", &path))
    }
}

impl Error {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { action, path: path.to_owned(), error }
    }
}

fn lock(dir: &Path) -> Result<File, Error> {
    let path = dir.join(LOCK);
    let opened = File::options().write(true).create(true).truncate(false).mode(0o600).open(&path);
    let mut file = opened.map_err(Error::io("open", &path))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(Error::io("lock", &path)(error)),
        Err(TryLockError::WouldBlock) => {
            let pid = fs::read_to_string(&path).ok().and_then(|pid| pid.parse().ok());
            return Err(Error::Locked { dir: dir.to_owned(), pid });
        }
    }
    // The number only improves a message, so a full disk must not stop a start.
    let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
    Ok(file)
}

fn fix(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space, and try again"
        }
        io::ErrorKind::PermissionDenied => "run as root, or name another --state-dir",
        _ => "repair that, or name another --state-dir",
    }
}
