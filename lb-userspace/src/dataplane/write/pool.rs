//! Writes one pool: its backends first, then the table and lists that name them.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use anyhow::Result;
use lb_common::{
    hash,
    maps::{self, Span, scheduler, short_hash},
};

use super::{
    Pen,
    arena::{Arena, sorted_pairs},
    backends::{WrittenBackend, quic_word},
    hand_off::{self, Candidates},
    table::{Settling, Table},
};
use crate::{
    config::{Endpoint, Scheduler},
    dataplane::generation::Maps,
    plan::PoolPlan,
    pool::{Schedule, Tables},
};

pub struct WrittenPool {
    name: Arc<str>,
    pub number: u16,
    pub table: Option<Table>,
    /// The last plan that was written whole.
    plan: Option<Arc<PoolPlan>>,
    /// What the table and the turns were made from.
    schedule: Option<Schedule>,
    backends: HashMap<Endpoint, WrittenBackend>,
    candidates: Candidates,
}

/// What listens hold of a pool.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Shape {
    pub table: Span,
    pub is_hashed: bool,
    pub quic_id_length: u16,
    pub can_serve: bool,
}

impl WrittenPool {
    pub fn new(name: Arc<str>, number: u16) -> Self {
        let (backends, candidates) = Default::default();
        Self { name, number, table: None, plan: None, schedule: None, backends, candidates }
    }

    pub fn write(
        &mut self,
        plan: &Arc<PoolPlan>,
        tables: &mut Tables,
        pen: &mut Pen,
    ) -> Result<()> {
        self.plan = None;
        let lists = &pen.maps.control().pools[usize::from(self.number)];
        let numbers = self.write_backends(plan, pen)?;
        if self.schedule.as_ref() != Some(&plan.schedule) {
            self.schedule = None;
            self.write_schedule(&plan.schedule, &numbers, tables, pen)?;
            self.schedule = Some(plan.schedule.clone());
        }

        let members = || plan.backends.iter().zip(numbers.iter().copied());
        let by_id = members().filter_map(|(backend, number)| {
            Some((short_hash(&[quic_word(backend.quic_id.as_ref()?), 0]), number))
        });
        pen.arena.replace(&lists.quic, &sorted_pairs(by_id))?;
        let by_address = members()
            .map(|(backend, number)| (short_hash(&hash::address(backend.endpoint.ip)), number));
        pen.arena.replace(&lists.senders, &sorted_pairs(by_address))?;
        self.candidates.write(plan, &numbers, lists, pen.arena)?;

        if self.backends.len() > numbers.len() {
            let mut kept = numbers;
            kept.sort_unstable();
            let gone =
                self.backends.extract_if(|_, backend| kept.binary_search(&backend.number).is_err());
            gone.for_each(|(_, backend)| backend.remove(pen));
        }
        self.plan = Some(plan.clone());
        Ok(())
    }

    pub fn former_owners(&self) -> usize {
        self.candidates.former_owners()
    }

    pub fn forget_former_owners(&mut self, maps: &Maps, arena: &mut Arena) -> Result<()> {
        self.candidates.expire(&maps.control().pools[usize::from(self.number)], arena)
    }

    /// No listen may lead here any more.
    pub fn remove(self, pen: &mut Pen) {
        // `table` stays: a packet under way may have found this pool in a split.
        let maps::Pool { turns, quic, senders, holders, reporters, unreported, silent, .. } =
            &pen.maps.control().pools[usize::from(self.number)];
        for list in [turns, quic, senders, holders, reporters, unreported, silent] {
            pen.arena.give_up(list.get());
            list.set(Span::default());
        }
        if let Some(table) = self.table {
            table.remove(pen.arena);
        }
        self.backends.into_values().for_each(|backend| backend.remove(pen));
        pen.numbering.pools.remove(self.number);
    }

