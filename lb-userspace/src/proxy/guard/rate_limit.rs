//! Rate limits by the generic cell rate algorithm, which needs one time for each key.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::config::http::{Key, RateLimit};

const SHARDS: usize = 64;
/// Keys beyond this many share one allowance, so a flood of them costs no memory and gains nothing.
const KEYS_IN_SHARD: usize = 4096;
const SWEEP_PAUSE: Duration = Duration::from_secs(1);

pub struct Limiter {
    pub by: Key,
    interval: Duration,
    tolerance: Duration,
    /// Keyed at random, so that nobody can aim at another's allowance.
    hasher: RandomState,
    shards: Box<[Mutex<Shard>]>,
}

#[derive(Default)]
struct Shard {
    /// When each key will have its whole burst again.
    rested: HashMap<u64, Instant>,
    overflow: Option<Instant>,
    swept: Option<Instant>,
}

impl Limiter {
    pub fn new(rule: &RateLimit) -> Self {
        let interval = rule.per / rule.requests;
        Self {
            by: rule.by.clone(),
            interval,
            tolerance: interval * (rule.burst - 1),
            hasher: RandomState::new(),
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
        }
    }

    /// Counts a request, or says how long its sender must wait.
    pub fn admit(&self, key: impl std::hash::Hash, now: Instant) -> Result<(), Duration> {
        let key = self.hasher.hash_one(key);
        let mut shard = self.shards[key as usize % SHARDS].lock().expect("no holder panics");
        let rested = shard.entry(key, now);
        let debt = rested.saturating_duration_since(now);
        if debt > self.tolerance {
            return Err(debt - self.tolerance);
        }
        *rested = now + debt + self.interval;
        Ok(())
    }
}

impl Shard {
    fn entry(&mut self, key: u64, now: Instant) -> &mut Instant {
        if self.swept.is_none_or(|swept| now - swept >= SWEEP_PAUSE) {
            self.rested.retain(|_, rested| *rested > now);
            self.swept = Some(now);
        }
        if self.rested.len() >= KEYS_IN_SHARD && !self.rested.contains_key(&key) {
            return self.overflow.get_or_insert(now);
        }
        self.rested.entry(key).or_insert(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limiter(requests: u32, burst: u32) -> Limiter {
        let per = Duration::from_secs(1);
        Limiter::new(&RateLimit { requests, per, burst, by: Key::Client, route: None })
    }

    #[test]
    fn a_key_gets_its_burst_and_then_its_rate() {
        let (limiter, start) = (limiter(10, 3), Instant::now());
        assert_eq!((0..9).filter(|_| limiter.admit("a", start).is_ok()).count(), 3);
        assert_eq!(limiter.admit("a", start), Err(Duration::from_millis(100)));
        assert!(limiter.admit("b", start).is_ok());
        let times = (1..=5000).map(|millis| start + Duration::from_millis(millis));
        assert_eq!(times.filter(|&now| limiter.admit("a", now).is_ok()).count(), 50);
    }

    #[test]
    fn a_flood_of_keys_is_bounded_and_frees_nobody() {
        let (limiter, start) = (limiter(1, 1), Instant::now());
        assert!(limiter.admit("a", start).is_ok());
        let admitted = (0..300_000).filter(|key| limiter.admit(key, start).is_ok()).count();
        assert!(admitted <= SHARDS * (KEYS_IN_SHARD + 1));
        assert!(limiter.admit("a", start).is_err());
        assert!(limiter.admit("b", start + SWEEP_PAUSE).is_ok());
    }
}
