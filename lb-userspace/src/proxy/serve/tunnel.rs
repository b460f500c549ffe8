//! Connections that are only copied: WebSocket, and TLS that passes through.

use std::{io, rc::Rc, sync::Arc};

use bytes::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes},
    net::TcpStream,
    time::timeout,
};
use tower::retry::budget::Budget;

use super::client::Client;
use crate::{
    config::http::Policy,
    proxy::{
        io::{Observed, Stream},
        live::{Pool, Rejection},
        upstream::{Choice, Lease, cause},
    },
};

const BUFFER_BYTES: usize = 16 << 10;

/// `early` came from the backend together with its consent.
pub async fn websocket(
    client: Rc<Client>,
    near: OnUpgrade,
    (far, early): (Stream, Bytes),
    _lease: Lease,
) {
    let Ok(mut near) = near.await.map(TokioIo::new) else { return };
    let sending = async { near.write_all(&early).await.and(near.flush().await) };
    let Ok(Ok(())) = timeout(client.site().settings.limits.body_timeout, sending).await else {
        return;
    };
    drop(early);
    if let Some(fault) = copy(&client, near, far).await {
        client.site().counters.reject(fault);
    }
}

pub async fn pass_through(
    client: &Client,
    pool: &Arc<Pool>,
    near: TcpStream,
    hello: Vec<u8>,
) -> Option<Rejection> {
    let (worker, hash) = (&client.worker, fastrand::u32(..));
    let (mut view, mut tried) = (pool.view.load_full(), Vec::new());
    let mut lease = match Lease::first(worker, pool, &mut view, Choice { hash, tokens: &[] }).await
    {
        Ok(lease) => lease,
        Err(fault) => return Some(fault),
    };
    view.budget(worker.number).deposit();
    let mut far = loop {
        let dialled = timeout(view.settings.connect_timeout, lease.link.tcp()).await;
        match dialled.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(far) => break far,
            Err(error) => lease.report(worker, pool, format!("cannot connect: {}", cause(&error))),
        }
        if !lease.move_on(worker, pool, hash, &mut tried, Policy::default().retries) {
            return Some(Rejection::BackendFailed);
        }
    };
    lease.backend().heads.succeed();
    far.write_all(&hello).await.ok()?;
    drop((hello, view));
    copy(client, Observed(near, client.activity.clone()), far).await
}

/// `near` reports to the client's activity.
async fn copy(
    client: &Client,
    mut near: impl AsyncRead + AsyncWrite + Unpin,
    mut far: impl AsyncRead + AsyncWrite + Unpin,
) -> Option<Rejection> {
    let (limits, _in_flight) = (client.site().settings.limits, client.activity.begin_request());
    tokio::select! {
        _ = copy_bidirectional_with_sizes(&mut near, &mut far, BUFFER_BYTES, BUFFER_BYTES) => None,
        fault = client.activity.overdue(&limits) => fault,
    }
}
