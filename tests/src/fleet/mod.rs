//! Balancers and GUE backends at work, and the routing daemons that draw traffic to them.

mod bgp;
mod stream;
mod vrrp;

pub use bgp::{Speaker, bfd_is_up, next_hops, start_router};
pub use stream::Stream;
pub use vrrp::Keepalived;

use crate::{DualStack, Family, Host, Machine, Nginx, Process, Site, http};

/// A check that no overloaded machine fails.
pub const PATIENT_CHECK: &str = r#"interval = "1s", timeout = "1s", fall = 60"#;

/// nginx and an agent on every backend, and a daemon on every balancer.
pub struct Fleet {
    pub daemons: Vec<Process>,
    pub agents: Vec<Process>,
    _servers: Vec<Nginx>,
}

impl Fleet {
    pub fn start(site: &Site, config: &str) -> Self {
        let fleet = Self {
            _servers: site.backends.iter().map(|backend| Nginx::start(backend)).collect(),
            agents: site.backends.iter().map(|backend| backend.start_agent(config)).collect(),
            daemons: site.balancers.iter().map(|lb| lb.start_balancer(config)).collect(),
        };
        site.balancers.iter().for_each(|balancer| balancer.wait_until_all_up());
        fleet
    }
}

/// The service `web`, which takes HTTP and a [`Stream`] at `vip`, and its pool of every backend.
pub fn config(site: &Site, vip: DualStack, announce: &str) -> String {
    let listen = Family::BOTH.map(|family| {
        [format!("{}/tcp", vip.port(family, 80)), format!("{}/udp", vip.port(family, stream::PORT))]
    });
    let backends: Vec<_> = site.backends.iter().map(|backend| backend.ip.v4.to_string()).collect();
    format!(
        "{}[service.web]\nlisten = {:?}\npool = \"web\"\nannounce = \"{announce}\"\n\n\
         [pool.web]\nbackends = {backends:?}\n\
         check = {{ type = \"http\", port = 80, rise = 1, {PATIENT_CHECK} }}\n",
        site.config_head(),
        listen.as_flattened(),
    )
}

/// Open connections of both families, each with the backend that it must stay with.
pub struct Held(Vec<(String, http::Connection)>);

impl Held {
    pub fn open(site: &Site, vip: DualStack, count: usize) -> Self {
        let open = |family| {
            let mut connection = http::Connection::open(&site.client, vip.port(family, 80))?;
            std::io::Result::Ok((connection.backend()?, connection))
        };
        let families = Family::BOTH.into_iter().cycle().take(count);
        Self(families.map(|family| open(family).expect("a new connection is served")).collect())
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        for (backend, connection) in &mut self.0 {
            assert_eq!(&connection.backend().expect("a held connection is served"), backend);
        }
    }
}

/// Makes a balancer fall silent, as in a power cut behind a switch: nobody sees a link go down.
/// The port stays in the switch, or that would flood its frames to the other balancers.
pub fn unplug(site: &Site, balancer: &Machine) {
    site.router.sh(&format!("bridge link set dev {}-eth0 state 0", balancer.name()));
}

pub fn plug_in(site: &Site, balancer: &Machine) {
    site.router.sh(&format!("bridge link set dev {}-eth0 state 3", balancer.name()));
}

/// How many of the VIP's two addresses a host holds.
pub fn addresses_held(host: &Host, vip: DualStack) -> usize {
    let addresses = host.sh("ip address show dev eth0");
    vip.both().iter().filter(|ip| addresses.contains(&format!(" {ip}/"))).count()
}

/// Routing daemons write to fixed places, so each host gets its own.
fn make_private_folders(host: &Host) {
    host.sh("mount -t tmpfs -o mode=755 tmpfs /run; mount -t tmpfs tmpfs /var/tmp");
}
