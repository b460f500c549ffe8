//! `lodestone run`.

use std::{collections::BTreeSet, net::IpAddr, path::PathBuf};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{Options, output, usage_error};
use crate::{
    api,
    config::{Config, Desired, Flags, Forward, Keyword, Source},
    daemon::{self, Daemon, Exit, Installed, Signals, xdp::Xdp},
    dataplane, net,
    store::{self, Store},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The config file. SIGHUP reads it again
    #[arg(long, value_name = "FILE", required_unless_present_any = ["interface", "listen"])]
    #[arg(conflicts_with_all = ["interface", "listen", "backend", "forward", "xdp_mode"])]
    pub config: Option<PathBuf>,
    /// The interface to attach to; repeatable
    #[arg(long, value_name = "NAME", requires = "listen")]
    interface: Vec<String>,
    /// What to balance, such as 192.0.2.10:80/tcp; repeatable
    #[arg(long, value_name = "VIP:PORT/PROTOCOL", requires = "interface")]
    listen: Vec<String>,
    /// A backend of the pool `default`; repeatable
    #[arg(long, value_name = "ADDRESS")]
    backend: Vec<String>,
    /// gue, ipip, fou, gre, l2 or nat [default: gue]
    #[arg(long, value_name = "MODE")]
    forward: Option<String>,
    /// native or generic [default: native]
    #[arg(long, value_name = "MODE")]
    xdp_mode: Option<String>,
    /// Log what the XDP program does with packets. It slows forwarding
    #[arg(long)]
    log_packets: bool,
    /// Only check that this binary could take over from the running daemon
    #[arg(long = &daemon::PREFLIGHT_FLAG[2..], hide = true)]
    preflight: bool,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    if arguments.preflight {
        return preflight(&arguments, options);
    }
    let (mut signals, installed) = begin()?;

    #[cfg(target_env = "gnu")]
    let _trimming = crate::task::Task::spawn(crate::sys::heap::keep_trimmed());

    let source = arguments.source()?;
    source.parse()?;
    dataplane::check_host()?;
    let store = Store::open(&options.state_dir)?;
    let (listener, socket_file) = api::listen(&options.socket)?;
    let rebased = Desired::start(source, store.load()?)?;
    let config = rebased.desired.config();
    let xdp = Xdp::open(config, arguments.settings(config, options), &options.state_dir)?;
    let from_flags = arguments.config.is_none().then(|| config.clone());
    let daemon = Daemon::start(arguments.config, rebased, store, xdp)?;
    if let Some(advice) = from_flags.and_then(|config| advice(&config, daemon.tier())) {
        // Nobody reading the advice is no reason to leave the program without a daemon.
        let _ = output::print(&advice);
    }

    let exit = daemon::serve(daemon, listener, installed.clone(), &mut signals).await?;
    drop(socket_file);
    match exit {
        Exit::Detach | Exit::Leave => Ok(()),
        Exit::Upgrade => Err(installed.execute()).with_context(|| {
            format!("forwarding goes on, but {} cannot be run", installed.path().display())
        }),
    }
}

/// What the daemon of every tier does first.
pub fn begin() -> Result<(Signals, Installed)> {
    output::start_log();
    let signals = Signals::catch()?;
    let installed = Installed::find().context("cannot find this program's own path")?;
    // Each client, and each probe in flight, holds a socket.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    Ok((signals, installed))
}

fn preflight(arguments: &Arguments, options: &Options) -> Result<()> {
    let rebased = Desired::start(arguments.source()?, store::peek(&options.state_dir)?)?;
    let config = rebased.desired.config();
    net::check(config)?;
    api::Tcp::check(config.node.api.as_ref())?;
    dataplane::preflight(&arguments.settings(config, options))?;
    output::print(daemon::CAN_START)
}

impl Arguments {
    fn source(&self) -> Result<Source> {
        if let Some(file) = &self.config {
            return Ok(Source::read(file)?);
        }
        let mut flags = Flags {
            interfaces: self.interface.clone(),
            listen: self.listen.clone(),
            backends: self.backend.clone(),
            forward: self.forward.clone(),
            xdp_mode: self.xdp_mode.clone(),
            ..Flags::default()
        };
        let config = flags.source().map_err(|error| usage_error(&["run"], error))?.parse()?;
        dataplane::check_host()?;
        for vip in vips(&config) {
            for interface in &config.node.interfaces {
                if net::announce::is_free_on_link(interface, vip).context("--interface")? {
                    flags.held.push(vip);
                }
            }
        }
        Ok(flags.source()?)
    }

    fn settings(&self, config: &Config, options: &Options) -> dataplane::Settings {
        let (pin_dir, node) = (options.pin_dir.clone(), config.node.clone());
        dataplane::Settings { pin_dir, node, log_packets: self.log_packets }
    }
}

fn vips(config: &Config) -> BTreeSet<IpAddr> {
    let listens = config.services.values().flat_map(|service| &service.listen);
    listens.map(|listen| listen.address).collect()
}

/// The command that makes a host a backend of a config made from flags.
fn advice(config: &Config, xdp: &Xdp) -> Option<String> {
    let forward = config.services.values().next()?.forward;
    if forward == Forward::Nat {
        return None;
    }
    let interface = config.node.interfaces.first()?;
    let mut command = format!("sudo lodestone agent --interface {interface}");
    for listen in config.services.values().flat_map(|service| &service.listen) {
        // A shell would expand the brackets of IPv6, and `*`.
        let quote = if listen.address.is_ipv6() || listen.is_wildcard() { "'" } else { "" };
        command += &format!(" --listen {quote}{listen}{quote}");
    }
    let sources: Vec<_> = xdp.sources().iter().map(ToString::to_string).collect();
    command += &format!(" --balancers {}", sources.join(","));
    if forward != Forward::default() {
        command += &format!(" --forward {}", forward.name());
    }
    Some(format!("On each backend, with the name of its own interface, run:\n\n    {command}"))
}
