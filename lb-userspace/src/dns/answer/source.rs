//! Chooses a name's addresses for one client: first the pool, then within it.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use ipnet::IpNet;
use lb_common::hash::slot;

use super::{Health, Regions, SharedOffer, Warming, family};
use crate::{
    config::dns::{Name, Policy},
    pool::hash_address,
};

/// What resolvers tell of a client (RFC 7871, 11.1), and so what counts as one client.
const NETWORK_BITS: [u8; 2] = [24, 56];

pub struct Source {
    pub(super) ttl: u32,
    policy: Policy,
    answers: usize,
    /// The name's own pool, then its regions'.
    pools: Vec<Supply>,
    /// Each region's position in `pools`.
    regions: BTreeMap<String, usize>,
    queries: Arc<AtomicU64>,
}

pub(super) struct Client<'a> {
    pub address: IpAddr,
    pub regions: &'a Regions,
    pub can_wait: bool,
}

struct Supply {
    offer: SharedOffer,
    /// For each name and family, or queries that alternate would each keep one address.
    turns: [AtomicU64; 2],
}

impl Source {
    pub fn new(
        name: &Name,
        queries: Arc<AtomicU64>,
        mut offer: impl FnMut(&str) -> SharedOffer,
    ) -> Self {
        let supply = |pool| Supply { offer: offer(pool), turns: Default::default() };
        Self {
            ttl: name.ttl.as_secs() as u32,
            policy: name.policy,
            answers: name.answers,
            pools: name.pools().map(supply).collect(),
            regions: name.regions.keys().cloned().zip(1..).collect(),
            queries,
        }
    }

    /// Addresses of the `wanted` family, and how many bits of the client's address chose them.
    /// `None` if it has members that would do, and no pool has any to give.
    pub(super) fn choose(
        &self,
        wanted: usize,
        client: &Client,
    ) -> Result<Option<(Vec<IpAddr>, u8)>, Warming> {
        let (home, mut scope) = match self.regions.is_empty() {
            true => (None, 0),
            false => client.regions.locate(client.address, |it| self.regions.get(it).copied()),
        };
        let home = &self.pools[home.unwrap_or(0)];
        let mut best = (home, home.offer.load());
        for supply in [home].into_iter().chain(&self.pools) {
            let offer = supply.offer.load();
            if offer.is_warming && client.can_wait {
                return Err(Warming);
            }
            if offer.health < best.1.health {
                best = (supply, offer);
            }
            if best.1.health == Health::Up {
                break;
            }
        }
        self.queries.fetch_add(1, Relaxed);
        let (supply, offer) = best;
        let (choices, others) = (&offer.choices[wanted], &offer.choices[1 - wanted]);
        if offer.health == Health::Nobody && (choices.has_members || !others.has_members) {
            return Ok(None);
        }
        let addresses = choices.take(self.answers, |count| match self.policy {
            Policy::Client => {
                let bits = NETWORK_BITS[family(client.address)];
                scope = scope.max(bits);
                slot(hash_address(IpNet::new_assert(client.address, bits).network()), count)
            }
            _ => (supply.turns[wanted].fetch_add(1, Relaxed) % u64::from(count)) as u32,
        });
        Ok(Some((addresses, scope)))
    }
}
