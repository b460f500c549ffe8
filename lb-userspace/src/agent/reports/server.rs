//! The agent's side: answers the balancers' subscriptions.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lb_common::wire::GUE_PORT;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, mpsc, watch},
    task::{JoinSet, spawn_blocking},
    time::{sleep, sleep_until},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::warn;

use super::{
    INTERVAL,
    census::{Census, Counter, Scope},
    proto::{self, agent_server},
};
use crate::agent::{Settings, refusals::Throttle, setup::Setup, translated::TranslatedFlows};

const DRAINING_INTERVAL: Duration = Duration::from_millis(250);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
/// Finds a balancer that vanished.
const KEEPALIVE: Duration = Duration::from_secs(20);
const MAX_POOLS: usize = 4096;
/// The kernel gives the lowest free descriptor, so this bounds the connections, and leaves some
/// of the usual 1,024 for repairing the host.
const MAX_DESCRIPTOR: RawFd = 900;

/// Serves until it is dropped.
pub struct Server {
    policy: watch::Sender<Arc<Policy>>,
    _tasks: JoinSet<()>,
}

struct Policy {
    peers: Vec<IpNet>,
    scope: Scope,
}

#[derive(Clone)]
struct Reporter {
    policy: watch::Receiver<Arc<Policy>>,
    counter: Arc<Mutex<Counter>>,
}

/// A checked subscription.
struct Question {
    serial: u64,
    interval: Duration,
    pools: Vec<Vec<RangeInclusive<(IpAddr, u16)>>>,
}

type Reports = mpsc::Sender<Result<proto::Report, Status>>;

impl Server {
    pub fn listen() -> Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        for any in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
            match bind(SocketAddr::new(any, GUE_PORT)) {
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                other => listeners.push(other.with_context(|| {
                    format!(
                        "cannot listen for balancers on TCP port {GUE_PORT}; \
                         `ss -ltnp sport = {GUE_PORT}` shows what must give it up"
                    )
                })?),
            }
        }
        Ok(listeners)
    }

    pub fn start(listeners: Vec<TcpListener>, setup: &Setup, settings: &Settings) -> Result<Self> {
        let (sender, policy) = watch::channel(Arc::new(Policy::of(setup)));
        let counter = Arc::new(Mutex::new(Counter::new(TranslatedFlows::open(settings)?)));
        let reporter = Reporter { policy, counter };
        let (admitted, connections) = mpsc::channel(1);
        let mut tasks = JoinSet::new();
        for listener in listeners {
            tasks.spawn(reporter.clone().admit(listener, admitted.clone()));
        }
        tasks.spawn(reporter.clone().expire());
        let serving = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .max_concurrent_streams(2)
            .serve_with_incoming(
                agent_server::AgentServer::new(reporter),
                ReceiverStream::new(connections),
            );
        tasks.spawn(async {
            if let Err(error) = serving.await {
                warn!("reports to balancers have stopped: {error}");
            }
        });
        Ok(Self { policy: sender, _tasks: tasks })
    }

    pub fn follow(&self, setup: &Setup) {
        self.policy.send_replace(Arc::new(Policy::of(setup)));
    }
}

impl Policy {
    fn of(setup: &Setup) -> Self {
        // A balancer on this host needs no tunnel, so nothing else would make it be listed.
        let own = setup.tables.own_addresses.iter().copied().map(IpNet::from);
        let peers = setup.tables.balancers.iter().copied().chain(own).collect();
        Self {
            peers,
            scope: Scope { vips: setup.vips.clone(), ports: setup.tcp_ports.0..=setup.tcp_ports.1 },
        }
    }

    fn admits(&self, peer: IpAddr) -> bool {
        self.peers.iter().any(|prefix| prefix.contains(&peer))
    }
}

#[tonic::async_trait]
impl agent_server::Agent for Reporter {
    type SubscribeStream = ReceiverStream<Result<proto::Report, Status>>;

