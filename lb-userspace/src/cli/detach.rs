//! `lodestone detach`.

use anyhow::{Context, Result};

use super::{
    Options, output,
    remote::{self, NoDaemon},
};
use crate::{
    agent,
    api::proto::{Changes, DetachRequest},
    daemon::xdp,
};

/// A running daemon would only repair what we undo, so it is asked to detach and end.
pub async fn run(options: &Options) -> Result<()> {
    let mut changes = match remote::connect(options).await {
        Ok(mut daemon) => remote::reply(daemon.detach(DetachRequest {}).await)?.changes,
        Err(error) if error.is::<NoDaemon>() => Vec::new(),
        Err(error) => return Err(error),
    };
    let balancer = xdp::undo(&options.state_dir, &options.pin_dir);
    let agent = agent::detach(&super::agent::settings(options)).await;
    if balancer.context("cannot detach the balancer")? {
        changes.push("withdrew the VIPs and stopped forwarding".into());
    }
    if agent.context("cannot detach the agent")? {
        changes.push("undid the agent's set-up".into());
    }
    output::changes(options, &Changes { changes })
}
