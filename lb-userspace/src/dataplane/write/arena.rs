//! Hands out spans of the arena, and takes them back once no packet can be reading them.

use std::sync::Arc;

use anyhow::Result;
use lb_common::{
    maps::{CELLS_PER_CHUNK, Span},
    shared::Shared,
};
use range_alloc::RangeAllocator;

use super::OutOfRoom;
use crate::dataplane::{generation::Maps, grace::Mark};

pub struct Arena {
    maps: Arc<Maps>,
    free: RangeAllocator<u32>,
    /// Given up, but the index may still lead to them.
    unlinking: Vec<Span>,
    cooling: Vec<(Mark, Vec<Span>)>,
}

impl Arena {
    pub fn new(maps: Arc<Maps>) -> Self {
        // The first cells stay zero, so that the empty span reads as "no backend".
        let free = RangeAllocator::new(CELLS_PER_CHUNK as u32..maps.arena().len() as u32);
        Self { maps, free, unlinking: Vec::new(), cooling: Vec::new() }
    }

    /// Stores `cells` where no packet looks yet.
    pub fn store(&mut self, cells: &[u16]) -> Result<Span> {
        if cells.is_empty() {
            return Ok(Span::default());
        }
        let length = u32::try_from(cells.len()).map_err(|_| OutOfRoom)?;
        self.reclaim();
        let mut range = self.free.allocate_range(length);
        if range.is_err() {
            self.maps.grace.wait(self.maps.grace.mark())?;
            self.reclaim();
            range = self.free.allocate_range(length);
        }
        let span = Span::new(range.map_err(|_| OutOfRoom)?.start, length);
        Shared::fill(self.maps.cells(span), cells);
        Ok(span)
    }

    /// Makes `list` lead to `cells`, in one step.
    pub fn replace(&mut self, list: &Shared<Span>, cells: &[u16]) -> Result<()> {
        let former = list.get();
        if !self.holds(former, cells) {
            list.set(self.store(cells)?);
            self.give_up(former);
        }
        Ok(())
    }

    pub fn holds(&self, span: Span, cells: &[u16]) -> bool {
        span.len() as usize == cells.len()
            && self.maps.cells(span).iter().zip(cells).all(|(cell, &value)| cell.get() == value)
    }

    pub fn give_up(&mut self, span: Span) {
        if !span.is_empty() {
            self.unlinking.push(span);
        }
    }

    /// Nothing leads to the spans that were given up any more.
    pub fn unlinked(&mut self) {
        if !self.unlinking.is_empty() {
            self.cooling.push((self.maps.grace.mark(), std::mem::take(&mut self.unlinking)));
        }
    }

    fn reclaim(&mut self) {
        let cooled = self.cooling.partition_point(|&(mark, _)| self.maps.grace.has_passed(mark));
        for span in self.cooling.drain(..cooled).flat_map(|(_, spans)| spans) {
            self.free.free_range(span.start()..span.start() + span.len());
        }
    }
}

/// The cells of a list that the program searches by key.
pub fn sorted_pairs(pairs: impl IntoIterator<Item = (u16, u16)>) -> Vec<u16> {
    let mut pairs: Vec<[u16; 2]> = pairs.into_iter().map(Into::into).collect();
    pairs.sort_by_key(|[key, _]| *key);
    pairs.into_flattened()
}
