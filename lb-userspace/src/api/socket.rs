//! The Unix socket that the API listens on, and connecting to it.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::TryFutureExt;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tonic::transport::{Channel, Endpoint};

use super::{MAX_MESSAGE, proto::balancer_client::BalancerClient};

pub const DEFAULT_SOCKET: &str = "/run/lodestone/lodestone.sock";

/// A daemon that is frozen fails a call after these two, and a busy one answers pings.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
pub const PING_TIMEOUT: Duration = Duration::from_secs(20);

pub type Client = BalancerClient<Channel>;

/// The socket's name in the file system, which is removed on drop.
pub struct SocketFile(PathBuf);

/// Connects to a daemon. The client connects again by itself after a restart.
pub async fn connect(socket: &Path) -> io::Result<Client> {
    // tonic hides the kind of a failure, which callers need.
    UnixStream::connect(socket).await?;
    let socket = socket.to_owned();
    Ok(connect_by(move || UnixStream::connect(socket.clone()).map_ok(TokioIo::new)))
}

/// A client whose connections `dial` makes, when they are needed.
pub fn connect_by<F, Io>(dial: impl Fn() -> F + Send + 'static) -> Client
where
    F: Future<Output = io::Result<Io>> + Send + 'static,
    Io: hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
{
    let channel = Endpoint::from_static("http://localhost")
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_with_connector_lazy(tower::service_fn(move |_| dial()));
    BalancerClient::new(channel).max_decoding_message_size(MAX_MESSAGE)
}

/// Listens for the daemon's user and group alone. Replaces a socket that a dead daemon left.
pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile)> {
    let shown = path.display();
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(
            found.file_type().is_socket(),
            "{shown} exists and is not a socket. Choose another path with --socket"
        );
        ensure!(
            std::os::unix::net::UnixStream::connect(path).is_err(),
            "another daemon is listening on {shown}. Stop it, or give this one its own \
             --socket, --state-dir and --pin-dir"
        );
    }
    bind(path).with_context(|| format!("cannot listen on {shown} (set with --socket)"))
}

fn bind(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    if path.exists() {
        fs::remove_file(path)?;
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    let file = SocketFile(path.to_owned());
    // Nobody can connect before `listen`, so the socket is never open to others.
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    Ok((socket.listen(1024)?, file))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // One that stays behind is replaced at the next start.
        let _ = fs::remove_file(&self.0);
    }
}
