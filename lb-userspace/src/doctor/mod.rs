//! Looks for everything that can keep packets from a backend. It changes nothing.
//!
//! Each part adds [`Findings`] and goes on, so that one run shows every fault.

pub mod backend;
pub mod balancer;
mod findings;
mod firewall;
pub mod probes;
pub mod status;
mod tunnels;

use aya::util::KernelVersion;
pub use findings::{Findings, Outcome};

use crate::dataplane;

/// What the eBPF programs need of the host and of whoever starts them.
pub fn examine_host(findings: &mut Findings) {
    let kernel = findings.about("kernel", "Linux");
    match KernelVersion::current() {
        Err(error) => kernel.not_checked(error, "run `uname -r`; it must be 6.1 or later"),
        Ok(version) => match dataplane::check_version(version) {
            Ok(()) => kernel.ok(version),
            Err(_) => kernel.fault(version, "upgrade the kernel to 6.1 or later"),
        },
    }
    let privilege = findings.about("privilege", "this process");
    match dataplane::missing_capabilities() {
        Ok(missing) if missing.is_empty() => privilege.ok("may load eBPF programs"),
        Ok(missing) => privilege.warning(
            format!("lacks {}, which `run`, `agent` and some checks need", missing.join(", ")),
            "run `sudo lodestone doctor`",
        ),
        Err(error) => privilege.not_checked(error, ""),
    }
}
