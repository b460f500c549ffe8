//! The `http` and `https` checks.

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::{Request, body::Incoming, client::conn::http1, header};
use rustls::ClientConfig;

use super::{
    Attempt, Failure, Pass,
    readiness::Readiness,
    stream::{self, MAX_BODY, USER_AGENT},
};
use crate::config::HttpCheck;

pub async fn check(
    attempt: &Attempt<'_>,
    check: &HttpCheck,
    tls: Option<ClientConfig>,
) -> Result<Pass, Failure> {
    let authority = stream::authority(attempt, check.host.as_deref(), tls.is_some())?;
    // No "Connection: close": the side that closes first is left in TIME_WAIT.
    let request = Request::builder()
        .method(check.method.as_str())
        .uri(&check.path)
        .header(header::HOST, authority.as_str())
        .header(header::USER_AGENT, USER_AGENT)
        .header(header::ACCEPT, "*/*")
        .body(Empty::<Bytes>::new())
        .map_err(|error| Failure::Own(format!("{} {}: {error}", check.method, check.path)))?;

    let stream = stream::connect(attempt, &authority, tls, "http/1.1").await?;
    let mut client = http1::Builder::new();
    client.max_buf_size(MAX_BODY).title_case_headers(true);
    let (mut sender, connection) = client.handshake(stream).await.map_err(failure)?;
    stream::exchange(connection, async move {
        let response = sender.send_request(request).await.map_err(failure)?;
        let status = response.status().as_u16();
        let body = read_start(response.into_body()).await;
        let load = judge(check, status, body)?;
        Ok(Pass { load, ..attempt.pass() })
    })
    .await
}

async fn read_start(mut body: Incoming) -> hyper::Result<Vec<u8>> {
    let mut start = Vec::new();
    while start.len() < MAX_BODY
        && let Some(frame) = body.frame().await
    {
        start.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    start.truncate(MAX_BODY);
    Ok(start)
}

/// Gives the load that a passing reply reports.
fn judge(
    check: &HttpCheck,
    status: u16,
    body: hyper::Result<Vec<u8>>,
) -> Result<Option<f64>, Failure> {
    let readiness = Readiness::parse(body.as_deref().unwrap_or_default());
    let wrong = |reason: String| {
        Err(Failure::Wrong(match readiness.failing() {
            Some(failing) => format!("{reason}: {failing}"),
            None => reason,
        }))
    };
    if !check.status.iter().any(|range| range.contains(&status)) {
        return wrong(format!("HTTP {status}"));
    }
    let body = body.map_err(failure)?;
    match &check.expect {
        Some(expect) if !String::from_utf8_lossy(&body).contains(expect) => {
            wrong(format!("the body lacks {expect:?}"))
        }
        _ => Ok(readiness.load(&check.load_field)),
    }
}

fn failure(error: hyper::Error) -> Failure {
    if error.is_parse_too_large() {
        Failure::Wrong("the reply's headers are too large".into())
    } else if error.is_parse() {
        Failure::Wrong("the reply is not HTTP".into())
    } else if error.is_incomplete_message() {
        Failure::Wrong("connection closed early".into())
    } else {
        Failure::of_protocol("HTTP", &error)
    }
}
