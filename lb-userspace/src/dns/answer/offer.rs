//! What one pool has to give at one moment.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;

use crate::pool::{NOBODY, Schedule, Tables};

pub type SharedOffer = Arc<ArcSwap<Offer>>;

#[derive(Default)]
pub struct Offer {
    pub health: Health,
    /// It is new, and its first checks are under way.
    pub is_warming: bool,
    /// By [`family`].
    pub choices: [Arc<Choices>; 2],
}

/// Better is less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Up,
    FailOpen,
    #[default]
    Nobody,
}

/// The usable addresses of one family.
#[derive(Default)]
pub struct Choices {
    /// It has members of this family, usable or not.
    pub has_members: bool,
    /// Backends that differ only in their port are one address here.
    addresses: Vec<(IpAddr, Arc<AtomicU64>)>,
    /// Positions in `addresses`: the schedule's turns, or else its table.
    leaders: Vec<u16>,
}

/// 0 for IPv4, and 1 for IPv6.
pub fn family(address: IpAddr) -> usize {
    address.is_ipv6().into()
}

impl Choices {
    /// `counter` gives the count of the answers that an address has led.
    pub fn new(
        schedule: &Schedule,
        tables: &mut Tables,
        counter: impl Fn(IpAddr) -> Arc<AtomicU64>,
    ) -> Self {
        let mut addresses = Vec::<(IpAddr, _)>::new();
        let mut positions = vec![NOBODY; schedule.entries().len()];
        for member in schedule.usable().map(usize::from) {
            let ip = schedule.entries()[member].endpoint.ip;
            if addresses.last().is_none_or(|(last, _)| *last != ip) {
                addresses.push((ip, counter(ip)));
            }
            positions[member] = addresses.len() as u16 - 1;
        }
        let mut leaders = schedule.turns();
        if leaders.is_empty() && !schedule.is_empty() {
            leaders = tables.owners(schedule);
        }
        leaders.iter_mut().for_each(|member| *member = positions[usize::from(*member)]);
        Self { has_members: !positions.is_empty(), addresses, leaders }
    }

    /// Up to `most` addresses. Given the number of turns or slots, `pick` chooses the one whose
    /// owner leads; the rest follow in order.
    pub(super) fn take(&self, most: usize, pick: impl FnOnce(u32) -> u32) -> Vec<IpAddr> {
        if self.leaders.is_empty() {
            return Vec::new();
        }
        let leader = self.leaders[pick(self.leaders.len() as u32) as usize];
        let (before, after) = self.addresses.split_at(leader.into());
        after[0].1.fetch_add(1, Relaxed);
        after.iter().chain(before).take(most).map(|(address, _)| *address).collect()
    }
}
