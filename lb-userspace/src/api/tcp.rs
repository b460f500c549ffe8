//! The API's TCP listener, which lets in only clients with a certificate.

use std::{
    collections::VecDeque,
    io,
    net::{Shutdown, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use anyhow::{Context, Result};
use rustls::{
    ServerConfig,
    pki_types::UnixTime,
    server::{NoServerSessionStorage, danger::ClientCertVerifier},
    sign::SingleCertAndKey,
};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::server::Connected;
use tracing::info;

use super::access::Peer;
use crate::{config::Api, task::Task, tls};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// One more ends the oldest, so silent strangers cannot keep a client out.
const HANDSHAKES: usize = 128;
const CONNECTIONS: usize = 4096;
/// How often a client's certificate is verified again, besides at each reload.
const RECHECK: Duration = Duration::from_secs(60);
/// The reply to the change that shuts a client out still gets to it.
const LAST_REPLY: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Follows `node.api`.
pub struct Tcp {
    terms: watch::Sender<Option<Terms>>,
    admitted: mpsc::Sender<Connection>,
    connections: Option<Connections>,
    room: Arc<Semaphore>,
    listening: Option<(SocketAddr, Task)>,
}

pub type Connections = mpsc::Receiver<Connection>;

/// Settings whose files are read and whose address is bound.
pub struct Prepared {
    terms: Option<Terms>,
    listener: Option<(SocketAddr, TcpListener)>,
}

pub struct Connection {
    stream: TlsStream<TcpStream>,
    peer: Peer,
    _open: oneshot::Receiver<()>,
    _place: OwnedSemaphorePermit,
}

#[derive(Clone)]
struct Terms {
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
}

#[derive(Clone)]
struct Doorman {
    terms: watch::Receiver<Option<Terms>>,
    admitted: mpsc::Sender<Connection>,
    room: Arc<Semaphore>,
}

impl Default for Tcp {
    fn default() -> Self {
        let (admitted, connections) = mpsc::channel(HANDSHAKES);
        let (terms, room) = (watch::Sender::new(None), Arc::new(Semaphore::new(CONNECTIONS)));
        Self { terms, admitted, connections: Some(connections), room, listening: None }
    }
}

impl Tcp {
    /// Reads the certificates, and binds nothing.
    pub fn check(settings: Option<&Api>) -> Result<()> {
        settings.map(Terms::load).transpose().map(drop)
    }

    /// Does all that can fail. Until [`Tcp::commit`], nothing changes.
    pub fn prepare(&self, settings: Option<&Api>) -> Result<Prepared> {
        let terms = settings.map(Terms::load).transpose()?;
        let bound = self.listening.as_ref().map(|(address, _)| *address);
        let address = settings.map(|it| it.listen).filter(|address| Some(*address) != bound);
        let listener = address.map(|address| {
            let listener =
                bind(address).with_context(|| format!("node.api: cannot listen on {address}"));
            listener.map(|listener| (address, listener))
        });
        Ok(Prepared { terms, listener: listener.transpose()? })
    }

    pub fn commit(&mut self, Prepared { terms, listener }: Prepared) {
        self.listening.take_if(|_| terms.is_none());
        self.terms.send_replace(terms);
        if let Some((address, listener)) = listener {
            let (admitted, room) = (self.admitted.clone(), self.room.clone());
            let doorman = Doorman { terms: self.terms.subscribe(), admitted, room };
            self.listening = Some((address, Task::spawn(doorman.accept(listener))));
        }
    }

    /// The clients that were let in, for the one server that answers them.
    pub fn take_connections(&mut self) -> Connections {
        self.connections.take().expect("a daemon is served once")
    }
}

impl Terms {
    fn load(settings: &Api) -> Result<Self> {
        let identity =
            tls::identity(&settings.identity.cert, &settings.identity.key).context("node.api")?;
        let verifier = tls::client_verifier(&settings.client_ca).context("node.api.client_ca")?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        config.alpn_protocols = vec![b"h2".into()];
        // A resumed session would skip the check of the certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Self { acceptor: Arc::new(config).into(), verifier })
    }
}

impl Doorman {
    async fn accept(self, listener: TcpListener) {
        let (mut handshakes, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            let Ok((tcp, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            while handshakes.try_join_next().is_some() {}
            by_age.retain(|handshake| !handshake.is_finished());
            if by_age.len() == HANDSHAKES {
                by_age.pop_front().iter().for_each(AbortHandle::abort);
            }
            by_age.push_back(handshakes.spawn(timeout(HANDSHAKE_TIME, self.clone().let_in(tcp))));
        }
    }

    /// A failure is told to the client alone, or strangers could fill the log.
    async fn let_in(mut self, tcp: TcpStream) -> Result<()> {
        tcp.set_nodelay(true)?;
        let terms = self.terms.borrow_and_update().clone().context("the API is off")?;
        let stream = terms.acceptor.accept(tcp).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let peer = Peer::new(chain.first().context("no certificate")?)?;
        let (name, socket) = (peer.name.clone(), SockRef::from(stream.get_ref().0).try_clone()?);
        let (mut open, _open) = oneshot::channel();
        let _place = self.room.try_acquire_owned()?;
        self.admitted
            .send(Connection { stream, peer, _open, _place })
            .await
            .ok()
            .context("stopping")?;

        let mut terms = self.terms;
        let is_welcome = move |terms: &Terms| {
            terms.verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).is_ok()
        };
        let shut_out = async move {
            while !matches!(timeout(RECHECK, terms.changed()).await, Ok(Err(_))) {
                if !terms.borrow_and_update().as_ref().is_some_and(&is_welcome) {
                    info!(
                        certificate = name,
                        "closing the API connection of a client that is no longer let in"
                    );
                    break;
                }
            }
            sleep(LAST_REPLY).await;
            socket.shutdown(Shutdown::Both)
        };
        tokio::spawn(async move {
            tokio::select! {
                () = open.closed() => {}
                _ = shut_out => {}
            }
        });
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
