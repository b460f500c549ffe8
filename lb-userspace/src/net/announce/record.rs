//! Remembers on which interfaces this instance announces.
//!
//! A mark tells Lodestone's addresses and routes from the operator's. This file tells one
//! instance's from another's, also when no daemon or config is at hand.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::disk;

const VERSION: u32 = 1;

pub(super) struct Record {
    path: PathBuf,
    pub interfaces: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    interfaces: BTreeSet<String>,
}

impl Record {
    pub fn read(state_dir: &Path) -> anyhow::Result<Self> {
        let path = state_dir.join("announced.json");
        let interfaces = read_interfaces(&path).with_context(|| {
            format!("cannot read {}; remove it, and the next start writes it anew", path.display())
        })?;
        Ok(Self { path, interfaces })
    }

    pub fn set(&mut self, interfaces: BTreeSet<String>) -> anyhow::Result<()> {
        if interfaces != self.interfaces {
            self.write(&interfaces)
                .with_context(|| format!("cannot write {}", self.path.display()))?;
            self.interfaces = interfaces;
        }
        Ok(())
    }

    fn write(&self, interfaces: &BTreeSet<String>) -> io::Result<()> {
        if interfaces.is_empty() {
            return disk::remove(&self.path);
        }
        let stored = Stored { version: VERSION, interfaces: interfaces.clone() };
        disk::replace(&self.path, &serde_json::to_vec(&stored)?)
    }
}

fn read_interfaces(path: &Path) -> anyhow::Result<BTreeSet<String>> {
    let Some(bytes) = disk::read(path)? else { return Ok(BTreeSet::new()) };
    let stored: Stored = serde_json::from_slice(&bytes)?;
    ensure!(stored.version == VERSION, "it has version {}, not {VERSION}", stored.version);
    Ok(stored.interfaces)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_somebody_removed_does_not_fail_the_withdrawal() {
        let dir = tempfile::tempdir().unwrap();
        let mut record = Record::read(dir.path()).unwrap();
        record.set(["eth0".into()].into()).unwrap();
        std::fs::remove_file(&record.path).unwrap();
        record.set(BTreeSet::new()).unwrap();
        assert!(record.interfaces.is_empty());
    }
}
