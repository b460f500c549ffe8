//! Gives up the capabilities that a long-running command does not need.
//!
//! Capabilities belong to a thread, and new threads inherit them.

use std::{os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};
use caps::{CapSet, Capability, Capability::*};
use nix::unistd::geteuid;

/// To load programs and change the network. It mounts a BPF file system, if it must, first.
pub const BALANCER: &[Capability] =
    &[CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN, CAP_NET_RAW, CAP_NET_BIND_SERVICE, CAP_SYS_ADMIN];
pub const AGENT: &[Capability] = &[CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN, CAP_SYS_ADMIN];
/// For low ports and ping checks, if it was started with the right to them.
#[cfg(feature = "socket-tier")]
pub const TIER: &[Capability] = &[CAP_NET_BIND_SERVICE, CAP_NET_RAW];

/// Call it before any other thread exists. Root keeps its way into other users' folders
/// only if one of `paths` leads through one.
pub fn keep_only(needed: &[Capability], paths: &[&Path]) -> Result<()> {
    let mut kept: caps::CapsHashSet = needed.iter().copied().collect();
    if paths.iter().any(|path| leads_through_anothers_folder(path)) {
        kept.insert(CAP_DAC_OVERRIDE);
    }
    let held = caps::read(None, CapSet::Permitted)?;
    // Root would regain the bounding set when `upgrade` executes the new binary.
    if caps::has_cap(None, CapSet::Effective, CAP_SETPCAP)? {
        for capability in caps::read(None, CapSet::Bounding)? {
            if !kept.contains(&capability) || capability == CAP_SYS_ADMIN && !stands_in(&held) {
                caps::drop(None, CapSet::Bounding, capability)?;
            }
        }
    }
    held.difference(&kept).try_for_each(|&capability| give_up(capability))
}

/// For each thread, once the BPF file system is there or it has no part in mounting it.
pub fn give_up_mounting() -> Result<()> {
    if stands_in(&caps::read(None, CapSet::Permitted)?) { Ok(()) } else { give_up(CAP_SYS_ADMIN) }
}

/// Some containers grant CAP_SYS_ADMIN in place of the two finer ones.
fn stands_in(held: &caps::CapsHashSet) -> bool {
    !held.contains(&CAP_BPF) || !held.contains(&CAP_PERFMON)
}

fn give_up(capability: Capability) -> Result<()> {
    [CapSet::Effective, CapSet::Inheritable, CapSet::Permitted]
        .into_iter()
        .try_for_each(|set| caps::drop(None, set, capability))
        .with_context(|| format!("cannot give up {capability}"))
}

fn leads_through_anothers_folder(path: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let mut owners = path.ancestors().filter_map(|part| Some(part.metadata().ok()?.uid()));
    owners.any(|owner| owner != geteuid().as_raw())
}
