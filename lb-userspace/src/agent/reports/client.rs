//! The balancer's side: keeps a subscription open to every backend.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
    future::poll_fn,
    io,
    mem::{self, MaybeUninit},
    net::IpAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Poll, ready},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use lb_common::wire::GUE_PORT;
use tokio::{
    io::{AsyncRead, AsyncWriteExt, ReadBuf},
    net::TcpStream,
    runtime,
    sync::{Semaphore, mpsc, oneshot, watch},
    task::AbortHandle,
    time::{sleep, timeout},
};

use super::{Heard, Holding, Report, SILENCE, SUBSCRIBE, Slots, Subscription, call::Call, proto};
use crate::config::limits;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Bounds the cost of thousands of backends that have no agent.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// After this much silence a new connection is more likely to work than TCP's retransmissions.
const ABANDON_AFTER: Duration = Duration::from_secs(7);
/// Waking costs more than reading a report, so the thread wakes at most this often.
const SHORTEST_ROUND: Duration = Duration::from_millis(10);
/// No more than this many connect within `TURN`. Thousands at once would overflow queues on
/// the way, and wait a second for their SYNs to be sent again.
const CONNECTS_AT_ONCE: usize = 100;
const TURN: Duration = Duration::from_millis(6);
/// A report that had to wait in its socket would seem newer than it is.
const QUEUE: usize = limits::BACKENDS;
const READ_AT_ONCE: usize = 16 << 10;
/// A full bitmap for each of the most pools that an agent takes.
const LARGEST_REPORT: usize = 33 << 20;

/// One task and one connection for each backend, on a thread of their own, so that thousands
/// that connect at once delay no check or request. Dropping it ends them all.
pub struct Agents {
    followers: BTreeMap<IpAddr, Handle>,
    news: mpsc::Sender<(IpAddr, Heard)>,
    turns: Arc<Semaphore>,
    runtime: runtime::Handle,
    _until_dropped: oneshot::Sender<()>,
}

struct Handle {
    subscription: watch::Sender<(u64, Subscription)>,
    task: AbortHandle,
}

struct Follower {
    backend: IpAddr,
    subscription: watch::Receiver<(u64, Subscription)>,
    news: mpsc::Sender<(IpAddr, Heard)>,
    last_told: Option<mem::Discriminant<Heard>>,
    pause: Duration,
}

impl Agents {
    /// Something is heard of each backend within [`SILENCE`] of its turn to connect. Every report is
    /// delivered, but `NoAgent` and `Silent` only when they are news.
    pub fn start() -> io::Result<(Self, mpsc::Receiver<(IpAddr, Heard)>)> {
        let round_began = Mutex::new(Instant::now());
        let end_round = move || {
            let mut began = round_began.lock().expect("sleeping does not panic");
            thread::sleep(SHORTEST_ROUND.saturating_sub(began.elapsed()));
            *began = Instant::now();
        };
        let own = runtime::Builder::new_current_thread()
            .enable_all()
            .on_thread_park(end_round)
            .build()?;
        let runtime = own.handle().clone();
        let (_until_dropped, dropped) = oneshot::channel();
        thread::Builder::new().name("agents".into()).spawn(move || own.block_on(dropped))?;
        let (news, receiver) = mpsc::channel(QUEUE);
        let turns = Arc::new(Semaphore::new(CONNECTS_AT_ONCE));
        Ok((Self { followers: BTreeMap::new(), news, turns, runtime, _until_dropped }, receiver))
    }

    /// Follows exactly these backends. A changed subscription keeps its connection, and is
    /// answered at once. News that was already queued is still delivered.
    pub fn follow(&mut self, subscriptions: BTreeMap<IpAddr, Subscription>) {
        self.followers.retain(|backend, _| subscriptions.contains_key(backend));
        for (backend, subscription) in subscriptions {
            self.subscribe(backend, subscription);
        }
    }

