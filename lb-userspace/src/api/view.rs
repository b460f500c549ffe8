//! A pool's schedule as `Watch` sends it, and back.

use anyhow::{Result, ensure};

use super::proto::{BackendShare, PoolView};
use crate::{
    config::Scheduler,
    pool::{Entry, FULL_SHARE, Schedule, TABLE_VERSION},
};

impl PoolView {
    pub fn new(pool: &str, schedule: &Schedule) -> Self {
        let mut view = Self {
            pool: pool.into(),
            scheduler: schedule.scheduler().to_string(),
            table_size: schedule.table_size(),
            table_version: TABLE_VERSION,
            ..Self::default()
        };
        if let Scheduler::Ring { virtual_nodes } = schedule.scheduler() {
            view.virtual_nodes = virtual_nodes;
        }
        for (entry, member) in schedule.entries().iter().zip(0..) {
            let usable = schedule.effective_weight(member) > 0;
            let list = if usable { &mut view.backends } else { &mut view.unusable };
            list.push(BackendShare {
                address: entry.endpoint.to_string(),
                weight: entry.weight,
                share: f64::from(entry.share) / f64::from(FULL_SHARE),
                backup: entry.backup,
            });
        }
        view
    }

    pub fn schedule(&self) -> Result<Schedule> {
        ensure!(
            self.table_version == TABLE_VERSION,
            "the daemon fills tables by version {} and this client by version {TABLE_VERSION}, \
             so they would disagree. Use the same release for both",
            self.table_version
        );
        let scheduler = match self.scheduler.parse()? {
            Scheduler::Ring { .. } => Scheduler::Ring { virtual_nodes: self.virtual_nodes },
            other => other,
        };
        let entries = self.backends.iter().chain(&self.unusable).map(|backend| {
            Ok(Entry {
                endpoint: backend.address.parse()?,
                weight: backend.weight,
                share: (backend.share * f64::from(FULL_SHARE)).round() as u16,
                backup: backend.backup,
            })
        });
        Ok(Schedule::new(scheduler, self.table_size, entries.collect::<Result<_>>()?)?)
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn every_share_survives_the_trip() {
        let entries = (0..=FULL_SHARE).map(|share| Entry {
            endpoint: IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 1, share]).into(),
            weight: u32::from(share % 7),
            share,
            backup: share % 5 == 0,
        });
        let scheduler = Scheduler::Ring { virtual_nodes: 20 };
        let schedule = Schedule::new(scheduler, 65537, entries.collect()).unwrap();
        let view = PoolView::new("web", &schedule);
        assert_eq!(view.backends.len(), schedule.usable().count());
        assert_eq!(view.schedule().unwrap(), schedule);
        assert!(PoolView { table_version: 99, ..view }.schedule().is_err());
    }
}
