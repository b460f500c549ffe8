//! The MaxMind databases that the config names, which follow their files.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use maxminddb::Reader;
use tracing::{info, warn};

use crate::{config::Config, dns::answer::Database, socket_tier::files::Files};

#[derive(Default)]
pub struct Databases(BTreeMap<PathBuf, Watched>);

struct Watched {
    database: Database,
    file: Files,
    fault: Option<String>,
}

impl Databases {
    /// Reads those that are not held yet.
    pub fn load(&mut self, config: &Config) -> Result<()> {
        for (name, server) in &config.dns {
            if let Some(path) = server.geo_database.as_ref().filter(|it| !self.0.contains_key(*it))
            {
                let mut file = Files::default();
                file.note(path);
                let reader = read(path).with_context(|| format!("dns.{name}.geo_database"))?;
                let database = Arc::new(ArcSwap::from_pointee(reader));
                self.0.insert(path.clone(), Watched { database, file, fault: None });
            }
        }
        Ok(())
    }

    pub fn get(&self, path: &Path) -> Database {
        self.0[path].database.clone()
    }

    /// Reads those that have changed, and lets go of those that no server holds.
    pub fn follow_files(&mut self) {
        self.0.retain(|_, watched| Arc::strong_count(&watched.database) > 1);
        for watched in self.0.values_mut() {
            let Some(path) = watched.file.take_change() else { continue };
            watched.fault = match read(&path) {
                Ok(reader) => {
                    watched.database.store(reader.into());
                    info!(kind = "config", "{path:?} changed, and is in force");
                    None
                }
                Err(error) => {
                    let fault = format!("the earlier database stays in force: {error:#}");
                    warn!("{fault}");
                    Some(fault)
                }
            };
        }
    }

    pub fn faults(&self) -> impl Iterator<Item = String> {
        self.0.values().filter_map(|watched| watched.fault.clone())
    }
}

fn read(path: &Path) -> Result<Reader<Vec<u8>>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    Reader::from_source(bytes)
        .with_context(|| format!("{path:?} is not a whole, unpacked MaxMind database"))
}
