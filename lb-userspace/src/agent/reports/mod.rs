//! Agents tell balancers which connections they hold.
//!
//! The balancer connects, because an agent may know its balancers only by prefix.
//! [`Agents`] is the balancer's side.

mod call;
mod census;
mod client;
mod load;
mod server;
mod slots;
mod sockets;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

pub use client::Agents;
pub(super) use server::Server;
pub use slots::Slots;

use crate::config::{Forward, Listen, Protocol, Service, port_map};

mod proto {
    tonic::include_proto!("lodestone.agent.v1");
}

const SUBSCRIBE: &str = "/lodestone.agent.v1.Agent/Subscribe";

pub const INTERVAL: Duration = Duration::from_secs(2);
/// An agent that has not reported for this long is [`Heard::Silent`].
pub const SILENCE: Duration = Duration::from_secs(3);

/// What a balancer asks of one backend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subscription {
    /// The backend's pools in the order of their names, each with its entry of [`listens_by_pool`].
    pub pools: Vec<(String, Arc<[Listen]>)>,
    /// Asks for four reports a second.
    pub is_draining: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Heard {
    Report(Report),
    /// The host refuses the connection: it has no agent, or the agent's process is not running.
    NoAgent,
    /// It cannot be reached, or does not answer, for this reason.
    Silent(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// A connection opened after this may be missing.
    pub taken: Instant,
    /// The busy part of the host's processors, from 0 to 1.
    pub load: f64,
    /// In the subscription's order.
    pub pools: Vec<(String, Holding)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// Those that a drain must wait for.
    pub connections: u32,
    /// Also of connections that are nearly closed, but not of those in TIME_WAIT.
    pub slots: Slots,
}

impl Report {
    pub fn holding(&self, pool: &str) -> Option<&Holding> {
        let place = self.pools.binary_search_by_key(&pool, |(name, _)| name).ok()?;
        Some(&self.pools[place].1)
    }
}

/// The TCP ports that lead to each pool by a VIP. Pools with none are left out.
pub fn listens_by_pool(services: &BTreeMap<String, Service>) -> BTreeMap<String, Arc<[Listen]>> {
    let mut pools = BTreeMap::<&str, Vec<Listen>>::new();
    for ((address, protocol), ranges) in port_map(services) {
        for range in ranges {
            let service = &services[range.service];
            if protocol == Protocol::Tcp && service.forward != Forward::Nat {
                let (first_port, last_port) = (range.first_port, range.last_port);
                let listen = Listen { address, protocol, first_port, last_port };
                service.pools.keys().for_each(|pool| pools.entry(pool).or_default().push(listen));
            }
        }
    }
    pools.into_iter().map(|(pool, listens)| (pool.to_owned(), listens.into())).collect()
}
