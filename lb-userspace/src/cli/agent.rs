//! `lodestone agent`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Options, output, usage_error};
use crate::{
    agent,
    config::{self, Flags},
    daemon::{self, Exit, Installed},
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
    /// Only check that this binary could take over from the running agent
    #[arg(long = &daemon::PREFLIGHT_FLAG[2..], hide = true)]
    preflight: bool,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let Arguments { config: file, interface: interfaces, listen, balancers, forward, .. } =
        arguments;
    let flags = Flags { interfaces, listen, balancers, forward, ..Flags::default() };
    let load = || match &file {
        Some(file) => Ok(config::load(file)?),
        None => Ok(flags.source().map_err(|error| usage_error(&["agent"], error))?.parse()?),
    };
    if arguments.print {
        return output::print(&agent::print(&load()?));
    }
    if arguments.preflight {
        agent::preflight(&settings(options), &load()?)?;
        return output::print(daemon::CAN_START);
    }
    output::start_log();
    let installed = Installed::find().context("cannot find this program's own path")?;
    let socket = agent::control::socket_beside(&options.socket);
    match agent::run(&settings(options), &socket, &installed, load).await? {
        Exit::Detach | Exit::Leave => Ok(()),
        Exit::Upgrade => Err(installed.execute()).with_context(|| {
            format!("unwrapping goes on, but {} cannot be run", installed.path().display())
        }),
    }
}

pub fn settings(options: &Options) -> agent::Settings {
    agent::Settings { state_dir: options.state_dir.clone(), pin_dir: options.pin_dir.clone() }
}
