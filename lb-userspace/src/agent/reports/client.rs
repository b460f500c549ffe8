//! The balancer's side: keeps a subscription open to every backend.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
    io, mem,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use hyper::{Uri, client::conn::http2, rt::Executor};
use hyper_util::rt::TokioIo;
use lb_common::wire::GUE_PORT;
use tokio::{
    net::TcpStream,
    sync::{mpsc, watch},
    task::AbortHandle,
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::WatchStream};

use super::{
    Heard, Holding, Report, SILENCE, Slots, Subscription,
    proto::{self, agent_client::AgentClient},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Bounds the cost of thousands of backends that have no agent.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// After this much silence a new connection is more likely to work than TCP's retransmissions.
const ABANDON_AFTER: Duration = Duration::from_secs(7);
const QUEUE: usize = 1024;
/// A full bitmap for each of the most pools that an agent takes.
const LARGEST_REPORT: usize = 33 << 20;

/// One task and one connection for each backend. Dropping it ends them all.
pub struct Agents {
    followers: BTreeMap<IpAddr, Handle>,
    news: mpsc::Sender<(IpAddr, Heard)>,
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
    /// Something is heard of each backend within [`SILENCE`]. Every report is delivered, but
    /// `NoAgent` and `Silent` only when they are news.
    pub fn new() -> (Self, mpsc::Receiver<(IpAddr, Heard)>) {
        let (news, receiver) = mpsc::channel(QUEUE);
        (Self { followers: BTreeMap::new(), news }, receiver)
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
                let task = tokio::spawn(follower.run()).abort_handle();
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
    async fn run(mut self) {
        loop {
            let heard = match timeout(SILENCE, TcpStream::connect((self.backend, GUE_PORT))).await {
                Ok(Ok(stream)) => {
                    let Err(error) = Box::pin(self.listen(stream)).await;
                    Heard::Silent(format!("{error:#}"))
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

    async fn listen(&mut self, stream: TcpStream) -> Result<Infallible> {
        let (_until_return, scope) = watch::channel(());
        let opened = timeout(SILENCE, open(stream, Scope(scope), self.subscription.clone())).await;
        let mut reports = opened.unwrap_or_else(|_| Err(anyhow!("no answer"))).context(
            "the backend took no subscription; is this balancer in its agent's fleet.balancers?",
        )?;
        loop {
            let message = match timeout(SILENCE, reports.message()).await {
                Ok(message) => message,
                Err(_) => {
                    self.tell(Heard::Silent("its reports have stopped".into())).await;
                    timeout(ABANDON_AFTER, reports.message()).await?
                }
            };
            let message =
                message.map_err(|status| anyhow!("its reports ended: {:?}", status.message()))?;
            if let Some(report) = self.read(message.context("the agent stopped")?)? {
                self.pause = FIRST_PAUSE;
                self.tell(Heard::Report(report)).await;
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
        let pools = subscription.pools.keys().zip(report.pools).map(|(name, pool)| {
            let slots = Slots::decode(pool.slots)?;
            Some((name.clone(), Holding { connections: pool.connections, slots }))
        });
        Ok(Some(Report {
            taken: Instant::now().checked_sub(age).context(invalid)?,
            load: report.load.into(),
            pools: pools.collect::<Option<_>>().context(invalid)?,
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

/// Ends a connection's tasks when its sender is dropped. The stream of subscriptions has no end,
/// and would keep an abandoned connection open.
#[derive(Clone)]
struct Scope(watch::Receiver<()>);

impl<F: Future + Send + 'static> Executor<F> for Scope {
    fn execute(&self, task: F) {
        let mut scope = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = task => {}
                _ = scope.changed() => {}
            }
        });
    }
}

/// Speaks HTTP/2 directly: a tonic channel would add a queue and a task, and hide why it failed.
async fn open(
    stream: TcpStream,
    scope: Scope,
    subscription: watch::Receiver<(u64, Subscription)>,
) -> Result<tonic::Streaming<proto::Report>> {
    stream.set_nodelay(true)?;
    let (mut sender, connection) = http2::handshake(scope.clone(), TokioIo::new(stream)).await?;
    scope.execute(connection);
    let transport = tower::service_fn(move |request| sender.send_request(request));
    let mut client = AgentClient::with_origin(transport, Uri::from_static("http://agent"))
        .max_decoding_message_size(LARGEST_REPORT);
    let response = client.subscribe(WatchStream::new(subscription).map(encode)).await;
    Ok(response.map_err(|status| anyhow!("{:?}", status.message()))?.into_inner())
}

fn encode((serial, subscription): (u64, Subscription)) -> proto::Subscription {
    let pools = subscription.pools.values().map(|listens| {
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
