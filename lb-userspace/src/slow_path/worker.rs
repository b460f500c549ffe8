//! The task that takes the frames that XDP punts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use anyhow::Context;
use lb_common::reason::{Reason, Verdict};

use super::{early::EarlyFragments, split::split, too_big};
use crate::{
    dataplane::{Punt, PuntKind, Punts, Replay},
    net,
    probe_road::ProbeRoad,
    sys::packet_socket::PacketSocket,
    task::Task,
};

/// Runs until it is dropped.
pub struct SlowPath {
    losses: Arc<Losses>,
    _worker: Task,
}

/// Why the slow path gave up on a frame.
#[derive(Clone, Copy)]
enum Loss {
    Unsplittable,
    FirstNeverCame,
    TooManyEarly,
    RefusedOnReplay,
    NotSent,
    NoSuchProbe,
}

const LOSS_NAMES: [&str; 6] = [
    "unsplittable",
    "first_never_came",
    "too_many_early",
    "refused_on_replay",
    "not_sent",
    "no_such_probe",
];

type Losses = [AtomicU64; LOSS_NAMES.len()];

struct Worker {
    replay: Replay,
    probes: ProbeRoad,
    network: net::Handle,
    wire: PacketSocket,
    early: EarlyFragments,
    losses: Arc<Losses>,
}

impl SlowPath {
    pub fn spawn(
        punts: Punts,
        replay: Replay,
        probes: ProbeRoad,
        network: net::Handle,
    ) -> anyhow::Result<Self> {
        let wire =
            PacketSocket::sender().context("cannot open a packet socket; it needs CAP_NET_RAW")?;
        let losses = Arc::<Losses>::default();
        let early = EarlyFragments::default();
        let worker = Worker { replay, probes, network, wire, early, losses: losses.clone() };
        Ok(Self { losses, _worker: Task::spawn(worker.run(punts)) })
    }

    /// The frames given up since the start, for every reason.
    pub fn drops(&self) -> Vec<(&'static str, u64)> {
        let counts = self.losses.iter().map(|count| count.load(Ordering::Relaxed));
        LOSS_NAMES.into_iter().zip(counts).collect()
    }
}

impl Worker {
    async fn run(mut self, mut punts: Punts) {
        loop {
            let punt = match self.early.next_due() {
                Some(due) => tokio::time::timeout_at(due.into(), punts.next()).await.ok(),
                None => Some(punts.next().await),
            };
            let now = Instant::now();
            if let Some(punt) = punt {
                self.take(punt, now);
            }
            self.retry_one(now);
        }
    }

    fn take(&mut self, punt: Punt, now: Instant) {
        match punt.kind {
            PuntKind::Oversize => self.send_in_pieces(&punt),
            PuntKind::EarlyFragment => {
                let evicted = self.early.hold(punt.frame, punt.ingress, now);
                self.count(Loss::TooManyEarly, evicted);
            }
            PuntKind::ProbeReply => {
                if !self.probes.deliver(&punt.frame) {
                    self.count(Loss::NoSuchProbe, 1);
                }
            }
            // The host got these too, so one that is not about a tunnel is no loss.
            PuntKind::TunnelTooBig => {
                if let Some(report) = too_big::read(&punt.frame) {
                    self.network.lower_mtu(report.source, report.backend, report.mtu);
                }
            }
        }
    }

    fn send_in_pieces(&self, punt: &Punt) {
        let Some(pieces) = split(&punt.frame, punt.mtu as usize) else {
            return self.count(Loss::Unsplittable, 1);
        };
        for piece in pieces {
            if self.forward(&piece, punt.ingress) == Some(Reason::EarlyFragment) {
                self.count(Loss::FirstNeverCame, 1);
            }
        }
    }

    fn retry_one(&mut self, now: Instant) {
        if let Some(fragment) = self.early.take_due(now)
            && self.forward(&fragment.frame, fragment.ingress) == Some(Reason::EarlyFragment)
            && !self.early.hold_again(fragment, now)
        {
            self.count(Loss::FirstNeverCame, 1);
        }
    }

    /// Runs a frame through the XDP program and sends what comes out.
    fn forward(&self, frame: &[u8], ingress: u32) -> Option<Reason> {
        let attempt = || {
            let outcome = self.replay.run(frame, ingress)?;
            if let Some(device) = outcome.device {
                self.wire.send(device, &outcome.frame)?;
            } else if outcome.reason.verdict() == Verdict::Dropped {
                self.count(Loss::RefusedOnReplay, 1);
            }
            anyhow::Ok(outcome.reason)
        };
        attempt()
            .inspect_err(|error| {
                tracing::debug!("the slow path cannot send a frame: {error:#}");
                self.count(Loss::NotSent, 1);
            })
            .ok()
    }

    fn count(&self, loss: Loss, frames: u64) {
        self.losses[loss as usize].fetch_add(frames, Ordering::Relaxed);
    }
}
