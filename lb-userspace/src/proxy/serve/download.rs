//! A response's body on its way to the client.

use std::{
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::{activity::InFlight, client::Client};
use crate::proxy::{
    clock,
    upstream::{Lease, Relayed, cause},
};

/// A backend may give up on a client that keeps it waiting so long.
const STALL: Duration = Duration::from_secs(1);

pub struct Download {
    content: Content,
    client: Rc<Client>,
    in_flight: InFlight,
    last_frame: Duration,
    has_stalled: bool,
}

pub enum Content {
    /// The proxy's own answer.
    Own(Bytes),
    /// The backend is busy with the request until this is dropped.
    Relayed { body: Relayed, lease: Lease },
}

impl Download {
    pub fn new(content: Content, client: Rc<Client>, in_flight: InFlight) -> Self {
        Self { content, client, in_flight, last_frame: Duration::ZERO, has_stalled: false }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { content, client, in_flight, last_frame, has_stalled } = self.get_mut();
        // hyper asks for the next frame once the client has made room for it.
        let wait = in_flight.wait();
        *has_stalled |= wait.is_on() && clock::coarse() - *last_frame >= STALL;
        let polled = match content {
            Content::Own(text) if text.is_empty() => Poll::Ready(None),
            Content::Own(text) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(text))))),
            Content::Relayed { body, lease } => {
                let polled = body.poll_frame(context, client.pipes.get().map(|it| &**it));
                match &polled {
                    Poll::Ready(Some(Err(error))) if !*has_stalled && body.is_at_fault(error) => {
                        lease.report_cut(&client.worker, &cause(error));
                    }
                    Poll::Ready(Some(Err(_))) | Poll::Pending => {}
                    Poll::Ready(Some(Ok(frame))) if frame.is_data() && !body.is_end_stream() => {}
                    Poll::Ready(_) => lease.backend().bodies.succeed(),
                }
                polled
            }
        };
        wait.set(polled.is_ready());
        if polled.is_ready() {
            wait.progress();
            *last_frame = clock::coarse();
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Own(text) => text.is_empty(),
            Content::Relayed { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Own(text) => SizeHint::with_exact(text.len() as u64),
            Content::Relayed { body, .. } => body.size_hint(),
        }
    }
}
