//! Listens on `node.metrics`, wherever that moves, and bounds what clients can hold.

use std::{collections::VecDeque, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{snapshot::Asker, web};
use crate::{
    daemon::{Handle, Tier},
    task::Task,
};

/// One more closes the oldest, so idle clients cannot lock out a scrape.
const MOST_CONNECTIONS: usize = 64;
/// A connection carries one request, and ends after this long in any case.
const LONGEST_CONNECTION: Duration = Duration::from_secs(20);
const LARGEST_REQUEST: usize = 32 * 1024;
const RETRY: Duration = Duration::from_secs(1);

/// Fails if a server that is at `current` could not move to `wanted`.
pub fn check_address(current: Option<SocketAddr>, wanted: Option<SocketAddr>) -> Result<()> {
    let Some(wanted) = wanted.filter(|_| wanted != current) else { return Ok(()) };
    // The server itself may be in the way, and will let go first.
    let is_own_port = current.is_some_and(|current| current.port() == wanted.port());
    let trial = SocketAddr::new(wanted.ip(), if is_own_port { 0 } else { wanted.port() });
    std::net::TcpListener::bind(trial).map(drop).map_err(|error| refusal(wanted, &error))
}

pub fn serve<T: Tier>(mut address: watch::Receiver<Option<SocketAddr>>, daemon: Handle<T>) -> Task {
    Task::spawn(async move {
        let asker = Arc::new(Asker::new(daemon));
        loop {
            let wanted = *address.borrow_and_update();
            tokio::select! {
                Some(never) = async { Some(listen(wanted?, &asker).await) } => match never {},
                changed = address.changed() => if changed.is_err() {
                    return;
                },
            }
        }
    })
}

async fn listen<T: Tier>(address: SocketAddr, asker: &Arc<Asker<T>>) -> Infallible {
    let listener = bind(address).await;
    info!(kind = "daemon", "metrics and the status page are at http://{address}/");
    let mut connections = VecDeque::<Task>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, say.
            sleep(RETRY).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MOST_CONNECTIONS {
            connections.pop_front();
        }
        connections.push_back(Task::spawn(attend(stream, asker.clone())));
    }
}

async fn bind(address: SocketAddr) -> TcpListener {
    let mut told = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            Err(error) if !told => warn!("{}. Trying again meanwhile", refusal(address, &error)),
            Err(_) => {}
        }
        told = true;
        sleep(RETRY).await;
    }
}

async fn attend<T: Tier>(stream: TcpStream, asker: Arc<Asker<T>>) {
    let service = service_fn(|request| {
        let asker = asker.clone();
        async move { Ok::<_, Infallible>(web::answer(request, &asker).await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(LARGEST_REQUEST)
        .serve_connection(TokioIo::new(stream), service);
    // How a client fails is its own affair.
    let _ = timeout(LONGEST_CONNECTION, connection).await;
}

fn refusal(address: SocketAddr, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "node.metrics: cannot listen on {address}: {error}. Choose a free port on an address of \
         this host"
    )
}