    async fn subscribe(
        &self,
        request: Request<Streaming<proto::Subscription>>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let peer = request.remote_addr().ok_or_else(|| Status::internal("no peer address"))?.ip();
        let (reports, stream) = mpsc::channel(1);
        let reporter = self.clone();
        tokio::spawn(async move {
            if let Err(status) = reporter.report(peer, request.into_inner(), &reports).await {
                let _ = reports.send(Err(status)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

impl Reporter {
    /// Closes a stranger's connection before reading a byte of it.
    async fn admit(self, listener: TcpListener, admitted: mpsc::Sender<io::Result<TcpStream>>) {
        let mut throttle = Throttle::new(Instant::now());
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let peer = peer.ip();
            if stream.as_raw_fd() > MAX_DESCRIPTOR {
                if throttle.allows(peer, Instant::now()) {
                    warn!(
                        "refused to report to {peer}: about {MAX_DESCRIPTOR} balancers are connected"
                    );
                }
            } else if self.policy.borrow().admits(peer) {
                let _ = stream.set_nodelay(true);
                let _ = admitted.send(Ok(stream)).await;
            } else if throttle.allows(peer, Instant::now()) {
                warn!(
                    "refused to report to {peer}; if that is a balancer, \
                     add it to fleet.balancers or --balancers"
                );
            }
        }
    }

    async fn report(
        &self,
        peer: IpAddr,
        mut subscriptions: Streaming<proto::Subscription>,
        reports: &Reports,
    ) -> Result<(), Status> {
        let Some(first) = subscriptions.message().await? else { return Ok(()) };
        let mut question = Question::try_from(first)?;
        loop {
            let next = tokio::time::Instant::now() + question.interval;
            let policy = self.policy.borrow().clone();
            if !policy.admits(peer) {
                return Err(Status::permission_denied(format!("{peer} is not in fleet.balancers")));
            }
            let census = self.census(policy).await.map_err(|error| {
                Status::internal(format!("the agent cannot list its connections: {error}"))
            })?;
            if reports.send(Ok(question.answer(&census))).await.is_err() {
                return Ok(());
            }
            tokio::select! {
                () = sleep_until(next) => {}
                subscription = subscriptions.message() => match subscription? {
                    Some(subscription) => question = subscription.try_into()?,
                    None => return Ok(()),
                },
            }
        }
    }

    async fn census(&self, policy: Arc<Policy>) -> io::Result<Arc<Census>> {
        let fresh = self.counter.lock().await.fresh();
        match fresh {
            Some(census) => Ok(census),
            None => self.with_counter(move |counter| counter.census(&policy.scope)).await,
        }
    }

    async fn expire(self) {
        loop {
            sleep(EXPIRY_INTERVAL).await;
            if let Err(error) = self.with_counter(Counter::expire).await {
                warn!("cannot expire translated connections: {error}");
            }
        }
    }

    async fn with_counter<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Counter) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let mut counter = self.counter.clone().lock_owned().await;
        spawn_blocking(move || work(&mut counter)).await?
    }
}

impl Question {
    fn answer(&self, census: &Census) -> proto::Report {
        let pools = self.pools.iter().map(|ports| census.holding(ports)).map(|holding| {
            proto::Holding { connections: holding.connections, slots: holding.slots.encode() }
        });
        let pools = pools.collect();
        let age_ms = census.taken.elapsed().as_micros().div_ceil(1000) as u32;
        proto::Report { serial: self.serial, pools, age_ms, load: census.load }
    }
}

impl TryFrom<proto::Subscription> for Question {
    type Error = Status;

    fn try_from(subscription: proto::Subscription) -> Result<Self, Status> {
        if subscription.pools.len() > MAX_POOLS {
            return Err(Status::invalid_argument(format!("more than {MAX_POOLS} pools")));
        }
        let pools = subscription.pools.iter().map(|pool| pool.ports.iter().map(range).collect());
        let pools = pools.collect::<Option<_>>().ok_or_else(|| {
            Status::invalid_argument(
                "ports need a 4- or 16-byte address, and first <= last <= 65535",
            )
        })?;
        let interval = if subscription.draining { DRAINING_INTERVAL } else { INTERVAL };
        Ok(Self { serial: subscription.serial, interval, pools })
    }
}

fn range(ports: &proto::Ports) -> Option<RangeInclusive<(IpAddr, u16)>> {
    let vip = match *ports.address {
        [a, b, c, d] => IpAddr::from([a, b, c, d]),
        ref other => <[u8; 16]>::try_from(other).ok()?.into(),
    };
    let (first, last) = (u16::try_from(ports.first).ok()?, u16::try_from(ports.last).ok()?);
    (first <= last).then_some((vip, first)..=(vip, last))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    // After a restart, every balancer comes back at once.
    socket.listen(MAX_DESCRIPTOR)?;
    TcpListener::from_std(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_with_impossible_ports_is_refused() {
        let ask = |length, first, last| {
            let ports = vec![proto::Ports { address: vec![1; length], first, last }];
            let pools = vec![proto::Pool { ports }];
            Question::try_from(proto::Subscription { pools, ..Default::default() }).is_ok()
        };
        assert!(ask(4, 80, 80) && ask(16, 1, 65_535));
        assert!(!ask(5, 80, 80) && !ask(0, 80, 80) && !ask(4, 81, 80) && !ask(4, 1, 65_536));
    }
}
