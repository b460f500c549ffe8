//! A site with everything running, and the pieces of its config.

use std::{
    fmt::{Debug, Display},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use lb_tests::{DualStack, Family, Machine, Nginx, Process, Site, Status, UdpEcho, VIP};
use serde_json::Value;

/// For tests in which no backend fails: a slow machine cannot mark one down.
pub const STEADY: &str = r#"check = { interval = "1s", timeout = "1s", rise = 1, fall = 100 }"#;
/// Follows [`Nginx::set_healthy`].
pub const ALERT: &str = r#"check = { type = "http", path = "/health", interval = "600ms", timeout = "600ms", rise = 1, fall = 4 }"#;

pub struct Rig {
    pub site: Site,
    pub servers: Vec<Nginx>,
    pub daemon: Process,
    _agents: Vec<Process>,
}

impl Rig {
    /// nginx and the agent on every backend, behind a balancer that has them all up.
    pub fn start(site: Site, config: &str) -> Self {
        let rig = Self::launch(site, config);
        rig.lb().wait_until_all_up();
        rig
    }

    /// The same, whatever the checks find.
    pub fn launch(site: Site, config: &str) -> Self {
        let agents = start_agents(&site.backends, config);
        Self::around(site, config, agents)
    }

    /// Backends that run nginx and nothing else.
    pub fn bare(site: Site, config: &str) -> Self {
        let rig = Self::around(site, config, Vec::new());
        rig.lb().wait_until_all_up();
        rig
    }

    pub fn lb(&self) -> &Machine {
        self.site.balancer()
    }

    pub fn client(&self) -> &Machine {
        &self.site.client
    }

    /// An echo server on every backend, at `address`.
    pub fn echo_at(&self, address: SocketAddr) -> Vec<UdpEcho> {
        self.site.backends.iter().map(|backend| UdpEcho::start(backend, address)).collect()
    }

    pub fn apply(&self, config: &str) {
        self.lb().write("next.toml", config);
        self.lb().lodestone("apply next.toml");
    }

    fn around(site: Site, config: &str, _agents: Vec<Process>) -> Self {
        let servers = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
        let daemon = site.balancer().start_balancer(config);
        Self { site, servers, daemon, _agents }
    }
}

/// Returns once they all unwrap.
pub fn start_agents(hosts: &[Machine], config: &str) -> Vec<Process> {
    let mut agents: Vec<_> = hosts.iter().map(|host| host.start_agent(config)).collect();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for_log("this host is a backend")));
    agents
}

/// More VIPs, which the router sends where it sends [`VIP`].
pub fn vip(number: u8) -> DualStack {
    DualStack {
        v4: Ipv4Addr::from_bits(VIP.v4.to_bits() + u32::from(number)),
        v6: Ipv6Addr::from_bits(VIP.v6.to_bits() + u128::from(number)),
    }
}

pub fn web(number: u8) -> SocketAddr {
    vip(number).port(Family::V4, 80)
}

/// The IPv4 address of the backend called `b{number}` on the balancers' network.
pub fn b(number: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, 1, 100 + number).into()
}

/// A service on the TCP and UDP ports of `addresses`. `more` is further lines.
pub fn service(name: &str, addresses: &[SocketAddr], more: &str) -> String {
    let listen = addresses.iter().flat_map(|it| [format!("{it}/tcp"), format!("{it}/udp")]);
    format!("[service.{name}]\nlisten = {:?}\n{more}\n", Vec::from_iter(listen))
}

pub fn pool(name: &str, backends: &[impl Display], more: &str) -> String {
    let written = |backend: String| match backend.starts_with('{') {
        true => backend,
        false => format!("{backend:?}"),
    };
    let backends: Vec<_> = backends.iter().map(|backend| written(backend.to_string())).collect();
    format!("[pool.{name}]\nbackends = [{}]\ntable_size = 1021\n{more}\n", backends.join(", "))
}

/// A service at `address`, and a pool of the same name for it alone.
pub fn pooled(
    name: &str,
    address: SocketAddr,
    backends: &[impl Display],
    [of_service, of_pool]: [&str; 2],
) -> String {
    service(name, &[address], &format!("pool = {name:?}\n{of_service}"))
        + &pool(name, backends, of_pool)
}

/// The site's head with one more line in `[node]`.
pub fn head_with(site: &Site, line: &str) -> String {
    site.config_head().replace("[node]", &format!("[node]\n{line}"))
}

/// How many packets the balancer has counted under `reason`.
pub fn packets(lb: &Machine, reason: &str) -> u64 {
    let status = lb.status();
    let count = status.0["packets"].as_array().unwrap().iter().find(|it| it["reason"] == reason);
    count.map_or(0, |count| count["packets"].as_u64().unwrap())
}

#[track_caller]
pub fn field<'a>(status: &'a Status, pool: &str, backend: IpAddr, name: &str) -> &'a Value {
    &status.backend(pool, backend).expect("a listed backend")[name]
}

#[track_caller]
pub fn assert_within<T: PartialOrd + Debug>(
    value: T,
    range: std::ops::RangeInclusive<T>,
    what: &str,
) {
    assert!(range.contains(&value), "{what}: {value:?} is not in {range:?}");
}
