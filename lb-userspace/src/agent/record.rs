//! What `detach` must undo. Each change is written here before it is made.
//!
//! VIPs are not listed, because the kernel keeps a mark on each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use lb_common::agent::LAYOUT_VERSION;
use serde::{Deserialize, Serialize};

use super::Duties;
use crate::disk;

const VERSION: u32 = 1;

pub struct Record {
    path: PathBuf,
    stored: Stored,
    /// An earlier agent left it, in this boot and network namespace.
    pub is_adopted: bool,
    /// It replaces one from this boot but another network namespace.
    pub was_foreign: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// The indices of the links that may carry the agent's filters.
    pub links: BTreeSet<u32>,
    /// Those that had no clsact qdisc.
    pub qdiscs: BTreeSet<u32>,
    /// By path under /proc/sys.
    pub sysctls: BTreeMap<String, Sysctl>,
    /// What they are all for.
    #[serde(default)]
    pub duties: Duties,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sysctl {
    pub former: i32,
    pub set: i32,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    versions: Versions,
    boot: String,
    namespace: u64,
    changes: Changes,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Versions {
    version: u32,
    layout: u32,
}

impl Record {
    pub fn exists(state_dir: &Path) -> bool {
        path(state_dir).exists()
    }

    /// Starts afresh if the changes on record vanished with an earlier boot.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = path(state_dir);
        let fresh = Stored {
            versions: Versions { version: VERSION, layout: LAYOUT_VERSION },
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into(),
            namespace: fs::metadata("/proc/thread-self/ns/net")?.ino(),
            changes: Changes::default(),
        };
        let found = read(&path)?.filter(|stored| stored.boot == fresh.boot);
        let was_foreign = found.as_ref().is_some_and(|stored| stored.namespace != fresh.namespace);
        let found = found.filter(|_| !was_foreign);
        Ok(Self { path, is_adopted: found.is_some(), was_foreign, stored: found.unwrap_or(fresh) })
    }

    pub fn changes(&self) -> &Changes {
        &self.stored.changes
    }

    /// Returns once the result of `edit` is on disk.
    pub fn update(&mut self, edit: impl FnOnce(&mut Changes)) -> Result<()> {
        let mut stored = self.stored.clone();
        edit(&mut stored.changes);
        if stored.changes != self.stored.changes {
            write(&self.path, &stored)?;
            self.stored = stored;
        }
        Ok(())
    }

    /// Puts it on disk even with no change on it.
    pub fn save(&self) -> Result<()> {
        write(&self.path, &self.stored)
    }

    pub fn remove(self) -> Result<()> {
        disk::remove(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("agent.json")
}

fn read(path: &Path) -> Result<Option<Stored>> {
    let place = path.display();
    let text = disk::read(path).with_context(|| format!("cannot read {place}"))?;
    let Some(text) = text else { return Ok(None) };
    let damaged = || {
        format!(
            "{place} is damaged, and nothing was changed; remove it and start the agent, \
             which then takes the present sysctl values as the host's own"
        )
    };
    let Versions { version, layout } = serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(
        (version, layout) == (VERSION, LAYOUT_VERSION),
        "{place} was written by another release (version {version}, map layout {layout}), and \
         nothing was changed; run that release, or its `lodestone detach` first"
    );
    serde_json::from_slice(&text).with_context(damaged)
}

fn write(path: &Path, stored: &Stored) -> Result<()> {
    disk::replace(path, &serde_json::to_vec_pretty(stored)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{reshaped, seeded, stored_values};

    const FORMAT_1: &str = include_str!("../../../tests/tests/fleet/stored/agent-duties-1.json");

    fn saved(text: &str) -> (tempfile::TempDir, Result<Option<Stored>>) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(path(dir.path()), text).unwrap();
        let stored = read(&path(dir.path()));
        (dir, stored)
    }

    #[test]
    fn format_1_stays_as_it_is() {
        let (dir, stored) = saved(FORMAT_1);
        let stored = stored.unwrap().unwrap();
        assert_eq!(stored.changes.duties.listens().count(), 1);
        write(&path(dir.path()), &stored).unwrap();
        assert_eq!(fs::read_to_string(path(dir.path())).unwrap(), FORMAT_1.trim_end());
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn fuzz_records(record in reshaped(FORMAT_1.parse().unwrap(), stored_values())) {
            match saved(&record.to_string()).1 {
                Ok(stored) => {
                    let stored = stored.unwrap();
                    let again = saved(&serde_json::to_string(&stored).unwrap()).1.unwrap().unwrap();
                    prop_assert!(again.changes == stored.changes);
                    prop_assert!(stored.changes.duties.listens().all(|(it, _)| !it.ports().is_empty()));
                }
                Err(error) => prop_assert!(error.to_string().contains("nothing was changed")),
            }
        }
    }
}
