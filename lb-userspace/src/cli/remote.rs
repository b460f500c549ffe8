//! Reaching the daemon, and saying why when that fails.

use std::io::ErrorKind;

use anyhow::{Result, anyhow};
use tonic::{Response, Status};

use super::Options;
use crate::{
    api::{self, Client},
    config::{Keyword, Role},
    dataplane,
};

/// Nothing listens on the socket.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct NoDaemon {
    /// A program that an earlier daemon attached is still at work.
    pub forwarding: bool,
    message: String,
}

pub async fn connect(options: &Options) -> Result<Client> {
    if let Some(target) = &options.target {
        return api::connect_tcp(&target.server, &target.tls, "--server").await;
    }
    let socket = options.socket.display();
    api::connect(&options.socket).await.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            let is_balancer = options.tier == Role::Balancer;
            let forwarding = is_balancer && dataplane::is_pinned(&options.pin_dir);
            let verb = if is_balancer { "run" } else { options.tier.name() };
            let message = if forwarding {
                format!(
                    "forwarding goes on, but no daemon is watching at {socket}: health is not \
                     checked and nothing can change. Start `lodestone run` again, or stop \
                     forwarding with `lodestone detach`"
                )
            } else {
                format!(
                    "no daemon is running at {socket}. Start one with `lodestone {verb}`, or name \
                     its socket with --socket"
                )
            };
            NoDaemon { forwarding, message }.into()
        }
        ErrorKind::PermissionDenied => {
            anyhow!("permission denied for {socket}: only root and its group may use it. Use sudo")
        }
        _ => anyhow!("cannot reach the daemon at {socket}: {error}"),
    })
}

/// A call's reply, or its refusal in the daemon's own words.
pub fn reply<T>(result: Result<Response<T>, Status>) -> Result<T> {
    result.map(Response::into_inner).map_err(refusal)
}

pub fn refusal(status: Status) -> anyhow::Error {
    match std::error::Error::source(&status) {
        Some(_) => anyhow!("lost the daemon before it answered: {}", status.message()),
        None => anyhow!("{}", status.message()),
    }
}
