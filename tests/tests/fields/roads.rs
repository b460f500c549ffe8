//! One service for each forwarding mode and pair of address families, all on one site.

use std::net::SocketAddr;

use lb_tests::{Family, Site, UdpEcho};

use crate::rig::{self, Rig, STEADY};

/// Each mode's overhead with IPv4 backends and with IPv6 backends.
const MODES: [(&str, [u32; 2]); 6] = [
    ("gue", [32, 52]),
    ("fou", [28, 48]),
    ("gre", [24, 44]),
    ("ipip", [20, 40]),
    ("l2", [0, 0]),
    ("nat", [0, 0]),
];

#[derive(Clone, Debug)]
pub struct Road {
    /// Of its service and its pool.
    pub name: String,
    pub forward: &'static str,
    /// For TCP and UDP.
    pub vip: SocketAddr,
    pub backend_family: Family,
    pub overhead: u32,
}

pub struct Roads {
    pub rig: Rig,
    pub all: Vec<Road>,
    _echoes: Vec<UdpEcho>,
}

impl Road {
    pub fn all() -> Vec<Self> {
        let mut roads = Vec::new();
        for (forward, overheads) in MODES {
            for (backend_family, overhead) in Family::BOTH.into_iter().zip(overheads) {
                let families = Family::BOTH.into_iter();
                for family in families.filter(|&it| forward != "nat" || it == backend_family) {
                    let name = format!("{forward}-{family:?}-over-{backend_family:?}");
                    let vip = rig::vip(roads.len() as u8).port(family, 80);
                    roads.push(Self { name, forward, vip, backend_family, overhead });
                }
            }
        }
        roads
    }

    /// The size of the IP and UDP headers of a client's datagram.
    pub fn udp_headers(&self) -> u32 {
        if self.vip.is_ipv4() { 28 } else { 48 }
    }
}

impl Roads {
    pub fn start(site: Site) -> Self {
        let config = site.config_head() + &sections(&site, STEADY);
        let (rig, all) = (Rig::start(site, &config), Road::all());
        let mut _echoes = Vec::new();
        for road in &all {
            _echoes.extend(rig.site.backends.iter().map(|backend| {
                let own = backend.ip.port(road.backend_family, 80);
                UdpEcho::start(backend, if road.forward == "nat" { own } else { road.vip })
            }));
        }
        Self { rig, all, _echoes }
    }
}

/// The services and pools of every road.
pub fn sections(site: &Site, check: &str) -> String {
    let section = |road: Road| {
        let forward = format!("forward = {:?}", road.forward);
        rig::pooled(&road.name, road.vip, &site.backend_ips(road.backend_family), [&forward, check])
    };
    Road::all().into_iter().map(section).collect()
}
