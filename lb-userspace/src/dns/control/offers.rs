//! Turns the daemon's pools into what answers are drawn from.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::{
    config::{Config, Endpoint, Scheduler, dns::Policy},
    daemon::Pools,
    dns::answer::{Choices, Health, Offer, SharedOffer, family},
    pool::{Entry, Pool, Schedule, Serving, State, Tables},
};

/// For so long, a new pool with nothing to give is taken to be waiting for its first checks.
const WARM_UP: Duration = Duration::from_secs(5);
/// A backend's latency is the lowest of so many rounds, so that one slow check moves nobody.
const ROUNDS_KEPT: usize = 5;
/// Backends within a quarter of the lowest latency, plus this, are as fast as the fastest.
const LATENCY_NOISE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Offers {
    feeds: BTreeMap<String, Feed>,
    tables: Tables,
}

/// One pool, for each policy that some name uses it with.
#[derive(Default)]
struct Feed {
    outlets: BTreeMap<Policy, Outlet>,
    answers: BTreeMap<IpAddr, Arc<AtomicU64>>,
    latencies: BTreeMap<Endpoint, VecDeque<Duration>>,
}

struct Outlet {
    offer: SharedOffer,
    /// What the offer's choices were made from.
    schedules: [Option<Schedule>; 2],
    opened: Instant,
}

impl Offers {
    /// An offer that leaves keeps its last state, for the queries in hand.
    pub fn configure(&mut self, config: &Config, pools: &Pools, now: Instant) {
        let mut before = std::mem::take(&mut self.feeds);
        let mut outlets: BTreeMap<_, _> = before
            .iter_mut()
            .map(|(it, feed)| (it.clone(), std::mem::take(&mut feed.outlets)))
            .collect();
        for name in config.dns.values().flat_map(|server| server.names.values()) {
            for pool in name.pools() {
                let feed = self.feeds.entry(pool.into());
                let feed = feed.or_insert_with(|| before.remove(pool).unwrap_or_default());
                feed.outlets.entry(name.policy).or_insert_with(|| {
                    let known = outlets.get_mut(pool).and_then(|it| it.remove(&name.policy));
                    known.unwrap_or_else(|| Outlet::new(now))
                });
            }
        }
        pools.iter().for_each(|(name, _)| self.follow(name, pools, now));
    }

    /// Only for what the last config uses.
    pub fn get(&self, pool: &str, policy: Policy) -> SharedOffer {
        self.feeds[pool].outlets[&policy].offer.clone()
    }

    /// How many answers an address has led.
    pub fn answers(&self, pool: &str, address: IpAddr) -> u64 {
        let counter = self.feeds.get(pool).and_then(|feed| feed.answers.get(&address));
        counter.map_or(0, |it| it.load(Relaxed))
    }

    pub fn is_warming(&self) -> bool {
        self.feeds.values().any(Feed::is_warming)
    }

    pub fn follow(&mut self, name: &str, pools: &Pools, now: Instant) {
        if let Some((feed, pool)) = self.feeds.get_mut(name).zip(pools.get(name)) {
            feed.publish(pool, &mut self.tables, now);
        }
    }

    /// Follows what pools do not report as a change: latency, and the end of warming.
    pub fn refresh(&mut self, pools: &Pools, now: Instant) {
        for (name, feed) in &mut self.feeds {
            let Some(pool) = pools.get(name) else { continue };
            let is_timed = feed.outlets.contains_key(&Policy::Latency);
            if is_timed {
                feed.time(pool);
            }
            if is_timed || feed.is_warming() {
                feed.publish(pool, &mut self.tables, now);
            }
        }
    }
}

impl Feed {
    fn is_warming(&self) -> bool {
        self.outlets.values().any(|outlet| outlet.offer.load().is_warming)
    }

