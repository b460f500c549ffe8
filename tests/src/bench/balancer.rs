//! Lodestone, set up by the daemon's own steps: config, pools, plan, data plane.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use lb_common::reason::{Reason, Verdict};
use lb_tests::Family::{V4, V6};
use lodestone::{
    config::{self, Affinity, BackendAddress, Config, Endpoint},
    dataplane::{self, Dataplane},
    plan::{BackendPlan, Device, Holdings, Host, Interface, NextHop, Plan, PoolPlan, Road},
    pool::{self, Member, Pool},
};
use tempfile::TempDir;

use crate::{
    driver::find_program,
    memory,
    rows::{GUE, Setup},
    traffic::{BACKENDS, BALANCER_MAC, PORT, ROUTER_MAC, Target, Traffic},
};

/// A loaded program that is attached to nothing.
pub struct Balancer {
    setup: Setup,
    config: Config,
    pools: BTreeMap<String, Pool>,
    dataplane: Dataplane,
    _pins: TempDir,
}

impl Balancer {
    /// It has every service that a peer has. Only [`Target::ManyVips`] needs a pool for each of
    /// those VIPs, and no other packet would read them, so otherwise they share one.
    pub fn new(setup: Setup, target: Target) -> Result<Self> {
        let mut text = service(setup, "v4", Target::Vip(V4), 0, &["tcp", "udp"], "v4");
        text += &pool(setup, "v4", Target::Vip(V4), 0);
        text += &service(setup, "v6", Target::Vip(V6), 0, &["tcp"], "v6");
        text += &pool(setup, "v6", Target::Vip(V6), 0);
        for vip in 0..=u8::MAX {
            let name = format!("many-{vip}");
            let own_pool = target == Target::ManyVips;
            let pool_name = if own_pool { &name } else { "v4" };
            text += &service(setup, &name, Target::ManyVips, vip, &["tcp"], pool_name);
            if own_pool {
                text += &pool(setup, &name, Target::ManyVips, vip);
            }
        }
        Self::load(setup, &text)
    }

    pub fn with_one_pool() -> Result<Self> {
        let service = service(GUE, "v4", Target::Vip(V4), 0, &["tcp"], "v4");
        Self::load(GUE, &(service + &pool(GUE, "v4", Target::Vip(V4), 0)))
    }

    pub fn name(&self) -> &'static str {
        self.setup.name
    }

    pub fn program_id(&self) -> Result<u32> {
        self.dataplane.program_id()
    }

    pub fn tracks_flows(&self) -> bool {
        self.config.services.values().all(|service| service.flow_table)
    }

    /// The flow table's size over the flows that it is made for.
    pub fn bytes_a_flow(&self) -> Result<f64> {
        let bytes = memory::named_map_bytes(&find_program(self.program_id()?)?, "FLOWS")?;
        Ok(bytes as f64 / f64::from(self.config.node.max_flows))
    }

    /// Gives every slot of the IPv4 pool a new owner. The old backends keep their flows.
    pub fn replace_backends(&mut self) -> Result<()> {
        let endpoint = |number| Endpoint { ip: [10, 3, 0, number].into(), port: None };
        let pool = self.pools.get_mut("v4").context("the IPv4 pool")?;
        let template = pool.backends()[0].member().clone();
        let members = (1..=BACKENDS).map(|n| Member { endpoint: endpoint(n), ..template.clone() });
        pool.set_members(members, Instant::now())?;
        self.apply()
    }

    /// Sweeps as a running daemon does, and checks that the open flows were recorded.
    pub fn settle(&mut self, traffic: Traffic) -> Result<()> {
        let mut recorded = 0;
        for _ in 0..SWEEPS {
            let census = self.dataplane.sweep().run();
            self.dataplane.settle(&census);
            recorded = census.total();
        }
        let by_source = self.config.services["v4"].affinity != Affinity::Flow;
        if traffic.is_established() && self.tracks_flows() && !by_source {
            let opened = u64::from(traffic.flows);
            ensure!(
                recorded >= opened - opened / 1000,
                "{} recorded only {recorded} of {opened} flows",
                self.name()
            );
        }
        Ok(())
    }

    /// Checks that the program counted nothing but the verdict that was due.
    pub fn check_counters(&self, traffic: Traffic) -> Result<()> {
        let due =
            if traffic.target == Target::NoVip { Verdict::Passed } else { Verdict::Forwarded };
        let mut counted: Vec<(Reason, u64)> = self.dataplane.counters().reasons;
        counted.retain(|&(_, packets)| packets > 0);
        ensure!(
            counted.iter().all(|(reason, _)| reason.verdict() == due),
            "{} counted {counted:?}",
            self.name()
        );
        Ok(())
    }

    fn load(setup: Setup, sections: &str) -> Result<Self> {
        let config =
            config::parse("the benchmark", &format!("[node]\ninterfaces = ['lo']\n{sections}"))?;
        let now = Instant::now();
        let mut pools = BTreeMap::new();
        for (name, section) in &config.pools {
            let by_source = config.services["v4"].affinity != Affinity::Flow;
            let mut pool = Pool::new(pool::Settings::new(section, Vec::new(), by_source), now);
            let members = section.backends.iter().filter_map(|backend| match backend.address {
                BackendAddress::Ip(endpoint) => {
                    Some(Member { endpoint, weight: backend.weight, backup: false, quic_id: None })
                }
                BackendAddress::Name { .. } => None,
            });
            pool.set_members(members, now)?;
            pools.insert(name.clone(), pool);
        }
        // The default prefix holds a dot, which a BPF file system refuses.
        let pins = TempDir::with_prefix_in("bench", "/sys/fs/bpf")?;
        let dataplane = Dataplane::open(dataplane::Settings {
            pin_dir: pins.path().into(),
            node: config.node.clone(),
            log_packets: false,
        })?;
        let mut balancer = Self { setup, config, pools, dataplane, _pins: pins };
        balancer.apply()?;
        Ok(balancer)
    }

    fn apply(&mut self) -> Result<()> {
        let pools = self.pools.iter_mut().map(|(name, pool)| {
            pool.advance(Instant::now());
            (name.clone(), Arc::new(pool_plan(pool)))
        });
        self.dataplane.apply(&Plan {
            host: Arc::new(host()),
            services: Arc::new(self.config.services.clone()),
            pools: pools.collect(),
        })
    }
}

