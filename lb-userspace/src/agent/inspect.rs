//! What `doctor` reads of an agent, whether it runs or not. Nothing here changes anything.

use std::{
    collections::BTreeSet,
    io, thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    Duties, Settings,
    filters::{Direction, Filters},
    lock::Lock,
    record::Record,
    refusals::Refusals,
};
pub(crate) use super::{
    setup::FAR_AWAY,
    stock::add_address,
    sysctl::{ignores_arp, read as read_sysctl},
};
use crate::net::Netlink;

/// What the agent of this boot and network namespace was last asked to do.
pub fn duties(settings: &Settings) -> Result<Option<Duties>> {
    let record = Record::open(&settings.state_dir)?;
    Ok(record.is_adopted.then(|| record.changes().duties.clone()))
}

pub fn is_running(settings: &Settings) -> Result<bool> {
    Lock::is_held(&settings.state_dir)
}

/// Whether the link has the agent's incoming and outgoing filter.
pub fn filters(link: u32) -> io::Result<[bool; 2]> {
    Ok(programs(link)?.map(|id| id.is_some()))
}

/// The kernel's IDs of the programs in those two filters.
pub fn programs(link: u32) -> io::Result<[Option<u32>; 2]> {
    let filters = Filters { netlink: &Netlink::open()?, link };
    let [incoming, outgoing] = Direction::BOTH.map(|direction| filters.own(direction));
    Ok([incoming?, outgoing?])
}

/// Who is turned away, each with the fix. A running agent clears its notes each second, so this
/// watches for a while.
pub fn watch_refusals(settings: &Settings, time: Duration) -> Result<BTreeSet<String>> {
    let (refusals, end) = (Refusals::open(settings)?, Instant::now() + time);
    let mut seen = BTreeSet::new();
    while Instant::now() < end {
        seen.extend(refusals.peek());
        thread::sleep(Duration::from_millis(50));
    }
    Ok(seen)
}
