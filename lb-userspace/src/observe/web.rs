//! What each path answers. Nothing here changes anything.

use std::fmt;

use bytes::{Buf, Bytes, buf::Chain};
use http_body_util::Full;
use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
};

use super::{metrics, snapshot::Asker};
use crate::{
    api::proto::{GetReadinessRequest, Readiness},
    daemon::{Refusal, Tier},
};

/// In two parts, so that a large one can be shared between clients.
type Response = hyper::Response<Full<Chain<Bytes, Bytes>>>;

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

pub async fn answer<T: Tier>(request: Request<Incoming>, asker: &Asker<T>) -> Response {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut refusal = reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "this is read-only\n");
        refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return refusal;
    }
    let path = request.uri().path();
    if let Some(&(_, kind, text)) = FILES.iter().find(|(name, ..)| *name == path) {
        return reply(StatusCode::OK, kind, text);
    }
    let any = request.uri().query() == Some("any");
    match (path, path.strip_prefix("/ready/")) {
        ("/metrics", _) => scrape(asker).await,
        ("/ready", _) => ready(asker, "", any).await,
        (_, Some(service)) => ready(asker, service, any).await,
        ("/overview.json", _) => match asker.snapshot().await {
            Ok(snapshot) => reply(StatusCode::OK, "application/json", snapshot.overview().await),
            Err(_) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "the daemon does not answer\n"),
        },
        _ => reply(StatusCode::NOT_FOUND, TEXT, "not found; try /, /metrics or /ready\n"),
    }
}

/// As both `/ready` and `lodestone ready` put it.
impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.ready {
            true => writeln!(f, "ready"),
            false => self.reasons.iter().try_for_each(|reason| writeln!(f, "not ready: {reason}")),
        }
    }
}

/// A stuck daemon still gives its last figures, and says that they are old.
async fn scrape<T: Tier>(asker: &Asker<T>) -> Response {
    let snapshot = asker.snapshot().await;
    let liveness = Bytes::from(metrics::of_liveness(snapshot.is_ok()));
    let figures = match snapshot {
        Ok(snapshot) | Err(Some(snapshot)) => snapshot.metrics().await,
        Err(None) => Bytes::new(),
    };
    reply_in_parts(StatusCode::OK, METRICS, liveness.chain(figures))
}

async fn ready<T: Tier>(asker: &Asker<T>, service: &str, any: bool) -> Response {
    let request = GetReadinessRequest { service: service.into(), any };
    let (status, text) = match asker.readiness(request).await {
        Ok(readiness) if readiness.ready => (StatusCode::OK, readiness.to_string()),
        Ok(readiness) => (StatusCode::SERVICE_UNAVAILABLE, readiness.to_string()),
        Err(Refusal::NotFound(message)) => (StatusCode::NOT_FOUND, message + "\n"),
        Err(refusal) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {refusal}\n")),
    };
    reply(status, TEXT, text)
}

fn reply(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    reply_in_parts(status, kind, body.into().chain(Bytes::new()))
}

fn reply_in_parts(status: StatusCode, kind: &'static str, body: Chain<Bytes, Bytes>) -> Response {
    hyper::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::CONTENT_SECURITY_POLICY, POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .body(Full::new(body))
        .expect("the headers are constants")
}
