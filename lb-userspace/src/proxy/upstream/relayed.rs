//! The body of a backend's response, in either version of HTTP.

use std::{
    error::Error,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{connections::Multiplexed, http1::Exchange};
use crate::proxy::io::Pipes;

pub enum Relayed {
    Http1(Exchange),
    Http2 { body: Incoming, _stream: Rc<Multiplexed> },
}

impl Relayed {
    /// With `pipes`, a frame may be a stand-in for bytes that wait in them.
    pub fn poll_frame(
        &mut self,
        context: &mut Context,
        pipes: Option<&Pipes>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self {
            Self::Http1(exchange) => exchange.poll_frame(context, pipes),
            Self::Http2 { body, .. } => {
                Pin::new(body).poll_frame(context).map_err(io::Error::other)
            }
        }
    }

    /// Whether the backend is to blame for what [`Relayed::poll_frame`] gave. It is not for a
    /// request that broke off, nor for cancelling a call whose deadline has passed.
    pub fn is_at_fault(&self, error: &io::Error) -> bool {
        match self {
            Self::Http1(exchange) => !exchange.lacks_request(),
            Self::Http2 { .. } => {
                let cause = error.source().and_then(|it| it.downcast_ref::<h2::Error>());
                cause.is_some_and(|it| {
                    it.is_io() || it.is_remote() && it.reason() != Some(h2::Reason::CANCEL)
                })
            }
        }
    }

    pub fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(exchange) => exchange.remaining() == Some(0),
            Self::Http2 { body, .. } => body.is_end_stream(),
        }
    }

    pub fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(exchange) => {
                exchange.remaining().map(SizeHint::with_exact).unwrap_or_default()
            }
            Self::Http2 { body, .. } => body.size_hint(),
        }
    }
}
