//! Everything that the choice of a backend depends on, as one small value.

use super::round_robin;
use crate::config::{
    Endpoint, Scheduler,
    limits::{BACKENDS_IN_POOL, TABLE_SIZE},
};

/// Shares are counted in thousandths.
pub const FULL_SHARE: u16 = 1000;

/// A pool's members and their shares at one moment. Equal schedules give equal tables.
///
/// A member's *number* is its position in [`Schedule::entries`].
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    scheduler: Scheduler,
    table_size: u32,
    entries: Vec<Entry>,
    on_backups: bool,
    /// The largest weight x share among those that take new flows.
    heaviest: u64,
}

/// One member of a [`Schedule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub endpoint: Endpoint,
    pub weight: u32,
    /// From 0 to [`FULL_SHARE`].
    pub share: u16,
    pub backup: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScheduleError {
    #[error("the table size {0} is not a prime up to {TABLE_SIZE}")]
    TableSize(u32),
    #[error("{0} backends are more than the {BACKENDS_IN_POOL} that a pool can hold")]
    TooManyMembers(usize),
    #[error("the backend {0} is listed twice")]
    Duplicate(Endpoint),
    #[error("the share {0} is more than {FULL_SHARE}")]
    Share(u16),
}

impl Schedule {
    /// Rebuilds a schedule from plain data, with the entries in any order.
    pub fn new(
        scheduler: Scheduler,
        table_size: u32,
        mut entries: Vec<Entry>,
    ) -> Result<Self, ScheduleError> {
        if table_size > TABLE_SIZE || !is_prime(table_size) {
            return Err(ScheduleError::TableSize(table_size));
        }
        if entries.len() > BACKENDS_IN_POOL {
            return Err(ScheduleError::TooManyMembers(entries.len()));
        }
        if let Some(entry) = entries.iter().find(|entry| entry.share > FULL_SHARE) {
            return Err(ScheduleError::Share(entry.share));
        }
        entries.sort_unstable_by_key(|entry| entry.endpoint);
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].endpoint == pair[1].endpoint) {
            return Err(ScheduleError::Duplicate(pair[0].endpoint));
        }
        Ok(Self::from_sorted(scheduler, table_size, entries))
    }

    pub fn scheduler(&self) -> Scheduler {
        self.scheduler
    }

    pub fn table_size(&self) -> u32 {
        self.table_size
    }

    /// Every member, usable or not, sorted by endpoint.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Nobody takes new flows.
    pub fn is_empty(&self) -> bool {
        self.heaviest == 0
    }

    /// No primary is usable, so the backups are in charge.
    pub fn on_backups(&self) -> bool {
        self.on_backups
    }

    /// The numbers of the members that take new flows.
    pub fn usable(&self) -> impl Iterator<Item = u16> {
        (0..self.entries.len() as u16).filter(|&member| self.load(member) > 0)
    }

    /// For round robin, one full cycle of at most 65,536 turns. For least connections,
    /// the usable members. Empty for the schedulers that index a table.
    pub fn turns(&self) -> Vec<u16> {
        match self.scheduler {
            Scheduler::RoundRobin => {
                round_robin::cycle(self.usable().map(|member| (member, self.load(member))))
            }
            Scheduler::LeastConnections => self.usable().collect(),
            _ => Vec::new(),
        }
    }

    /// Weight x share, scaled so that the heaviest has 65535. Zero only if it takes no new flows.
    pub fn effective_weight(&self, member: u16) -> u16 {
        (self.load(member) * u64::from(u16::MAX)).div_ceil(self.heaviest.max(1)) as u16
    }

    pub(super) fn from_sorted(scheduler: Scheduler, table_size: u32, entries: Vec<Entry>) -> Self {
        let heaviest = |backup| {
            let tier = entries.iter().filter(|entry| entry.backup == backup);
            tier.map(Entry::load).max().unwrap_or(0)
        };
        let on_backups = heaviest(false) == 0 && heaviest(true) > 0;
        Self { scheduler, table_size, on_backups, heaviest: heaviest(on_backups), entries }
    }

    /// Weight x share; zero for a backup that stands by, and for a number that is no member's.
    pub(super) fn load(&self, member: u16) -> u64 {
        let entry = self.entries.get(usize::from(member));
        entry.filter(|entry| entry.backup == self.on_backups).map_or(0, Entry::load)
    }
}

impl Entry {
    fn load(&self) -> u64 {
        u64::from(self.weight) * u64::from(self.share)
    }
}

pub fn is_prime(number: u32) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
