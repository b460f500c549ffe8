//! Two balancers, of which the second starts only when a test says so.

use std::net::IpAddr;

use lb_tests::{Family, Machine, Nginx, Process, Site, VIP, http::Connection, wait_until};

pub fn site(backends: u8) -> Site {
    Site::builder().balancers(2).backends(backends).build()
}

/// nginx and an agent on each of `hosts`.
pub fn serve(hosts: &[Machine], config: &str) -> (Vec<Nginx>, Vec<Process>) {
    let ports = (81..90).map(|port| format!("listen {port}; listen [::]:{port};"));
    let ports: String = ports.collect();
    hosts.iter().map(|host| (Nginx::start_with(host, &ports), host.start_agent(config))).unzip()
}

/// A service on `port` with a pool of its own, to follow [`Site::config`].
pub fn service(port: u16, backends: &[IpAddr], service: &str, pool: &str) -> String {
    let listen = Family::BOTH.map(|family| format!("{}/tcp", VIP.port(family, port)));
    let backends: Vec<_> = backends.iter().map(IpAddr::to_string).collect();
    format!(
        "[service.s{port}]\nlisten = {listen:?}\npool = 'p{port}'\n{service}\n\
         [pool.p{port}]\nbackends = {backends:?}\ntable_size = 1009\n{pool}\n"
    )
}

pub fn start(balancer: &Machine, config: &str) -> Process {
    let daemon = balancer.start_balancer(config);
    balancer.wait_until_all_up();
    daemon
}

#[track_caller]
pub fn wait_for_agent(balancer: &Machine, backend: IpAddr, state: &str) {
    balancer.wait_for_status(&format!("the agent on {backend} is {state}"), |status| {
        status.backend("web", backend).is_some_and(|it| it["agent"]["state"] == state)
    });
}

/// Connections, each with the backend that first answered it.
#[derive(Default)]
pub struct Held(pub Vec<(Connection, String)>);

impl Held {
    /// Opens connections to `port` until `backend` has `count` in each family.
    pub fn open(&mut self, site: &Site, port: u16, backend: &str, count: usize) {
        for family in Family::BOTH {
            let mut reached = 0;
            wait_until(&format!("{backend} has its connections to port {port}"), || {
                let missing = count - reached;
                for _ in 0..missing {
                    let vip = VIP.port(family, port);
                    let mut connection = Connection::open(&site.client, vip).unwrap();
                    let name = connection.backend().unwrap();
                    reached += usize::from(name == backend);
                    self.0.push((connection, name));
                }
                reached == count
            });
        }
    }

    pub fn on(&self, backend: &str) -> usize {
        self.0.iter().filter(|(_, name)| name == backend).count()
    }

    #[track_caller]
    pub fn assert_whole(&mut self) {
        for (connection, backend) in &mut self.0 {
            let vip = connection.stream().peer_addr();
            match connection.backend() {
                Ok(name) => assert_eq!(name, *backend, "{vip:?}"),
                Err(error) => panic!("a connection to {backend} by {vip:?} broke: {error}"),
            }
        }
    }
}
