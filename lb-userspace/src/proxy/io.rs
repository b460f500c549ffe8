//! Byte streams, and a way to watch one.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// TCP, with or without TLS.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub trait Observer {
    fn has_read(&self, _bytes: usize) {}
    fn has_written(&self) {}
    /// An error ends the wait.
    fn must_wait(&self, _: &mut Context) -> io::Result<()> {
        Ok(())
    }
}

pub struct Observed<T, O>(pub T, pub Arc<O>);

/// Runs the tasks of hyper's HTTP/2 on the worker that has the connection.
#[derive(Clone, Copy)]
pub struct ThisWorker;

impl<F: Future + 'static> hyper::rt::Executor<F> for ThisWorker {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}

impl<T, O: Observer> Observed<T, O> {
    fn report<R>(
        &self,
        context: &mut Context,
        outcome: Poll<io::Result<R>>,
        done: impl FnOnce(&O),
    ) -> Poll<io::Result<R>> {
        match outcome {
            Poll::Pending => self.1.must_wait(context)?,
            Poll::Ready(_) => done(&self.1),
        }
        outcome
    }
}

impl<T: AsyncRead + Unpin, O: Observer> AsyncRead for Observed<T, O> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.0).poll_read(context, buffer);
        self.report(context, outcome, |observer| observer.has_read(buffer.filled().len() - before))
    }
}

impl<T: AsyncWrite + Unpin, O: Observer> AsyncWrite for Observed<T, O> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.0).poll_write(context, bytes);
        self.report(context, outcome, O::has_written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let outcome = match slices {
            [only] => Pin::new(&mut self.0).poll_write(context, only),
            _ => Pin::new(&mut self.0).poll_write_vectored(context, slices),
        };
        self.report(context, outcome, O::has_written)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
