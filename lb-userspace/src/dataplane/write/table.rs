//! A pool's slots, and which of them are settled.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use lb_common::maps::{CELLS_PER_CHUNK, Span, UNSETTLED};

use super::arena::Arena;
use crate::dataplane::generation::Maps;

pub struct Table {
    span: Span,
    state: Arc<Mutex<State>>,
}

struct State {
    /// Counts writes, so that a sweep can tell that what it found is out of date.
    version: u64,
    unsettled: Unsettled,
}

#[derive(Clone, Copy, PartialEq)]
enum Unsettled {
    All,
    /// A slot changed after the last sweep.
    Unswept,
    /// The last sweep found flows away from their slot's owner.
    Some,
    None,
}

impl Table {
    /// Flows may be older than the table, so every slot starts unsettled.
    pub fn new(mut owners: Vec<u16>, arena: &mut Arena, maps: &Maps) -> Result<Self> {
        owners.iter_mut().for_each(|owner| *owner |= UNSETTLED);
        let state = State { version: 0, unsettled: Unsettled::All };
        let span = arena.store(&owners)?;
        // An earlier table may have lain here.
        uncache(span, maps);
        Ok(Self { span, state: Arc::new(state.into()) })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// Returns the slots that changed, each with its former owner.
    pub fn rewrite(&self, owners: &[u16], maps: &Maps) -> Vec<(u32, u16)> {
        let mut state = self.lock();
        let mut changes = Vec::new();
        for (slot, (cell, &owner)) in (0..).zip(maps.cells(self.span).iter().zip(owners)) {
            let former = cell.get() & !UNSETTLED;
            if former != owner {
                // The new owner comes last, so that the cache has lost the former one by then.
                cell.set(former | UNSETTLED);
                uncache(Span::new(self.span.start() + slot, 1), maps);
                cell.set(owner | UNSETTLED);
                changes.push((slot, former));
            }
        }
        if !changes.is_empty() {
            state.version += 1;
            if state.unsettled != Unsettled::All {
                state.unsettled = Unsettled::Unswept;
            }
        }
        changes
    }

    /// For when a service's flows begin to go by this table.
    pub fn unsettle(&self, maps: &Maps) {
        let mut state = self.lock();
        state.version += 1;
        if std::mem::replace(&mut state.unsettled, Unsettled::All) != Unsettled::All {
            maps.cells(self.span).iter().for_each(|cell| cell.set(cell.get() | UNSETTLED));
            uncache(self.span, maps);
        }
    }

    pub fn wants_sweep(&self) -> bool {
        matches!(self.lock().unsettled, Unsettled::All | Unsettled::Unswept)
    }

    /// `None` if no slot can be unsettled.
    pub fn begin_settling(&self, has_handed_on: bool) -> Option<Settling> {
        let state = self.lock();
        (has_handed_on || state.unsettled != Unsettled::None).then(|| Settling {
            span: self.span,
            state: self.state.clone(),
            version: state.version,
            strays: Vec::new(),
        })
    }

    pub fn remove(self, arena: &mut Arena) {
        self.lock().version += 1;
        arena.give_up(self.span);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no writer panics")
    }
}

/// Takes slots that have been unsettled out of the slot cache.
fn uncache(slots: Span, maps: &Maps) {
    let (start, end) = (slots.start() as usize, (slots.start() + slots.len()) as usize);
    let words = &maps.slot_cache[start / CELLS_PER_CHUNK..end.div_ceil(CELLS_PER_CHUNK)];
    words.iter().for_each(|word| word.set(0));
}

/// One table's part in a sweep.
pub struct Settling {
    span: Span,
    state: Arc<Mutex<State>>,
    version: u64,
    /// By slot: a flow there is not with the owner. Empty until one is found.
    strays: Vec<bool>,
}

impl Settling {
    pub fn size(&self) -> u32 {
        self.span.len()
    }

    pub fn note_flow(&mut self, slot: u32, backend: u16, maps: &Maps) {
        if maps.cells(self.span)[slot as usize].get() & !UNSETTLED != backend {
            self.strays.resize(self.span.len() as usize, false);
            self.strays[slot as usize] = true;
        }
    }

    /// Settles every slot without strays, unless the table changed meanwhile.
    pub fn finish(self, maps: &Maps) {
        let mut state = self.state.lock().expect("no writer panics");
        if state.version != self.version {
            return;
        }
        for (slot, cell) in maps.cells(self.span).iter().enumerate() {
            let value = cell.get();
            if value & UNSETTLED != 0 && self.strays.get(slot) != Some(&true) {
                cell.set(value & !UNSETTLED);
            }
        }
        state.unsettled = if self.strays.is_empty() { Unsettled::None } else { Unsettled::Some };
    }
}
