//! `doctor`, `explain` and `capture`, on real traffic.

mod capture;
mod explain;

use lb_tests::{Family, Nginx, Process, Site};

/// A balancer and two backends with agents, the second behind the router.
struct Rig {
    daemon: Process,
    agents: Vec<Process>,
    _servers: Vec<Nginx>,
    site: Site,
}

impl Rig {
    /// `more` is added to the pool `web`, and may go on with other sections.
    fn start(more: &str) -> Self {
        let site = Site::builder().backends(1).routed_backends(1).build();
        let config = site.config(&site.backend_ips(Family::V4), "", more);
        let rig = Self {
            agents: site.backends.iter().map(|backend| backend.start_agent(&config)).collect(),
            _servers: site.backends.iter().map(|backend| Nginx::start(backend)).collect(),
            daemon: site.balancer().start_balancer(&config),
            site,
        };
        for backend in &rig.site.backends {
            rig.site.balancer().wait_for_state("web", backend.ip.v4, "up");
        }
        rig
    }
}
