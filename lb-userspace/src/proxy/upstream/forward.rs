//! Sends a request to a pool, and to another of its backends where that is safe.

use std::{error::Error, io, pin::pin, sync::Arc, time::Duration};

use hyper::{
    Request, Response, StatusCode, Uri, Version,
    body::Incoming,
    header::{self, HeaderValue},
    http::{request::Parts, uri::Scheme},
};
use tokio::time::{Instant, timeout, timeout_at};
use tower::retry::budget::Budget;

use super::{Choice, Lease, Upload, connections::Sender, upload::Attempt};
use crate::{
    config::{Scheduler, http::HttpVersion},
    proxy::{
        live::{Pool, Rejection, Target, View},
        serve::{Worker, headers, with_path},
    },
    tls,
};

/// A kept connection may have been closed just as it was used. That is nobody's failure.
const STALE_CONNECTIONS: usize = 3;

pub struct Call<'a> {
    pub worker: &'a Worker,
    pub pool: &'a Arc<Pool>,
    /// In the form of HTTP/1.1, with a `Host`.
    pub head: &'a Parts,
    pub upload: &'a Upload,
    pub choice: Choice<'a>,
    pub timeout: Duration,
    pub retries: u8,
    pub is_grpc: bool,
    pub is_websocket: bool,
}

pub struct Forwarded {
    pub response: Response<Incoming>,
    pub lease: Lease,
}

enum Failure {
    /// The backend cannot have acted on the request.
    Unsent(String),
    Broken(String),
    Timeout,
    Client(Rejection),
}

