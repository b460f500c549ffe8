//! `lodestone ready`.

use anyhow::{Result, ensure};

use super::{Options, output, remote};
use crate::api::proto::{GetReadinessRequest, Readiness};

#[derive(clap::Args)]
pub struct Arguments {
    /// Ask about this service alone
    service: Option<String>,
    /// One ready service is enough
    #[arg(long, conflicts_with = "service")]
    any: bool,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let Arguments { service, any } = arguments;
    let request = GetReadinessRequest { service: service.unwrap_or_default(), any };
    let readiness = match remote::connect(options).await {
        Ok(mut daemon) => remote::reply(daemon.get_readiness(request).await)?,
        Err(error) => Readiness { ready: false, reasons: vec![error.to_string()] },
    };
    output::report(options, &readiness, Readiness::to_string)?;
    ensure!(readiness.ready, output::Reported);
    Ok(())
}
