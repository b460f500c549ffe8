//! An array map in this process's memory. Updates by system call could tear.
#![allow(unsafe_code, reason = "map access")]

use std::{marker::PhantomData, ops::Deref, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Map, MapData};
use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};

/// `T` must consist of [`lb_common::shared::Shared`] values, as the kernel writes it too.
pub struct Mapped<T> {
    memory: MmapRaw,
    length: usize,
    value: PhantomData<T>,
}

impl<T: Zeroable + Sync> Mapped<T> {
    pub fn new(map: &Map) -> Result<Self> {
        let Map::Array(data) = map else { bail!("the map is no array") };
        Self::from_data(data)
    }

    pub fn from_pin(path: &Path) -> Result<Self> {
        let open = || Self::from_data(&MapData::from_pin(path)?);
        open().with_context(|| format!("cannot read the pinned map {}", path.display()))
    }

    fn from_data(data: &MapData) -> Result<Self> {
        let info = data.info()?;
        ensure!(
            info.value_size() as usize == size_of::<T>(),
            "its values have {} bytes, not {}",
            info.value_size(),
            size_of::<T>()
        );
        let length = info.max_entries() as usize;
        let memory = MmapOptions::new().len(length * size_of::<T>()).map_raw(&data.fd().as_fd())?;
        Ok(Self { memory, length, value: PhantomData })
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping starts on a page, holds `length` values, and lives as long as
        // `self`. Any bits are a valid `T`, and all of it may change behind a reference.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.length) }
    }
}
