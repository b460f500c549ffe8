//! A pool as the workers see it, and what they learn about its backends.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use hyper::http::uri::Authority;
use rustls::pki_types::ServerName;
use tower::retry::budget::TpsBudget;

use super::{Counter, Gauge, Responses};
use crate::{
    config::{Endpoint, http::Upstream},
    pool::Picker,
    proxy::{guard::Breaker, upstream::Connector},
};

/// How long a request pays towards retries.
const BUDGET_MEMORY: Duration = Duration::from_secs(10);
/// So that a quiet pool can retry too.
const FREE_RETRIES_A_SECOND: u32 = 10;

/// Lives as long as its name stays in the config.
pub struct Pool {
    pub view: ArcSwap<View>,
    /// A first check or answer is awaited, so an empty schedule may be about to fill.
    pub warming: AtomicBool,
    /// Only while `max_requests` is set.
    pub in_flight: Gauge,
    pub breaker: Breaker,
    pub responses: Responses,
    pub errors: Counter,
    pub retries: Counter,
    pub retries_denied: Counter,
}

/// One moment of a pool.
pub struct View {
    pub picker: Picker,
    /// By member number.
    pub targets: Vec<Arc<Target>>,
    pub by_token: HashMap<u64, u16>,
    pub settings: Upstream,
    /// One for each worker, since a budget has a lock.
    pub budgets: Arc<[OnceLock<TpsBudget>]>,
}

/// One way to dial one backend. Connections are kept for as long as it does not change.
pub struct Target {
    pub pool: Weak<Pool>,
    pub backend: Arc<Backend>,
    pub address: SocketAddr,
    /// Its name if it has one, for requests to a URL.
    pub authority: Authority,
    pub tls: Option<(Arc<Connector>, ServerName<'static>)>,
    /// What a sticky cookie calls it.
    pub token: u64,
}

/// Lives as long as the pool lists it.
pub struct Backend {
    pub endpoint: Endpoint,
    pub takes_new: AtomicBool,
    /// It has left the pool, so whatever still runs to it was removed by force.
    pub gone: AtomicBool,
    pub in_flight: Gauge,
    pub responses: Responses,
    pub errors: Counter,
    pub last_error: Mutex<String>,
    pub heads: Streak,
    /// Apart from `heads`, since a good head comes before every body that is cut short.
    pub bodies: Streak,
    suspect: AtomicBool,
    timed_requests: Counter,
    timed_micros: Counter,
}

/// Failures in a row.
#[derive(Default)]
pub struct Streak(AtomicU32);

impl Pool {
    pub fn new(view: View) -> Self {
        Self {
            view: ArcSwap::from_pointee(view),
            warming: AtomicBool::new(true),
            in_flight: Gauge::default(),
            breaker: Breaker::default(),
            responses: Responses::default(),
            errors: Counter::default(),
            retries: Counter::default(),
            retries_denied: Counter::default(),
        }
    }
}

impl View {
    pub fn budget(&self, worker: usize) -> &TpsBudget {
        let part = f32::from(self.settings.retry_budget_percent) / 100.0;
        self.budgets[worker]
            .get_or_init(|| TpsBudget::new(BUDGET_MEMORY, FREE_RETRIES_A_SECOND, part))
    }
}

impl Backend {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            takes_new: AtomicBool::default(),
            gone: AtomicBool::default(),
            in_flight: Gauge::default(),
            responses: Responses::default(),
            errors: Counter::default(),
            last_error: Mutex::default(),
            heads: Streak::default(),
            bodies: Streak::default(),
            suspect: AtomicBool::default(),
            timed_requests: Counter::default(),
            timed_micros: Counter::default(),
        }
    }

    /// Returns whether that is news.
    pub fn suspect(&self) -> bool {
        !self.suspect.swap(true, Relaxed)
    }

    pub fn take_suspicion(&self) -> bool {
        self.suspect.load(Relaxed) && self.suspect.swap(false, Relaxed)
    }

    pub fn time(&self, latency: Duration) {
        self.timed_micros.add(latency.as_micros() as u64);
        self.timed_requests.add(1);
    }

    /// The mean since the last call.
    pub fn take_latency(&self) -> Option<Duration> {
        let requests = self.timed_requests.take();
        (requests > 0).then(|| Duration::from_micros(self.timed_micros.take() / requests))
    }
}

impl Streak {
    pub fn succeed(&self) {
        // Reading first leaves the cache line shared between the workers.
        if self.0.load(Relaxed) > 0 {
            self.0.store(0, Relaxed);
        }
    }

    /// Returns whether this failure makes `most`, and then starts again.
    pub fn fail(&self, most: u32) -> bool {
        let is_enough = self.0.fetch_add(1, Relaxed) + 1 >= most;
        if is_enough {
            self.0.store(0, Relaxed);
        }
        is_enough
    }
}
