//! What a client's connection is doing, and how long it may go on so.
//!
//! One timer serves the whole connection: requests only note the time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::sleep;

use crate::{
    config::http::ClientLimits,
    proxy::{clock, io::Observer, live::Rejection},
};

const NEVER: u64 = u64::MAX;
/// The fixed string that opens HTTP/2, and the head of the SETTINGS frame after it.
const PREFACE_BYTES: u64 = 24 + 9;

/// Only one thread uses it, but hyper wants a stream that it can upgrade to be `Send`.
pub struct Activity {
    opened: Duration,
    /// In HTTP/2 bytes may be mere pings, so only requests and their bodies count as progress.
    counts_bytes: AtomicBool,
    /// What is still to come of the HTTP/2 preface, which is timed as a head.
    preface_left: AtomicU64,
    requests: AtomicU64,
    /// In HTTP/1.1, the last request's body was not read to its end.
    owes_body: AtomicBool,
    /// Bodies that wait for the client to send or to read.
    waits: AtomicU64,
    /// In milliseconds since `opened`, as is `head_began`.
    progressed: AtomicU64,
    head_began: AtomicU64,
}

/// A request, from its head to the end of its response.
pub struct InFlight(Wait);

/// Whether one body waits for the client.
pub struct Wait {
    activity: Arc<Activity>,
    is_on: bool,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            opened: clock::coarse(),
            counts_bytes: AtomicBool::new(true),
            preface_left: AtomicU64::new(0),
            requests: AtomicU64::new(0),
            owes_body: AtomicBool::new(false),
            waits: AtomicU64::new(0),
            progressed: AtomicU64::new(0),
            head_began: AtomicU64::new(0),
        })
    }

    pub fn begin_http2(&self) {
        self.preface_left.store(PREFACE_BYTES, Relaxed);
        self.counts_bytes.store(false, Relaxed);
    }

    pub fn begin_request(self: &Arc<Self>) -> InFlight {
        self.head_began.store(NEVER, Relaxed);
        add(&self.requests, 1);
        self.progress();
        InFlight(self.wait())
    }

    pub fn owes_body(&self) -> bool {
        self.owes_body.load(Relaxed)
    }

    pub fn set_owes_body(&self, owes_body: bool) {
        self.owes_body.store(owes_body, Relaxed);
    }

    pub fn wait(self: &Arc<Self>) -> Wait {
        Wait { activity: self.clone(), is_on: false }
    }

    pub fn progress(&self) {
        self.progressed.store(self.now(), Relaxed);
    }

    /// Waits until a limit is passed. An idle connection ends for no fault.
    pub async fn overdue(&self, limits: &ClientLimits) -> Option<Rejection> {
        let shortest = limits.header_timeout.min(limits.body_timeout).min(limits.idle_timeout);
        loop {
            let (since, limit, fault) = self.limit(limits);
            match limit.checked_sub(Duration::from_millis(self.now() - since)) {
                // A shorter limit may come to apply meanwhile.
                Some(left) => sleep(left.min(shortest).min(limits.stream_timeout)).await,
                None => return fault,
            }
        }
    }

    fn limit(&self, limits: &ClientLimits) -> (u64, Duration, Option<Rejection>) {
        let [requests, waits, progressed, head_began] =
            [&self.requests, &self.waits, &self.progressed, &self.head_began]
                .map(|it| it.load(Relaxed));
        match (requests, waits, head_began) {
            (0, _, NEVER) => (progressed, limits.idle_timeout, None),
            (0, ..) => (head_began, limits.header_timeout, Some(Rejection::SlowClient)),
            (_, 0, _) => (progressed, limits.stream_timeout, Some(Rejection::QuietStream)),
            _ => (progressed, limits.body_timeout, Some(Rejection::SlowClient)),
        }
    }

    fn now(&self) -> u64 {
        (clock::coarse() - self.opened).as_millis() as u64
    }
}

impl Observer for Activity {
    fn has_read(&self, bytes: usize) {
        if !self.counts_bytes.load(Relaxed) {
            let left = self.preface_left.load(Relaxed);
            self.preface_left.store(left.saturating_sub(bytes as u64), Relaxed);
            if (1..=bytes as u64).contains(&left) {
                self.head_began.store(NEVER, Relaxed);
                self.progress();
            }
            return;
        }
        if self.requests.load(Relaxed) > 0 {
            self.progress();
        } else if self.head_began.load(Relaxed) == NEVER {
            self.head_began.store(self.now(), Relaxed);
        }
    }

    fn has_written(&self) {
        if self.counts_bytes.load(Relaxed) {
            self.progress();
        }
    }
}

impl InFlight {
    pub fn wait(&mut self) -> &mut Wait {
        &mut self.0
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        add(&self.0.activity.requests, -1);
        self.0.activity.progress();
    }
}

impl Wait {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// A frame has passed.
    pub fn progress(&self) {
        self.activity.progress();
    }

    /// All of a request's body has come.
    pub fn finish(&self) {
        self.activity.set_owes_body(false);
    }

    /// A change either way is progress.
    pub fn set(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.is_on, is_on) != is_on {
            add(&self.activity.waits, if is_on { 1 } else { -1 });
            self.activity.progress();
        }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        add(&self.activity.waits, -i64::from(self.is_on));
    }
}

/// With one writer, this needs no locked instruction.
fn add(count: &AtomicU64, change: i64) {
    count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
}
