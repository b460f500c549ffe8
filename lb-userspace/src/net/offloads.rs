//! Device settings that stand in XDP's way, and the commands that change them.

use std::{io, thread};

use anyhow::{Context, bail};

use super::{Link, LinkKind, Netlink, host::Mirror};
use crate::{config::XdpMode, plan::Interface, sys::ethtool};

const VLAN_STRIPPING: Offload = Offload { kernel_name: "rx-vlan-hw-parse", ethtool_name: "rxvlan" };
const GRO: Offload = Offload { kernel_name: "rx-gro", ethtool_name: "gro" };
const HARDWARE_MERGING: [Offload; 2] = [
    Offload { kernel_name: "rx-lro", ethtool_name: "lro" },
    Offload { kernel_name: "rx-gro-hw", ethtool_name: "rx-gro-hw" },
];
/// What fits a 4 KiB page beside the kernel's own data, in the most frugal drivers.
const SINGLE_PAGE_MTU: u32 = 3000;
const USE_GENERIC: &str =
    "set xdp_mode = \"generic\" under [node] (or pass --xdp-mode generic), which is slower";

struct Offload {
    kernel_name: &'static str,
    ethtool_name: &'static str,
}

/// The likely reasons why attaching in native mode failed with `error`, each with its fix.
pub fn explain_xdp_refusal(device_name: &str, error: &io::Error) -> String {
    let code = error.raw_os_error().unwrap_or_default();
    if matches!(code, libc::EBUSY | libc::EEXIST) {
        return format!(
            "{device_name} already has an XDP program; `bpftool net show dev {device_name}` names it. \
             Stop its owner, or run `ip link set dev {device_name} xdp off`"
        );
    }
    let mirror = Netlink::open().and_then(|netlink| Mirror::read(&netlink)).unwrap_or_default();
    let device = mirror.links.values().find(|link| link.name == device_name);
    let hardware = device.map(|device| hardware_of(&mirror, device)).unwrap_or_default();
    let mut fixes: Vec<String> =
        hardware.into_iter().flat_map(|link| obstacles(link, code)).collect();
    if device.is_some_and(|device| device.kind == LinkKind::Bond) {
        fixes.push(
            "a bond must be in mode 802.3ad, balance-xor, balance-rr or active-backup, without the \
             vlan+srcmac hash policy, and every member must have native XDP"
                .into(),
        );
    }

    let driver = ethtool::driver(device_name).map(|name| format!(" ({name})")).unwrap_or_default();
    let refusal = format!("the driver of {device_name}{driver} refused native XDP: {error}");
    match fixes.as_slice() {
        [] if code == libc::EOPNOTSUPP => {
            format!("{refusal}. It has no native XDP support; {USE_GENERIC}")
        }
        [] => format!("{refusal}. `dmesg` may say why; or {USE_GENERIC}"),
        _ => format!(
            "{refusal}. Likely causes:\n  - {}\nFailing that, {USE_GENERIC}",
            fixes.join("\n  - ")
        ),
    }
}

/// Refuses offloads that would hide or alter the packets of `interface` before XDP sees them.
pub(super) fn check(mirror: &Mirror, interface: &Interface, mode: XdpMode) -> anyhow::Result<()> {
    let device = &mirror.links[&interface.device.index];
    for link in hardware_of(mirror, device) {
        let name = &link.name;
        let active = ethtool::active_features(name)
            .with_context(|| format!("cannot read the offloads of {name}"))?;
        let find = |offload: &Offload| active.iter().find(|it| it.name == offload.kernel_name);

        if let (Some(_), Some(stripping)) = (interface.vlan, find(&VLAN_STRIPPING)) {
            let fix = if stripping.is_fixed {
                "its driver cannot turn that off, so use an untagged interface".to_owned()
            } else {
                format!("run `{}`", VLAN_STRIPPING.turn_off(name))
            };
            bail!(
                "{name} strips VLAN tags before XDP sees them, which hides {}; {fix}",
                interface.name
            );
        }
        if mode != XdpMode::Generic {
            continue;
        }
        // The kernel stops merging on a device with a generic program, but not on a bond's members.
        for offload in HARDWARE_MERGING.iter().chain([&GRO]) {
            match find(offload) {
                Some(feature) if feature.is_fixed => tracing::warn!(
                    "{name} merges received packets ({}) and cannot stop; in generic mode, uploads \
                     will stall unless the hypervisor or sender has segmentation offload off",
                    offload.ethtool_name
                ),
                Some(_) if link.index != device.index => bail!(
                    "{name} merges received packets ({}), which makes them too big to forward in \
                     generic mode; run `{}`",
                    offload.ethtool_name,
                    offload.turn_off(name)
                ),
                _ => {}
            }
        }
    }
    Ok(())
}

impl Offload {
    fn turn_off(&self, device: &str) -> String {
        format!("ethtool -K {device} {} off", self.ethtool_name)
    }
}

/// A bond's members, or else the device itself.
pub(super) fn hardware_of<'a>(mirror: &'a Mirror, device: &'a Link) -> Vec<&'a Link> {
    if device.kind == LinkKind::Bond { mirror.members_of(device).collect() } else { vec![device] }
}

pub(super) fn obstacles(link: &Link, code: i32) -> Vec<String> {
    let name = &link.name;
    let mut found = Vec::new();
    if link.mtu > SINGLE_PAGE_MTU || code == libc::ERANGE {
        let peer = if link.kind == LinkKind::Veth { ", and the same on its peer" } else { "" };
        found.push(format!(
            "the MTU of {name} ({}) may be more than the driver allows with XDP: \
             `ip link set dev {name} mtu 1500`{peer}",
            link.mtu
        ));
    }
    let active = ethtool::active_features(name).unwrap_or_default();
    for offload in &HARDWARE_MERGING {
        match active.iter().find(|feature| feature.name == offload.kernel_name) {
            Some(feature) if feature.is_fixed => found.push(format!(
                "{name} merges received packets ({}), which only the hypervisor can turn off",
                offload.ethtool_name
            )),
            Some(_) => {
                found.push(format!("{name} merges received packets: `{}`", offload.turn_off(name)))
            }
            None => {}
        }
    }
    if link.kind == LinkKind::Veth && code == libc::ENOSPC {
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        found.push(format!(
            "{name} has fewer receive queues than its peer has transmit queues: \
             `ethtool -L {name} rx N` with the peer's number (often {cpus})"
        ));
    } else if let Ok(queues) = ethtool::combined_queues(name)
        && queues.used > (queues.most / 2).max(1)
    {
        found.push(format!(
            "{name} uses {} of its {} queues, and XDP may need half for itself: \
             `ethtool -L {name} combined {}`",
            queues.used,
            queues.most,
            queues.most / 2
        ));
    }
    found
}
