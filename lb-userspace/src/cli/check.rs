//! `lodestone check`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::{
    Options,
    output::{self, count},
};
use crate::config;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
}

pub fn run(Arguments { file }: &Arguments, options: &Options) -> Result<()> {
    let config = match config::load(file) {
        Ok(config) => config,
        Err(error) if options.json => {
            let config::Problem { place, cause, fix } = &*error.problem;
            let report = json!({
                "valid": false, "line": error.line, "column": error.column,
                "place": place.to_string(), "cause": cause, "fix": fix,
            });
            output::print(&format!("{report:#}"))?;
            return Err(error.into());
        }
        Err(error) => return Err(error.into()),
    };
    let (services, pools) = (config.services.len() as u64, config.pools.len() as u64);
    let backends = config.pools.values().map(|pool| pool.backends.len() as u64).sum::<u64>();
    let sites = config.sites.len() as u64;
    let names = config.dns.values().map(|server| server.names.len() as u64).sum::<u64>();
    let report = json!({
        "valid": true, "services": services, "sites": sites, "dns_names": names,
        "pools": pools, "backends": backends,
    });
    output::report(options, &report, |_| {
        let mut counts = vec![count(services, "service")];
        counts.extend((sites > 0).then(|| count(sites, "site")));
        counts.extend((names > 0).then(|| count(names, "DNS name")));
        counts.extend([count(pools, "pool"), count(backends, "backend")]);
        format!("{} is valid: {}", file.display(), counts.join(", "))
    })
}
