//! Builds the perfect hash table that [`lb_common::index`] describes, and flips to it.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use lb_common::{
    hash::mix,
    index::{Entry, INDEX_CAPACITY, Root},
    shared::Shared,
};

use crate::dataplane::{generation::Maps, grace::Mark};

const MOST_KEYS: usize = INDEX_CAPACITY / 8 * 7;
const SEEDS_TRIED: u64 = 1000;

#[derive(Default)]
pub struct Index {
    written: Option<(Vec<Entry>, u8)>,
    /// When packets last turned away from the spare index.
    flipped: Mark,
}

impl Index {
    /// `flags` are [`Root`]'s.
    pub fn write(&mut self, entries: Vec<Entry>, flags: u8, maps: &Maps) -> Result<()> {
        let wanted = (entries, flags);
        if self.written.as_ref() == Some(&wanted) {
            return Ok(());
        }
        let control = maps.control();
        let spare = control.current_index.get() ^ 1;
        let index = &control.indexes[spare as usize];
        let layout = Layout::find(&wanted.0, flags)?;
        maps.grace.wait(self.flipped)?;
        Shared::fill(&index.pilots[..layout.pilots.len()], &layout.pilots);
        for (cell, entry) in index.entries.iter().zip(&layout.places) {
            cell.set(entry.map_or(Entry::zeroed(), |entry| wanted.0[entry]));
        }
        index.root.set(layout.root);
        control.current_index.set(spare);
        self.flipped = maps.grace.mark();
        self.written = Some(wanted);
        Ok(())
    }
}

struct Layout {
    root: Root,
    pilots: Vec<u16>,
    /// Which entry lies at each position.
    places: Vec<Option<usize>>,
}

impl Layout {
    fn find(entries: &[Entry], flags: u8) -> Result<Self> {
        ensure!(
            entries.len() <= MOST_KEYS,
            "the services have {} VIPs and port ranges in all, and {MOST_KEYS} fit; \
             use fewer except_ports",
            entries.len()
        );
        let size = (entries.len() * 2).next_power_of_two().clamp(2, INDEX_CAPACITY);
        (1..=SEEDS_TRIED)
            .map(|attempt| Root::new(mix(mix(attempt)), size, flags))
            .find_map(|root| Self::with_root(entries, root, size))
            .context("two listens have the same key")
    }

    /// `None` if two keys agree in both positions, or no pilot finds places for a group.
    fn with_root(entries: &[Entry], root: Root, size: usize) -> Option<Self> {
        let mut keys: Vec<_> =
            entries.iter().map(|entry| root.positions(&entry.key)).zip(0..).collect();
        keys.sort_unstable();
        if keys.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return None;
        }
        let mut groups: Vec<_> = keys.chunk_by(|one, other| one.0.0 == other.0.0).collect();
        groups.sort_by_key(|group| Reverse(group.len()));

        // Even a pilot with no keys must lead into this index, since a larger one's entries lie beyond.
        let pilots = (0..size).map(|number| (number * size) as u16).collect();
        let mut layout = Self { root, pilots, places: vec![None; size] };
        for group in groups {
            let place = |position: u16, pilot: usize| usize::from(position) ^ pilot;
            let excess = usize::from(layout.pilots[usize::from(group[0].0.0)]);
            let pilot = (excess..excess + size).find(|&pilot| {
                group
                    .iter()
                    .all(|&((_, position), _)| layout.places[place(position, pilot)].is_none())
            })?;
            layout.pilots[usize::from(group[0].0.0)] = pilot as u16;
            for &((_, position), entry) in group {
                layout.places[place(position, pilot)] = Some(entry);
            }
        }
        Some(layout)
    }
}

#[cfg(test)]
mod tests {
    use lb_common::index::Key;

    use super::*;

    fn assert_all_found(keys: impl Iterator<Item = Key>) {
        let entries: Vec<_> = keys.map(|key| Entry::new(key, &0_u8)).collect();
        let layout = Layout::find(&entries, 0).unwrap();
        for (number, entry) in entries.iter().enumerate() {
            let (pilot, position) = layout.root.positions(&entry.key);
            let place = position ^ layout.pilots[usize::from(pilot)];
            assert_eq!(layout.places[usize::from(place)], Some(number));
        }
        for port in 0..1000 {
            let (pilot, position) = layout.root.positions(&Key::listen([9, 0], false, 6, port));
            let place = position ^ layout.pilots[usize::from(pilot)];
            assert!(usize::from(place) < layout.places.len(), "a stranger left the index");
        }
    }

    #[test]
    fn every_key_gets_a_place_of_its_own() {
        for count in [0, 1, 2, 3, 100, MOST_KEYS as u32] {
            assert_all_found((0..count).map(|n| Key::listen([n.to_be().into(), 0], false, 6, 80)));
            assert_all_found((0..count).map(|n| Key::listen([7, 0], false, 17, n as u16)));
            assert_all_found(
                (0..count).map(|n| Key::listen([1, u64::from(n).to_be()], true, 6, 80)),
            );
        }
    }
}
