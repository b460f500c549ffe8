//! What these tests share: services to configure, and a transfer that proves one works.

use std::net::{IpAddr, SocketAddr};

use lb_tests::{DualStack, Family, Host, Machine, Process, Site, VIP, http};
use socket2::SockRef;

/// A service with a pool of its own.
pub struct Service {
    pub port: u16,
    pub forward: &'static str,
    /// The families of its VIPs.
    pub families: &'static [Family],
    pub backends: Vec<IpAddr>,
}

impl Service {
    /// GUE on port 80 of both VIPs.
    pub fn web(backends: Vec<IpAddr>) -> Self {
        Self { port: 80, forward: "gue", families: &Family::BOTH, backends }
    }

    pub fn listens(&self) -> impl Iterator<Item = SocketAddr> {
        self.families.iter().map(|&family| VIP.port(family, self.port))
    }

    /// Its check is patient and rare, so that probes do not swamp an emulated CPU.
    pub fn toml(&self) -> String {
        let listen: Vec<_> = self.listens().map(|listen| format!("{listen}/tcp")).collect();
        let backends: Vec<_> = self.backends.iter().map(IpAddr::to_string).collect();
        format!(
            "[service.{name}]\nlisten = {listen:?}\npool = \"{name}\"\nforward = \"{}\"\n\n\
             [pool.{name}]\nbackends = {backends:?}\ntable_size = 251\n\
             check = {{ type = \"tcp\", interval = \"30s\", timeout = \"30s\", rise = 1 }}\n\n",
            self.forward,
            name = format!("{}-{}", self.forward, self.port),
        )
    }

    /// Uploads enough to fill many packets, downloads it again, and returns who answered.
    #[track_caller]
    pub fn transfer(&self, client: &Machine) -> Vec<String> {
        let transfer = |listen: SocketAddr| {
            let what = format!("{} from {listen} to {:?}", self.forward, self.backends);
            let mut connection = http::Connection::open(client, listen).expect(&what);
            // Asked first, because a too-big error would lower it too.
            let packet = largest_packet(&connection, listen) + self.overhead();
            assert!(packet <= 1500, "{what}: the MSS allows wrapped packets of {packet} bytes");
            let reply = upload(&mut connection, &what);
            assert!(client.ip.both().contains(&reply.client), "{what}: {reply:?}");
            reply.backend
        };
        self.listens().map(transfer).collect()
    }

    fn overhead(&self) -> u32 {
        let outer = if self.backends.iter().any(IpAddr::is_ipv6) { 40 } else { 20 };
        match self.forward {
            "gue" => outer + 12,
            "fou" => outer + 8,
            "gre" => outer + 4,
            "ipip" => outer,
            _ => 0,
        }
    }
}

pub fn config(site: &Site, interfaces: &[&str], services: &[Service]) -> String {
    let head = site.config_head().replace("[\"eth0\"]", &format!("{interfaces:?}"));
    services.iter().fold(head, |config, service| config + &service.toml())
}

pub fn start_agent(host: &Host, config: &str) -> Process {
    let mut agent = host.start_agent(config);
    agent.wait_for_log("this host is a backend");
    agent
}

/// Returns the reply to the upload.
#[track_caller]
pub fn upload(connection: &mut http::Connection, what: &str) -> http::Reply {
    let mut body = vec![0; 100_000];
    fastrand::Rng::with_seed(1).fill(&mut body);
    let reply = connection.put("/files/upload", &body).expect(what);
    assert!(connection.get("/files/upload").expect(what).body == body, "{what}: damaged");
    reply
}

/// Makes `host` the machine `number` of the site's `lan`, by way of `interface`.
pub fn join_lan(site: &Site, host: Host, interface: &str, number: u8) -> Machine {
    let ip = add_addresses(&host, interface, 1, number);
    for gateway in site.router.ip.both() {
        host.sh(&format!("ip route add default via {gateway}"));
    }
    Machine { host, ip }
}

/// Numbered as the site's own are: `lan` is network 1, and `far` is network 2.
pub fn add_addresses(host: &Host, interface: &str, network: u8, number: u8) -> DualStack {
    let (v4, v6) = (format!("10.0.{network}.{number}"), format!("fd00:{network}::{number}"));
    host.add_address(interface, &format!("{v4}/24"));
    host.add_address(interface, &format!("{v6}/64"));
    DualStack { v4: v4.parse().unwrap(), v6: v6.parse().unwrap() }
}

/// Adds `PARENT.ID`.
pub fn add_vlan(host: &Host, parent: &str, id: u16) {
    host.sh(&format!("ip link add name {parent}.{id} link {parent} up type vlan id {id}"));
}

fn largest_packet(connection: &http::Connection, peer: SocketAddr) -> u32 {
    const TCP_WITH_TIMESTAMPS: u32 = 32;
    let ip_header = if peer.is_ipv6() { 40 } else { 20 };
    SockRef::from(connection.stream()).tcp_mss().unwrap() + TCP_WITH_TIMESTAMPS + ip_header
}
