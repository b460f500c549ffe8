//! The body of a backend's response, in either version of HTTP.

use std::{
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{connections::Multiplexed, http1::Exchange};

pub enum Relayed {
    Http1(Exchange),
    Http2 { body: Incoming, _stream: Rc<Multiplexed> },
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Http1(exchange) => exchange.poll_frame(context),
            Self::Http2 { body, .. } => {
                Pin::new(body).poll_frame(context).map_err(io::Error::other)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(exchange) => exchange.remaining() == Some(0),
            Self::Http2 { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(exchange) => {
                exchange.remaining().map(SizeHint::with_exact).unwrap_or_default()
            }
            Self::Http2 { body, .. } => body.size_hint(),
        }
    }
}
