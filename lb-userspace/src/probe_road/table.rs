//! The probes under way, found from either side of the TUN.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, atomic::AtomicU32},
    time::{Duration, Instant},
};

use super::translate::Ends;
use crate::{dataplane::PortClaim, health::Tunnel};

/// Covers the packets that close a connection, and late replies, which then draw a reset.
pub const LINGER: Duration = Duration::from_millis(500);

pub struct Probe {
    pub tunnel: Tunnel,
    /// As its socket sees it.
    pub inside: Ends,
    pub padding: Option<Arc<AtomicU32>>,
    pub _claim: PortClaim,
}

/// Keyed by our port on the wire, which is also the number of the stand-in address.
#[derive(Default)]
pub struct Table {
    probes: HashMap<u16, Probe>,
    finished: VecDeque<(Instant, u16)>,
}

impl Table {
    /// The socket's own port if possible, since no other program can be using that. But XDP has one
    /// claim for each number, whatever the protocol or family.
    pub fn free_port(&self, wanted: u16) -> Option<u16> {
        let others = (0..1024).map(|_| fastrand::u16(1 << 15..));
        [wanted].into_iter().chain(others).find(|port| !self.probes.contains_key(port))
    }

    pub fn insert(&mut self, wire_port: u16, probe: Probe) {
        self.probes.insert(wire_port, probe);
    }

    pub fn get(&self, wire_port: u16) -> Option<&Probe> {
        self.probes.get(&wire_port)
    }

    pub fn finish(&mut self, wire_port: u16, now: Instant) {
        self.finished.push_back((now + LINGER, wire_port));
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some((_, port)) = self.finished.pop_front_if(|(until, _)| *until <= now) {
            self.probes.remove(&port);
        }
    }
}
