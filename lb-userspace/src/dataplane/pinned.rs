//! The maps that outlive a daemon, in `PIN_DIR/balancer/v1`.
//!
//! A table whose size changes is set aside under another name, and stays pinned until
//! its entries are in the new one and no program writes it: a kill loses nothing.

use std::{
    collections::HashSet,
    fs,
    hash::{BuildHasher, RandomState},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use aya::maps::MapInfo;
use lb_common::{
    flows::{Bucket, FlowEntry, PINNED_VERSION, Register},
    hash::{self, slot},
    nat::Session,
};

use super::{generation::Maps, mapped::Mapped};

pub const FLOWS: &str = "FLOWS";
pub const SESSIONS: &str = "SESSIONS";
pub const REGISTER: &str = "REGISTER";
pub const PUNTS: &str = "PUNTS";

pub struct Pinned {
    pin_dir: PathBuf,
    /// This process made the folder, and nothing forwards by it yet.
    is_disposable: bool,
}

impl Pinned {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_version(pin_dir)?;
        let pinned = Self { pin_dir: pin_dir.into(), is_disposable: !folder(pin_dir).exists() };
        let maps = pinned.maps_folder();
        fs::create_dir_all(&maps).with_context(|| format!("cannot create {}", maps.display()))?;
        Ok(pinned)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.maps_folder().join(name)
    }

    /// From now on the maps stay when this process ends.
    pub fn keep(&mut self) {
        self.is_disposable = false;
    }

    /// The key of the hashes that place entries in the pinned tables.
    pub fn secret(&self) -> Result<u64> {
        let stored = self.read_register(|register| register.secret.get())?;
        Ok(if stored == 0 { RandomState::new().hash_one(()) } else { stored })
    }

    /// One more than the highest.
    pub fn backend_numbers_used(&self) -> Result<usize> {
        self.read_register(|register| {
            register.backends.iter().rposition(|it| it.get().family != 0).map_or(0, |last| last + 1)
        })
    }

    pub fn uses(&self) -> Result<HashSet<[u64; 2]>> {
        self.read_register(|register| register.uses().collect())
    }

    fn read_register<T: Default>(&self, read: impl FnOnce(&Register) -> T) -> Result<T> {
        let path = self.path(REGISTER);
        Ok(if path.exists() { read(&Mapped::from_pin(&path)?[0]) } else { T::default() })
    }

    /// Sets the table `name` aside unless it has the `wanted` size, and returns its size to be.
    pub fn make_way(&mut self, name: &str, wanted: Option<u32>) -> Result<u32> {
        let path = self.path(name);
        if !path.exists() {
            return Ok(wanted.unwrap_or(1));
        }
        let info =
            MapInfo::from_pin(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let size = wanted.unwrap_or(info.max_entries());
        if size != info.max_entries() {
            fs::rename(&path, self.path(&format!("{name}-former-{}", info.id())))?;
        }
        Ok(size)
    }

    /// Copies what the tables that were set aside hold, and the new ones lack.
    pub fn migrate(&self, maps: &Maps, now: u32) -> Result<()> {
        for path in self.set_aside(FLOWS)? {
            copy_flows(&Mapped::from_pin(&path)?, maps, now);
        }
        for path in self.set_aside(SESSIONS)? {
            copy_sessions(&Mapped::from_pin(&path)?, maps, now);
        }
        Ok(())
    }

    /// Once the new program is attached: takes the last entries over, and frees the old tables.
    pub fn finish_migration(&self, maps: &Maps, now: u32) -> Result<()> {
        let former = [self.set_aside(FLOWS)?, self.set_aside(SESSIONS)?].concat();
        if !former.is_empty() {
            maps.grace.wait(maps.grace.mark())?;
            self.migrate(maps, now)?;
        }
        Ok(former.iter().try_for_each(fs::remove_file)?)
    }

    fn set_aside(&self, name: &str) -> Result<Vec<PathBuf>> {
        let prefix = format!("{name}-former-");
        let names = file_names(&self.maps_folder())?.into_iter();
        Ok(names.filter(|name| name.starts_with(&prefix)).map(|name| self.path(&name)).collect())
    }

    fn maps_folder(&self) -> PathBuf {
        folder(&self.pin_dir).join(format!("v{PINNED_VERSION}"))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.is_disposable
            && let Err(error) = remove(&self.pin_dir)
        {
            tracing::warn!("{error:#}");
        }
    }
}

/// The balancer's part of the pin folder, which an agent may share.
pub fn folder(pin_dir: &Path) -> PathBuf {
    pin_dir.join("balancer")
}

pub fn check_version(pin_dir: &Path) -> Result<()> {
    let folder = folder(pin_dir);
    for name in file_names(&folder)? {
        if let Some(Ok(version)) = name.strip_prefix('v').map(str::parse::<u32>)
            && version != PINNED_VERSION
        {
            bail!(
                "the maps in {} have layout {version}, and this release reads layout \
                 {PINNED_VERSION}. Forwarding goes on as it is. Start the release that pinned \
                 them, or run `lodestone detach` to begin afresh",
                folder.display()
            );
        }
    }
    Ok(())
}

pub fn remove(pin_dir: &Path) -> Result<()> {
    let folder = folder(pin_dir);
    fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    // This fails, as it should, if the folder is a mount point or an agent uses it.
    let _ = fs::remove_dir(pin_dir);
    Ok(())
}

/// None if there is no such folder.
pub fn file_names(folder: &Path) -> Result<Vec<String>> {
    let names = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(|entries| {
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
        }),
    };
    names.with_context(|| format!("cannot look into {}", folder.display()))
}

/// An entry does not hold its keyed hash, but its bucket bounds that. So it goes into every
/// new bucket within those bounds; sweeps remove the wrong guesses.
fn copy_flows(former: &[Bucket], maps: &Maps, now: u32) {
    let first_hash = |bucket: usize| hash::first_hash(bucket as u32, former.len() as u32);
    let new_bucket = |hash: u64| slot(hash as u32, maps.flows.len() as u32) as usize;
    for (number, bucket) in former.iter().enumerate() {
        for entry in bucket.iter().map(|cell| FlowEntry(cell.get())) {
            if entry.seconds_left(now).is_none() {
                continue;
            }
            let bounds = new_bucket(first_hash(number))..=new_bucket(first_hash(number + 1) - 1);
            let entry = if bounds.start() == bounds.end() { entry } else { entry.as_guess() };
            for target in &maps.flows[bounds] {
                if !target.iter().any(|cell| FlowEntry(cell.get()).hash() == entry.hash()) {
                    target.iter().any(|cell| cell.replace(0, entry.0));
                }
            }
        }
    }
}

fn copy_sessions(former: &[Session], maps: &Maps, now: u32) {
    for session in former.iter().filter(|session| session.is_live(now)) {
        let inside = session.inside.get();
        let place = Session::place(&inside, &maps.constants);
        let target = &maps.sessions[place as usize];
        if target.lease.get() == 0 {
            target.outside.set(session.outside.get());
            target.inside.set(inside);
            target.back.set(session.back.get());
            target.lease.set(session.lease.get());
        }
    }
}
