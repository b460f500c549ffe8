//! A versioned JSON file that is replaced whole or not at all.
//!
//! Its last field is a checksum of the bytes before it. Someone who edits the file removes that.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::xxh3_64;

use super::Error;
use crate::disk;

pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Versioned<T> {
    version: u32,
    content: T,
    #[serde(skip_serializing)]
    checksum: Option<String>,
}

/// All that a later format is sure to keep.
#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let Some(bytes) = disk::read(path).map_err(Error::io("read", path))? else { return Ok(None) };
    let damaged =
        |error: serde_json::Error| Error::Damaged { path: path.into(), reason: error.to_string() };
    let Header { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version > VERSION {
        return Err(Error::Newer { path: path.into(), version });
    }
    let Versioned { content, checksum, .. } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if checksum.is_some() && !is_intact(bytes.trim_ascii_end()) {
        let reason = "it does not match its checksum (after an edit on purpose, remove that field)";
        return Err(Error::Damaged { path: path.into(), reason: reason.into() });
    }
    Ok(Some(content))
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    encode(content).and_then(|bytes| disk::replace(path, &bytes)).map_err(Error::io("write", path))
}

pub fn write_lazily(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let written = encode(content).and_then(|bytes| disk::replace_lazily(path, &bytes));
    written.map_err(Error::io("write", path))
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

fn encode(content: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(&Versioned { version: VERSION, content, checksum: None })?;
    // The ending brings the closing brace back.
    bytes.pop();
    bytes.extend(ending(&bytes));
    Ok(bytes)
}

fn is_intact(bytes: &[u8]) -> bool {
    let (body, found) = bytes.split_at(bytes.len().saturating_sub(ending(&[]).len()));
    found == ending(body)
}

fn ending(body: &[u8]) -> Vec<u8> {
    format!(r#","checksum":"{:016x}"}}"#, xxh3_64(body)).into_bytes()
}
