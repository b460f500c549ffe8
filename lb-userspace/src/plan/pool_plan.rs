//! From a pool's conclusions and the roads to its part of the plan.

use std::{net::IpAddr, sync::Arc};

use super::{BackendPlan, Holdings, Plan, PoolPlan, Road};
use crate::pool::{AgentState, Backend, Pool};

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
            holdings: holdings(backend, pool, road(backend.endpoint().ip)),
        });
        let planned = PoolPlan { backends: backends.collect(), schedule: pool.schedule().clone() };
        if self.pools.get(name).is_none_or(|old| **old != planned) {
            self.pools.insert(name.to_owned(), Arc::new(planned));
        }
    }

    /// Becomes equal to `other`. While both have the same pools, it allocates nothing.
    pub fn copy_from(&mut self, other: &Self) {
        if !self.pools.keys().eq(other.pools.keys()) {
            return self.clone_from(other);
        }
        let pairs = self.pools.values_mut().zip(other.pools.values());
        pairs.filter(|(own, new)| !Arc::ptr_eq(own, new)).for_each(|(own, new)| *own = new.clone());
        (self.host, self.services) = (other.host.clone(), other.services.clone());
    }
}

/// A search ends at a backend that does not answer, so one in doubt is tried last, and only for
/// what it last reported. An agent's programs outlive its process, and go on handing back.
fn holdings(backend: &Backend, pool: &Pool, road: Option<Road>) -> Holdings {
    let agent = backend.agent();
    let is_checked = !pool.settings().probes.is_empty();
    let is_in_doubt = road.is_none()
        || !backend.keeps_tcp()
        || !is_checked && agent.state == AgentState::Silent && agent.report.is_some();
    let slots = agent.report.as_ref().and_then(|report| report.slots.clone());
    match (agent.state, slots) {
        (AgentState::Unasked, _) => Holdings::Unreported,
        (_, Some(slots)) if is_in_doubt && !backend.is_written_off() => Holdings::Silent(slots),
        _ if is_in_doubt => Holdings::Nothing,
        (AgentState::Reporting, Some(slots)) => Holdings::Reported(slots),
        _ if agent.report.is_some() => Holdings::Anywhere,
        (AgentState::Refused, _) => Holdings::Unreported,
        _ => Holdings::Unheard,
    }
}
