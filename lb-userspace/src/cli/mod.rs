//! The `lodestone` command: a file for each verb. The only module that prints.

mod agent;
mod announce;
mod apply;
mod backend;
mod capture;
mod check;
mod detach;
mod dns_status;
mod doctor;
mod events;
mod explain;
mod fleet_status;
mod generate;
mod output;
mod places;
mod print;
mod proxy_status;
mod ready;
mod remote;
mod run;
mod servers;
#[cfg(feature = "socket-tier")]
mod socket_tier;
mod status;
mod top;
mod upgrade;
mod wait;

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};

use crate::{
    config::{Keyword, Role},
    daemon::Installed,
    privilege,
};

pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let parse = || Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let command = || parse().command.unwrap_or_else(|| Command::Status(Default::default()));
    let Cli { options, servers, .. } = parse();
    let options = options.settle(&command());
    let outcome = runtime_for(&command(), &options).and_then(|runtime| {
        let targets = servers.targets(&matches, &command())?;
        let outcome = runtime.block_on(servers::run(command, &options, &targets));
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    Installed::fall_back(&error);
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        usage.exit();
    }
    let reader_left = error
        .downcast_ref::<output::Unwritten>()
        .is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe);
    if !reader_left && !error.is::<output::Reported>() {
        output::error(&error);
    }
    ExitCode::FAILURE
}

/// A command that keeps running gives up what privilege it can, before any thread starts.
fn runtime_for(command: &Command, options: &Options) -> Result<tokio::runtime::Runtime> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some((needed, config)) = command.needs() {
        let program = std::env::current_exe()?;
        let mut paths = vec![&*program, &options.socket, &options.state_dir, &options.pin_dir];
        paths.extend(config);
        privilege::keep_only(needed, &paths)?;
        runtime.on_thread_start(|| privilege::give_up_mounting().expect("dropping is allowed"));
    }
    Ok(runtime.worker_threads(WORKER_THREADS).enable_all().build()?)
}

/// The kernel does the forwarding, so the control plane leaves a big machine's cores to it.
const WORKER_THREADS: usize = 2;

/// A Maglev-style XDP load balancer. With no command, shows the status.
#[derive(Parser)]
#[command(name = "lodestone", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: GivenOptions,
    #[command(flatten)]
    servers: servers::Arguments,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct GivenOptions {
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
    /// balancer, proxy or dns: whose socket and state to use [default: the first that has run here]
    #[arg(long, global = true, value_name = "TIER", env = "LODESTONE_TIER")]
    #[arg(value_parser = Role::from_name)]
    tier: Option<Role>,
    /// The daemon's API socket [default: /run/lodestone/lodestone.sock, or the tier's]
    #[arg(long, global = true, value_name = "PATH", env = "LODESTONE_SOCKET")]
    socket: Option<PathBuf>,
    /// Where changes made through the API are stored [default: /var/lib/lodestone, or the tier's]
    #[arg(long, global = true, value_name = "DIR", env = "LODESTONE_STATE_DIR")]
    state_dir: Option<PathBuf>,
    /// Where maps and links are pinned, so that forwarding outlives the daemon
    #[arg(long, global = true, value_name = "DIR", env = "LODESTONE_PIN_DIR")]
    #[arg(default_value = "/sys/fs/bpf/lodestone")]
    pin_dir: PathBuf,
}

#[derive(Clone)]
struct Options {
    /// The daemon to call in place of the one at `socket`.
    target: Option<servers::Target>,
    json: bool,
    tier: Role,
    socket: PathBuf,
    state_dir: PathBuf,
    pin_dir: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Attach to the interfaces, and run the control plane in the foreground
    Run(run::Arguments),
    /// Make this host a backend
    Agent(agent::Arguments),
    /// Run the HTTP tier in the foreground; needs no privilege
    #[cfg(feature = "proxy")]
    Proxy(socket_tier::Arguments),
    /// Run the DNS tier in the foreground; needs no privilege but that of its port
    #[cfg(feature = "dns")]
    Dns(socket_tier::Arguments),
    /// Stop forwarding, and undo all that `run` or `agent` set up
    Detach,
    /// Show services, backends, health, shares and rates
    Status(status::Arguments),
    /// Watch rates, health, drains and drops live
    Top(top::Arguments),
    /// Show what changed, when, why and by whom
    Events(events::Arguments),
    /// Exit 0 if this balancer can serve, and 1 with the reasons if not
    Ready(ready::Arguments),
    /// Add, remove, drain or reweigh a backend
    #[command(subcommand)]
    Backend(backend::Verb),
    /// Validate a config file; needs no privilege
    Check(check::Arguments),
    /// Print the config of BIRD, FRR or keepalived for a config file; needs no privilege
    #[command(subcommand)]
    Print(print::Daemon),
    /// Show how a config file differs from what runs, then make it so, all or nothing
    Apply(apply::Arguments),
    /// Say which backend a client would reach, and why
    Explain(explain::Arguments),
    /// Look for faults on this balancer or backend, and say how to mend each; changes nothing
    Doctor(doctor::Arguments),
    /// Show packets as they arrive, each with its verdict, on a balancer or an agent
    Capture(capture::Arguments),
    /// Stop announcing the VIPs and report not ready; forwarding goes on
    Withdraw,
    /// Undo `withdraw`
    Announce,
    /// Have the daemon and the agent re-execute the installed binary, losing no packet
    Upgrade(upgrade::Arguments),
    /// Make shell completions, man pages or the config's JSON Schema
    #[command(subcommand)]
    Generate(generate::What),
}

