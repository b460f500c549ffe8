//! Sums the counters that each CPU keeps.

use std::{collections::HashMap, sync::Arc};

use lb_common::{
    maps::{Counted, Counter},
    reason::Reason,
    shared::Shared,
};

use super::{directory::ByBackend, generation::Maps, numbering::Numbering};
use crate::config::Endpoint;

#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// Every packet received is under exactly one of these.
    pub reasons: Vec<(Reason, u64)>,
    services: HashMap<Arc<str>, Traffic>,
    backends: ByBackend<BackendCounters>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    /// Of IP packets as clients sent them.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BackendCounters {
    pub traffic: Traffic,
    /// SYNs that were recorded, and how many of those flows were seen again.
    pub opened: u64,
    pub confirmed: u64,
}

impl Counters {
    pub fn reason(&self, reason: Reason) -> u64 {
        self.reasons.get(reason as usize).map_or(0, |&(_, packets)| packets)
    }

    pub fn service(&self, name: &str) -> Traffic {
        self.services.get(name).copied().unwrap_or_default()
    }

    pub fn backend(&self, pool: &str, endpoint: Endpoint) -> BackendCounters {
        self.backends_of(pool)(endpoint)
    }

    /// For looking up many backends of one pool.
    pub fn backends_of<'a>(&'a self, pool: &str) -> impl Fn(Endpoint) -> BackendCounters + use<'a> {
        self.backends.of_pool(pool)
    }

    pub(super) fn read(maps: Option<&Maps>, numbering: &Numbering) -> Self {
        let Some(maps) = maps else { return Self::default() };
        let numbers = 0..numbering.backends.end();
        let by_number = numbers.map(|number| total(maps, Counted::Backend, number)).collect();
        let service = |(name, number): (&Arc<str>, u16)| {
            (name.clone(), total(maps, Counted::Service, number).traffic)
        };
        Self {
            reasons: Reason::ALL.iter().map(|&reason| (reason, packets(maps, reason))).collect(),
            services: numbering.services.iter().map(service).collect(),
            backends: ByBackend { directory: numbering.directory.clone(), by_number },
        }
    }
}

pub(super) fn packets(maps: &Maps, reason: Reason) -> u64 {
    maps.cpus.iter().map(|cpu| cpu.reasons[reason as usize].get()).sum()
}

/// For a number that has passed to a new owner.
pub(super) fn reset(maps: &Maps, counted: Counted, number: u16) {
    copies(maps, counted, number).flat_map(fields).for_each(|field| field.set(0));
}

/// The numbers whose totals still mean something; a free one may get a new owner.
pub(super) struct InUse {
    backends: Vec<u16>,
    services: Vec<u16>,
}

impl InUse {
    pub fn of(numbering: &Numbering) -> Self {
        Self {
            backends: numbering.backends.iter().map(|(_, number)| number).collect(),
            services: numbering.services.iter().map(|(_, number)| number).collect(),
        }
    }
}

/// Adds a former generation's totals to the replay CPU's, before any replay runs there.
pub(super) fn carry_over(former: &Maps, maps: &Maps, in_use: &InUse) {
    let replay_cpu = maps.constants.replay_cpu as usize;
    for &reason in Reason::ALL {
        maps.cpus[replay_cpu].reasons[reason as usize].add(packets(former, reason));
    }
    let backends = in_use.backends.iter().map(|&number| (Counted::Backend, number));
    let services = in_use.services.iter().map(|&number| (Counted::Service, number));
    for (counted, number) in backends.chain(services) {
        let target = copies(maps, counted, number).last().expect("the replay CPU has one");
        for source in copies(former, counted, number) {
            fields(target)
                .into_iter()
                .zip(fields(source))
                .for_each(|(sum, part)| sum.add(part.get()));
        }
    }
}

fn total(maps: &Maps, counted: Counted, number: u16) -> BackendCounters {
    let mut sums = [0; 4];
    for copy in copies(maps, counted, number) {
        sums.iter_mut().zip(fields(copy)).for_each(|(sum, field)| *sum += field.get());
    }
    let [packets, bytes, opened, confirmed] = sums;
    BackendCounters { traffic: Traffic { packets, bytes }, opened, confirmed }
}

/// One for each CPU.
fn copies(maps: &Maps, counted: Counted, number: u16) -> impl Iterator<Item = &Counter> {
    let far = |position: u32| maps.counters.get(position as usize);
    maps.cpus.iter().filter_map(move |cpu| cpu.counter(counted, number, far))
}

fn fields(counter: &Counter) -> [&Shared<u64>; 4] {
    [&counter.packets, &counter.bytes, &counter.opened, &counter.confirmed]
}
