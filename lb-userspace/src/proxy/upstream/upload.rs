//! A request's body on its way to a backend. Its start is kept, so that it can be sent again.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::Instant;

use crate::proxy::{
    live::Rejection,
    serve::{Wait, headers},
};

/// A longer body is not sent twice.
const KEPT_BYTES: usize = 64 << 10;

/// An empty one costs nothing.
#[derive(Default)]
pub struct Upload(Option<Rc<RefCell<Source>>>);

/// The body of one try. Making the next one ends it.
pub struct Attempt {
    source: Option<Rc<RefCell<Source>>>,
    number: u32,
    replay: Bytes,
}

struct Source {
    body: Incoming,
    length: SizeHint,
    most: u64,
    received: u64,
    /// All that was received so far, or `None` if that is too much. A copy, because each
    /// frame holds on to a whole buffer.
    kept: Option<Vec<u8>>,
    most_kept: usize,
    attempt: u32,
    ended: bool,
    last_frame: Instant,
    fault: Option<Rejection>,
    wait: Wait,
    /// A pause is no fault of the client.
    may_rest: bool,
}

impl Upload {
    pub fn new(
        body: Incoming,
        most: Option<u64>,
        may_rest: bool,
        wait: impl FnOnce() -> Wait,
    ) -> Result<Self, Rejection> {
        if body.is_end_stream() {
            return Ok(Self(None));
        }
        let (length, most) = (body.size_hint(), most.unwrap_or(u64::MAX));
        if length.lower() > most {
            return Err(Rejection::BodyTooLarge);
        }
        Ok(Self(Some(Rc::new(RefCell::new(Source {
            body,
            most_kept: if length.lower() > KEPT_BYTES as u64 { 0 } else { KEPT_BYTES },
            length,
            most,
            received: 0,
            kept: Some(Vec::new()),
            attempt: 0,
            ended: false,
            last_frame: Instant::now(),
            fault: None,
            wait: wait(),
            may_rest,
        })))))
    }

    /// Reads all of it now, so that it can be sent any number of times. Trailers are dropped.
    pub async fn keep_whole(&self, most: usize) -> Result<(), Rejection> {
        let Some(source) = &self.0 else { return Ok(()) };
        {
            let mut source = source.borrow_mut();
            (source.most_kept, source.most) = (most, source.most.min(most as u64));
            if source.length.lower() > source.most {
                return Err(Rejection::BodyTooLarge);
            }
        }
        while let Some(frame) = poll_fn(|context| source.borrow_mut().poll_next(context)).await {
            frame?;
        }
        let mut source = source.borrow_mut();
        source.length = SizeHint::with_exact(source.received);
        Ok(())
    }

    pub fn attempt(&self) -> Attempt {
        let Some(source) = &self.0 else {
            return Attempt { source: None, number: 0, replay: Bytes::new() };
        };
        let mut state = source.borrow_mut();
        state.attempt += 1;
        let replay = state.kept.clone().unwrap_or_default().into();
        Attempt { source: Some(source.clone()), number: state.attempt, replay }
    }

    /// Takes the body from the try under way, if all of it can be sent again.
    pub fn recall(&self) -> bool {
        let Some(source) = &self.0 else { return true };
        let mut source = source.borrow_mut();
        source.attempt += u32::from(source.kept.is_some());
        source.kept.is_some()
    }

    pub fn can_replay(&self) -> bool {
        self.0.as_ref().is_none_or(|source| source.borrow().kept.is_some())
    }

    /// What the client did wrong, which is then no fault of the backend.
    pub fn fault(&self) -> Option<Rejection> {
        self.0.as_ref()?.borrow().fault
    }

    /// Since when the backend has had all that there is to give it.
    pub fn given_since(&self) -> Option<Instant> {
        let source = self.0.as_ref()?.borrow();
        Some(if source.wait.is_on() { Instant::now() } else { source.last_frame })
    }
}

impl Source {
    fn poll_next(
        &mut self,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Rejection>>> {
        if let Some(fault) = self.fault {
            return Poll::Ready(Some(Err(fault)));
        }
        if self.ended {
            return Poll::Ready(None);
        }
        let polled = Pin::new(&mut self.body).poll_frame(context);
        self.wait.set(polled.is_pending() && !self.may_rest);
        let frame = ready!(polled);
        if frame.is_none() || self.body.is_end_stream() {
            self.wait.finish();
        }
        let Some(frame) = frame else {
            self.ended = true;
            return Poll::Ready(None);
        };
        self.wait.progress();
        self.last_frame = Instant::now();
        let frame = frame.map_err(|_| Rejection::BadFraming).and_then(|frame| self.note(frame));
        self.fault = frame.as_ref().err().copied();
        Poll::Ready(Some(frame))
    }

    fn note(&mut self, mut frame: Frame<Bytes>) -> Result<Frame<Bytes>, Rejection> {
        if let Some(trailers) = frame.trailers_mut() {
            headers::remove_forgeable(trailers, false);
        }
        let Some(data) = frame.data_ref() else { return Ok(frame) };
        self.received += data.len() as u64;
        match &mut self.kept {
            _ if self.received > self.most => return Err(Rejection::BodyTooLarge),
            Some(kept) if kept.len() + data.len() <= self.most_kept => kept.extend_from_slice(data),
            kept => *kept = None,
        }
        Ok(frame)
    }
}

impl Body for Attempt {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if !self.replay.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.replay)))));
        }
        let Some(source) = &self.source else { return Poll::Ready(None) };
        let mut source = source.borrow_mut();
        if source.attempt != self.number {
            return Poll::Ready(Some(Err(io::Error::other("another backend has the request"))));
        }
        let frame = ready!(source.poll_next(context));
        if matches!(&frame, Some(Ok(frame)) if frame.is_trailers()) {
            source.kept = None;
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|fault| io::Error::other(fault.meaning()))))
    }

    fn is_end_stream(&self) -> bool {
        let has_ended = |source: &Rc<RefCell<Source>>| {
            let source = source.borrow();
            let is_over = source.ended || source.body.is_end_stream();
            is_over && source.fault.is_none() && source.attempt == self.number
        };
        self.replay.is_empty() && self.source.as_ref().is_none_or(has_ended)
    }

    /// hyper asks only before the first frame.
    fn size_hint(&self) -> SizeHint {
        self.source.as_ref().map_or(SizeHint::with_exact(0), |it| it.borrow().length)
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let Some(source) = &self.source else { return };
        let mut source = source.borrow_mut();
        if source.attempt == self.number {
            source.wait.set(false);
        }
    }
}
