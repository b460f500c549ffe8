//! The lines of `lodestone status` about the fleet.

use super::output::count;
use crate::api::proto::{FleetMember, FleetStatus};

pub fn describe(fleet: &FleetStatus) -> Vec<String> {
    let members = count(fleet.others.len() as u64 + 1, "member");
    let heading = match (fleet.endpoint.as_str(), fleet.agree) {
        ("", _) => "fleet: out of touch with etcd, so whether the tables agree is unknown".into(),
        (etcd, true) => format!("fleet: {members} by etcd at {etcd}; the tables agree"),
        (etcd, false) => format!("fleet: {members} by etcd at {etcd}; the tables differ"),
    };
    let file = "  this machine's file differs from the fleet's config, which is the one in force";
    let others = fleet.others.iter().filter_map(describe_other);
    [heading].into_iter().chain(others).chain(fleet.file_differs.then(|| file.into())).collect()
}

fn describe_other(FleetMember { name, differs_in, fault, .. }: &FleetMember) -> Option<String> {
    let difference = match differs_in.as_str() {
        "" if fault.is_empty() => return None,
        "" => "has the same tables",
        "config" => "has another config, or other overrides",
        "dns" => "has the same config, but other answers from DNS",
        _ => "has the same config, but sees the backends' health otherwise",
    };
    Some(format!("  {name} {difference}{}{fault}", if fault.is_empty() { "" } else { "; " }))
}
