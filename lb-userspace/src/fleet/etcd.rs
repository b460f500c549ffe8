//! One connection to one member of etcd. Every call ends within a set time.

use std::{error::Error, io, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, future, stream};
use hyper_util::rt::TokioIo;
pub use proto::{KeyValue, PutRequest};
use proto::{kv_client::KvClient, lease_client::LeaseClient, watch_client::WatchClient, *};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::MetadataValue,
    transport::{Channel, Endpoint},
};

use crate::{
    api,
    config::{Server, http::ClientTls},
    tls,
};

mod proto {
    #![allow(clippy::all)]
    tonic::include_proto!("etcdserverpb");
}

pub const PATIENCE: Duration = Duration::from_secs(5);
/// A write that is given up may still happen, so it gets longer.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

/// Fails for good once its connection does.
pub struct Client(Channel);

/// Says that some key has changed, but not how.
pub struct Changes(Streaming<WatchResponse>);

/// etcd has surely not carried the write out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Rejected(String);

impl Client {
    /// Also returns the address that it connected from.
    pub async fn connect(server: &Server, tls: Option<&ClientTls>) -> Result<(Self, String)> {
        let tcp = tls::dial(server).await?;
        let source = tcp.local_addr()?.ip().to_string();
        let channel = match tls {
            Some(tls) => channel(tls::secure(tcp, server, tls, "endpoints").await?),
            None => channel(tcp),
        };
        Ok((Self(channel), source))
    }

    /// The keys in `folder`, and the revision that they are of. No earlier write is missing.
    pub async fn list(&self, folder: &str) -> Result<(Vec<KeyValue>, i64)> {
        let (key, range_end) = range(folder);
        let mut kv = KvClient::new(self.0.clone()).max_decoding_message_size(api::MAX_MESSAGE);
        let reply = call(PATIENCE, kv.range(led(RangeRequest { key, range_end }))).await?;
        Ok((reply.kvs, reply.header.unwrap_or_default().revision))
    }

    /// Writes all of `puts` if each key in `unchanged` still has that revision, and says whether.
    pub async fn write(&self, unchanged: &[(String, i64)], puts: Vec<PutRequest>) -> Result<bool> {
        let compare = unchanged.iter().map(|(key, revision)| Compare {
            target: compare::Target::Mod.into(),
            key: key.clone().into(),
            mod_revision: Some(*revision),
        });
        let success = puts.into_iter().map(|put| RequestOp { request_put: Some(put) }).collect();
        let request = led(TxnRequest { compare: compare.collect(), success });
        Ok(call(WRITE_PATIENCE, KvClient::new(self.0.clone()).txn(request)).await?.succeeded)
    }

    pub async fn watch(&self, folder: &str, after: i64) -> Result<Changes> {
        let (key, range_end) = range(folder);
        let create_request = Some(WatchCreateRequest { key, range_end, start_revision: after + 1 });
        let requests = stream::iter([WatchRequest { create_request }]).chain(stream::pending());
        let mut watch =
            WatchClient::new(self.0.clone()).max_decoding_message_size(api::MAX_MESSAGE);
        let mut changes = Changes(call(PATIENCE, watch.watch(led(requests))).await?);
        timeout(PATIENCE, changes.next()).await.context("no answer to a watch")??;
        Ok(changes)
    }

    pub async fn grant(&self, ttl: Duration) -> Result<i64> {
        let request = led(LeaseGrantRequest { ttl: ttl.as_secs() as i64 });
        Ok(call(PATIENCE, LeaseClient::new(self.0.clone()).lease_grant(request)).await?.id)
    }

    /// Says whether the lease was still there to renew.
    pub async fn renew(&self, id: i64) -> Result<bool> {
        let renewal = async {
            let request = led(stream::iter([LeaseKeepAliveRequest { id }]));
            let replies = LeaseClient::new(self.0.clone()).lease_keep_alive(request).await?;
            replies.into_inner().message().await.map(Response::new)
        };
        Ok(call(PATIENCE, renewal).await?.is_some_and(|lease| lease.ttl > 0))
    }
}

impl Changes {
    /// Cancel-safe. Fails if etcd has compacted away changes that were still to be told.
    pub async fn next(&mut self) -> Result<()> {
        let reply = self.0.message().await.map_err(describe)?.context("it ended the watch")?;
        ensure!(!reply.canceled, "it cancelled the watch {:?}", reply.cancel_reason);
        Ok(())
    }
}

fn channel(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Channel {
    let mut io = Some(TokioIo::new(io));
    let once =
        move |_| future::ready(io.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)));
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(tower::service_fn(once))
}

/// A member that is cut off from its cluster then refuses, where it would otherwise stay silent.
fn led<M>(message: M) -> Request<M> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

/// `0` is the character after `/`.
fn range(folder: &str) -> (Vec<u8>, Vec<u8>) {
    (format!("{folder}/").into(), format!("{folder}0").into())
}

async fn call<R>(
    patience: Duration,
    call: impl Future<Output = Result<Response<R>, Status>>,
) -> Result<R> {
    match timeout(patience, call).await {
        Ok(reply) => reply.map(Response::into_inner).map_err(describe),
        Err(_) => bail!("no answer in {} s", patience.as_secs()),
    }
}

fn describe(status: Status) -> anyhow::Error {
    let message = status.message();
    if let Some(cause) = std::iter::successors(status.source(), |&error| error.source()).last() {
        return anyhow!("the connection failed: {cause}");
    }
    match status.code() {
        _ if message.contains("too large") || message.contains("larger than max") => {
            Rejected(format!("{message}; raise its --max-request-bytes")).into()
        }
        Code::ResourceExhausted | Code::PermissionDenied => Rejected(message.into()).into(),
        _ => anyhow!("{message}"),
    }
}
