//! Sends a request to a pool, and to another of its backends where that is safe.

use std::{
    borrow::Cow,
    error::Error,
    io,
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use hyper::{
    HeaderMap, Request, Response, StatusCode, Uri, Version,
    header::{self, HeaderValue},
    http::{request::Parts, uri::Scheme},
};
use tokio::time::{Instant, timeout, timeout_at};
use tower::retry::budget::Budget;

use super::{
    Choice, Lease, Relayed, Upload,
    connections::Link,
    http1::{Connection, Exchange},
    upload::Attempt,
};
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
    pub timeout: Option<Duration>,
    pub retries: u8,
    pub is_grpc: bool,
    pub is_websocket: bool,
    /// The client takes a body from pipes.
    pub can_splice: bool,
}

pub struct Forwarded {
    pub response: Response<Relayed>,
    pub lease: Lease,
}

enum Failure {
    Unreached(String),
    /// The backend cannot have acted on the request.
    Unsent(String),
    Broken(String),
    Timeout,
    Client(Rejection),
}

impl Call<'_> {
    pub async fn send(&self) -> Result<Forwarded, Rejection> {
        let view = self.pool.view.load_full();
        let (breaker, settings) = (&self.pool.breaker, view.settings.breaker);
        let permit = settings
            .map(|it| breaker.admit(&it, Instant::now().into()).ok_or(Rejection::BreakerOpen));
        let permit = permit.transpose()?;
        let outcome = self.send_until_answered(view).await;
        let Some((settings, permit)) = settings.zip(permit) else { return outcome };
        let failed = match &outcome {
            Ok(forwarded) => is_failure(forwarded.response.status()),
            Err(Rejection::BackendFailed | Rejection::BackendTimeout) => true,
            Err(_) => return outcome,
        };
        breaker.record(&settings, permit, failed, Instant::now().into());
        outcome
    }

    async fn send_until_answered(&self, mut view: Arc<View>) -> Result<Forwarded, Rejection> {
        let Self { worker, pool, .. } = *self;
        let mut lease = Lease::first(worker, pool, &mut view, self.choice).await?;
        view.budget(worker.number).deposit();
        let mut tried = Vec::new();
        loop {
            let is_idempotent = self.head.method.is_idempotent();
            let (outcome, is_worth_retrying) = match self.try_backend(&view, &lease).await {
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
                Err(Failure::Unreached(cause) | Failure::Unsent(cause)) => {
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
            false => lease.backend().heads.succeed(),
        }
    }

    async fn try_backend(&self, view: &View, lease: &Lease) -> Result<Response<Relayed>, Failure> {
        let is_http2 = match view.settings.protocol {
            HttpVersion::Auto => self.is_grpc,
            HttpVersion::Http1 => false,
            HttpVersion::Http2 => true,
        } && !self.is_websocket;
        let mut stale = 0;
        loop {
            let began = Instant::now();
            let (outcome, may_be_stale) = match is_http2 {
                true => (Box::pin(self.by_http2(view, &lease.link, began)).await, true),
                false => {
                    let reuse = || lease.link.reuse_http1(self.head.method.is_idempotent());
                    let kept = (stale == 0).then(reuse).flatten();
                    let was_kept = kept.is_some();
                    (self.by_http1(view, &lease.link, kept, began).await, was_kept)
                }
            };
            let failure = match outcome {
                Ok(response) => {
                    let scheduler = view.picker.schedule().scheduler();
                    if scheduler == Scheduler::LeastLatency && !is_failure(response.status()) {
                        // A client's slow upload says nothing about the backend.
                        let given = self.upload.given_since().map_or(began, |at| at.max(began));
                        lease.backend().time(given.elapsed());
                    }
                    return Ok(response);
                }
                Err(failure) => self.upload.fault().map_or(failure, Failure::Client),
            };
            let is_safe = match failure {
                Failure::Unsent(_) => true,
                Failure::Broken(_) => !is_http2 && self.head.method.is_idempotent(),
                Failure::Unreached(_) | Failure::Timeout | Failure::Client(_) => false,
            };
            stale += 1;
            if !(may_be_stale && is_safe && stale <= STALE_CONNECTIONS && self.upload.recall()) {
                return Err(failure);
            }
        }
    }

    async fn by_http1(
        &self,
        view: &View,
        link: &Rc<Link>,
        kept: Option<Box<Connection>>,
        began: Instant,
    ) -> Result<Response<Relayed>, Failure> {
        let connection = match kept {
            Some(connection) => connection,
            None => connect(view, Box::pin(link.connect_http1())).await?,
        };
        let mut exchange = {
            let (uri, headers) = self.addressed(view, &link.target)?;
            let head = (&self.head.method, &*uri, &*headers);
            Exchange::begin(connection, link.clone(), head, self.upload.attempt())
        };
        let method = &self.head.method;
        let head = self.in_time(began, pin!(exchange.head(method, self.can_splice))).await;
        match head.ok_or(Failure::Timeout)? {
            Ok(head) => Ok(head.map(|()| Relayed::Http1(exchange))),
            Err(error) if exchange.has_sent() => Err(Failure::Broken(cause(&error))),
            Err(error) => Err(Failure::Unsent(cause(&error))),
        }
    }

    async fn by_http2(
        &self,
        view: &View,
        link: &Link,
        began: Instant,
    ) -> Result<Response<Relayed>, Failure> {
        let shared = match link.reuse_http2() {
            Some(shared) => shared,
            None => connect(view, Box::pin(link.connect_http2())).await?,
        };
        let request = self.http2_request(view, &link.target)?;
        let sending = shared.sender.borrow_mut().try_send_request(request);
        let mut error = match self.in_time(began, pin!(sending)).await.ok_or(Failure::Timeout)? {
            Ok(response) => {
                return Ok(response.map(|body| Relayed::Http2 { body, _stream: shared }));
            }
            Err(error) => error,
        };
        let is_unsent = error.take_message().is_some();
        let error = error.into_error();
        if !is_unsent && !was_refused(&error) {
            return Err(Failure::Broken(cause(&error)));
        }
        shared.is_spent.set(true);
        Err(Failure::Unsent(cause(&error)))
    }

    /// The time runs from the last piece of the body.
    async fn in_time<F: Future>(
        &self,
        mut since: Instant,
        mut response: Pin<&mut F>,
    ) -> Option<F::Output> {
        let Some(limit) = self.timeout else { return Some(response.await) };
        loop {
            match timeout_at(since + limit, &mut response).await {
                Ok(response) => return Some(response),
                Err(_) => since = self.upload.given_since().filter(|given| *given > since)?,
            }
        }
    }

    /// A backend that was given as a URL gets its own host and path.
    fn addressed(
        &self,
        view: &View,
        target: &Target,
    ) -> Result<(Cow<'_, Uri>, Cow<'_, HeaderMap>), Failure> {
        let Parts { uri, headers, .. } = self.head;
        let Some(base) = &view.settings.url_path else {
            return Ok((Cow::Borrowed(uri), Cow::Borrowed(headers)));
        };
        let mut headers = headers.clone();
        let own = HeaderValue::from_str(target.authority.as_str()).expect("an authority");
        if let Some(asked_for) = headers.insert(header::HOST, own) {
            headers.entry(headers::FORWARDED_HOST).or_insert(asked_for);
        }
        let uri = with_path(uri, base, if uri.path() == "/" { "" } else { uri.path() });
        Ok((Cow::Owned(uri.map_err(Failure::Client)?), Cow::Owned(headers)))
    }

    fn http2_request(&self, view: &View, target: &Target) -> Result<Request<Attempt>, Failure> {
        let (uri, headers) = self.addressed(view, target)?;
        let mut request = Request::new(self.upload.attempt());
        (*request.method_mut(), *request.version_mut()) =
            (self.head.method.clone(), Version::HTTP_2);
        *request.headers_mut() = headers.into_owned();
        let host = request.headers_mut().remove(header::HOST);
        let whole = Uri::builder()
            .scheme(if target.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP })
            .authority(
                host.as_ref().map_or(target.authority.as_str().as_bytes(), HeaderValue::as_bytes),
            )
            .path_and_query(
                uri.path_and_query().cloned().ok_or(Failure::Client(Rejection::BadPath))?,
            );
        *request.uri_mut() = whole.build().map_err(|_| Failure::Client(Rejection::BadHost))?;
        Ok(request)
    }
}

async fn connect<T>(view: &View, dial: impl Future<Output = io::Result<T>>) -> Result<T, Failure> {
    let outcome = Box::pin(timeout(view.settings.connect_timeout, dial)).await;
    outcome
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|error| Failure::Unreached(format!("cannot connect: {}", cause(&error))))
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
