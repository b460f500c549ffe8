//! What one server has been asked, and has answered.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use hickory_proto::op::ResponseCode;

const CODES: [(ResponseCode, &str); 7] = [
    (ResponseCode::NoError, "NOERROR"),
    (ResponseCode::NXDomain, "NXDOMAIN"),
    (ResponseCode::Refused, "REFUSED"),
    (ResponseCode::ServFail, "SERVFAIL"),
    (ResponseCode::FormErr, "FORMERR"),
    (ResponseCode::NotImp, "NOTIMP"),
    (ResponseCode::BADVERS, "BADVERS"),
];

#[derive(Default)]
pub struct Counters {
    pub udp: AtomicU64,
    pub tcp: AtomicU64,
    pub truncated: AtomicU64,
    pub ignored: AtomicU64,
    responses: [AtomicU64; CODES.len()],
}

impl Counters {
    pub fn responses(&self) -> BTreeMap<String, u64> {
        let counts = CODES.iter().zip(&self.responses);
        counts.map(|((_, name), count)| (name.to_string(), count.load(Relaxed))).collect()
    }

    pub(super) fn count(&self, code: ResponseCode, over_tcp: bool, truncated: bool) {
        if let Some(position) = CODES.iter().position(|(known, _)| *known == code) {
            self.responses[position].fetch_add(1, Relaxed);
        }
        if over_tcp { &self.tcp } else { &self.udp }.fetch_add(1, Relaxed);
        self.truncated.fetch_add(truncated.into(), Relaxed);
    }

    pub(super) fn count_ignored(&self) {
        self.ignored.fetch_add(1, Relaxed);
    }
}
