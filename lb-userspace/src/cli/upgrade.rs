//! `lodestone upgrade`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{
    Options, output,
    remote::{self, NoDaemon},
};
use crate::{
    agent::control::{self, Caller},
    api::proto::{GetStatusRequest, Status, UpgradeRequest},
    config::Role,
};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// On a host that runs both, leave the other alone
    #[arg(long, value_name = "PROCESS")]
    only: Option<Process>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Process {
    Daemon,
    Agent,
}

#[derive(Serialize)]
struct Upgrade {
    path: String,
    from: String,
    to: String,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    daemon: Option<Upgrade>,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<Upgrade>,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let report = match arguments.only {
        None => whichever_runs(options).await?,
        Some(Process::Daemon) => Report { daemon: Some(daemon(options).await?), agent: None },
        Some(Process::Agent) => {
            options.require_this_machine("--only agent")?;
            let absent = "no agent is running here. Start one with `lodestone agent`, or give \
                          this command the --socket that it was given";
            Report { daemon: None, agent: Some(agent(options).await?.context(absent)?) }
        }
    };
    output::report(options, &report, |Report { daemon, agent }| {
        let describe = |(whom, upgrade): (&str, &Option<Upgrade>)| {
            let Upgrade { path, from, to } = upgrade.as_ref()?;
            Some(format!("upgraded {whom}from {from} to {to}, running {path}\n"))
        };
        [("", daemon), ("the agent ", agent)].into_iter().filter_map(describe).collect()
    })
}

async fn whichever_runs(options: &Options) -> Result<Report> {
    match daemon(options).await {
        Ok(daemon) => {
            let agent = agent(options).await.context("only the daemon was upgraded")?;
            Ok(Report { daemon: Some(daemon), agent })
        }
        Err(absent) if absent.is::<NoDaemon>() => {
            Ok(Report { daemon: None, agent: Some(agent(options).await?.ok_or(absent)?) })
        }
        Err(error) => Err(error),
    }
}

async fn daemon(options: &Options) -> Result<Upgrade> {
    let old = status(options).await?;
    let path =
        remote::reply(remote::connect(options).await?.upgrade(UpgradeRequest {}).await)?.path;
    let new = successor(&path, async || {
        status(options).await.ok().filter(|new| new.started_unix_ms != old.started_unix_ms)
    })
    .await?;
    if !new.failed_upgrade.is_empty() {
        bail!("not upgraded, and the old process runs on: {}", new.failed_upgrade);
    }
    Ok(Upgrade { path, from: old.version, to: new.version })
}

async fn agent(options: &Options) -> Result<Option<Upgrade>> {
    if options.tier != Role::Balancer || options.target.is_some() {
        return Ok(None);
    }
    let socket = control::socket_beside(&options.socket);
    let Some(agent) = Caller::connect(&socket).await? else { return Ok(None) };
    let old = agent.greeting.clone();
    let path = agent.upgrade().await?;
    let new = successor(&path, async || {
        Some(Caller::connect(&socket).await.ok()??.greeting).filter(|new| *new != old)
    })
    .await?;
    if let Some(why) = new.failed_upgrade {
        bail!("not upgraded, and the old agent runs on: {why}");
    }
    Ok(Some(Upgrade { path, from: old.version, to: new.version }))
}

/// Asks until the new binary answers.
async fn successor<T>(path: &str, ask: impl AsyncFn() -> Option<T>) -> Result<T> {
    let answer = async {
        loop {
            match ask().await {
                Some(answer) => return answer,
                None => sleep(POLL).await,
            }
        }
    };
    timeout(PATIENCE, answer).await.ok().with_context(|| {
        format!("{path} did not answer within a minute. Forwarding goes on; its log says why")
    })
}

async fn status(options: &Options) -> Result<Status> {
    remote::reply(remote::connect(options).await?.get_status(GetStatusRequest::default()).await)
}
