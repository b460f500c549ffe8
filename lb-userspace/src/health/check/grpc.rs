//! The `grpc` check: a call to the standard health service.

use std::{error::Error, io};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join},
};
use hyper::{Request, Response, Uri, body::Incoming, client::conn::http2, header, rt::Executor};
use rustls::ClientConfig;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, body::Body};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{
    Attempt, Failure, Pass,
    stream::{self, MAX_BODY, USER_AGENT},
};

pub async fn check(
    attempt: &Attempt<'_>,
    service: &str,
    host: Option<&str>,
    tls: Option<ClientConfig>,
) -> Result<Pass, Failure> {
    let authority = stream::authority(attempt, host, tls.is_some())?;
    let origin = Uri::builder()
        .scheme(if tls.is_some() { "https" } else { "http" })
        .authority(authority.clone())
        .path_and_query("/")
        .build()
        .map_err(|error| Failure::Own(error.to_string()))?;

    let stream = stream::connect(attempt, &authority, tls, "h2").await?;
    let (chores, queue) = mpsc::unbounded_channel();
    let (mut sender, connection) = http2::handshake(Chores(chores), stream)
        .await
        .map_err(|error| Failure::of_protocol("gRPC", &error))?;
    let chores = UnboundedReceiverStream::new(queue).for_each_concurrent(None, |chore| chore);
    let transport = tower::service_fn(move |mut request: Request<Body>| {
        let agent = header::HeaderValue::from_static(USER_AGENT);
        request.headers_mut().insert(header::USER_AGENT, agent);
        sender.send_request(request).map(only_grpc).boxed()
    });
    let mut client =
        HealthClient::with_origin(transport, origin).max_decoding_message_size(MAX_BODY);
    let request = HealthCheckRequest { service: service.into() };
    let call = async move { client.check(request).await }.boxed();

    match stream::exchange(join(connection, chores).boxed(), call).await {
        Ok(reply) => match reply.into_inner().status() {
            ServingStatus::Serving => Ok(attempt.pass()),
            status => Err(Failure::Wrong(format!("gRPC: {}", status.as_str_name()))),
        },
        Err(status) => Err(failure(&status, service)),
    }
}

/// tonic would try to decode a web server's error page.
fn only_grpc(response: hyper::Result<Response<Incoming>>) -> io::Result<Response<Incoming>> {
    let response = response.map_err(io::Error::other)?;
    match response.headers().get(header::CONTENT_TYPE) {
        Some(kind) if kind.as_bytes().starts_with(b"application/grpc") => Ok(response),
        _ => Err(io::Error::other(format!(
            "HTTP {} is not a gRPC reply",
            response.status().as_u16()
        ))),
    }
}

fn failure(status: &Status, service: &str) -> Failure {
    if let Some(cause) = status.source() {
        return Failure::of_protocol("gRPC", cause);
    }
    Failure::Wrong(match status.code() {
        Code::NotFound => format!("gRPC: unknown service {service:?}"),
        Code::Unimplemented => "gRPC: no health service".into(),
        code => format!("gRPC {code:?}: {}", status.message()),
    })
}

/// Keeps hyper's background work inside the probe, so that none outlives its timeout.
#[derive(Clone)]
struct Chores(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Chores {
    fn execute(&self, chore: F) {
        // The queue is closed only once the probe is over.
        let _ = self.0.send(chore.boxed());
    }
}