    pub fn shape(&self) -> Shape {
        let backends = self.plan.iter().flat_map(|plan| &plan.backends);
        Shape {
            table: self.table.as_ref().map(Table::span).unwrap_or_default(),
            is_hashed: self
                .schedule
                .as_ref()
                .is_some_and(|it| scheduler_number(it) == scheduler::HASH),
            quic_id_length: backends
                .clone()
                .find_map(|it| Some(it.quic_id.as_ref()?.len() as u16))
                .unwrap_or(0),
            can_serve: backends.clone().any(|backend| backend.takes_new && backend.road.is_some()),
        }
    }

    pub fn is_written(&self, plan: &Arc<PoolPlan>) -> bool {
        self.plan.as_ref().is_some_and(|written| Arc::ptr_eq(written, plan))
    }

    pub fn has_holders(&self) -> bool {
        self.candidates.has_holders()
    }

    pub fn wants_sweep(&self) -> bool {
        self.table.as_ref().is_some_and(Table::wants_sweep)
            || self
                .schedule
                .as_ref()
                .is_some_and(|it| it.scheduler() == Scheduler::LeastConnections)
    }

    pub fn begin_settling(&self, has_handed_on: bool) -> Option<(u16, Settling)> {
        Some((self.number, self.table.as_ref()?.begin_settling(has_handed_on)?))
    }

    /// Returns their numbers, in the plan's order.
    fn write_backends(&mut self, plan: &PoolPlan, pen: &mut Pen) -> Result<Vec<u16>> {
        let schedule = &plan.schedule;
        let is_counted = schedule.scheduler() == Scheduler::LeastConnections;
        let mut numbers = Vec::with_capacity(plan.backends.len());
        for (position, wanted) in (0..).zip(&plan.backends) {
            let backend = match self.backends.entry(wanted.endpoint) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(WrittenBackend::new(&(self.name.clone(), wanted.endpoint), pen)?)
                }
            };
            let is_member = usize::from(position) < schedule.entries().len();
            let weight = (is_counted && is_member).then(|| schedule.effective_weight(position));
            backend.write(wanted, self.number, weight, pen)?;
            numbers.push(backend.number);
        }
        Ok(numbers)
    }

    fn write_schedule(
        &mut self,
        schedule: &Schedule,
        numbers: &[u16],
        tables: &mut Tables,
        pen: &mut Pen,
    ) -> Result<()> {
        let lists = &pen.maps.control().pools[usize::from(self.number)];
        let numbered = |mut members: Vec<u16>| {
            for member in &mut members {
                *member = numbers.get(usize::from(*member)).copied().unwrap_or(0);
            }
            members
        };
        let owners = numbered(tables.owners(schedule));
        match &self.table {
            Some(table) if table.span().len() as usize == owners.len() => {
                let changes = table.rewrite(&owners, pen.maps);
                if pen.former_owners < hand_off::MOST_FORMER_OWNERS {
                    let before = self.former_owners();
                    self.candidates.note_former_owners(&changes, table.span().len());
                    pen.former_owners += self.former_owners() - before;
                }
            }
            _ => {
                let table = Table::new(owners, pen.arena, pen.maps)?;
                lists.table.set(table.span());
                if let Some(former) = self.table.replace(table) {
                    former.remove(pen.arena);
                }
            }
        }
        pen.arena.replace(&lists.turns, &numbered(schedule.turns()))?;
        lists.scheduler.set(scheduler_number(schedule));
        Ok(())
    }
}

pub fn cells_needed(plan: &PoolPlan) -> usize {
    const LONGEST_CYCLE: usize = 1 << 16;
    let cycle = if plan.schedule.scheduler() == Scheduler::RoundRobin { LONGEST_CYCLE } else { 0 };
    plan.schedule.table_size() as usize
        + cycle
        + 5 * plan.backends.len()
        + hand_off::cells_needed(plan)
}

fn scheduler_number(schedule: &Schedule) -> u64 {
    match schedule.scheduler() {
        Scheduler::Maglev | Scheduler::Ring { .. } | Scheduler::LeastLatency => scheduler::HASH,
        Scheduler::RoundRobin => scheduler::ROUND_ROBIN,
        Scheduler::Random => scheduler::RANDOM,
        Scheduler::LeastConnections => scheduler::LEAST_CONNECTIONS,
    }
}
