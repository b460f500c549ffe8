//! What the eBPF programs need of the host: privilege, a recent kernel, a BPF file system.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use aya::util::KernelVersion;
use caps::{CapSet, Capability};
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};

const STANDARD_MOUNT: &str = "/sys/fs/bpf";

/// Refuses a process that could not load and attach eBPF programs, and says why.
pub fn check_host() -> Result<()> {
    check_version(KernelVersion::current().context("cannot read the kernel's version")?)?;
    let missing = missing_capabilities()?;
    ensure!(
        missing.is_empty(),
        "no privilege to load eBPF programs: this process lacks {}. Run it as root, with sudo",
        missing.join(", ")
    );
    Ok(())
}

pub(crate) fn missing_capabilities() -> Result<Vec<String>> {
    let held = caps::read(None, CapSet::Effective)?;
    let covers_bpf = held.contains(&Capability::CAP_SYS_ADMIN);
    let missing: Vec<String> =
        [Capability::CAP_BPF, Capability::CAP_PERFMON, Capability::CAP_NET_ADMIN]
            .into_iter()
            .filter(|needed| !held.contains(needed))
            .filter(|needed| !covers_bpf || *needed == Capability::CAP_NET_ADMIN)
            .map(|needed| needed.to_string())
            .collect();
    Ok(missing)
}

/// Makes sure that `pin_dir` lies on a BPF file system.
pub(crate) fn mount_bpf_file_system(pin_dir: &Path) -> Result<()> {
    let nearest = pin_dir.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    let found = statfs(nearest).with_context(|| format!("cannot look at {}", nearest.display()))?;
    if found.filesystem_type() == BPF_FS_MAGIC {
        return Ok(());
    }
    let target =
        if pin_dir.starts_with(STANDARD_MOUNT) { Path::new(STANDARD_MOUNT) } else { pin_dir };
    fs::create_dir_all(target).with_context(|| format!("cannot create {}", target.display()))?;
    if fs::read_dir(target)?.next().is_some() {
        bail!(
            "{} is not on a BPF file system, and mounting one there would hide its files. \
             Give --pin-dir an empty folder",
            target.display()
        );
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), target, Some("bpf"), flags, Some("mode=700")).with_context(|| {
        format!(
            "cannot mount a BPF file system; as root, run `mount -t bpf bpf {}`",
            target.display()
        )
    })
}

pub(crate) fn check_version(running: KernelVersion) -> Result<()> {
    ensure!(
        running >= KernelVersion::new(6, 1, 0),
        "this kernel is {running}, and Lodestone needs Linux 6.1 or later. Upgrade the kernel"
    );
    Ok(())
}

#[cfg(test)]
#[test]
fn an_old_kernel_is_refused_by_name() {
    let error = check_version(KernelVersion::new(5, 15, 3)).unwrap_err().to_string();
    assert!(error.contains("5.15.3") && error.contains("6.1 or later"), "{error}");
    check_version(KernelVersion::new(6, 1, 0)).unwrap();
}
