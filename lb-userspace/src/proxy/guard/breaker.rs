//! A circuit breaker: gives a failing pool a rest, then tries it with one request.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::config::http::Breaker as Settings;

/// Failures are counted over this long, then afresh.
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Breaker(Mutex<State>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    Ordinary,
    /// Its success closes the breaker.
    Trial,
}

#[derive(Default)]
struct State {
    open_until: Option<Instant>,
    window_began: Option<Instant>,
    requests: u64,
    failures: u64,
}

impl Breaker {
    pub fn admit(&self, settings: &Settings, now: Instant) -> Option<Permit> {
        match &mut self.0.lock().expect("no holder panics").open_until {
            None => Some(Permit::Ordinary),
            Some(until) if now < *until => None,
            // So a trial that never reports is followed by another.
            Some(until) => {
                *until = now + settings.open_for;
                Some(Permit::Trial)
            }
        }
    }

    pub fn record(&self, settings: &Settings, permit: Permit, failed: bool, now: Instant) {
        let mut state = self.0.lock().expect("no holder panics");
        if state.open_until.is_some() {
            if permit == Permit::Trial && !failed {
                *state = State::default();
            }
            return;
        }
        if state.window_began.is_none_or(|began| now - began >= WINDOW) {
            *state = State { window_began: Some(now), ..State::default() };
        }
        state.requests += 1;
        state.failures += u64::from(failed);
        if state.requests >= settings.min_requests.into()
            && state.failures * 100 >= state.requests * u64::from(settings.failure_percent)
        {
            state.open_until = Some(now + settings.open_for);
        }
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().expect("no holder panics").open_until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_rests_tries_once_and_closes() {
        let (breaker, settings, start) = (Breaker::default(), Settings::default(), Instant::now());
        for number in 0..20 {
            assert_eq!(breaker.admit(&settings, start), Some(Permit::Ordinary));
            breaker.record(&settings, Permit::Ordinary, number % 2 == 0, start);
        }
        breaker.record(&settings, Permit::Ordinary, false, start);
        assert_eq!(breaker.admit(&settings, start), None);

        for (rests, failed) in [(1, true), (2, false)] {
            let now = start + settings.open_for * rests;
            assert_eq!(breaker.admit(&settings, now), Some(Permit::Trial));
            assert_eq!(breaker.admit(&settings, now), None);
            breaker.record(&settings, Permit::Trial, failed, now);
            assert_eq!(breaker.is_open(), failed);
        }
    }

    #[test]
    fn old_failures_are_forgotten() {
        let (breaker, settings, start) = (Breaker::default(), Settings::default(), Instant::now());
        for second in 0..100 {
            breaker.record(&settings, Permit::Ordinary, true, start + Duration::from_secs(second));
        }
        assert!(!breaker.is_open());
    }
}
