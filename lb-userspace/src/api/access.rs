//! Who is calling.

use nix::unistd::User;
use tokio::task::spawn_blocking;
use tonic::{Request, Status, transport::server::UdsConnectInfo};

use crate::daemon::Caller;

/// Parts a request into its sender and its message.
pub async fn signed<M>(request: Request<M>) -> Result<(Caller, M), Status> {
    let credentials = request.extensions().get::<UdsConnectInfo>().and_then(|it| it.peer_cred);
    let uid = credentials.ok_or_else(|| Status::unauthenticated("the caller is unknown"))?.uid();
    // The look-up may ask a directory server.
    let user = spawn_blocking(move || User::from_uid(uid.into()).ok()?).await.ok().flatten();
    let name = user.map_or_else(|| uid.to_string(), |user| user.name);
    Ok((Caller::User(name), request.into_inner()))
}