    fn time(&mut self, pool: &Pool) {
        let mut before = std::mem::take(&mut self.latencies);
        for backend in pool.backends().iter().filter(|it| it.state() == State::Up) {
            let mut latest = before.remove(&backend.endpoint()).unwrap_or_default();
            latest.truncate(ROUNDS_KEPT - 1);
            backend.latency().inspect(|latency| latest.push_front(*latency));
            self.latencies.insert(backend.endpoint(), latest);
        }
    }

    fn publish(&mut self, pool: &Pool, tables: &mut Tables, now: Instant) {
        let whole = pool.schedule();
        let listed = pool.backends().iter().map(|backend| backend.endpoint().ip);
        self.answers =
            listed.map(|ip| (ip, self.answers.get(&ip).cloned().unwrap_or_default())).collect();
        let health = match pool.serving() {
            Serving::Primaries | Serving::Backups => Health::Up,
            Serving::FailOpen => Health::FailOpen,
            Serving::Nobody => Health::Nobody,
        };
        let is_unknown = pool.backends().iter().any(|it| it.state() == State::Unknown);
        let latency = |endpoint| self.latencies.get(&endpoint)?.iter().min().copied();
        let is_untimed = self.latencies.values().all(VecDeque::is_empty);

        for (&policy, outlet) in &mut self.outlets {
            let mut choices = outlet.offer.load().choices.clone();
            for (wanted, known) in outlet.schedules.iter_mut().enumerate() {
                let mut schedule = narrow(whole, wanted, policy);
                if policy == Policy::Latency {
                    schedule = fastest(&schedule, latency);
                }
                if known.as_ref() != Some(&schedule) {
                    let counter = |ip| self.answers[&ip].clone();
                    choices[wanted] = Choices::new(&schedule, tables, counter).into();
                    *known = Some(schedule);
                }
            }
            // An address of either family may still come, and a denial would be cached.
            let lacks_family = outlet.schedules.iter().flatten().any(|schedule| {
                (schedule.is_empty() || schedule.on_backups()) && !schedule.entries().is_empty()
            });
            let awaits = whole.entries().is_empty()
                || is_unknown && (lacks_family || health != Health::Up)
                || policy == Policy::Latency && health == Health::Up && is_untimed;
            let is_warming = awaits && now < outlet.opened + WARM_UP;
            outlet.offer.store(Offer { health, is_warming, choices }.into());
        }
    }
}

impl Outlet {
    fn new(opened: Instant) -> Self {
        Self { offer: SharedOffer::default(), schedules: [None, None], opened }
    }
}

/// The members of one family. A query brings no key but its client's address, so under the other
/// policies they take turns.
fn narrow(whole: &Schedule, wanted: usize, policy: Policy) -> Schedule {
    let members = whole.entries().iter().filter(|entry| family(entry.endpoint.ip) == wanted);
    let mut members: Vec<_> = members.copied().collect();
    // Backups of a family that has no primary wait for the other family's to fail.
    if !whole.on_backups() && members.iter().all(|entry| entry.backup) {
        members.iter_mut().for_each(|entry| entry.share = 0);
    }
    let scheduler =
        if policy == Policy::Client { whole.scheduler() } else { Scheduler::RoundRobin };
    Schedule::new(scheduler, whole.table_size(), members).expect("part of a valid schedule")
}

/// Leaves it as it is until some usable member has been timed.
fn fastest(schedule: &Schedule, latency: impl Fn(Endpoint) -> Option<Duration>) -> Schedule {
    let usable = || schedule.usable().map(|member| schedule.entries()[usize::from(member)]);
    let Some(lowest) = usable().filter_map(|entry| latency(entry.endpoint)).min() else {
        return schedule.clone();
    };
    let bound = lowest + lowest / 4 + LATENCY_NOISE;
    let is_fast = |entry: &Entry| latency(entry.endpoint).is_some_and(|it| it <= bound);
    Schedule::new(schedule.scheduler(), schedule.table_size(), usable().filter(is_fast).collect())
        .expect("part of a valid schedule")
}
