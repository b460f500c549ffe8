//! A versioned JSON file that is replaced whole or not at all.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use atomic_write_file::AtomicWriteFile;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Error;

pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

/// All that a later format is sure to keep.
#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(Error::io("read", path))?,
    };
    let damaged =
        |error: serde_json::Error| Error::Damaged { path: path.into(), reason: error.to_string() };
    let Header { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version > VERSION {
        return Err(Error::Newer { path: path.into(), version });
    }
    let Versioned { content, .. } = serde_json::from_slice(&bytes).map_err(damaged)?;
    Ok(Some(content))
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let write = || {
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, content })?;
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(&bytes)?;
        file.commit()
    };
    write().map_err(Error::io("write", path))
}

/// Survives a crash of the process but not of the machine, and so never waits for the disk.
pub fn write_lazily(dir: &Path, name: &str, content: &impl Serialize) -> Result<(), Error> {
    let (temporary, path) = (dir.join(format!(".{name}.new")), dir.join(name));
    let write = || {
        fs::write(&temporary, serde_json::to_vec(&Versioned { version: VERSION, content })?)?;
        fs::rename(&temporary, &path)
    };
    write().map_err(Error::io("write", &path))
}

/// Removes the temporary files that a daemon leaves if it is killed while it writes `name`.
pub fn remove_leftovers(dir: &Path, name: &str) -> io::Result<()> {
    let prefix = format!(".{name}.");
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
