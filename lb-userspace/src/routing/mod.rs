//! Writes the config of the daemons that draw traffic to a balancer: BIRD, FRR and keepalived.
//!
//! Each has quoting rules of its own, so text that needs any is refused.

mod bird;
mod frr;
mod keepalived;

use std::{collections::BTreeSet, net::IpAddr, net::Ipv4Addr, time::Duration};

use anyhow::{Result, bail, ensure};
pub use bird::bird;
pub use frr::frr;
pub use keepalived::{Vrrp, keepalived};

use crate::config::{Announce, Config};

/// What the config cannot know about BGP.
#[derive(Clone, Debug)]
pub struct Bgp {
    pub local_as: u32,
    pub peer_as: u32,
    pub peers: BTreeSet<IpAddr>,
    pub router_id: Option<Ipv4Addr>,
    /// Between BFD packets.
    pub interval: Duration,
}

/// A peer is dead after this many lost BFD packets, as it is in VRRP.
const MISSES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    V4 = 4,
    V6 = 6,
}

impl Bgp {
    /// The VIPs to export. Each family goes to the peers of that family.
    fn vips(&self, config: &Config) -> Result<BTreeSet<IpAddr>> {
        let vips = vips(config, Announce::Route);
        ensure!(
            !vips.is_empty(),
            "no service has announce = \"route\", so there is nothing to export; set it under \
             each [service.NAME] that BGP should announce"
        );
        let lacks_peer = |vip: &&IpAddr| !self.families().contains(&Family::of(**vip));
        if let Some(&vip) = vips.iter().find(lacks_peer) {
            let version = Family::of(vip).version();
            bail!(
                "no peer can take the VIP {vip}; add the router's IPv{version} address as --peer"
            );
        }
        Ok(vips)
    }

    fn families(&self) -> BTreeSet<Family> {
        self.peers.iter().copied().map(Family::of).collect()
    }
}

impl Family {
    fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    fn version(self) -> u8 {
        self as u8
    }

    fn host_bits(self) -> u8 {
        if self == Self::V4 { 32 } else { 128 }
    }
}

fn vips(config: &Config, how: Announce) -> BTreeSet<IpAddr> {
    let services = config.services.values().filter(|service| service.announce == how);
    services.flat_map(|service| &service.listen).map(|listen| listen.address).collect()
}