/// The kernel's test run presents every packet as arriving on the loopback interface.
const LOOPBACK: u32 = 1;
const MTU: u32 = 1500;
const NAT_PORTS: RangeInclusive<u16> = 10_000..=32_767;
const SWEEPS: usize = 2;

fn service(
    setup: Setup,
    name: &str,
    target: Target,
    vip: u8,
    protocols: &[&str],
    pool: &str,
) -> String {
    let address = SocketAddr::new(target.vip(vip), PORT);
    let listen: Vec<_> = protocols.iter().map(|protocol| format!("{address}/{protocol}")).collect();
    format!("[service.{name}]\nlisten = {listen:?}\npool = {pool:?}\n{}\n", setup.service)
}

fn pool(setup: Setup, name: &str, target: Target, vip: u8) -> String {
    let backends: Vec<_> = target.backends(vip).map(|ip| ip.to_string()).collect();
    format!("[pool.{name}]\nbackends = {backends:?}\n{}\n", setup.pool)
}

fn own_address(ipv6: bool) -> IpAddr {
    if ipv6 { [0xfd00, 0, 0, 0, 0, 0, 0, 1].into() } else { [10, 0, 0, 1].into() }
}

fn host() -> Host {
    let device = Device { name: "lo".into(), index: LOOPBACK };
    let interface =
        Interface { name: "lo".into(), device, receivers: vec![LOOPBACK], vlan: None, mtu: MTU };
    Host {
        interfaces: vec![interface],
        addresses: [false, true].map(own_address).into(),
        nat_ports: NAT_PORTS.collect(),
        nat_range: Some(NAT_PORTS),
        ..Host::default()
    }
}

fn pool_plan(pool: &Pool) -> PoolPlan {
    let backends = pool.backends().iter().map(|backend| BackendPlan {
        endpoint: backend.endpoint(),
        road: Some(road(backend.endpoint().ip)),
        takes_new: backend.takes_new(),
        keeps_tcp: backend.keeps_tcp(),
        keeps_udp: backend.keeps_udp(),
        holdings: Holdings::Unreported,
        quic_id: None,
    });
    PoolPlan { backends: backends.collect(), schedule: pool.schedule().clone() }
}

fn road(backend: IpAddr) -> Road {
    Road::Via(NextHop {
        device: LOOPBACK,
        vlan: None,
        source_mac: BALANCER_MAC,
        destination_mac: ROUTER_MAC,
        source: own_address(backend.is_ipv6()),
        mtu: MTU,
        on_link: true,
    })
}
