//! Notices when the files that a config names change.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Differs after any write, and after a link is pointed elsewhere. `None` if there is no file.
pub type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Default)]
pub struct Files(BTreeMap<PathBuf, Stamp>);

impl Files {
    /// Call it before reading, so that a change in between is seen the next time.
    pub fn note(&mut self, path: &Path) -> Stamp {
        *self.0.entry(path.to_owned()).or_insert_with(|| stamp(path))
    }

    /// One of the files that have changed since the last call.
    pub fn take_change(&mut self) -> Option<PathBuf> {
        let mut changed = None;
        for (path, known) in &mut self.0 {
            if std::mem::replace(known, stamp(path)) != *known {
                changed = Some(path.clone());
            }
        }
        changed
    }
}

fn stamp(path: &Path) -> Stamp {
    let found = fs::metadata(path).ok()?;
    Some((found.ino(), found.size(), found.ctime(), found.ctime_nsec()))
}
