//! Runs one capture, until a bound is reached or its reader leaves.

use std::time::UNIX_EPOCH;

use lb_common::tap::Miss;
use tokio::{
    sync::mpsc::{self, Sender},
    time::{Instant, interval, sleep_until},
};

use super::{Order, Reasons};
use crate::{
    api::proto::{CaptureEnd, CaptureEvent, CapturedPacket},
    dataplane::{
        Names,
        tap::{Frame, LEASE, Tap},
    },
};

/// Packets that may wait for a slow reader. The program counts those that then find no room.
const QUEUE: usize = 256;

pub type Events = mpsc::Receiver<CaptureEvent>;

pub struct Source {
    pub tap: Tap,
    pub reasons: Reasons,
    /// `None` on an agent.
    pub names: Option<Names>,
}

/// The first event says that the tap is on, and the last one why it is off. `stop` ends it early.
pub fn start(
    mut source: Source,
    order: Order,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Events {
    let (sender, events) = mpsc::channel(QUEUE);
    tokio::spawn(async move {
        let _ = sender.send(CaptureEvent::default()).await;
        let end = tokio::select! {
            end = source.relay(&order, &sender, stop) => end,
            () = sender.closed() => return,
        };
        drop(source);
        let _ = sender.send(CaptureEvent { end: Some(end), ..Default::default() }).await;
    });
    events
}

impl Source {
    async fn relay(
        &mut self,
        order: &Order,
        sender: &Sender<CaptureEvent>,
        stop: impl Future<Output = ()>,
    ) -> CaptureEnd {
        let deadline = Instant::now() + order.duration;
        let (mut renewals, mut stop) = (interval(LEASE / 3), std::pin::pin!(stop));
        let mut end = CaptureEnd::default();
        let cause = loop {
            if end.packets == u64::from(order.count) {
                break "the count is reached";
            }
            let next = async { (sender.reserve().await, self.tap.next().await) };
            tokio::select! {
                biased;
                () = sleep_until(deadline) => break "the time is up",
                () = &mut stop => break "it was stopped",
                _ = renewals.tick() => {
                    if self.names.as_ref().is_some_and(Names::is_outdated) {
                        break "the program was replaced";
                    }
                    end.was_paused |= !self.tap.renew();
                }
                (room, frame) = next => {
                    let Ok(room) = room else { break "the reader has left" };
                    room.send(self.event(frame));
                    end.packets += 1;
                }
            }
        };
        self.tap.stop();
        let mut unread = 0;
        while end.packets + unread < order.count.into()
            && let Some(frame) = self.tap.try_next()
        {
            match sender.try_send(self.event(frame)) {
                Ok(()) => end.packets += 1,
                Err(_) => unread += 1,
            }
        }
        CaptureEnd {
            cause: cause.into(),
            over_rate: self.tap.missed(Miss::OverRate),
            unread: self.tap.missed(Miss::RingFull) + unread,
            ..end
        }
    }

    fn event(&self, Frame { header, time, bytes }: Frame) -> CaptureEvent {
        let (reason, verdict) = self.reasons.get(header.reason).unzip();
        let names = self.names.as_ref();
        let packet = CapturedPacket {
            unix_ns: time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            interface: header.receiver,
            frame: bytes,
            length: header.length,
            verdict: verdict.map_or("unknown", |verdict| verdict.name()).into(),
            reason: reason.unwrap_or("unknown").into(),
            service: names.and_then(|names| names.service(header.service)),
            backend: names.and_then(|names| Some(names.backend(header.backend)?.to_string())),
        };
        CaptureEvent { packet: Some(packet), ..Default::default() }
    }
}
