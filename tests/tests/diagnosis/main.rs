//! `doctor`, `explain` and `capture`, on real traffic.

mod capture;
mod doctor;
mod explain;

use lb_tests::{Family, Nginx, Process, Site};

/// A balancer and two backends with agents, the second behind the router.
struct Rig {
    daemon: Process,
    agents: Vec<Process>,
    servers: Vec<Nginx>,
    site: Site,
}

impl Rig {
    /// `more` is added to the pool `web`, and may go on with other sections.
    fn start(more: &str) -> Self {
        let site = Site::builder().backends(1).routed_backends(1).build();
        let config = site.config(&site.backend_ips(Family::V4), "", more);
        let mut rig = Self {
            agents: site.backends.iter().map(|backend| backend.start_agent(&config)).collect(),
            servers: site.backends.iter().map(|backend| Nginx::start(backend)).collect(),
            daemon: site.balancer().start_balancer(&config),
            site,
        };
        for (backend, agent) in rig.site.backends.iter().zip(&mut rig.agents) {
            agent.wait_for_log("this host is a backend");
            rig.site.balancer().wait_for_state("web", backend.ip.v4, "up");
        }
        rig
    }
}
