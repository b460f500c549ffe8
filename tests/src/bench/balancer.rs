//! Lodestone, set up by the daemon's own steps: config, pools, plan, data plane.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use lb_common::reason::Reason;
use lb_tests::{
    Family::{V4, V6},
    LOOPBACK, Planner,
};
use lodestone::{
    config::{Affinity, Endpoint},
    dataplane::{self, Dataplane},
    plan::{Holdings, NextHop, Road},
    pool::Member,
};
use tempfile::TempDir;

use crate::{
    driver::find_program,
    memory,
    rows::{GUE, Setup},
    traffic::{BACKENDS, BALANCER, BALANCER_MAC, PORT, ROUTER_MAC, Target, Traffic},
};

/// A loaded program that is attached to nothing.
pub struct Balancer {
    setup: Setup,
    planner: Planner,
    dataplane: Dataplane,
    holdings: BTreeMap<IpAddr, Holdings>,
    /// The counters when they were last checked.
    counted: BTreeMap<Reason, u64>,
    _pins: TempDir,
}

impl Balancer {
    /// It has every service that a peer has. Unless the target needs a pool for each of the many
    /// VIPs they share one, since no packet would read the others.
    pub fn new(setup: Setup, target: Target) -> Result<Self> {
        let mut text = service(setup, "v4", Target::Vip(V4), 0, &["tcp", "udp"], "v4");
        text += &pool(setup, "v4", Target::Vip(V4), 0);
        text += &service(setup, "v6", Target::Vip(V6), 0, &["tcp"], "v6");
        text += &pool(setup, "v6", Target::Vip(V6), 0);
        let many = if target.vips() > 1 { target } else { Target::ManyVips };
        for vip in 0..many.vips() {
            let name = format!("many-{vip}");
            let own_pool = target.has_a_pool_for_each_vip();
            let pool_name = if own_pool { &name } else { "v4" };
            text += &service(setup, &name, many, vip, &["tcp"], pool_name);
            if own_pool {
                text += &pool(setup, &name, many, vip);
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
        self.planner.config.services.values().all(|service| service.flow_table)
    }

    /// The flow table's size over the flows that it is made for.
    pub fn bytes_a_flow(&self) -> Result<f64> {
        let bytes = memory::named_map_bytes(&find_program(self.program_id()?)?, "FLOWS")?;
        Ok(bytes as f64 / f64::from(self.planner.config.node.max_flows))
    }

    /// Gives every slot of the IPv4 pool a new owner. The old backends keep their flows.
    pub fn replace_backends(&mut self) -> Result<()> {
        let endpoint = |number| Endpoint { ip: [10, 3, 0, number].into(), port: None };
        let pool = self.planner.pools.get_mut("v4").context("the IPv4 pool")?;
        let template = pool.backends()[0].member().clone();
        let members = (1..=BACKENDS).map(|n| Member { endpoint: endpoint(n), ..template.clone() });
        pool.set_members(members, Instant::now())?;
        self.apply()
    }

    /// Takes in what agents would report: each backend's hand-off slots.
    pub fn report(&mut self, slots: BTreeMap<IpAddr, BTreeSet<u16>>) -> Result<()> {
        let reported = |slots: BTreeSet<u16>| Holdings::Reported(slots.into_iter().collect());
        self.holdings = slots.into_iter().map(|(ip, slots)| (ip, reported(slots))).collect();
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
        let by_source = self.planner.config.services["v4"].affinity != Affinity::Flow;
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

    /// Checks that since the last check the program has counted nothing but `due`.
    pub fn check_counters(&mut self, due: Reason) -> Result<()> {
        for (reason, packets) in self.dataplane.counters().reasons {
            let new = packets - self.counted.insert(reason, packets).unwrap_or(0);
            ensure!(new == 0 || reason == due, "{} counted {new} as {reason:?}", self.name());
        }
        Ok(())
    }

    fn load(setup: Setup, sections: &str) -> Result<Self> {
        let mut planner = Planner::new([false, true].map(own_address));
        planner.configure(sections)?;
        // The default prefix holds a dot, which a BPF file system refuses.
        let pins = TempDir::with_prefix_in("bench", "/sys/fs/bpf")?;
        let dataplane = Dataplane::open(dataplane::Settings {
            pin_dir: pins.path().into(),
            node: planner.config.node.clone(),
            log_packets: false,
        })?;
        let (holdings, counted) = Default::default();
        let mut balancer = Self { setup, planner, dataplane, holdings, counted, _pins: pins };
        balancer.apply()?;
        Ok(balancer)
    }

    fn apply(&mut self) -> Result<()> {
        let holdings = |ip| self.holdings.get(&ip).cloned().unwrap_or_default();
        self.dataplane.apply(self.planner.plan(|ip| Some(road(ip)), holdings))
    }
}

const MTU: u32 = 1500;
const SWEEPS: usize = 2;

fn service(
    setup: Setup,
    name: &str,
    target: Target,
    vip: u16,
    protocols: &[&str],
    pool: &str,
) -> String {
    let address = SocketAddr::new(target.vip(vip), PORT);
    let listen: Vec<_> = protocols.iter().map(|protocol| format!("{address}/{protocol}")).collect();
    format!("[service.{name}]\nlisten = {listen:?}\npool = {pool:?}\n{}\n", setup.service)
}

fn pool(setup: Setup, name: &str, target: Target, vip: u16) -> String {
    let backends: Vec<_> = target.backends(vip).map(|ip| ip.to_string()).collect();
    format!("[pool.{name}]\nbackends = {backends:?}\n{}\n", setup.pool)
}

fn own_address(ipv6: bool) -> IpAddr {
    if ipv6 { [0xfd00, 0, 0, 0, 0, 0, 0, 1].into() } else { BALANCER.into() }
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
