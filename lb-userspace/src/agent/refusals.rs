//! Tells the operator whom the agent turned away, and what would admit them.

use std::{
    collections::HashSet,
    hash::Hash,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use lb_common::{
    agent::{MAX_REFUSALS, Reason, Refusal},
    hash::{Address, Flow},
    wire::protocol,
};
use tracing::warn;

use super::{Settings, program};

pub struct Refusals {
    map: HashMap<MapData, [u64; 3], [u64; 5]>,
    throttle: Throttle<Refusal>,
}

/// Lets each subject through once a minute, and only a few subjects.
pub struct Throttle<T> {
    since: Instant,
    subjects: HashSet<T>,
}

impl Refusals {
    pub fn open(settings: &Settings) -> Result<Self> {
        let map = Map::LruHashMap(program::open_pinned(settings, "REFUSALS")?).try_into()?;
        Ok(Self { map, throttle: Throttle::new(Instant::now()) })
    }

    /// Describes the notes that have not been logged yet, and leaves them.
    pub fn peek(&self) -> impl Iterator<Item = String> {
        let notes = self.map.iter().take(MAX_REFUSALS as usize).flatten();
        notes.map(|(key, value)| describe(&bytemuck::cast(key), &bytemuck::cast(value)))
    }

    pub fn log(&mut self) {
        let notes: Vec<_> = self.map.iter().take(MAX_REFUSALS as usize).flatten().collect();
        for (key, value) in notes {
            // The kernel may have evicted it already.
            let _ = self.map.remove(&key);
            let refusal: Refusal = bytemuck::cast(key);
            if self.throttle.allows(refusal, Instant::now()) {
                warn!("{}", describe(&refusal, &bytemuck::cast(value)));
            }
        }
    }
}

impl<T: Eq + Hash> Throttle<T> {
    const PERIOD: Duration = Duration::from_secs(60);
    const MAX_SUBJECTS: usize = 10;

    pub fn new(now: Instant) -> Self {
        Self { since: now, subjects: HashSet::new() }
    }

    pub fn allows(&mut self, subject: T, now: Instant) -> bool {
        if now >= self.since + Self::PERIOD {
            *self = Self::new(now);
        }
        self.subjects.len() < Self::MAX_SUBJECTS && self.subjects.insert(subject)
    }
}

/// The address and port that a flow from a client is for.
pub fn destination(flow: &Flow) -> SocketAddr {
    SocketAddr::new(ip(flow.destination, flow.ipv6 != 0), u16::from_be(flow.destination_port()))
}

fn describe(refusal: &Refusal, flow: &Flow) -> String {
    let source = ip(refusal.source, refusal.ipv6 != 0);
    let target = match flow.protocol as u8 {
        protocol::TCP => format!("{}/tcp", destination(flow)),
        protocol::UDP => format!("{}/udp", destination(flow)),
        other => format!("{} (IP protocol {other})", destination(flow).ip()),
    };
    if refusal.reason == Reason::Stranger as u32 {
        format!(
            "refused a tunnel from {source} to {target}; if that is a balancer, \
             add it to fleet.balancers or --balancers"
        )
    } else {
        format!(
            "{source} sent a packet for {target}, which no listen or check here names; \
             if it belongs here, give this agent the balancer's config"
        )
    }
}

fn ip(address: Address, ipv6: bool) -> IpAddr {
    if ipv6 {
        bytemuck::cast::<_, [u8; 16]>(address).into()
    } else {
        (address[0] as u32).to_le_bytes().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_logs_ten_lines_a_minute() {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        assert!(throttle.allows(0, start));
        assert!(!throttle.allows(0, start + Duration::from_secs(59)));
        assert_eq!((1..1000).filter(|&subject| throttle.allows(subject, start)).count(), 9);
        assert!(throttle.allows(0, start + Duration::from_secs(60)));
    }
}
