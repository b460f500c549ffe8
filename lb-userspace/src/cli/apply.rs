//! `lodestone apply`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Options, output, remote};
use crate::{api::proto::ApplyRequest, config::Source};

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// Only show the difference
    #[arg(long)]
    dry_run: bool,
    /// Also drop every override: added and removed backends, weights and drains
    #[arg(long)]
    prune: bool,
}

pub async fn run(Arguments { file, dry_run, prune }: Arguments, options: &Options) -> Result<()> {
    let Source { name, text } = Source::read(&file)?;
    let request = ApplyRequest { config: text, path: name, dry_run, prune };
    let changes = remote::reply(remote::connect(options).await?.apply(request).await)?;
    output::changes(options, &changes)?;
    if options.json || changes.changes.is_empty() {
        return Ok(());
    }
    output::print(if dry_run { "dry run: nothing changed" } else { "applied" })
}
