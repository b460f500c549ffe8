//! What the `http` and `grpc` checks share: a connection, in TLS or not, and its closing.

use std::{net::SocketAddr, pin::pin, sync::Arc};

use futures_util::{FutureExt, poll};
use hyper::http::uri::Authority;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::{Attempt, Failure};

pub const USER_AGENT: &str = concat!("lodestone-check/", env!("CARGO_PKG_VERSION"));
/// The most that is read of a reply's body.
pub const MAX_BODY: usize = 64 * 1024;
/// Enough for hyper's chain of futures to pass on the news that the request is over.
const CLOSING_POLLS: usize = 3;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// `host`, or else the address at which the backend sees the probe arrive.
pub fn authority(attempt: &Attempt, host: Option<&str>, tls: bool) -> Result<Authority, Failure> {
    let address = SocketAddr::new(attempt.probe.target.address(), attempt.probe.port).to_string();
    let usual_port = if tls { ":443" } else { ":80" };
    let host = host.unwrap_or(address.strip_suffix(usual_port).unwrap_or(&address));
    host.parse().map_err(|error| Failure::Own(format!("host {host:?}: {error}")))
}

pub async fn connect(
    attempt: &Attempt<'_>,
    authority: &Authority,
    tls: Option<ClientConfig>,
    alpn: &str,
) -> Result<TokioIo<Box<dyn Stream>>, Failure> {
    let Some(mut config) = tls else { return Ok(TokioIo::new(Box::new(attempt.tcp().await?))) };
    let host = authority.host().trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned())
        .map_err(|error| Failure::Own(format!("host {host:?}: {error}")))?;
    config.alpn_protocols = vec![alpn.into()];
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, attempt.tcp().await?);
    let stream = handshake.await.map_err(|error| Failure::of_protocol("TLS", &error))?;
    Ok(TokioIo::new(Box::new(stream)))
}

/// Runs `request` while `connection` moves its bytes. The connection may then say goodbye, but
/// not wait for a reply: the application reads an orderly end, and the reset behind it clears
/// both kernels.
pub async fn exchange<T>(connection: impl Future, request: impl Future<Output = T>) -> T {
    let mut connection = pin!(connection.fuse());
    let output = {
        let mut request = pin!(request);
        tokio::select! {
            output = &mut request => output,
            _ = &mut connection => request.await,
        }
    };
    for _ in 0..CLOSING_POLLS {
        let _ = poll!(&mut connection);
    }
    output
}
