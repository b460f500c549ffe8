//! What a config means where it says nothing.

use std::{collections::BTreeMap, time::Duration};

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

impl Check {
    /// A check with the default port and timing.
    pub fn new(kind: CheckKind) -> Self {
        let (interval, timeout) = (Duration::from_secs(2), Duration::from_secs(1));
        Self { kind, port: None, interval, timeout, rise: 2, fall: 3 }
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

impl Scheduler {
    pub const DEFAULT_VIRTUAL_NODES: u32 = 150;
}
