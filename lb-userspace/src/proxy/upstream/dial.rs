//! Opens connections to backends.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Context,
};

use anyhow::Result;
use futures_util::task::AtomicWaker;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::{
    config::http::ClientTls,
    proxy::io::{Duplex, Observer, Socket, Stream},
    tls,
};

/// TLS towards a server, whose certificate is always verified.
pub struct Connector(TlsConnector);

/// Lets the worker cut a connection, whichever task has it.
#[derive(Default)]
pub struct Line {
    is_cut: AtomicBool,
    reader: AtomicWaker,
}

impl Connector {
    pub fn load(settings: &ClientTls) -> Result<Self> {
        Ok(Self(Arc::new(tls::client(settings)?).into()))
    }

    pub async fn connect(
        &self,
        name: ServerName<'static>,
        http2: bool,
        tcp: impl Duplex + 'static,
    ) -> io::Result<Stream> {
        let protocol = if http2 { "h2" } else { "http/1.1" };
        Ok(Box::new(self.0.with_alpn(vec![protocol.into()]).connect(name, tcp).await?))
    }
}

pub async fn tcp(address: std::net::SocketAddr) -> io::Result<Socket> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Socket::new(stream, None))
}

impl Line {
    pub fn cut(&self) {
        self.is_cut.store(true, Relaxed);
        self.reader.wake();
    }
}

impl Observer for Line {
    fn must_wait(&self, context: &mut Context) -> io::Result<()> {
        if self.is_cut.load(Relaxed) {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "it was removed"));
        }
        self.reader.register(context.waker());
        Ok(())
    }
}
