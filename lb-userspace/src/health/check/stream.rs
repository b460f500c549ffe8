//! What the `http` and `grpc` checks share: a connection, in TLS or not, and its closing.

use std::{
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, poll};
use hyper::http::uri::Authority;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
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
    let tcp = async { attempt.tcp().await.map(WithoutFin) };
    let Some(mut config) = tls else { return Ok(TokioIo::new(Box::new(tcp.await?))) };
    let host = authority.host().trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned())
        .map_err(|error| Failure::Own(format!("host {host:?}: {error}")))?;
    config.alpn_protocols = vec![alpn.into()];
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, tcp.await?);
    let stream = handshake.await.map_err(|error| Failure::of_protocol("TLS", &error))?;
    Ok(TokioIo::new(Box::new(stream)))
}

/// Runs `request` while `connection` moves its bytes. The connection may then say goodbye in
/// TLS and HTTP/2, which keeps servers' logs quiet, but not wait for a reply.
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

/// A connection that ends only by its reset. After a FIN, one side may be left in TIME_WAIT.
struct WithoutFin(TcpStream);

impl AsyncRead for WithoutFin {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for WithoutFin {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
