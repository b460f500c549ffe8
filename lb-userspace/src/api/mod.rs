//! The gRPC API, `lodestone.v1.Balancer`. proto/ describes each call.

mod access;
mod dial;
mod requests;
mod service;
mod socket;
mod tcp;
mod view;

use std::convert::Infallible;

use anyhow::Result;
pub use dial::connect_tcp;
use futures_util::{StreamExt, TryFutureExt, future::try_join};
pub use socket::{Client, DEFAULT_SOCKET, SocketFile, connect, listen};
pub use tcp::{Connections, Tcp};
use tokio::net::UnixListener;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{
    body::Body,
    codegen::http,
    service::Routes,
    transport::{self, Server},
};
use tower::ServiceExt;

use crate::{
    config::limits,
    daemon::{Handle, Installed, Tier},
};

pub mod proto {
    #![allow(clippy::all)]
    tonic::include_proto!("lodestone.v1");
}

/// Room for the largest config file, and for the status of the most backends.
pub(crate) const MAX_MESSAGE: usize = 4 * limits::FILE_BYTES;

/// Lets one TCP client watch every pool, and still make other calls.
const CALLS_PER_CONNECTION: u32 = 2 * limits::POOLS as u32;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// A future that serves the API, reflection and the standard health service until the daemon stops.
pub async fn server<T: Tier>(
    listener: UnixListener,
    connections: Connections,
    daemon: Handle<T>,
    installed: Installed,
) -> Result<impl Future<Output = Result<(), transport::Error>> + Send> {
    use proto::balancer_server::{BalancerServer, SERVICE_NAME};

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(SERVICE_NAME, tonic_health::ServingStatus::Serving).await;
    let balancer = BalancerServer::new(service::Service { daemon: daemon.clone(), installed });
    let routes = Routes::new(balancer.max_decoding_message_size(MAX_MESSAGE))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .prepare();
    let stopped = || {
        let daemon = daemon.clone();
        async move { daemon.stopped().await }
    };
    let unix = Server::builder().serve_with_incoming_shutdown(
        routes.clone(),
        UnixListenerStream::new(listener),
        stopped(),
    );

    let guarded = tower::service_fn(move |request: http::Request<Body>| {
        let routes = routes.clone();
        async move {
            match access::admit(&request) {
                Ok(()) => routes.oneshot(request).await,
                Err(refusal) => Ok(refusal.into_http()),
            }
        }
    });
    let connections = ReceiverStream::new(connections).map(Ok::<_, Infallible>);
    let tcp = Server::builder()
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(socket::PING_INTERVAL))
        .http2_keepalive_timeout(Some(socket::PING_TIMEOUT))
        .serve_with_incoming_shutdown(guarded, connections, stopped());
    Ok(try_join(unix, tcp).map_ok(drop))
}
