//! The kernel memory that a program holds, as the kernel accounts it.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use aya::{
    maps::{ArrayOfMaps, Map, MapData},
    programs::ProgramInfo,
};

/// The bytes of the program, its maps, and the maps inside its arrays of maps.
pub fn kernel_bytes(program: &ProgramInfo) -> Result<u64> {
    let mut sizes = BTreeMap::new();
    for id in program.map_ids()?.unwrap_or_default() {
        let map = MapData::from_id(id)?;
        sizes.insert(id, map_bytes(&map)?);
        if let outer @ Map::ArrayOfMaps(_) = Map::from_map_data(map)? {
            let outer = ArrayOfMaps::<_, MapData>::try_from(outer)?;
            for inner in (0..outer.len()).flat_map(|index| outer.get(&index, 0)) {
                sizes.insert(inner.info()?.id(), map_bytes(&inner)?);
            }
        }
    }
    Ok(sizes.values().sum::<u64>() + u64::from(program.memory_locked()?))
}

/// The bytes of the program's map of that name.
pub fn named_map_bytes(program: &ProgramInfo, name: &str) -> Result<u64> {
    for id in program.map_ids()?.unwrap_or_default() {
        let map = MapData::from_id(id)?;
        if map.info()?.name() == name.as_bytes() {
            return map_bytes(&map);
        }
    }
    anyhow::bail!("the program has no map called {name}")
}

fn map_bytes(map: &MapData) -> Result<u64> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()))?;
    let bytes = info.lines().find_map(|line| line.strip_prefix("memlock:"));
    Ok(bytes.context("the kernel tells a map's size")?.trim().parse()?)
}
