//! What the workers count. `control::status` reads it all.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hyper::StatusCode;

use super::Rejection;

#[derive(Default)]
pub struct Counter(AtomicU64);

#[derive(Default)]
pub struct Gauge(AtomicU64);

/// By status class, from 1xx to 5xx.
#[derive(Default)]
pub struct Responses([Counter; 5]);

#[derive(Default)]
pub struct SiteCounters {
    pub accepted: Counter,
    pub passed_through: Counter,
    rejections: [Counter; Rejection::ALL.len()],
}

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}

impl Gauge {
    /// Returns the new level.
    pub fn raise(&self) -> u64 {
        self.0.fetch_add(1, Relaxed) + 1
    }

    pub fn lower(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Responses {
    pub fn count(&self, status: StatusCode) {
        self.0[usize::from(status.as_u16() / 100).min(5) - 1].add(1);
    }

    pub fn by_class(&self) -> impl Iterator<Item = (&'static str, u64)> {
        ["1xx", "2xx", "3xx", "4xx", "5xx"].into_iter().zip(self.0.iter().map(Counter::get))
    }
}

impl SiteCounters {
    pub fn reject(&self, reason: Rejection) {
        self.rejections[reason as usize].add(1);
    }

    pub fn rejections(&self) -> impl Iterator<Item = (Rejection, u64)> {
        Rejection::ALL.iter().copied().zip(self.rejections.iter().map(Counter::get))
    }
}
