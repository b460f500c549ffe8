//! A response's body on its way to the client.

use std::{
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::{activity::InFlight, client::Client};
use crate::proxy::upstream::{Lease, Relayed, cause};

pub struct Download {
    pub content: Content,
    pub client: Rc<Client>,
    pub in_flight: InFlight,
}

pub enum Content {
    /// The proxy's own answer.
    Own(Bytes),
    /// The backend is busy with the request until this is dropped.
    Relayed { body: Relayed, lease: Lease },
}

impl Body for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { content, client, in_flight } = self.get_mut();
        let polled = match content {
            Content::Own(text) if text.is_empty() => Poll::Ready(None),
            Content::Own(text) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(text))))),
            Content::Relayed { body, lease } => {
                let polled = body.poll_frame(context, client.pipes.get().map(|it| &**it));
                match &polled {
                    Poll::Ready(Some(Err(error))) if body.is_at_fault(error) => {
                        lease.report_cut(&client.worker, &cause(error));
                    }
                    Poll::Ready(Some(Err(_))) | Poll::Pending => {}
                    Poll::Ready(Some(Ok(frame))) if frame.is_data() && !body.is_end_stream() => {}
                    Poll::Ready(_) => lease.backend().bodies.succeed(),
                }
                polled
            }
        };
        // hyper asks for the next frame once the client has made room for it.
        let wait = in_flight.wait();
        wait.set(polled.is_ready());
        if polled.is_ready() {
            wait.progress();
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
