//! Corrects least-connections by the agents' counts. The flow table still has connections whose
//! clients vanished, and lacks idle ones that came by another balancer.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::{
    config::{Endpoint, Scheduler},
    daemon::Pools,
    dataplane::{Census, Sweep},
    pool::Coverage,
};

/// Reports lag behind the table by less than this, so only a difference that outlasts it is drift.
const WINDOW: Duration = Duration::from_secs(6);

#[derive(Default)]
pub struct Drift(HashMap<String, HashMap<Endpoint, Differences>>);

/// An agent's count less the table's, at each sweep back to the first before the window.
#[derive(Default)]
struct Differences(VecDeque<(Instant, i64)>);

impl Drift {
    pub fn measure(&mut self, census: &Census, pools: &Pools, now: Instant) {
        let mut earlier = std::mem::take(&mut self.0);
        let counted =
            |pool: &crate::pool::Pool| pool.settings().scheduler == Scheduler::LeastConnections;
        for (name, pool) in pools.iter().filter(|(_, pool)| counted(pool)) {
            let mut earlier = earlier.remove(name).unwrap_or_default();
            let backends = pool.backends().iter().filter_map(|backend| {
                let (agent, endpoint) = (backend.agent(), backend.endpoint());
                let report = agent.current().filter(|_| agent.coverage == Coverage::Exact)?;
                let mut differences = earlier.remove(&endpoint).unwrap_or_default();
                let recorded = census.connections(name, endpoint);
                differences.push(now, report.connections as i64 - recorded as i64);
                Some((endpoint, differences))
            });
            self.0.insert(name.to_owned(), backends.collect());
        }
    }

    pub fn correct(&self, sweep: &mut Sweep) {
        for (pool, backends) in &self.0 {
            for (&endpoint, differences) in backends {
                sweep.correct_connections(pool, endpoint, differences.lasting());
            }
        }
    }
}

impl Differences {
    fn push(&mut self, now: Instant, difference: i64) {
        self.0.push_back((now, difference));
        while self.0.get(1).is_some_and(|&(at, _)| at + WINDOW <= now) {
            self.0.pop_front();
        }
    }

    /// The part that has been there throughout the window.
    fn lasting(&self) -> i64 {
        let (Some(first), Some(last)) = (self.0.front(), self.0.back()) else { return 0 };
        if first.0 + WINDOW > last.0 {
            return 0;
        }
        let widen = |(low, high): (i64, i64), it: &(_, i64)| (low.min(it.1), high.max(it.1));
        let (low, high) = self.0.iter().fold((first.1, first.1), widen);
        0.clamp(low, high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_difference_that_outlasts_the_reports_lag_is_corrected() {
        let lasting = |each_second: &[i64]| {
            let (start, mut differences) = (Instant::now(), Differences::default());
            for (second, &difference) in (0..).zip(each_second) {
                differences.push(start + Duration::from_secs(second), difference);
            }
            differences.lasting()
        };
        assert_eq!(lasting(&[-50, -50, -50]), 0);
        assert_eq!(lasting(&[0, 0, 0, 0, 0, -50, -50]), 0);
        assert_eq!(lasting(&[0, -50, -50, -90, -50, -50, -50, -70]), -50);
        assert_eq!(lasting(&[200, 200, 200, 200, 200, 200, 150]), 150);
        assert_eq!(lasting(&[200, 200, 200, 200, 200, 200, -3]), 0);
    }
}
