//! Counts the connections to each port of each VIP, at a bounded cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use lb_common::{hash::Flow, wire::protocol};
use nix::time::{ClockId, clock_gettime};

use super::{Holding, Slots, load::Load, sockets};
use crate::agent::{refusals::destination, translated::TranslatedFlows};

/// A census serves all subscribers for this many times as long as it took,
const REUSE_FACTOR: u32 = 40;
/// but no longer than this: the report must name a holder before the balancer gives up on one.
const MAX_REUSE: Duration = Duration::from_millis(3500);

/// Where a balancer's connections can be.
pub struct Scope {
    pub vips: BTreeSet<IpAddr>,
    pub ports: RangeInclusive<u16>,
}

pub struct Census {
    pub taken: Instant,
    pub load: f32,
    ports: BTreeMap<(IpAddr, u16), Port>,
}

pub struct Counter {
    translated: TranslatedFlows,
    load: Load,
    latest: Option<(Arc<Census>, Instant)>,
}

#[derive(Default)]
struct Port {
    connections: u32,
    slots: Vec<u16>,
}

impl Census {
    pub fn holding(&self, ports: &[RangeInclusive<(IpAddr, u16)>]) -> Holding {
        let ports = || ports.iter().flat_map(|range| self.ports.range(range.clone()));
        Holding {
            connections: ports().fold(0, |sum, (_, port)| port.connections.saturating_add(sum)),
            slots: ports().flat_map(|(_, port)| &port.slots).copied().collect(),
        }
    }
}

impl Counter {
    pub fn new(translated: TranslatedFlows) -> Self {
        Self { translated, load: Load::default(), latest: None }
    }

    /// The last census, if it still serves.
    pub fn fresh(&self) -> Option<Arc<Census>> {
        let (census, stale) = self.latest.as_ref()?;
        (Instant::now() < *stale).then(|| census.clone())
    }

    /// Blocks while it counts.
    pub fn census(&mut self, scope: &Scope) -> io::Result<Arc<Census>> {
        if let Some(census) = self.fresh() {
            return Ok(census);
        }
        let taken = Instant::now();
        let spent_before = processor_time()?;
        let mut ports = BTreeMap::<_, Port>::new();
        let mut add = |flow: &Flow, local: SocketAddr, is_open: bool| {
            let port = ports.entry((local.ip(), local.port())).or_default();
            port.connections += u32::from(is_open);
            port.slots.push(Slots::of(flow));
        };
        sockets::for_each(&scope.ports, |sockets::Connection { client, local, is_open }| {
            // The host's own connections to a VIP come from that VIP, and by no balancer.
            if scope.vips.contains(&local.ip()) && client.ip() != local.ip() {
                add(&Flow::new(client, local, protocol::TCP), local, is_open);
            }
        })?;
        self.translated.sweep(|flow, is_open| add(flow, destination(flow), is_open))?;
        let census = Arc::new(Census { taken, load: self.load.measure()?, ports });
        let reuse = ((processor_time()? - spent_before) * REUSE_FACTOR).min(MAX_REUSE);
        self.latest = Some((census.clone(), taken + reuse));
        Ok(census)
    }

    /// For when no balancer asks for a census, which does this too.
    pub fn expire(&mut self) -> io::Result<()> {
        self.translated.sweep(|_, _| {})
    }
}

fn processor_time() -> io::Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?.into())
}
