//! Draws findings from a running daemon's status.

use super::{Findings, Outcome};
use crate::api::proto::Status;

pub fn examine(status: &Status, findings: &mut Findings) {
    let daemon = format!("process {}", status.pid);
    findings.about("daemon", &daemon).ok(format!("running, release {}", status.version));
    for warning in &status.warnings {
        findings.about("daemon", &daemon).quote(Outcome::Warning, warning);
    }
    for service in &status.services {
        let about = findings.about("service", &service.name);
        let packets = service.traffic.as_ref().map_or(0, |traffic| traffic.packets);
        match (service.ready, status.withdrawn, packets) {
            (false, true, _) => about.warning("withdrawn", "run `lodestone announce`"),
            (false, ..) => {
                about.fault(&service.reason, "mend its backends; see the other findings")
            }
            (true, _, 0) => about.warning(
                "ready, but it has forwarded no packet",
                "if clients have tried, check that the network brings the VIP here; \
                 `lodestone capture --client ADDRESS` shows what arrives",
            ),
            (true, ..) => about.ok(format!("ready, and has forwarded {packets} packets")),
        }
    }
    for pool in &status.pools {
        for warning in &pool.warnings {
            findings.about("health", &pool.name).quote(Outcome::Warning, warning);
        }
        for backend in &pool.backends {
            let about = findings.about("health", format!("{} in {}", backend.address, pool.name));
            let seen = format!("{} ({})", backend.state, backend.reason);
            match &*backend.state {
                "down" => about.fault(seen, "run `lodestone doctor` on that backend"),
                "unknown" => about.not_checked(seen, "look again in a moment"),
                _ => about.ok(seen),
            }
        }
    }
    for count in status.packets.iter().filter(|it| it.verdict == "dropped" && it.packets > 0) {
        findings.about("drops", &count.reason).warning(
            format!("{} so far: {}", count.packets, count.meaning),
            format!("run `lodestone capture --reason {}` to see if it goes on", count.reason),
        );
    }
}
