//! `--wait`, with its progress display.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use humantime::format_duration;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Options, output, remote, servers};
use crate::{
    api::proto::{BackendRequest, GetStatusRequest, WaitIdleRequest},
    config::BackendAddress,
};

const POLL: Duration = Duration::from_millis(100);

pub async fn until_idle(
    BackendRequest { pool, address, all_pools }: BackendRequest,
    timeout: Option<Duration>,
    options: &Options,
) -> Result<()> {
    let timeout_ms = timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX));
    let request = WaitIdleRequest { pool, address: address.clone(), all_pools, timeout_ms };
    let mut updates = remote::reply(remote::connect(options).await?.wait_idle(request).await)?;
    let bar = progress("{spinner} {prefix} [{bar:30}] {msg}", &address)?;
    let (mut most, mut last) = (0, None);
    while let Some(update) = updates.message().await.map_err(remote::refusal)? {
        let left = format_duration(Duration::from_secs(update.seconds_left.into()));
        let message = format!("{} left, deadline in {left}", output::count(update.flows, "flow"));
        // A log of a deploy shows progress too, a line for each change.
        if bar.is_hidden() && !options.json && update.flows > 0 && last != Some(update.flows) {
            output::print(&format!("{address}: {message}"))?;
        }
        (most, last) = (update.flows.max(most), Some(update.flows));
        bar.set_length(most);
        bar.set_position(most - update.flows);
        bar.set_message(message);
    }
    drop(bar);
    if last != Some(0) {
        bail!("the daemon stopped before {address} was idle. The drain is stored: wait again");
    }
    finish(options, &format!("{address} is idle"))
}

pub async fn until_up(target: &BackendRequest, timeout: Duration, options: &Options) -> Result<()> {
    let address = target.address.parse::<BackendAddress>()?;
    // As in the change itself, an address without a port finds a backend that has one.
    let is_meant = |known: &str| known.parse().is_ok_and(|known| address.means(&known));
    let mut daemon = remote::connect(options).await?;
    let bar = progress("{spinner} {prefix} {msg}", &address.to_string())?;
    let start = Instant::now();
    loop {
        let request = GetStatusRequest { pool: target.pool.clone() };
        let status = remote::reply(daemon.get_status(request).await)?;
        let mut backends = status
            .pools
            .iter()
            .flat_map(|pool| &pool.backends)
            .filter(|backend| !backend.removed)
            .filter(|backend| is_meant(&backend.address) || is_meant(&backend.name))
            .peekable();
        let found = backends.peek().is_some();
        let holdup = match backends.find(|backend| backend.state != "up") {
            Some(backend) => format!("is {}: {}", backend.state, backend.reason),
            None if found => break,
            None => "has no address yet".into(),
        };
        if start.elapsed() >= timeout {
            bail!("after {}, {address} {holdup}", format_duration(timeout));
        }
        bar.set_message(output::harmless(&holdup));
        tokio::time::sleep(POLL).await;
    }
    drop(bar);
    finish(options, &format!("{address} is up"))
}

fn progress(template: &str, address: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(template)?.progress_chars("=> ");
    let bar = if servers::are_several() { ProgressBar::hidden() } else { ProgressBar::new(0) };
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_prefix(address.to_owned());
    bar.enable_steady_tick(POLL);
    Ok(bar)
}

/// Under `--json` the changes were the one document, and the exit status tells the rest.
fn finish(options: &Options, message: &str) -> Result<()> {
    if options.json { Ok(()) } else { output::print(message) }
}
