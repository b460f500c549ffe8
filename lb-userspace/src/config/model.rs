//! A validated config, with every default filled in.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
pub use lb_common::wire::Forward;

use super::{
    Role, dns,
    http::{Follow, Proxy, Site, Upstream},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub node: Node,
    pub fleet: Fleet,
    pub services: BTreeMap<String, Service>,
    pub pools: BTreeMap<String, Pool>,
    pub proxy: Proxy,
    pub sites: BTreeMap<String, Site>,
    pub dns: BTreeMap<String, dns::Server>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub interfaces: Vec<String>,
    pub xdp_mode: XdpMode,
    pub max_flows: u32,
    pub max_nat_flows: u32,
    /// The source ports of NAT. By default, the widest range that the host does not use itself.
    pub nat_ports: Option<RangeInclusive<u16>>,
    /// How long the flow table remembers an idle flow.
    pub tcp_timeout: Duration,
    pub udp_timeout: Duration,
    /// The kernel routing table that holds the VIPs with `announce = "route"`.
    pub route_table: u8,
    /// Where backends' names are looked up. Empty means the system's resolvers.
    pub resolvers: Vec<SocketAddr>,
    /// The API over TCP.
    pub api: Option<super::Api>,
    /// Where each tier serves its metrics and status page.
    pub metrics: BTreeMap<Role, SocketAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum XdpMode {
    #[default]
    Native,
    Generic,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fleet {
    /// Where agents accept tunnels from.
    pub balancers: Vec<IpNet>,
    /// Where the shared config and overrides live.
    pub etcd: Option<super::Etcd>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub listen: Vec<Listen>,
    /// Ports that this service's ranges leave to the host.
    pub except_ports: Vec<RangeInclusive<u16>>,
    /// Pool names and their relative parts. More than one is a split.
    pub pools: BTreeMap<String, u32>,
    pub forward: Forward,
    pub affinity: Affinity,
    pub flow_table: bool,
    pub hand_off: bool,
    pub announce: Announce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Listen {
    pub address: IpAddr,
    pub protocol: Protocol,
    pub first_port: u16,
    pub last_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Protocol {
    Tcp = lb_common::wire::protocol::TCP,
    Udp = lb_common::wire::protocol::UDP,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Affinity {
    #[default]
    Flow,
    Source {
        timeout: Duration,
    },
    Quic,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Announce {
    #[default]
    None,
    Address,
    Route,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub backends: Vec<Backend>,
    pub scheduler: Scheduler,
    pub table_size: u32,
    /// All must pass. `None` leaves the choice to the services' protocols; empty is no check.
    pub checks: Option<Vec<Check>>,
    pub passive: Option<Passive>,
    pub slow_start: Duration,
    pub drain_timeout: Duration,
    pub all_down: AllDown,
    pub http: Upstream,
    pub follow: Option<Follow>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub address: BackendAddress,
    pub weight: u32,
    pub backup: bool,
    /// The QUIC-LB server ID: 1 to 8 bytes, of one length throughout a service.
    pub quic_id: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BackendAddress {
    Ip(Endpoint),
    /// Looked up as SRV if it starts with an underscore, else as A and AAAA.
    Name {
        name: String,
        port: Option<u16>,
    },
}

/// One backend's identity within its pool. Only NAT sends to the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheduler {
    #[default]
    Maglev,
    Ring {
        virtual_nodes: u32,
    },
    RoundRobin,
    Random,
    LeastConnections,
    LeastLatency,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AllDown {
    #[default]
    FailOpen,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub kind: CheckKind,
    /// By default the backend's port under NAT, else the service's.
    pub port: Option<u16>,
    pub interval: Duration,
    pub timeout: Duration,
    pub rise: u32,
    pub fall: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CheckKind {
    Tcp,
    Udp,
    Ping,
    Http(HttpCheck),
    Grpc {
        service: String,
        host: Option<String>,
        tls: Option<Tls>,
    },
    /// Asks for the A record of `query`; `expect` is text that the answer must hold.
    Dns {
        query: String,
        expect: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HttpCheck {
    pub method: String,
    pub path: String,
    pub host: Option<String>,
    pub status: Vec<RangeInclusive<u16>>,
    /// Text that the body must hold.
    pub expect: Option<String>,
    /// The field of a JSON reply that holds the backend's load or queue depth.
    pub load_field: String,
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tls {
    /// The roots to trust, in place of the system's.
    pub ca: Option<PathBuf>,
}

/// Ejection of backends whose clients cannot finish the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passive {
    /// The length of a first ejection; each further one lasts longer.
    pub eject_for: Duration,
    pub max_ejected_percent: u8,
}

impl Service {
    /// Whether agents hand back the TCP segments that are not theirs.
    pub fn hands_off(&self) -> bool {
        self.hand_off && self.forward == Forward::Gue
    }

    /// A service with one pool and default settings.
    pub fn new(listen: Vec<Listen>, pool: &str) -> Self {
        Self { listen, pools: BTreeMap::from([(pool.to_owned(), 1)]), ..Self::default() }
    }

    /// The port to probe when neither check nor backend names one. `*` suggests none.
    pub fn check_port(&self, listen: &Listen) -> Option<u16> {
        let served = self.served_ports(listen);
        served.first().filter(|_| !listen.is_wildcard()).map(|ports| *ports.start())
    }
}

impl Listen {
    /// What `*` stands for.
    pub const ALL_PORTS: RangeInclusive<u16> = 1..=u16::MAX;

    pub fn ports(&self) -> RangeInclusive<u16> {
        self.first_port..=self.last_port
    }

    pub fn is_range(&self) -> bool {
        self.first_port != self.last_port
    }

    pub fn is_wildcard(&self) -> bool {
        self.first_port <= 1 && self.last_port == u16::MAX
    }
}

impl BackendAddress {
    /// Given without a port, it means that address with any port.
    pub fn means(&self, known: &Self) -> bool {
        match (self, known) {
            (Self::Ip(Endpoint { ip, port: None }), Self::Ip(known)) => *ip == known.ip,
            (Self::Name { name, port: None }, Self::Name { name: known, .. }) => name == known,
            _ => self == known,
        }
    }

    pub fn endpoint(&self) -> Option<Endpoint> {
        match self {
            Self::Ip(endpoint) => Some(*endpoint),
            Self::Name { .. } => None,
        }
    }

    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Ip(Endpoint { port, .. }) | Self::Name { port, .. } => *port,
        }
    }

    pub fn is_srv(&self) -> bool {
        matches!(self, Self::Name { name, .. } if name.starts_with('_'))
    }
}

impl From<Endpoint> for BackendAddress {
    fn from(endpoint: Endpoint) -> Self {
        Self::Ip(endpoint)
    }
}

impl From<IpAddr> for Endpoint {
    fn from(ip: IpAddr) -> Self {
        Self { ip, port: None }
    }
}

impl Scheduler {
    /// Whether a flow's backend cannot be worked out again from its hash.
    pub fn needs_flow_table(self) -> bool {
        matches!(self, Self::RoundRobin | Self::Random | Self::LeastConnections)
    }
}

impl CheckKind {
    /// Its `type` in a config.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Ping => "ping",
            Self::Http(HttpCheck { tls: None, .. }) => "http",
            Self::Http(_) => "https",
            Self::Grpc { .. } => "grpc",
            Self::Dns { .. } => "dns",
        }
    }
}
