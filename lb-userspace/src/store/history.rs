//! Past events, a line of JSON each, so that a crash can tear only the last.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::{Serialize, de::DeserializeOwned};

use super::{Error, Store};

/// The version is in the name, so no release meets a format that it does not know.
const EVENTS: &str = "events.v1.jsonl";

/// Reads a directory that a running daemon may hold. Damaged lines are left out.
pub fn peek_events<T: DeserializeOwned>(dir: &Path) -> Result<Vec<T>, Error> {
    let path = dir.join(EVENTS);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        read => read.map_err(Error::io("read", &path))?,
    };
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
        file.and_then(|file| write(file, events)).map_err(Error::io("write", &path))
    }

    pub fn replace_events(&self, events: &[impl Serialize]) -> Result<(), Error> {
        let (temporary, path) = (self.dir.join(format!(".{EVENTS}.new")), self.dir.join(EVENTS));
        let written = File::create(&temporary).and_then(|file| write(file, events));
        let replaced = written.and_then(|()| fs::rename(&temporary, &path));
        if replaced.is_err() {
            // On a full disk, the state needs the room more.
            let _ = fs::remove_file(&temporary);
        }
        replaced.map_err(Error::io("write", &path))
    }
}

fn write(file: File, events: &[impl Serialize]) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    for event in events {
        serde_json::to_writer(&mut file, event)?;
        file.write_all(b"\n")?;
    }
    file.flush()
}