impl Call<'_> {
    pub async fn send(&self) -> Result<Forwarded, Rejection> {
        let Some(settings) = self.pool.view.load().settings.breaker else {
            return self.send_until_answered().await;
        };
        let breaker = &self.pool.breaker;
        let permit =
            breaker.admit(&settings, Instant::now().into()).ok_or(Rejection::BreakerOpen)?;
        let outcome = self.send_until_answered().await;
        let failed = match &outcome {
            Ok(forwarded) => is_failure(forwarded.response.status()),
            Err(Rejection::BackendFailed | Rejection::BackendTimeout) => true,
            Err(_) => return outcome,
        };
        breaker.record(&settings, permit, failed, Instant::now().into());
        outcome
    }

    async fn send_until_answered(&self) -> Result<Forwarded, Rejection> {
        let Self { worker, pool, .. } = *self;
        let mut lease = Lease::first(worker, pool, self.choice).await?;
        let mut view = pool.view.load_full();
        view.budget(worker.number).deposit();
        let mut tried = Vec::new();
        loop {
            let is_idempotent = self.head.method.is_idempotent();
            let (outcome, is_worth_retrying) = match self.try_backend(&view, &mut lease).await {
                Ok(response) => {
                    let status = response.status();
                    self.count(&view, &lease, status);
                    (Ok(response), is_idempotent && matches!(status.as_u16(), 502..=504))
                }
                Err(Failure::Client(fault)) => return Err(fault),
                Err(Failure::Timeout) => {
                    lease.report(worker, pool, "no response in time".into());
                    return Err(Rejection::BackendTimeout);
                }
                Err(Failure::Unsent(cause)) => {
                    lease.report(worker, pool, cause);
                    (Err(Rejection::BackendFailed), true)
                }
                Err(Failure::Broken(cause)) => {
                    lease.report(worker, pool, cause);
                    (Err(Rejection::BackendFailed), is_idempotent)
                }
            };
            if is_worth_retrying
                && self.upload.can_replay()
                && lease.move_on(worker, pool, self.choice.hash, &mut tried, self.retries)
            {
                self.upload.recall();
                view = pool.view.load_full();
                continue;
            }
            return outcome.map(|response| Forwarded { response, lease });
        }
    }

    fn count(&self, view: &View, lease: &Lease, status: StatusCode) {
        self.pool.responses.count(status);
        lease.backend().responses.count(status);
        match is_failure(status) {
            true => lease.fail(self.worker, view),
            false => lease.backend().succeed(),
        }
    }

    async fn try_backend(
        &self,
        view: &View,
        lease: &mut Lease,
    ) -> Result<Response<Incoming>, Failure> {
        let http2 = match view.settings.protocol {
            HttpVersion::Auto => self.is_grpc,
            HttpVersion::Http1 => false,
            HttpVersion::Http2 => true,
        } && !self.is_websocket;
        let mut stale = 0;
        loop {
            let kept = (http2 || stale == 0).then(|| lease.link.reuse(http2)).flatten();
            let was_kept = kept.is_some();
            let mut sender = match kept {
                Some(sender) => sender,
                None => Box::pin(timeout(view.settings.connect_timeout, lease.link.connect(http2)))
                    .await
                    .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
                    .map_err(|error| {
                        Failure::Unsent(format!("cannot connect: {}", cause(&error)))
                    })?,
            };
            let request = self.request(view, lease.target(), http2).map_err(Failure::Client)?;
            let began = Instant::now();
            let failure = match self.exchange(&mut sender, request, began).await {
                Ok(response) => {
                    let follows_latency =
                        view.picker.schedule().scheduler() == Scheduler::LeastLatency;
                    if follows_latency && !is_failure(response.status()) {
                        // A client's slow upload says nothing about the backend.
                        let given = self.upload.given_since().map_or(began, |at| at.max(began));
                        lease.backend().time(given.elapsed());
                    }
                    lease.sender = Some(sender);
                    return Ok(response);
                }
                Err(failure) => self.upload.fault().map_or(failure, Failure::Client),
            };
            let may_repeat = match failure {
                Failure::Unsent(_) => was_kept || http2,
                Failure::Broken(_) => was_kept && !http2 && self.head.method.is_idempotent(),
                Failure::Timeout | Failure::Client(_) => false,
            };
            stale += 1;
            if !may_repeat || stale > STALE_CONNECTIONS || !self.upload.recall() {
                return Err(failure);
            }
        }
    }

    async fn exchange(
        &self,
        sender: &mut Sender,
        request: Request<Attempt>,
        began: Instant,
    ) -> Result<Response<Incoming>, Failure> {
        let outcome = match sender {
            Sender::Http1(sender) => self.in_time(began, sender.try_send_request(request)).await,
            Sender::Http2(shared) => {
                let sending = shared.sender.borrow_mut().try_send_request(request);
                self.in_time(began, sending).await
            }
        };
        let mut error = match outcome.ok_or(Failure::Timeout)? {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        let is_unsent = error.take_message().is_some();
        let error = error.into_error();
        if !is_unsent && !was_refused(&error) {
            return Err(Failure::Broken(cause(&error)));
        }
        if let Sender::Http2(shared) = sender {
            shared.is_spent.set(true);
        }
        Err(Failure::Unsent(cause(&error)))
    }

    /// The time runs from the last piece of the body.
    async fn in_time<F: Future>(&self, began: Instant, response: F) -> Option<F::Output> {
        let (mut response, mut since) = (pin!(response), began);
        loop {
            match timeout_at(since + self.timeout, &mut response).await {
                Ok(response) => return Some(response),
                Err(_) => since = self.upload.given_since().filter(|given| *given > since)?,
            }
        }
    }

    fn request(
        &self,
        view: &View,
        target: &Target,
        http2: bool,
    ) -> Result<Request<Attempt>, Rejection> {
        let (mut headers, mut uri) = (self.head.headers.clone(), self.head.uri.clone());
        if let Some(base) = &view.settings.url_path {
            let own = HeaderValue::from_str(target.authority.as_str()).expect("an authority");
            if let Some(asked_for) = headers.insert(header::HOST, own) {
                headers.entry(headers::FORWARDED_HOST).or_insert(asked_for);
            }
            uri = with_path(&uri, base, if uri.path() == "/" { "" } else { uri.path() })?;
        }
        if http2 {
            let host = headers.remove(header::HOST);
            let host =
                host.as_ref().map_or(target.authority.as_str().as_bytes(), HeaderValue::as_bytes);
            let scheme = if target.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
            let whole = Uri::builder().scheme(scheme).authority(host);
            let path = uri.into_parts().path_and_query.ok_or(Rejection::BadPath)?;
            uri = whole.path_and_query(path).build().map_err(|_| Rejection::BadHost)?;
        } else if self.upload.has_unknown_length() {
            // Left to itself, hyper sends no body with a GET of unknown length.
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let mut request = Request::new(self.upload.attempt());
        *request.method_mut() = self.head.method.clone();
        *request.version_mut() = if http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        (*request.uri_mut(), *request.headers_mut()) = (uri, headers);
        Ok(request)
    }
}

/// 501 and 505 answer a strange request, and anyone can make one.
fn is_failure(status: StatusCode) -> bool {
    status.is_server_error() && !matches!(status.as_u16(), 501 | 505)
}

/// HTTP/2 promises that these streams were not processed (RFC 9113, 8.7).
fn was_refused(error: &hyper::Error) -> bool {
    error.source().and_then(|source| source.downcast_ref::<h2::Error>()).is_some_and(|error| {
        error.is_remote()
            && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

/// The innermost cause, which is the one that says most.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    match (error.downcast_ref(), inner.map(|inner| inner as &dyn Error).or(error.source())) {
        (Some(error), _) => tls::describe(error, "server_name"),
        (None, Some(inner)) => cause(inner),
        (None, None) => error.to_string(),
    }
}
