//! A site with its daemon, agents and servers running.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use lb_tests::{Family, Host, Nginx, Process, Site, VIP, http, wait_until};

pub const FAST_CHECK: &str =
    "check = { type = \"tcp\", interval = \"200ms\", timeout = \"200ms\", rise = 1, fall = 3 }";

pub struct Serving {
    pub daemon: Process,
    _agents: Vec<Process>,
    pub servers: Vec<Nginx>,
}

impl Serving {
    /// Returns once every backend is up.
    pub fn start(site: &Site, config: &str) -> Self {
        let servers = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
        let _agents = site.backends.iter().map(|backend| backend.start_agent(config)).collect();
        let daemon = site.balancer().start_balancer(config);
        site.balancer().wait_until_all_up();
        Self { daemon, _agents, servers }
    }
}

/// Both VIPs, served by every backend at its address of `family`.
pub fn web_config(site: &Site, family: Family) -> String {
    site.config(&site.backend_ips(family), "", FAST_CHECK)
}

/// Waits until every backend has answered the client at `server`.
#[track_caller]
pub fn assert_all_serve_at(site: &Site, server: SocketAddr) {
    let mut seen = BTreeSet::new();
    wait_until(&format!("every backend has answered at {server}"), || {
        seen.extend(try_request(&site.client, server));
        seen.len() == site.backends.len()
    });
}

#[track_caller]
pub fn assert_all_serve(site: &Site) {
    for family in Family::BOTH {
        assert_all_serve_at(site, VIP.port(family, 80));
    }
}

/// The backend that answered. Gives up quickly on a connection that goes nowhere.
fn try_request(client: &Host, server: SocketAddr) -> Option<String> {
    let patience = Duration::from_millis(300);
    client.run(|| std::net::TcpStream::connect_timeout(&server, patience)).ok()?;
    http::get(client, server).ok().map(|reply| reply.backend)
}
