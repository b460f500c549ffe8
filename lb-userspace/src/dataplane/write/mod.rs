//! Writes a plan into one generation's maps, so that packets see a sound state at every
//! instant: a thing is written before anything leads to it, and freed after nothing does.

mod arena;
mod backends;
mod hand_off;
mod index;
mod listens;
mod pool;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use lb_common::{maps::POOL_CAPACITY, reason::Reason};
pub use table::Settling;

use self::{arena::Arena, listens::Listens, pool::WrittenPool};
use super::{Census, counters, generation::Maps, numbering::Numbering};
use crate::{
    plan::{Plan, PoolPlan},
    pool::Tables,
};

/// The plan needs a generation with bigger maps.
#[derive(Debug, thiserror::Error)]
#[error("the maps are too small for this config")]
pub struct OutOfRoom;

pub struct Writer {
    maps: Arc<Maps>,
    arena: Arena,
    tables: Tables,
    pools: Pools,
    listens: Listens,
    /// [`Reason::HandedOn`] at the last two sweeps: a hand-off unsettles slots unseen.
    handed_on: [u64; 2],
}

type Pools = BTreeMap<Arc<str>, WrittenPool>;

/// What the parts of a write share.
struct Pen<'a> {
    maps: &'a Maps,
    arena: &'a mut Arena,
    numbering: &'a mut Numbering,
    /// How many former owners of slots all pools remember.
    former_owners: usize,
}

impl Writer {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self {
            arena: Arena::new(maps.clone()),
            tables: Tables::default(),
            pools: Pools::new(),
            listens: Listens::default(),
            handed_on: [0; 2],
            maps,
        }
    }

    pub fn write(&mut self, plan: &Plan, numbering: &mut Numbering) -> Result<()> {
        let former_owners = self.pools.values().map(WrittenPool::former_owners).sum();
        let pen = &mut Pen { maps: &self.maps, arena: &mut self.arena, numbering, former_owners };
        // Most plans have the same pools as the last, and then nothing need be looked up.
        let has_same_pools = self.pools.keys().map(|name| &**name).eq(plan.pools.keys());
        if !has_same_pools {
            add_pools(&mut self.pools, plan, pen)?;
        }
        let is_planned = |name: &str| has_same_pools || plan.pools.contains_key(name);
        let planned = self.pools.iter_mut().filter(|(name, _)| is_planned(name));
        let mut emptied = Vec::new();
        for ((_, pool), (name, wanted)) in planned.zip(&plan.pools) {
            if pool.is_written(wanted) {
                continue;
            }
            if wanted.schedule.is_empty() && pool.table.is_some() {
                emptied.push((name.as_str(), wanted));
            } else {
                write_pool(pool, wanted, &mut self.tables, &mut self.listens, pen)?;
            }
        }
        if self.pools.len() > plan.pools.len() {
            self.listens.mark_stale();
        }
        self.listens.write(plan, &self.pools, pen)?;
        // Only now, because their services may have been on the way to other pools.
        for (name, wanted) in emptied {
            let pool = self.pools.get_mut(name).expect("inserted above");
            write_pool(pool, wanted, &mut self.tables, &mut self.listens, pen)?;
        }
        self.listens.write(plan, &self.pools, pen)?;
        for (_, pool) in self.pools.extract_if(.., |name, _| !is_planned(name)) {
            pool.remove(pen);
        }
        pen.arena.unlinked();
        Ok(())
    }

    pub fn maps(&self) -> &Arc<Maps> {
        &self.maps
    }

    pub fn takes_hand_backs(&self) -> bool {
        self.listens.takes_hand_backs()
    }

    pub fn wants_sweep(&self) -> bool {
        self.pools.values().any(WrittenPool::wants_sweep)
    }

    /// By pool number.
    pub fn tables_to_settle(&self) -> impl Iterator<Item = (u16, Settling)> {
        let has_handed_on = counters::packets(&self.maps, Reason::HandedOn) != self.handed_on[0];
        self.pools.values().filter_map(move |pool| pool.begin_settling(has_handed_on))
    }

    /// Lets slots forget their former owners, and services the former pools that hold no flows.
    pub fn settle(&mut self, census: &Census, plan: &Plan, numbering: &mut Numbering) {
        self.handed_on = [self.handed_on[1], counters::packets(&self.maps, Reason::HandedOn)];
        for pool in self.pools.values_mut() {
            if let Err(error) = pool.forget_former_owners(&self.maps, &mut self.arena) {
                tracing::debug!("former owners stay listed until the next change: {error:#}");
            }
        }
        self.arena.unlinked();
        let is_idle = |name: &str| {
            census.pool_total(name) == Some(0)
                && !self.pools.get(name).is_some_and(WrittenPool::has_holders)
        };
        let idle: BTreeSet<_> =
            self.listens.former_pools().filter(|name| is_idle(name)).cloned().collect();
        if idle.is_empty() {
            return;
        }
        let pen = Pen { maps: &self.maps, arena: &mut self.arena, numbering, former_owners: 0 };
        self.listens.forget(&idle, &pen);
        if let Err(error) = self.write(plan, numbering) {
            tracing::warn!("cannot drop former pools from their services: {error:#}");
        }
    }
}

/// How much of the arena a plan takes, at most.
pub fn cells_needed(plan: &Plan) -> usize {
    plan.pools.values().map(|pool| pool::cells_needed(pool)).sum::<usize>()
        + listens::cells_needed(plan)
}

fn add_pools(pools: &mut Pools, plan: &Plan, pen: &mut Pen) -> Result<()> {
    for name in plan.pools.keys() {
        if !pools.contains_key(name.as_str()) {
            let name: Arc<str> = name.as_str().into();
            let numbers = &mut pen.numbering.pools;
            let number = numbers.get(&name).or_else(|| numbers.insert(name.clone(), POOL_CAPACITY));
            let number =
                number.context("too many removed pools still hold flows; wait for them")?;
            pools.insert(name.clone(), WrittenPool::new(name, number));
        }
    }
    Ok(())
}

fn write_pool(
    pool: &mut WrittenPool,
    wanted: &Arc<PoolPlan>,
    tables: &mut Tables,
    listens: &mut Listens,
    pen: &mut Pen,
) -> Result<()> {
    let shape = pool.shape();
    let result = pool.write(wanted, tables, pen);
    listens.note_pool_change(shape, pool.shape());
    result
}
