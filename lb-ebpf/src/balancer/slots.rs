//! Reads a listen's slots, directly or through the slot cache, and unsettles them.

use lb_common::{
    hash::slot,
    index::Listen,
    maps::{CELLS_PER_CHUNK, UNSETTLED},
    slot_cache::CachedSlots,
};

use crate::maps;

/// The flow's slot if the fast path may trust a settled one, else [`UNSETTLED`].
#[inline(always)]
pub fn trusted(listen: &Listen, hash: u32) -> Option<u16> {
    if listen.has(Listen::READS_TABLE) {
        read(listen, hash)
    } else if listen.has(Listen::READS_CACHE) {
        read_through_cache(position(listen, hash))
    } else {
        Some(UNSETTLED)
    }
}

#[inline(always)]
pub fn read(listen: &Listen, hash: u32) -> Option<u16> {
    Some(maps::cell(position(listen, hash))?.get())
}

#[inline(always)]
pub fn unsettle(position: u32) {
    if maps::read_cell(position) & UNSETTLED != 0 {
        return;
    }
    maps::set_cell_bits(position, UNSETTLED);
    if let Some(word) = maps::SLOT_CACHE.get(position / CELLS_PER_CHUNK as u32) {
        word.set(0);
    }
}

#[inline(always)]
fn position(listen: &Listen, hash: u32) -> u32 {
    listen.table.start() + slot(hash, listen.table.len())
}

#[inline(always)]
fn read_through_cache(position: u32) -> Option<u16> {
    let word = maps::SLOT_CACHE.get(position / CELLS_PER_CHUNK as u32)?;
    let cached = CachedSlots(word.get());
    let owner = cached.owner(position);
    if owner != 0 {
        return Some(owner);
    }
    let cell = maps::cell(position)?;
    let value = cell.get();
    let is_taken = (1..UNSETTLED).contains(&value)
        && !cached.is_worn()
        && word.replace(cached.0, cached.with(position, value).0);
    // Whoever unsettles a slot empties its word afterwards, perhaps just before that write.
    if is_taken && cell.get() != value {
        word.set(0);
    }
    Some(value)
}
