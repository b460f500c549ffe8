//! Connecting to a daemon over TCP.

use std::{io, sync::Mutex, time::Duration};

use anyhow::{Context, Result, bail};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncBufReadExt, net::TcpStream, time::timeout};
use tokio_rustls::client::TlsStream;

use super::{Client, socket::connect_by};
use crate::{
    config::{Server, http::ClientTls},
    tls,
};

const PATIENCE: Duration = Duration::from_secs(10);

/// Connects to a daemon's `node.api`. The client connects again by itself, and then reads the
/// certificates again. `name_key` is the setting that gives the name to expect, for errors.
pub async fn connect_tcp(
    server: &Server,
    tls: &ClientTls,
    name_key: &'static str,
) -> Result<Client> {
    let first = Mutex::new(Some(dial(server, tls, name_key).await?));
    let (server, tls) = (server.clone(), tls.clone());
    Ok(connect_by(move || {
        let first = first.lock().ok().and_then(|mut first| first.take());
        let (server, tls) = (server.clone(), tls.clone());
        async move {
            let stream = match first {
                Some(stream) => stream,
                None => dial(&server, &tls, name_key)
                    .await
                    .map_err(|it| io::Error::other(format!("{it:#}")))?,
            };
            Ok(TokioIo::new(stream))
        }
    }))
}

async fn dial(server: &Server, tls: &ClientTls, name_key: &str) -> Result<TlsStream<TcpStream>> {
    let attempt = async {
        let mut stream = tls::secure(tls::dial(server).await?, server, tls, name_key).await?;
        // In TLS 1.3 the verdict on our certificate comes after the handshake. HTTP/2 lets the
        // server speak first, so this waits for it.
        match stream.fill_buf().await {
            Ok([]) => bail!("it closed the connection; it may have too many"),
            Ok(_) => Ok(stream),
            Err(error) => {
                bail!("it refused our certificate ({error}); use a valid one from its `client_ca`")
            }
        }
    };
    let outcome = timeout(PATIENCE, attempt).await.ok().context("no answer");
    outcome.flatten().with_context(|| format!("cannot reach {server}"))
}
