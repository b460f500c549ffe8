//! Writes a request, without ever keeping its response from being read.

use std::{
    io::{self, IoSlice, Write},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use hyper::{HeaderMap, Method, Uri, body::Body, header};
use tokio::io::AsyncWrite;

use crate::proxy::{
    io::{Stream, at_once},
    upstream::upload::Attempt,
};

/// Sends `text`, `data` and `tail` in that order, then takes the next frame of `body`.
#[derive(Default)]
pub struct Outgoing {
    text: Vec<u8>,
    text_sent: usize,
    data: Bytes,
    tail: &'static [u8],
    body: Option<Attempt>,
    /// What `Content-Length` still promises; `None` in chunks.
    promised: Option<u64>,
    state: State,
    has_sent: bool,
    is_idempotent: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    Sending,
    #[default]
    Finished,
    /// The backend takes no more, and may have said why.
    Refused,
    /// The body did not come as promised.
    Failed,
}

impl Outgoing {
    pub fn begin(&mut self, method: &Method, uri: &Uri, headers: &HeaderMap, body: Attempt) {
        (self.promised, self.state, self.has_sent) =
            (body.size_hint().exact(), State::Sending, false);
        self.is_idempotent = method.is_idempotent();
        let text = &mut self.text;
        let target = uri.path_and_query().map_or("/", |target| target.as_str());
        for part in [method.as_str(), " ", target, " HTTP/1.1\r\n"] {
            text.extend_from_slice(part.as_bytes());
        }
        let expects_body = write_fields(text, headers)
            || matches!(*method, Method::POST | Method::PUT | Method::PATCH);
        match self.promised {
            Some(0) if !expects_body => {}
            Some(length) => write!(text, "content-length: {length}\r\n").expect("a vector"),
            None => text.extend_from_slice(b"transfer-encoding: chunked\r\n"),
        }
        text.extend_from_slice(b"\r\n");
        self.body = (self.promised != Some(0)).then_some(body);
    }

    /// Sends what can be sent now. It fails if the body does, or if nothing at all can be sent.
    pub fn send(&mut self, stream: &mut Stream, context: &mut Context) -> io::Result<()> {
        while self.state == State::Sending {
            // Asking before the head is written lets a short body share its packet.
            let has_room = self.data.is_empty() && self.tail.is_empty();
            let is_starved = has_room
                && !self.take_frame(context).inspect_err(|_| self.state = State::Failed)?;
            // A request that must not arrive twice can be retried only if it surely never left.
            let written = match self.has_sent || self.is_idempotent {
                true => self.poll_write(stream, context),
                false => at_once(|| self.poll_write(stream, context)),
            };
            match written {
                Poll::Ready(Ok(())) if self.body.is_none() => self.state = State::Finished,
                Poll::Ready(Ok(())) if !is_starved => {}
                Poll::Ready(Ok(())) | Poll::Pending => break,
                Poll::Ready(Err(error)) if !self.has_sent => return Err(error),
                Poll::Ready(Err(_)) => (self.state, self.body) = (State::Refused, None),
            }
        }
        Ok(())
    }

    pub fn has_sent(&self) -> bool {
        self.has_sent
    }

    pub fn is_finished(&self) -> bool {
        self.state == State::Finished
    }

    /// Returns whether the body had a frame ready, or has ended.
    fn take_frame(&mut self, context: &mut Context) -> io::Result<bool> {
        let Some(body) = &mut self.body else { return Ok(false) };
        let Poll::Ready(frame) = Pin::new(body).poll_frame(context) else { return Ok(false) };
        let mismatch = || io::Error::other("the body's length is not as promised");
        match (frame.transpose()?.map(|frame| frame.into_data()), &mut self.promised) {
            (Some(Ok(data)), _) if data.is_empty() => {}
            (Some(Ok(data)), Some(promised)) => {
                *promised = promised.checked_sub(data.len() as u64).ok_or_else(mismatch)?;
                self.body.take_if(|_| *promised == 0);
                self.data = data;
            }
            (Some(Ok(data)), None) => {
                write!(self.text, "{:x}\r\n", data.len())?;
                (self.data, self.tail) = (data, b"\r\n");
            }
            (_, Some(_)) => return Err(mismatch()),
            (last, None) => {
                self.text.extend_from_slice(b"0\r\n");
                if let Some(trailers) =
                    last.as_ref().and_then(|it| it.as_ref().err()?.trailers_ref())
                {
                    write_fields(&mut self.text, trailers);
                }
                self.text.extend_from_slice(b"\r\n");
                self.body = None;
            }
        }
        Ok(true)
    }

    fn poll_write(&mut self, stream: &mut Stream, context: &mut Context) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(stream);
        loop {
            let text = &self.text[self.text_sent..];
            let mut written = match [text, &self.data, self.tail] {
                [[], [], []] => break,
                [only, [], []] | [[], only, []] => {
                    ready!(stream.as_mut().poll_write(context, only))
                }
                all => ready!(stream.as_mut().poll_write_vectored(context, &all.map(IoSlice::new))),
            }?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            let mut take = |length: usize| {
                let taken = length.min(written);
                written -= taken;
                taken
            };
            self.text_sent += take(text.len());
            self.data.advance(take(self.data.len()));
            self.tail = &self.tail[take(self.tail.len())..];
            self.has_sent = true;
        }
        self.text.clear();
        (self.text_sent, self.data) = (0, Bytes::new());
        stream.poll_flush(context)
    }
}

/// Leaves out those that frame a message, and says whether there were any.
fn write_fields(text: &mut Vec<u8>, headers: &HeaderMap) -> bool {
    let mut had_framing = false;
    for (name, value) in headers {
        if matches!(*name, header::CONTENT_LENGTH | header::TRANSFER_ENCODING) {
            had_framing = true;
            continue;
        }
        for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
            text.extend_from_slice(part);
        }
    }
    had_framing
}