impl GivenOptions {
    fn settle(self, command: &Command) -> Options {
        let tier = match command {
            Command::Run(_) | Command::Agent(_) | Command::Doctor(_) | Command::Check(_) => {
                Role::Balancer
            }
            Command::Print(_) => Role::Balancer,
            #[cfg(feature = "proxy")]
            Command::Proxy(_) => Role::Proxy,
            #[cfg(feature = "dns")]
            Command::Dns(_) => Role::Dns,
            // It undoes what outlives a daemon, so it cannot go by which one runs.
            Command::Detach => self.tier.unwrap_or_default(),
            _ if self.socket.is_some() => self.tier.unwrap_or_default(),
            _ => self.tier.unwrap_or_else(places::first_present),
        };
        let usual = places::of(tier);
        Options {
            target: None,
            json: self.json,
            tier,
            socket: self.socket.unwrap_or(usual.socket),
            state_dir: self.state_dir.unwrap_or(usual.state_dir),
            pin_dir: self.pin_dir,
        }
    }
}

impl Command {
    /// It looks at this machine, so it cannot be sent to another machine.
    fn is_local(&self) -> bool {
        match self {
            Self::Run(_) | Self::Agent(_) | Self::Check(_) | Self::Generate(_) => true,
            Self::Print(_) | Self::Doctor(_) => true,
            #[cfg(feature = "proxy")]
            Self::Proxy(_) => true,
            #[cfg(feature = "dns")]
            Self::Dns(_) => true,
            _ => false,
        }
    }

    /// The capabilities and the config file of a command that keeps running.
    fn needs(&self) -> Option<(&'static [caps::Capability], Option<&Path>)> {
        match self {
            Self::Run(arguments) => Some((privilege::BALANCER, arguments.config.as_deref())),
            Self::Agent(arguments) => Some((privilege::AGENT, arguments.config.as_deref())),
            #[cfg(feature = "proxy")]
            Self::Proxy(arguments) => Some((privilege::TIER, Some(&arguments.config))),
            #[cfg(feature = "dns")]
            Self::Dns(arguments) => Some((privilege::TIER, Some(&arguments.config))),
            _ => None,
        }
    }

    async fn run(self, options: &Options) -> Result<()> {
        match self {
            Self::Run(arguments) => run::run(arguments, options).await,
            Self::Agent(arguments) => agent::run(arguments, options).await,
            #[cfg(feature = "proxy")]
            Self::Proxy(arguments) => {
                socket_tier::run::<crate::proxy::Proxy>(arguments, options).await
            }
            #[cfg(feature = "dns")]
            Self::Dns(arguments) => socket_tier::run::<crate::dns::Dns>(arguments, options).await,
            Self::Detach => detach::run(options).await,
            Self::Status(arguments) => status::run(arguments, options).await,
            Self::Top(arguments) => top::run(arguments, options).await,
            Self::Events(arguments) => events::run(arguments, options).await,
            Self::Ready(arguments) => ready::run(arguments, options).await,
            Self::Backend(verb) => backend::run(verb, options).await,
            Self::Check(arguments) => check::run(&arguments, options),
            Self::Print(daemon) => print::run(daemon, options),
            Self::Apply(arguments) => apply::run(arguments, options).await,
            Self::Explain(arguments) => explain::run(arguments, options).await,
            Self::Doctor(arguments) => doctor::run(arguments, options).await,
            Self::Capture(arguments) => capture::run(arguments, options).await,
            Self::Withdraw => announce::withdraw(options).await,
            Self::Announce => announce::announce(options).await,
            Self::Upgrade(arguments) => upgrade::run(arguments, options).await,
            Self::Generate(what) => generate::run(&what),
        }
    }
}

/// Wrong usage that clap cannot see by itself. It exits 2, with the usage of `verbs`.
fn usage_error(verbs: &[&str], message: impl std::fmt::Display) -> anyhow::Error {
    let mut root = Cli::command();
    root.build();
    let command = verbs.iter().fold(&mut root, |command, verb| {
        command.find_subcommand_mut(verb).expect("a verb that is declared above")
    });
    command.error(ErrorKind::ValueValidation, message).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }
}
