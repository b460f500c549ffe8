//! A TCP connection whose short writes go by the outbox, and which can send from [`Pipes`].

use std::{
    io::{self, IoSlice},
    net::Shutdown,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use libc::{MSG_MORE, MSG_NOSIGNAL};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{TcpStream, tcp::OwnedReadHalf},
};

use super::{Duplex, Pipes, outbox::Outlet, pipes::is_stand_in};

/// Like the kernel's buffer, the outbox needs no flush. Only a shutdown waits for it.
pub struct Socket {
    inlet: OwnedReadHalf,
    outlet: Arc<Outlet>,
    pipes: Option<Arc<Pipes>>,
}

impl Socket {
    /// With `pipes`, whatever writes to it must pass their stand-ins on in order, and copy none.
    pub fn new(tcp: TcpStream, pipes: Option<Arc<Pipes>>) -> Self {
        let (inlet, outlet) = tcp.into_split();
        Self { inlet, outlet: Outlet::new(outlet), pipes }
    }

    pub fn outlet(&self) -> Arc<Outlet> {
        self.outlet.clone()
    }

    /// Runs `send` once nothing is held and the socket has room.
    fn poll_in_turn<T>(
        &self,
        context: &mut Context,
        send: impl Fn() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let tcp = self.outlet.tcp();
        loop {
            ready!(tcp.poll_write_ready(context))?;
            match tcp.try_io(Interest::WRITABLE, || self.outlet.send_held().and_then(|()| send())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.outlet.abandon();
    }
}

impl Duplex for Socket {
    fn plain(&self) -> Option<&TcpStream> {
        Some(self.outlet.tcp())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inlet).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let (tcp, stand_in) = (self.outlet.tcp(), slices.iter().position(|it| is_stand_in(it)));
        let send = |slices, flags| SockRef::from(tcp).send_vectored_with_flags(slices, flags);
        match self.pipes.as_ref().zip(stand_in) {
            Some((pipes, 0)) => self.poll_in_turn(context, || pipes.drain(tcp, slices[0].len())),
            Some((_, at)) => {
                self.poll_in_turn(context, || send(&slices[..at], MSG_NOSIGNAL | MSG_MORE))
            }
            None if let Some(length) = self.outlet.hold(slices) => Poll::Ready(Ok(length)),
            None => self.poll_in_turn(context, || send(slices, MSG_NOSIGNAL)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_in_turn(context, || SockRef::from(self.outlet.tcp()).shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use std::{task::Waker, time::Duration};

    use tokio::{net::TcpListener, task::LocalSet};

    use super::*;
    use crate::proxy::io::at_once;

    #[tokio::test]
    async fn only_an_urgent_write_learns_of_a_reset() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tcp = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (peer, _) = listener.accept().await.unwrap();
        SockRef::from(&peer).set_linger(Some(Duration::ZERO)).unwrap();
        drop(peer);
        tcp.readable().await.unwrap();
        tcp.writable().await.unwrap();

        let tasks = LocalSet::new();
        let _entered = tasks.enter();
        let mut socket = Socket::new(tcp, None);
        let context = &mut Context::from_waker(Waker::noop());
        let mut write = || Pin::new(&mut socket).poll_write(context, b"POST");
        assert!(matches!(at_once(&mut write), Poll::Ready(Err(_))));
        assert!(matches!(write(), Poll::Ready(Ok(4))));
    }
}