    /// Adds or changes one backend.
    pub fn subscribe(&mut self, backend: IpAddr, wanted: Subscription) {
        match self.followers.entry(backend) {
            Entry::Occupied(entry) => {
                entry.get().subscription.send_if_modified(|(serial, current)| {
                    let is_changed = *current != wanted;
                    (*serial, *current) = (*serial + u64::from(is_changed), wanted);
                    is_changed
                });
            }
            Entry::Vacant(entry) => {
                let (sender, subscription) = watch::channel((0, wanted));
                let news = self.news.clone();
                let follower =
                    Follower { backend, subscription, news, last_told: None, pause: FIRST_PAUSE };
                let task = self.runtime.spawn(follower.run(self.turns.clone())).abort_handle();
                entry.insert(Handle { subscription: sender, task });
            }
        }
    }

    pub fn forget(&mut self, backend: IpAddr) {
        self.followers.remove(&backend);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Follower {
    async fn run(mut self, turns: Arc<Semaphore>) {
        loop {
            let turn = turns.acquire().await;
            sleep(TURN).await;
            drop(turn);
            let heard = match timeout(SILENCE, TcpStream::connect((self.backend, GUE_PORT))).await {
                Ok(Ok(stream)) => {
                    let mut call = Call::open(SUBSCRIBE, LARGEST_REPORT);
                    let Err(error) = self.listen(stream, &mut call).await;
                    let stage = match call.is_answered() {
                        true => "its reports ended",
                        false => {
                            "the backend took no subscription; \
                             is this balancer in its agent's fleet.balancers?"
                        }
                    };
                    Heard::Silent(format!("{stage}: {error:#}"))
                }
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    Heard::NoAgent
                }
                Ok(Err(error)) => {
                    Heard::Silent(format!("cannot reach TCP port {GUE_PORT}: {error}"))
                }
                Err(_) => Heard::Silent(format!(
                    "TCP port {GUE_PORT} does not answer; a firewall may block it"
                )),
            };
            self.tell(heard).await;
            sleep(self.pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn listen(&mut self, mut stream: TcpStream, call: &mut Call) -> Result<Infallible> {
        stream.set_nodelay(true)?;
        call.send(&encode(&self.subscription.borrow_and_update()));
        let mut patience = SILENCE;
        loop {
            match timeout(patience, self.next_message(&mut stream, call)).await {
                Ok(message) => {
                    patience = SILENCE;
                    let Some(report) = self.read(message?)? else { continue };
                    self.pause = FIRST_PAUSE;
                    self.tell(Heard::Report(report)).await;
                }
                Err(_) if patience == ABANDON_AFTER || !call.is_answered() => bail!("no answer"),
                Err(_) => {
                    patience = ABANDON_AFTER;
                    self.tell(Heard::Silent("its reports have stopped".into())).await;
                }
            }
        }
    }

    /// Sends each new subscription meanwhile. Cancel-safe.
    async fn next_message(
        &mut self,
        stream: &mut TcpStream,
        call: &mut Call,
    ) -> Result<proto::Report> {
        loop {
            if let Some(message) = call.next_message()? {
                return Ok(message);
            }
            while !call.output().is_empty() {
                let length = stream.write(call.output()).await?;
                call.note_written(length);
            }
            tokio::select! {
                Ok(()) = self.subscription.changed(), if call.has_sent_all() => {
                    call.send(&encode(&self.subscription.borrow_and_update()));
                }
                length = receive(stream, call) => ensure!(length? > 0, "the connection was closed"),
            }
        }
    }

    /// `None` if it answers an earlier subscription.
    fn read(&self, report: proto::Report) -> Result<Option<Report>> {
        let (serial, subscription) = &*self.subscription.borrow();
        if report.serial != *serial {
            return Ok(None);
        }
        let invalid = "the agent sent an invalid report";
        ensure!(report.pools.len() == subscription.pools.len(), invalid);
        ensure!((0.0..=1.0).contains(&report.load), invalid);
        let age = Duration::from_millis(report.age_ms.into());
        let mut pools = Vec::with_capacity(report.pools.len());
        for ((name, _), pool) in subscription.pools.iter().zip(report.pools) {
            let slots = Slots::decode(pool.slots).context(invalid)?;
            pools.push((name.clone(), Holding { connections: pool.connections, slots }));
        }
        Ok(Some(Report {
            taken: Instant::now().checked_sub(age).context(invalid)?,
            load: report.load.into(),
            pools,
        }))
    }

    async fn tell(&mut self, heard: Heard) {
        let kind = Some(mem::discriminant(&heard));
        if mem::replace(&mut self.last_told, kind) != kind || matches!(heard, Heard::Report(_)) {
            // The receiver goes only when its owner shuts down.
            let _ = self.news.send((self.backend, heard)).await;
        }
    }
}

/// The buffer is on the thread's stack, so that a connection that waits holds none.
fn receive(stream: &mut TcpStream, call: &mut Call) -> impl Future<Output = io::Result<usize>> {
    poll_fn(|context| {
        let mut room = [MaybeUninit::uninit(); READ_AT_ONCE];
        let mut buffer = ReadBuf::uninit(&mut room);
        ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
        call.receive(buffer.filled());
        Poll::Ready(Ok(buffer.filled().len()))
    })
}

fn encode(&(serial, ref subscription): &(u64, Subscription)) -> proto::Subscription {
    let pools = subscription.pools.iter().map(|(_, listens)| {
        let ports = listens.iter().map(|listen| proto::Ports {
            address: match listen.address {
                IpAddr::V4(ip) => ip.octets().into(),
                IpAddr::V6(ip) => ip.octets().into(),
            },
            first: listen.first_port.into(),
            last: listen.last_port.into(),
        });
        proto::Pool { ports: ports.collect() }
    });
    proto::Subscription { serial, pools: pools.collect(), draining: subscription.is_draining }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use prost::Message;

    use super::*;
    use crate::fuzz::{damaged, seeded};

    /// As the first release sends them.
    const SUBSCRIPTION: &[u8] =
        b"\x08\x07\x12\x0c\x0a\x0a\x0a\x04\xc0\0\x02\x0a\x10\x50\x18\x51\x18\x01";
    const REPORT: &[u8] = b"\x08\x07\x12\x08\x08\x03\x12\x04\x01\0\x02\x01\x18\x05\x25\0\0\0\x3f";
    const WORDS: &[&[u8]] = &[b"\0", b"\xff\xff\xff\xff\x0f", b"\0\0\xc0\x7f", b"\x12\0", b"\x80"];

    fn subscription() -> (u64, Subscription) {
        let pools = [("web".into(), ["192.0.2.10:80-81/tcp".parse().unwrap()].into())].into();
        (7, Subscription { pools, is_draining: true })
    }

    fn read(bytes: &[u8]) -> Option<Report> {
        let follower = Follower {
            backend: [10, 0, 2, 1].into(),
            subscription: watch::channel(subscription()).1,
            news: mpsc::channel(1).0,
            last_told: None,
            pause: FIRST_PAUSE,
        };
        follower.read(proto::Report::decode(bytes).ok()?).ok()?
    }

    #[test]
    fn the_wire_format_is_fixed() {
        assert_eq!(encode(&subscription()).encode_to_vec(), SUBSCRIPTION);
        let report = read(REPORT).unwrap();
        let holding = Holding { connections: 3, slots: [1, 0x102].into_iter().collect() };
        assert_eq!((report.load, report.pools), (0.5, [("web".into(), holding)].into()));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn fuzz_reports(bytes in damaged(&[REPORT], WORDS)) {
            let Some(Report { taken, load, pools }) = read(&bytes) else { return Ok(()) };
            prop_assert!(taken <= Instant::now() && (0.0..=1.0).contains(&load));
            prop_assert!(pools.iter().map(|(name, _)| name).eq(["web"]));
            let slots = &pools[0].1.slots;
            prop_assert_eq!(&slots.iter().collect::<Slots>(), slots);
        }
    }
}
