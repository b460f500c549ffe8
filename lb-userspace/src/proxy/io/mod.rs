//! Byte streams, and the ways in which they save copies and system calls.

mod batch;
mod observed;
mod outbox;
mod pipes;
mod socket;

use std::sync::{Mutex, MutexGuard};

pub use batch::{BATCH_BYTES, Batched};
pub use observed::{Observed, Observer};
pub use outbox::{Outlet, at_once};
pub use pipes::Pipes;
pub use socket::Socket;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

/// TCP, with or without TLS.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {
    /// The socket, if its bytes are the stream's own.
    fn plain(&self) -> Option<&TcpStream> {
        None
    }
}

impl<T: Duplex> Duplex for tokio_rustls::client::TlsStream<T> {}
impl<T: Duplex> Duplex for tokio_rustls::server::TlsStream<T> {}

impl<T: Duplex, O: Observer + Send + Sync> Duplex for Observed<T, O> {
    fn plain(&self) -> Option<&TcpStream> {
        self.0.plain()
    }
}

/// Runs the tasks of hyper's HTTP/2 on the worker that has the connection.
#[derive(Clone, Copy)]
pub struct ThisWorker;

impl<F: Future + 'static> hyper::rt::Executor<F> for ThisWorker {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("no holder panics")
}
