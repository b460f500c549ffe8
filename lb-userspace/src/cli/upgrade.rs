//! `lodestone upgrade`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Options, output, remote};
use crate::api::proto::{GetStatusRequest, Status, UpgradeRequest};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

pub async fn run(options: &Options) -> Result<()> {
    let old = status(options).await?;
    let path =
        remote::reply(remote::connect(options).await?.upgrade(UpgradeRequest {}).await)?.path;
    let restarted = async {
        loop {
            match status(options).await {
                Ok(new) if new.started_unix_ms != old.started_unix_ms => return new,
                _ => sleep(POLL).await,
            }
        }
    };
    let new = timeout(PATIENCE, restarted).await.ok().with_context(|| {
        format!("{path} did not answer within a minute. Forwarding goes on; its log says why")
    })?;
    if let Some(proxy) = new.proxy.as_ref().filter(|proxy| !proxy.failed_upgrade.is_empty()) {
        bail!("not upgraded, and the proxy runs on: {}", proxy.failed_upgrade);
    }
    let upgrade = json!({ "path": path, "from": old.version, "to": new.version });
    output::report(options, &upgrade, |_| {
        format!("upgraded from {} to {}, running {path}", old.version, new.version)
    })
}

async fn status(options: &Options) -> Result<Status> {
    remote::reply(remote::connect(options).await?.get_status(GetStatusRequest::default()).await)
}
