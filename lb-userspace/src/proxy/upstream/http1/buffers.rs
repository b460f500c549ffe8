//! A worker's few read buffers, which all its connections share, so that they stay in the cache.

use std::{
    cell::RefCell,
    io,
    pin::pin,
    task::{Context, Poll, ready},
};

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use crate::proxy::io::Stream;

const BUFFER_BYTES: usize = 128 << 10;
/// Less is copied out, or a slow client could hold a whole buffer for each byte.
const LENT_BYTES: usize = BUFFER_BYTES / 4;
const KEPT_BUFFERS: usize = 16;

thread_local! {
    static BUFFERS: RefCell<Vec<BytesMut>> = const { RefCell::new(Vec::new()) };
}

/// Empty at the end of the stream.
pub fn poll_read(
    stream: &mut Stream,
    context: &mut Context,
    most: usize,
) -> Poll<io::Result<Bytes>> {
    BUFFERS.with_borrow_mut(|buffers| {
        let free = buffers.iter_mut().position(|buffer| buffer.try_reclaim(BUFFER_BYTES));
        let free = free.unwrap_or_else(|| {
            // One that is forgotten here is freed by the last client that has a part of it.
            buffers.truncate(KEPT_BUFFERS - 1);
            buffers.insert(0, BytesMut::with_capacity(BUFFER_BYTES));
            0
        });
        let buffer = &mut buffers[free];
        if ready!(pin!(stream.read_buf(&mut buffer.limit(most))).poll(context))? >= LENT_BYTES {
            return Poll::Ready(Ok(buffer.split().freeze()));
        }
        let copy = Bytes::copy_from_slice(buffer);
        buffer.clear();
        Poll::Ready(Ok(copy))
    })
}
