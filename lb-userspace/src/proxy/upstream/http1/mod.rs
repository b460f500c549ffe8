//! HTTP/1.1 towards a backend, on hyper's parser but in the request's own task.
//!
//! hyper's client gives each connection a task, two channels and buffers of its own, which keep
//! the proxy slower than nginx. Only what backends send is parsed here; hyper reads all that
//! clients send, and the framing that is written never comes from a client's header.

mod buffers;
mod framing;
mod outgoing;

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use hyper::{HeaderMap, Method, Response, StatusCode, Uri, body::Frame};
use tokio::io::{AsyncRead, ReadBuf};

use self::{
    framing::{Framing, Step},
    outgoing::Outgoing,
};
use super::{connections::Link, upload::Attempt};
use crate::proxy::io::{Pipes, Stream};

/// Takes most heads and short bodies whole, and leaves a long body to be spliced.
const FIRST_READ_BYTES: usize = 4 << 10;

/// Holds no task and no read buffer while it is idle.
pub struct Connection {
    stream: Stream,
    outgoing: Outgoing,
    /// Read, and not yet understood.
    unread: Bytes,
}

/// One request and its response. The connection goes back to its link if both end cleanly.
pub struct Exchange {
    connection: Option<Box<Connection>>,
    link: Rc<Link>,
    framing: Framing,
    keeps_alive: bool,
}

impl Connection {
    pub fn new(stream: Stream) -> Box<Self> {
        Box::new(Self { stream, outgoing: Outgoing::default(), unread: Bytes::new() })
    }

    /// The backend has neither closed it nor spoken out of turn. It costs no system call.
    pub fn is_quiet(&mut self) -> bool {
        if let Some(tcp) = self.stream.plain() {
            // Unlike a poll, this takes no lock to leave a waker.
            return tcp.try_read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
        }
        let mut context = Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(&mut context, &mut ReadBuf::new(&mut [0])).is_pending()
    }

    /// Moves bytes that need no parsing into a pipe, and gives their stand-in.
    fn splice(&self, framing: &mut Framing, pipes: Option<&Pipes>) -> Option<Bytes> {
        let (Framing::Length(left @ 1..) | Framing::Chunk(left @ 1..)) = framing else {
            return None;
        };
        let stand_in = pipes?.fill(self.stream.plain()?, *left)?;
        *left -= stand_in.len() as u64;
        Some(stand_in)
    }

    /// Adds to `unread`, and says whether there was anything to add.
    fn poll_fill(&mut self, context: &mut Context, most: usize) -> Poll<io::Result<bool>> {
        let read = ready!(buffers::poll_read(&mut self.stream, context, most))?;
        let has_read = !read.is_empty();
        self.unread =
            if self.unread.is_empty() { read } else { [&self.unread[..], &read].concat().into() };
        Poll::Ready(Ok(has_read))
    }
}

impl Exchange {
    pub fn begin(
        mut connection: Box<Connection>,
        link: Rc<Link>,
        (method, uri, headers): (&Method, &Uri, &HeaderMap),
        body: Attempt,
    ) -> Self {
        connection.outgoing.begin(method, uri, headers, body);
        Self {
            connection: Some(connection),
            link,
            framing: Framing::UntilClose,
            keeps_alive: false,
        }
    }

    /// Sends the request until the head of the response comes, which may be before its end.
    pub async fn head(&mut self, method: &Method, can_splice: bool) -> io::Result<Response<()>> {
        let connection = self.connection.as_mut().expect("it goes back only after the head");
        let can_splice = can_splice && connection.stream.plain().is_some();
        let head = poll_fn(|context| {
            connection.outgoing.send(&mut connection.stream, context)?;
            loop {
                if let Some(head) = framing::take_head(&mut connection.unread, method)? {
                    return Poll::Ready(io::Result::Ok(head));
                }
                let is_first = can_splice && connection.unread.is_empty();
                let most = if is_first { FIRST_READ_BYTES } else { usize::MAX };
                if !ready!(connection.poll_fill(context, most))? {
                    return Poll::Ready(Err(closed_early()));
                }
            }
        });
        let head = head.await?;
        let is_upgrade = head.response.status() == StatusCode::SWITCHING_PROTOCOLS;
        (self.framing, self.keeps_alive) = (head.framing, head.keeps_alive && !is_upgrade);
        Ok(head.response)
    }

    /// Some of the request may have reached the backend.
    pub fn has_sent(&self) -> bool {
        self.connection.as_ref().is_none_or(|connection| connection.outgoing.has_sent())
    }

    pub fn poll_frame(
        &mut self,
        context: &mut Context,
        pipes: Option<&Pipes>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(connection) = &mut self.connection else { return Poll::Ready(None) };
        connection.outgoing.send(&mut connection.stream, context)?;
        loop {
            match self.framing.step(&mut connection.unread)? {
                Step::Frame(frame) => return Poll::Ready(Some(Ok(frame))),
                Step::End => return Poll::Ready(None),
                Step::More if let Some(stand_in) = connection.splice(&mut self.framing, pipes) => {
                    return Poll::Ready(Some(Ok(Frame::data(stand_in))));
                }
                Step::More if ready!(connection.poll_fill(context, usize::MAX))? => {}
                Step::More if self.framing == Framing::UntilClose => return Poll::Ready(None),
                Step::More => return Poll::Ready(Some(Err(closed_early()))),
            }
        }
    }

    /// The backend has not had all of the request, and may have given up waiting for it.
    pub fn lacks_request(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| !connection.outgoing.is_finished())
    }

    /// The bytes of the body that are still to come, if that is known.
    pub fn remaining(&self) -> Option<u64> {
        match self.framing {
            Framing::Length(length) => Some(length),
            _ => None,
        }
    }

    /// After a 101: the stream, and what was read of it beyond the head.
    pub fn upgrade(mut self) -> Option<(Stream, Bytes)> {
        self.connection.take().map(|connection| (connection.stream, connection.unread))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        // Of a body that nobody wants, the part that is here already can be passed over.
        while let Ok(Step::Frame(_)) = self.framing.step(&mut connection.unread) {}
        let is_clean = connection.unread.is_empty() && connection.outgoing.is_finished();
        if self.keeps_alive && self.remaining() == Some(0) && is_clean {
            // Even an empty slice holds on to its buffer.
            connection.unread = Bytes::new();
            self.link.put_back(connection);
        }
    }
}

fn closed_early() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection too early")
}
