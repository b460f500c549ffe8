//! The kernel settings that a backend needs. IPv6 needs none.

use std::{collections::BTreeMap, fs, io, net::IpAddr};

use anyhow::{Context, Result};
use tracing::info;

use super::{
    record::{Record, Sysctl},
    setup::Setup,
};

pub const ARP_IGNORE: &str = "net/ipv4/conf/all/arp_ignore";
pub const ARP_ANNOUNCE: &str = "net/ipv4/conf/all/arp_announce";

/// Values by path, each with the reason for it.
pub type Wanted = BTreeMap<String, (i32, &'static str)>;

/// Only those that the host's own settings do not already provide for.
pub fn wanted(setup: &Setup, record: &Record) -> Result<Wanted> {
    const STRICT: i32 = 1;
    const LOOSE: i32 = 2;
    let mut wanted = Wanted::new();
    if !setup.vips.iter().any(IpAddr::is_ipv4) {
        return Ok(wanted);
    }
    if !ignores_arp(hosts_own(ARP_IGNORE, record)?) {
        wanted.insert(ARP_IGNORE.into(), (1, "so that ARP requests for a VIP go unanswered"));
    }
    if hosts_own(ARP_ANNOUNCE, record)? != 2 {
        wanted.insert(ARP_ANNOUNCE.into(), (2, "so that no ARP request names a VIP as its sender"));
    }
    if setup.has_several_networks {
        let everywhere = hosts_own("net/ipv4/conf/all/rp_filter", record)?;
        for name in setup.interfaces.values() {
            let path = format!("net/ipv4/conf/{name}/rp_filter");
            // The larger of the two values applies.
            if hosts_own(&path, record)?.max(everywhere) == STRICT {
                wanted.insert(path, (LOOSE, "because replies may leave by another interface"));
            }
        }
    }
    Ok(wanted)
}

/// Whether this `arp_ignore` keeps a host from answering for the addresses on `lo`.
pub fn ignores_arp(value: i32) -> bool {
    matches!(value, 1 | 2 | 8)
}

pub fn set(wanted: &Wanted, record: &mut Record) -> Result<()> {
    for (path, &(value, why)) in wanted {
        let former = read(path).with_context(|| format!("cannot read /proc/sys/{path}"))?;
        if former != value {
            let change = Sysctl { former, set: value };
            record.update(|changes| _ = changes.sysctls.insert(path.clone(), change))?;
            write(path, value)?;
            info!("changed {} from {former} to {value}, {why}", path.replace('/', "."));
        }
    }
    Ok(())
}

/// Puts back all that are not `wanted`, except those that somebody has changed since.
pub fn restore(wanted: &Wanted, record: &mut Record) -> Result<()> {
    for (path, change) in &record.changes().sysctls {
        if !wanted.contains_key(path) && read(path).is_ok_and(|value| value == change.set) {
            write(path, change.former)?;
        }
    }
    record.update(|changes| changes.sysctls.retain(|path, _| wanted.contains_key(path)))
}

/// The value that it would have without the agent.
fn hosts_own(path: &str, record: &Record) -> Result<i32> {
    let value = read(path).with_context(|| format!("cannot read /proc/sys/{path}"))?;
    let change = record.changes().sysctls.get(path).filter(|change| change.set == value);
    Ok(change.map_or(value, |change| change.former))
}

pub fn read(path: &str) -> io::Result<i32> {
    fs::read_to_string(format!("/proc/sys/{path}"))?.trim().parse().map_err(io::Error::other)
}

fn write(path: &str, value: i32) -> Result<()> {
    fs::write(format!("/proc/sys/{path}"), value.to_string()).with_context(|| {
        format!("cannot write /proc/sys/{path}; run as root, or set it to {value} beforehand")
    })
}
