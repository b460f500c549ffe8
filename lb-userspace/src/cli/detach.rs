//! `lodestone detach`.

use anyhow::{Context, Result};

use super::{
    Options, output,
    remote::{self, NoDaemon},
};
use crate::{
    agent,
    api::proto::{Changes, DetachRequest, GetStatusRequest},
    config::Role,
    daemon::xdp,
};

/// A running daemon would only repair what we undo, so it is asked to detach and end.
pub async fn run(options: &Options) -> Result<()> {
    let mut is_balancer = options.tier == Role::Balancer;
    let mut changes = match remote::connect(options).await {
        Ok(mut daemon) => {
            let status = remote::reply(daemon.get_status(GetStatusRequest::default()).await)?;
            is_balancer = !status.xdp_mode.is_empty();
            remote::reply(daemon.detach(DetachRequest {}).await)?.changes
        }
        Err(error) if error.is::<NoDaemon>() => Vec::new(),
        Err(error) => return Err(error),
    };
    // Stopping another tier or machine leaves this host's balancer and agent alone.
    if !is_balancer || options.target.is_some() {
        return output::changes(options, &Changes { changes });
    }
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
