//! Takes queries from sockets, and sends the responses.

mod tcp;
mod udp;

use std::{io, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use socket2::Socket;
use tokio::{
    net::{TcpListener, UdpSocket},
    runtime,
    sync::watch,
    time::{Instant, sleep},
};

use super::answer::{Arrival, Server, Warming};
use crate::socket_tier::sockets::BACKLOG;

/// How long a query waits for a new pool's first checks: longer than their usual timeout.
const PATIENCE: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(10);

/// A server, and what its sockets share.
pub struct Desk {
    pub server: Server,
    pub clients: Arc<tcp::Clients>,
    pub work: Work,
}

pub struct Sockets {
    pub udp: Arc<UdpSocket>,
    pub tcp: Arc<TcpListener>,
}

/// One address. Dropping it stops the reading; queries that were read are still answered.
pub struct Door {
    pub sockets: Sockets,
    pub desk: Arc<ArcSwap<Desk>>,
    _open: watch::Sender<()>,
}

/// Tells when the last task has ended: each holds one of its receivers.
#[derive(Clone, Default)]
pub struct Work(watch::Sender<()>);

/// A task's side of its door.
#[derive(Clone)]
struct Post {
    desk: Arc<ArcSwap<Desk>>,
    open: watch::Receiver<()>,
    _work: watch::Receiver<()>,
}

impl Sockets {
    pub fn new(udp: Socket, tcp: Socket) -> io::Result<Self> {
        udp::prepare(&udp)?;
        tcp.listen(BACKLOG)?;
        let (udp, tcp) = (UdpSocket::from_std(udp.into())?, TcpListener::from_std(tcp.into())?);
        Ok(Self { udp: udp.into(), tcp: tcp.into() })
    }
}

impl Door {
    pub fn open(sockets: Sockets, desk: Arc<ArcSwap<Desk>>) -> Self {
        let (sender, open) = watch::channel(());
        let post = Post { _work: desk.load().work.0.subscribe(), desk: desk.clone(), open };
        for _ in 0..runtime::Handle::current().metrics().num_workers() {
            tokio::spawn(udp::serve(sockets.udp.clone(), post.clone()));
        }
        tokio::spawn(tcp::serve(sockets.tcp.clone(), post));
        Self { sockets, desk, _open: sender }
    }
}

impl Work {
    pub async fn finished(&self) {
        self.0.closed().await;
    }
}

impl Post {
    /// Cancel-safe.
    async fn closed(&self) {
        // Nothing is ever sent, so this ends only with the sender.
        let _ = self.open.clone().changed().await;
    }

    fn respond(
        &self,
        query: &[u8],
        arrival: Arrival,
        can_wait: bool,
    ) -> Result<Option<Vec<u8>>, Warming> {
        self.desk.load().server.respond(query, arrival, can_wait)
    }

    async fn respond_patiently(&self, query: &[u8], arrival: Arrival) -> Option<Vec<u8>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.respond(query, arrival, Instant::now() < deadline) {
                Ok(response) => return response,
                Err(Warming) => sleep(PAUSE).await,
            }
        }
    }
}
