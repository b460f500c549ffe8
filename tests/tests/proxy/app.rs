//! A backend that speaks HTTP/1.1, HTTP/2 and gRPC, tells what it was sent, and fails on request.

use std::{
    collections::BTreeMap,
    io,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use lb_tests::Host;
use serde_json::json;
use tokio::{net::TcpListener, sync::oneshot, time::sleep};
use tonic::{body::Body, codegen::Service, service::Routes};

/// Dropping it closes its port and cuts its connections.
///
/// - `/hold` answers once `released` is set.
/// - `/socket` accepts a WebSocket, and echoes its bytes.
/// - `/check` consents to a request unless `evil` is in its URI or body.
/// - All else gets JSON that describes the request.
pub struct App {
    state: Arc<State>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

#[derive(Default)]
pub struct State {
    port: u16,
    pub requests: Number,
    pub connections: Number,
    pub released: Number,
    /// Replaces the status. [`HANG_UP`] reads the request and closes the connection.
    pub status: Number,
    pub delay_millis: Number,
}

#[derive(Default)]
pub struct Number(AtomicU64);

pub const HANG_UP: u64 = 1;

impl App {
    pub fn start(host: &Host, port: u16) -> Self {
        let listener = host.listen((Ipv4Addr::LOCALHOST, port).into());
        listener.set_nonblocking(true).unwrap();
        let state = Arc::new(State { port, ..State::default() });
        let ((stop, stopped), served) = (oneshot::channel(), state.clone());
        let thread = thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                tokio::spawn(accept(TcpListener::from_std(listener).unwrap(), served));
                let _ = stopped.await;
            });
        });
        Self { state, running: Some((stop, thread)) }
    }
}

impl std::ops::Deref for App {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl Drop for App {
    fn drop(&mut self) {
        let (stop, thread) = self.running.take().unwrap();
        drop(stop);
        let _ = thread.join();
    }
}

impl Number {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }
}

async fn accept(listener: TcpListener, state: Arc<State>) {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
    let (_reporter, health) = tonic_health::server::health_reporter();
    let grpc = Routes::new(health).add_service(reflection.build_v1alpha().unwrap());
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        state.connections.0.fetch_add(1, SeqCst);
        let (state, grpc) = (state.clone(), grpc.clone());
        tokio::spawn(async move {
            let service = service_fn(|request| answer(request, state.clone(), grpc.clone()));
            let builder = auto::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
        });
    }
}

async fn answer(
    mut request: Request<Incoming>,
    state: Arc<State>,
    mut grpc: Routes,
) -> io::Result<Response<Body>> {
    state.requests.0.fetch_add(1, SeqCst);
    let reply = Response::builder().header("x-app", state.port).header("x-internal", "yes");
    if request.uri().path().starts_with("/grpc.") {
        return Ok(grpc.call(request).await.unwrap());
    }
    if request.uri().path() == "/socket" && request.headers().contains_key("upgrade") {
        let upgrade = hyper::upgrade::on(&mut request);
        tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
            tokio::io::copy(&mut from, &mut to).await
        });
        let reply = reply.header("connection", "Upgrade").header("upgrade", "websocket");
        return Ok(reply.status(101).body(Body::empty()).unwrap());
    }
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    while head.uri.path() == "/hold" && state.released.get() == 0 {
        sleep(Duration::from_millis(5)).await;
    }
    if state.delay_millis.get() > 0 {
        sleep(Duration::from_millis(state.delay_millis.get())).await;
    }
    let mut headers = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in &head.headers {
        headers.entry(name.as_str()).or_default().push(String::from_utf8_lossy(value.as_bytes()));
    }
    let headers: BTreeMap<_, _> =
        headers.into_iter().map(|(name, all)| (name, all.join("|"))).collect();
    let seen = json!({
        "port": state.port, "method": head.method.as_str(), "uri": head.uri.to_string(),
        "version": format!("{:?}", head.version), "headers": headers,
        "body": String::from_utf8_lossy(&body),
    });
    let status = match state.status.get() {
        HANG_UP => return Err(io::Error::other("told to hang up")),
        0 if head.uri.path() == "/check" && seen.to_string().contains("evil") => 403,
        0 => 200,
        status => status as u16,
    };
    let text = if head.method == "HEAD" { String::new() } else { seen.to_string() };
    let body = Body::new(Full::new(Bytes::from(text)));
    Ok(reply.status(status).header("keep-alive", "timeout=5").body(body).unwrap())
}
