//! From a pool's conclusions and the roads to its part of the plan.

use std::{net::IpAddr, sync::Arc};

use super::{BackendPlan, Holdings, Plan, PoolPlan, Road};
use crate::pool::Pool;

impl Plan {
    /// Plans one pool again, or drops it. A plan that comes out the same keeps its pointer.
    pub fn set_pool(
        &mut self,
        name: &str,
        pool: Option<&Pool>,
        road: impl Fn(IpAddr) -> Option<Road>,
    ) {
        let Some(pool) = pool else {
            self.pools.remove(name);
            return;
        };
        let backends = pool.backends().iter().map(|backend| BackendPlan {
            endpoint: backend.endpoint(),
            road: road(backend.endpoint().ip),
            takes_new: backend.takes_new(),
            keeps_tcp: backend.keeps_tcp(),
            keeps_udp: backend.keeps_udp(),
            quic_id: backend.member().quic_id.clone(),
            holdings: Holdings::Unreported,
        });
        let planned = PoolPlan { backends: backends.collect(), schedule: pool.schedule().clone() };
        if self.pools.get(name).is_none_or(|old| **old != planned) {
            self.pools.insert(name.to_owned(), Arc::new(planned));
        }
    }
}
