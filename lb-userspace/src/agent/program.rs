//! Loads the TC programs. Their tables are fresh each time; what they learn and count is pinned.

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{HashMap, LpmTrie, Map, MapData, PerCpuArray, lpm_trie},
    programs::SchedClassifier,
};
use lb_common::{
    agent::{Key, KeyData, LAYOUT_VERSION, Reason},
    hash,
};

use super::{Settings, filters::Direction, setup::Tables};
use crate::dataplane::{
    self,
    tap::{Filter, Tap},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/agent"));
const PINNED: [&str; 4] = ["COUNTERS", "PROMISES", "REFUSALS", "TRANSLATED"];

pub struct Programs(Ebpf);

impl Programs {
    pub fn load(tables: &Tables, settings: &Settings) -> Result<Self> {
        let pins = pin_folder(&settings.pin_dir);
        dataplane::mount_bpf_file_system(&settings.pin_dir)?;
        fs::create_dir_all(&pins).with_context(|| format!("cannot make {}", pins.display()))?;
        Self::load_with(tables, Some(&pins))
    }

    /// Without a folder of `pins`, they share nothing with the programs at work.
    pub fn load_with(tables: &Tables, pins: Option<&Path>) -> Result<Self> {
        let mut loader = EbpfLoader::new();
        // Nothing is relocated against the kernel's types.
        loader.btf(None);
        if let Some(pins) = pins {
            for name in PINNED.into_iter().chain(Tap::MAPS) {
                loader.map_pin_path(name, pins.join(name));
            }
        }
        for (name, entries) in [
            ("BALANCERS", tables.balancers.len()),
            ("OWN_ADDRESSES", tables.own_addresses.len()),
            ("RULES", tables.rules.len()),
        ] {
            loader.map_max_entries(name, entries.max(1).try_into()?);
        }
        let mut programs = Self(loader.load(OBJECT).context("cannot create the agent's maps")?);
        programs.fill(tables).context("cannot fill the agent's maps")?;
        for direction in Direction::BOTH {
            programs.get(direction)?.load().context("the kernel refused the agent's program")?;
        }
        Ok(programs)
    }

    pub fn get(&mut self, direction: Direction) -> Result<&mut SchedClassifier> {
        let program = self.0.program_mut(direction.program_name());
        Ok(program.context("the eBPF object lacks a program")?.try_into()?)
    }

    fn fill(&mut self, tables: &Tables) -> Result<()> {
        let mut balancers = LpmTrie::try_from(self.map("BALANCERS")?)?;
        for prefix in &tables.balancers {
            let bits = Key::BITS_BEFORE_ADDRESS + u32::from(prefix.prefix_len());
            balancers.insert(&trie_key(Key { bits, ..address_key(prefix.network()) }), 1_u8, 0)?;
        }
        let mut own_addresses = HashMap::<_, [u64; 4], u8>::try_from(self.map("OWN_ADDRESSES")?)?;
        for &ip in &tables.own_addresses {
            own_addresses.insert(bytemuck::cast::<_, [u64; 4]>(address_key(ip)), 1, 0)?;
        }
        let mut rules = LpmTrie::try_from(self.map("RULES")?)?;
        for (&key, &rule) in &tables.rules {
            rules.insert(&trie_key(key), bytemuck::cast::<_, u64>(rule), 0)?;
        }
        Ok(())
    }

    fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.0.map_mut(name).with_context(|| format!("the eBPF object lacks the map {name}"))
    }
}

pub fn open_pinned(settings: &Settings, name: &str) -> Result<MapData> {
    let path = pin_path(&settings.pin_dir, name);
    MapData::from_pin(&path).with_context(|| format!("cannot open {}", path.display()))
}

/// The packets that arrived, by reason. `None` if no agent is set up here.
pub fn counters(settings: &Settings) -> Result<Option<Vec<(&'static str, u64)>>> {
    if !pin_folder(&settings.pin_dir).exists() {
        return Ok(None);
    }
    let map = Map::PerCpuArray(open_pinned(settings, "COUNTERS")?);
    let counters = PerCpuArray::<_, u64>::try_from(map)?;
    let total =
        |&reason: &Reason| Ok((reason.name(), counters.get(&(reason as u32), 0)?.iter().sum()));
    Reason::ALL.iter().map(total).collect::<Result<_>>().map(Some)
}

/// Starts copying the packets that arrive. It needs no running agent.
pub fn tap(settings: &Settings, filter: &Filter) -> Result<Tap> {
    let pins = settings.pin_dir.join("agent");
    let claim = fs::File::open(&pins)
        .with_context(|| format!("cannot open {}; run as root", pins.display()))?;
    claim.try_lock().context("another capture is running here; wait for it, or end it")?;
    Tap::open(|name| open_pinned(settings, name), filter, std::sync::Arc::new(claim))
}

/// Removes the pins of every layout version.
pub fn unpin(settings: &Settings) -> Result<()> {
    let pins = settings.pin_dir.join("agent");
    match fs::remove_dir_all(&pins) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(error).with_context(|| format!("cannot remove {}", pins.display()));
        }
        // This fails, as it should, if a balancer has pins there too.
        _ => drop(fs::remove_dir(&settings.pin_dir)),
    }
    Ok(())
}

pub fn pin_path(pin_dir: &Path, map: &str) -> PathBuf {
    pin_folder(pin_dir).join(map)
}

fn pin_folder(pin_dir: &Path) -> PathBuf {
    pin_dir.join(format!("agent/v{LAYOUT_VERSION}"))
}

fn address_key(ip: IpAddr) -> Key {
    Key::address(ip.is_ipv6(), hash::address(ip))
}

fn trie_key(key: Key) -> lpm_trie::Key<KeyData> {
    lpm_trie::Key::new(key.bits, bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&key)[4..]))
}
