//! A way to watch a stream.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub trait Observer {
    fn has_read(&self, _bytes: usize) {}
    fn has_written(&self) {}
    /// An error ends the wait.
    fn must_wait(&self, _: &mut Context) -> io::Result<()> {
        Ok(())
    }
}

pub struct Observed<T, O>(pub T, pub Arc<O>);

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
        let outcome = Pin::new(&mut self.0).poll_write_vectored(context, slices);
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
