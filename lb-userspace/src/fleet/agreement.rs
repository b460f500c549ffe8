//! Whether the members of a fleet have the same tables.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::record::encode;
use crate::{
    api::proto::FleetMember,
    config::Desired,
    pool::{Pool, TABLE_VERSION},
};

/// What a member says of itself, under a key that expires with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub release: String,
    /// Why it does not follow etcd.
    pub fault: Option<String>,
    pub digests: Digests,
}

/// What tables are made of. Each digest can agree only if those before it do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digests {
    /// The shared config, the overrides, and the version of the table's hashing.
    pub config: String,
    /// The pools' members, which DNS has a say in.
    pub backends: String,
    /// Which of them take new flows. Shares in between are timed and measured by each member.
    pub health: String,
}

impl Digests {
    pub fn of_config(desired: &Desired) -> String {
        let mut hasher = Xxh3::new();
        hasher.update(&encode(&(TABLE_VERSION, desired.shared_config(), desired.overrides())));
        hex(&hasher)
    }

    pub fn new<'a>(config: String, pools: impl Iterator<Item = &'a Pool>) -> Self {
        let (mut backends, mut health) = (Xxh3::new(), Xxh3::new());
        for pool in pools {
            // Removed ones linger for as long as each member's own flows.
            for backend in pool.backends().iter().filter(|backend| !backend.is_removed()) {
                let member = backend.member();
                let ip = match member.endpoint.ip {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                    IpAddr::V6(ip) => ip,
                };
                backends.update(&ip.octets());
                backends.update(&member.endpoint.port.unwrap_or(0).to_be_bytes());
                backends.update(&member.weight.to_be_bytes());
                backends.update(&[member.backup.into()]);
                health.update(&[backend.takes_new().into()]);
            }
        }
        Self { config, backends: hex(&backends), health: hex(&health) }
    }
}

/// How `other` stands to `own`, by the first thing that differs.
pub fn compare(own: &Member, other: &Member) -> FleetMember {
    let (ours, theirs) = (&own.digests, &other.digests);
    let differs_in = match () {
        () if ours.config != theirs.config => "config",
        () if ours.backends != theirs.backends => "dns",
        () if ours.health != theirs.health => "health",
        () => "",
    };
    FleetMember {
        name: other.name.clone(),
        version: other.release.clone(),
        differs_in: differs_in.into(),
        fault: other.fault.clone().unwrap_or_default(),
    }
}

fn hex(hasher: &Xxh3) -> String {
    format!("{:016x}", hasher.digest())
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::{
        config::Source,
        pool::{self, Settings},
    };

    /// With other digests, a fleet would seem to disagree while it is being upgraded.
    #[test]
    fn the_digests_of_the_first_release_stay() {
        let text = "[node]\ninterfaces = 'eth0'\n[fleet.etcd]\nendpoints = 'a.test:2379'\n\
                    [pool.web]\nbackends = [{ address = '10.0.2.1:80', weight = 3 }]";
        let file = Source { name: "file".into(), text: text.into() };
        let (desired, now) = (Desired::start(file, None).unwrap().desired, Instant::now());
        let mut pool = Pool::new(Settings::new(&Default::default(), Vec::new(), false), now);
        let endpoint = desired.members("web")[0].endpoint;
        let member = pool::Member { endpoint, weight: 3, backup: false, quic_id: None };
        pool.set_members([member], now).unwrap();
        pool.advance(now);
        let Digests { config, backends, health } =
            Digests::new(Digests::of_config(&desired), [&pool].into_iter());
        assert_eq!(
            [config, backends, health],
            ["41f0a6eb52651c43", "e69c0e45084c32ab", "e12ef9d2eb86ceeb"]
        );
    }
}
