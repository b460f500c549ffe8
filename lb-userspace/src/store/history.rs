//! Past events, a line of JSON each, so that a crash can tear only the last.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use serde::{Serialize, de::DeserializeOwned};

use super::{Error, Store};
use crate::disk;

/// The version is in the name, so no release meets a format that it does not know.
const EVENTS: &str = "events.v1.jsonl";

/// Reads a directory that a running daemon may hold. Damaged lines are left out.
pub fn peek_events<T: DeserializeOwned>(dir: &Path) -> Result<Vec<T>, Error> {
    let path = dir.join(EVENTS);
    let bytes = disk::read(&path).map_err(Error::io("read", &path))?.unwrap_or_default();
    let lines = bytes.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
}

/// Like the memory, events survive a crash of the process but may not survive one of the machine.
impl Store {
    pub fn events<T: DeserializeOwned>(&self) -> Result<Vec<T>, Error> {
        peek_events(&self.dir)
    }

    pub fn append_events(&self, events: &[impl Serialize]) -> Result<(), Error> {
        let path = self.dir.join(EVENTS);
        let file = File::options().append(true).open(&path);
        file.and_then(|mut file| file.write_all(&lines(events)?)).map_err(Error::io("write", &path))
    }

    pub fn replace_events(&self, events: &[impl Serialize]) -> Result<(), Error> {
        let path = self.dir.join(EVENTS);
        let replaced = lines(events).and_then(|lines| disk::replace_lazily(&path, &lines));
        replaced.map_err(Error::io("write", &path))
    }
}

fn lines(events: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for event in events {
        serde_json::to_writer(&mut lines, event)?;
        lines.push(b'\n');
    }
    Ok(lines)
}
