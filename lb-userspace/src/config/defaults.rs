//! What a config means where it says nothing, and small questions about its types.

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive, time::Duration};

use super::model::*;

impl Default for Node {
    fn default() -> Self {
        Self {
            interfaces: Vec::new(),
            xdp_mode: XdpMode::default(),
            max_flows: 4_000_000,
            max_nat_flows: 262_144,
            nat_ports: None,
            tcp_timeout: Duration::from_secs(3600),
            udp_timeout: Duration::from_secs(120),
            route_table: 250,
            resolvers: Vec::new(),
            api: None,
            metrics: Default::default(),
        }
    }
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

impl Default for Service {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            except_ports: Vec::new(),
            pools: BTreeMap::new(),
            forward: Forward::default(),
            affinity: Affinity::default(),
            flow_table: true,
            hand_off: true,
            announce: Announce::default(),
        }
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

impl Affinity {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
}

impl Pool {
    pub const DEFAULT_TABLE_SIZE: u32 = 65_537;
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            backends: Vec::new(),
            scheduler: Scheduler::default(),
            table_size: Self::DEFAULT_TABLE_SIZE,
            checks: None,
            passive: Some(Passive::default()),
            slow_start: Duration::ZERO,
            drain_timeout: Duration::from_secs(300),
            all_down: AllDown::default(),
            http: Default::default(),
            follow: None,
        }
    }
}

impl Backend {
    /// A primary backend of weight 1.
    pub fn new(address: impl Into<BackendAddress>) -> Self {
        Self { address: address.into(), weight: 1, backup: false, quic_id: None }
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
    pub const DEFAULT_VIRTUAL_NODES: u32 = 150;

    /// Whether a flow's backend cannot be worked out again from its hash.
    pub fn needs_flow_table(self) -> bool {
        matches!(self, Self::RoundRobin | Self::Random | Self::LeastConnections)
    }
}

impl Check {
    /// A check with the default port and timing.
    pub fn new(kind: CheckKind) -> Self {
        let (interval, timeout) = (Duration::from_secs(2), Duration::from_secs(1));
        Self { kind, port: None, interval, timeout, rise: 2, fall: 3 }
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

impl Default for HttpCheck {
    fn default() -> Self {
        Self {
            method: "GET".into(),
            path: "/".into(),
            host: None,
            status: vec![200..=399],
            expect: None,
            load_field: "load".into(),
            tls: None,
        }
    }
}

impl Default for Passive {
    fn default() -> Self {
        Self { eject_for: Duration::from_secs(30), max_ejected_percent: 50 }
    }
}
