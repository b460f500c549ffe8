//! The gRPC API, `lodestone.v1.Balancer`. proto/ describes each call.

mod access;
mod requests;
mod service;
mod socket;
mod view;

use anyhow::Result;
pub use socket::{Client, DEFAULT_SOCKET, SocketFile, connect, connect_by, listen};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{self, Server};

use crate::{
    config::limits,
    daemon::{Handle, Installed, Tier},
};

pub mod proto {
    #![allow(clippy::all)]
    tonic::include_proto!("lodestone.v1");
}

/// Room for the largest config file, and for the status of the most backends.
const MAX_MESSAGE: usize = 4 * limits::FILE_BYTES;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// A future that serves the API, reflection and the standard health service until the daemon stops.
pub async fn server<T: Tier>(
    listener: UnixListener,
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
    Ok(Server::builder()
        .add_service(balancer.max_decoding_message_size(MAX_MESSAGE))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(UnixListenerStream::new(listener), async move {
            daemon.stopped().await;
        }))
}
