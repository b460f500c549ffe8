//! Waits until no packet can still be reading what the daemon has unlinked.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use anyhow::Result;
use aya::maps::{Array, ArrayOfMaps, Map, MapData};

type Inner = Array<MapData, u32>;

/// The kernel ends a write to a map of maps with an RCU grace period, some 10 ms.
pub struct Grace {
    maps: Mutex<(ArrayOfMaps<MapData, Inner>, Inner)>,
    started: AtomicU64,
    finished: AtomicU64,
}

/// A moment at which something was unlinked. The default is long ago.
#[derive(Clone, Copy, Default)]
pub struct Mark(u64);

impl Grace {
    pub fn new(outer: Map) -> Result<Self> {
        let maps = Mutex::new((outer.try_into()?, Inner::create(1, 0)?));
        Ok(Self { maps, started: 0.into(), finished: 0.into() })
    }

    pub fn mark(&self) -> Mark {
        Mark(self.started.load(SeqCst) + 1)
    }

    pub fn has_passed(&self, mark: Mark) -> bool {
        self.finished.load(SeqCst) >= mark.0
    }

    /// Returns at once if a wait that began after `mark` is over, as a sweep's usually is.
    pub fn wait(&self, mark: Mark) -> Result<()> {
        if self.has_passed(mark) {
            return Ok(());
        }
        let (outer, inner) = &mut *self.maps.lock().expect("no waiter panics");
        if !self.has_passed(mark) {
            let number = self.started.fetch_add(1, SeqCst) + 1;
            outer.set(0, inner, 0)?;
            self.finished.store(number, SeqCst);
        }
        Ok(())
    }
}
