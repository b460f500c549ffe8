//! Gathers what HTTP/2 writes in one turn.
//!
//! h2 flushes after every DATA frame. A full frame is nine bytes more than a TLS record holds, so
//! each would cost two records, a system call and a packet.

use std::{
    cell::{Cell, RefCell},
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Stream;

/// A whole number of TLS records.
pub const BATCH_BYTES: usize = 128 << 10;

thread_local! {
    /// A connection holds a buffer only while its client is behind, so most use this one.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A flush sends nothing: call [`Batched::poll_send`] after each poll of the writer.
#[derive(Clone)]
pub struct Batched(Rc<RefCell<Batch>>);

struct Batch {
    stream: Stream,
    bytes: Vec<u8>,
    sent: usize,
}

impl Batched {
    pub fn new(stream: Stream) -> Self {
        Self(Rc::new(RefCell::new(Batch { stream, bytes: Vec::new(), sent: 0 })))
    }

    pub fn poll_send(&self, context: &mut Context) -> Poll<io::Result<()>> {
        let batch = &mut *self.0.borrow_mut();
        ready!(batch.poll_empty(context))?;
        if batch.bytes.capacity() > 0 {
            SPARE.set(std::mem::take(&mut batch.bytes));
        }
        Pin::new(&mut batch.stream).poll_flush(context)
    }
}

impl Batch {
    fn poll_empty(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while let rest @ [_, ..] = &self.bytes[self.sent..] {
            match ready!(Pin::new(&mut self.stream).poll_write(context, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.sent += written,
            }
        }
        self.bytes.clear();
        self.sent = 0;
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Batched {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.borrow_mut().stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Batched {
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
        let batch = &mut *self.0.borrow_mut();
        if batch.bytes.len() == BATCH_BYTES {
            ready!(batch.poll_empty(context))?;
        }
        if batch.bytes.capacity() == 0 {
            batch.bytes = SPARE.take();
        }
        let before = batch.bytes.len();
        for slice in slices {
            let room = BATCH_BYTES - batch.bytes.len();
            batch.bytes.extend_from_slice(&slice[..slice.len().min(room)]);
        }
        Poll::Ready(Ok(batch.bytes.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.0.borrow_mut().stream).poll_shutdown(context)
    }
}
