//! The standard network, in both address families.
//!
//! ```text
//! client ---------- router ---+--- lan ---- lb1, lb2, ...   10.0.1.11...   fd00:1::11...
//! 198.51.100.2                |        \--- b1, b2, ...     10.0.1.101...  fd00:1::101...
//! 2001:db8:c::2               +--- far ---- routed backends 10.0.2.1xx     fd00:2::1xx
//! ```
//!
//! The router is `.1` and `::1` on each network; every other host has one interface, `eth0`.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::Deref,
};

use crate::{Host, Lab};

/// The router sends these to the first balancer, along with the rest of their /24 and /64.
pub const VIP: DualStack = DualStack {
    v4: Ipv4Addr::new(203, 0, 113, 10),
    v6: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10),
};

/// Free addresses on the balancers' network, which somebody must announce.
pub const ON_LINK_VIP: DualStack = DualStack {
    v4: Ipv4Addr::new(10, 0, 1, 250),
    v6: Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, 0x250),
};

pub struct Site {
    pub lab: Lab,
    pub client: Machine,
    /// Its address is the one on `lan`.
    pub router: Machine,
    pub balancers: Vec<Machine>,
    /// Those on `lan` first, then the routed ones.
    pub backends: Vec<Machine>,
}

pub struct SiteBuilder {
    balancers: u8,
    backends: u8,
    routed_backends: u8,
    mtu: u32,
}

/// A host and its addresses.
#[derive(Clone)]
pub struct Machine {
    pub host: Host,
    pub ip: DualStack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DualStack {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Site {
    /// One balancer, no backends, and an MTU of 1500.
    pub fn builder() -> SiteBuilder {
        SiteBuilder { balancers: 1, backends: 0, routed_backends: 0, mtu: 1500 }
    }

    /// The first balancer.
    pub fn balancer(&self) -> &Machine {
        &self.balancers[0]
    }

    /// Makes the router send the VIPs to these balancers; to several, by flow hash.
    pub fn route_vips(&self, balancers: &[&Machine]) {
        for (family, prefix) in [(Family::V4, "203.0.113.0/24"), (Family::V6, "2001:db8::/64")] {
            let hops = balancers.iter().map(|to| format!(" nexthop via {}", to.ip.of(family)));
            self.router.sh(&format!("ip route replace {prefix}{}", hops.collect::<String>()));
        }
    }

    /// The `[node]` and `[fleet]` sections that suit every balancer and backend of this site.
    pub fn config_head(&self) -> String {
        let balancers = self.balancers.iter().flat_map(|balancer| balancer.ip.both());
        let balancers: Vec<_> = balancers.map(|ip| ip.to_string()).collect();
        format!(
            "[node]\ninterfaces = [\"eth0\"]\nmax_flows = 100000\n\n\
             [fleet]\nbalancers = {balancers:?}\n\n"
        )
    }

    /// A whole config: the service `web` on TCP port 80 of both VIPs, and the pool `web` of
    /// `backends`. `service` and `pool` are further lines for those two sections.
    pub fn config(&self, backends: &[IpAddr], service: &str, pool: &str) -> String {
        let listen = Family::BOTH.map(|family| format!("{}/tcp", VIP.port(family, 80)));
        let backends: Vec<_> = backends.iter().map(IpAddr::to_string).collect();
        format!(
            "{}[service.web]\nlisten = {listen:?}\npool = \"web\"\n{service}\n\n\
             [pool.web]\nbackends = {backends:?}\n{pool}\n",
            self.config_head()
        )
    }

    pub fn backend_ips(&self, family: Family) -> Vec<IpAddr> {
        self.backends.iter().map(|backend| backend.ip.of(family)).collect()
    }
}

impl SiteBuilder {
    pub fn balancers(self, balancers: u8) -> Self {
        Self { balancers, ..self }
    }

    /// Backends on the balancers' network.
    pub fn backends(self, backends: u8) -> Self {
        Self { backends, ..self }
    }

    /// Backends behind the router.
    pub fn routed_backends(self, routed_backends: u8) -> Self {
        Self { routed_backends, ..self }
    }

    /// The MTU of every link.
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// Makes the hosts and their network. Nothing runs on them yet.
    pub fn build(self) -> Site {
        let lab = Lab::new();
        let router = Machine { host: lab.host("router"), ip: LAN.address(1) };
        for (key, value) in [
            ("net.ipv4.ip_forward", 1),
            ("net.ipv6.conf.all.forwarding", 1),
            ("net.ipv4.conf.all.send_redirects", 0),
            ("net.ipv4.conf.default.send_redirects", 0),
            ("net.ipv4.fib_multipath_hash_policy", 1),
            ("net.ipv6.fib_multipath_hash_policy", 1),
        ] {
            router.sysctl(key, value);
        }
        for network in [OUTSIDE, LAN, FAR] {
            router.add_bridge(network.bridge);
            network.assign(&router, network.bridge, 1);
        }
        let machine = |name: String, network: Network, number: u8| {
            let host = lab.host(&name);
            host.plug("eth0", &router, network.bridge, self.mtu);
            network.assign(&host, "eth0", number);
            for gateway in network.address(1).both() {
                host.sh(&format!("ip route add default via {gateway}"));
            }
            Machine { host, ip: network.address(number) }
        };
        let client = machine("client".into(), OUTSIDE, 2);
        let balancers = (1..=self.balancers).map(|n| machine(format!("lb{n}"), LAN, 10 + n));
        let backends = (1..=self.backends + self.routed_backends)
            .map(|n| machine(format!("b{n}"), if n <= self.backends { LAN } else { FAR }, 100 + n));
        let (balancers, backends) = (balancers.collect(), backends.collect());
        let site = Site { lab, client, router, balancers, backends };
        if let Some(first) = site.balancers.first() {
            site.route_vips(&[first]);
        }
        site
    }
}

impl Deref for Machine {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl DualStack {
    pub fn of(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn port(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.of(family), port)
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::BOTH.map(|family| self.of(family))
    }
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];
}

#[derive(Clone, Copy)]
struct Network {
    bridge: &'static str,
    v4: &'static str,
    v6: &'static str,
}

const OUTSIDE: Network = Network { bridge: "outside", v4: "198.51.100.", v6: "2001:db8:c::" };
const LAN: Network = Network { bridge: "lan", v4: "10.0.1.", v6: "fd00:1::" };
const FAR: Network = Network { bridge: "far", v4: "10.0.2.", v6: "fd00:2::" };

impl Network {
    fn address(self, number: u8) -> DualStack {
        DualStack {
            v4: format!("{}{number}", self.v4).parse().expect("an IPv4 address"),
            v6: format!("{}{number}", self.v6).parse().expect("an IPv6 address"),
        }
    }

    fn assign(self, host: &Host, interface: &str, number: u8) {
        let DualStack { v4, v6 } = self.address(number);
        host.add_address(interface, &format!("{v4}/24"));
        host.add_address(interface, &format!("{v6}/64"));
    }
}
