//! `lodestone agent`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Options, output, usage_error};
use crate::{
    agent,
    config::{self, Flags},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The same config file as the balancers'
    #[arg(long, value_name = "FILE", required_unless_present_any = ["interface", "listen"])]
    #[arg(conflicts_with_all = ["interface", "listen", "balancers", "forward"])]
    pub config: Option<PathBuf>,
    /// The interface on which the balancers' packets arrive; repeatable
    #[arg(long, value_name = "NAME", requires = "listen")]
    interface: Vec<String>,
    /// What the balancers listen on, such as 192.0.2.10:80/tcp; repeatable
    #[arg(long, value_name = "VIP:PORT/PROTOCOL", requires = "interface")]
    listen: Vec<String>,
    /// The addresses or prefixes to accept tunnels from, separated by commas
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',')]
    balancers: Vec<String>,
    /// How the balancers forward: gue, ipip, fou, gre or l2 [default: gue]
    #[arg(long, value_name = "MODE")]
    forward: Option<String>,
    /// Change nothing, and print the `ip` and `sysctl` commands for a backend without the agent
    #[arg(long)]
    print: bool,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let Arguments { config: file, interface: interfaces, listen, balancers, forward, print } =
        arguments;
    let flags = Flags { interfaces, listen, balancers, forward, ..Flags::default() };
    let load = || match &file {
        Some(file) => Ok(config::load(file)?),
        None => Ok(flags.source().map_err(|error| usage_error(&["agent"], error))?.parse()?),
    };
    if print {
        return output::print(&agent::print(&load()?));
    }
    output::start_log();
    agent::run(&settings(options), load).await
}

pub fn settings(options: &Options) -> agent::Settings {
    agent::Settings { state_dir: options.state_dir.clone(), pin_dir: options.pin_dir.clone() }
}
