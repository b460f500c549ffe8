//! `lodestone backend`.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::{Options, output, remote, usage_error, wait};
use crate::{
    api::proto::{AddBackendRequest, BackendRequest, RemoveBackendRequest, SetWeightRequest},
    config::parse_duration,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Add a backend. It takes traffic after its first passing check
    Add {
        pool: String,
        /// An IP address or a DNS name
        address: String,
        /// Its relative weight; 0 means no new connections [default: 1]
        #[arg(long, value_name = "N")]
        weight: Option<u32>,
        /// Use it only while no primary is usable
        #[arg(long)]
        backup: bool,
        /// Its QUIC-LB server ID, which affinity = "quic" needs
        #[arg(long, value_name = "HEX")]
        quic_id: Option<String>,
        #[command(flatten)]
        wait: UntilUp,
    },
    /// Stop new connections to a backend, and forget it when the others finish
    Remove {
        #[command(flatten)]
        target: Target,
        /// Cut its connections
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        wait: UntilIdle,
    },
    /// Stop new connections to a backend, and keep it in its pool
    Drain {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        wait: UntilIdle,
    },
    /// End a drain
    Enable {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        wait: UntilUp,
    },
    /// Set a backend's relative weight; 0 means no new connections
    #[command(override_usage = "lodestone backend weight [OPTIONS] <POOL> <ADDRESS> <N>\n       \
                                lodestone backend weight [OPTIONS] --all-pools <ADDRESS> <N>")]
    Weight {
        #[arg(value_names = ["POOL", "ADDRESS", "N"], num_args = 2..=3, required = true, hide = true)]
        words: Vec<String>,
        /// Every pool that has this backend
        #[arg(long)]
        all_pools: bool,
    },
    /// Drop a backend's overrides, so that the config file alone describes it
    Reset {
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Args)]
pub struct Target {
    /// Left out with --all-pools
    #[arg(value_name = "POOL")]
    first: String,
    /// An IP address or a DNS name, as `status` shows it
    #[arg(value_name = "ADDRESS", required_unless_present = "all_pools")]
    second: Option<String>,
    /// Every pool that has this backend
    #[arg(long)]
    all_pools: bool,
}

#[derive(Args)]
pub struct UntilIdle {
    /// Return when it holds no flows, and fail at the deadline
    #[arg(long)]
    wait: bool,
    /// The deadline of --wait, such as 30s [default: the pool's drain_timeout]
    #[arg(long, requires = "wait", value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct UntilUp {
    /// Return when it is up, and fail at the deadline
    #[arg(long)]
    wait: bool,
    /// The deadline of --wait
    #[arg(long, requires = "wait", value_name = "TIME", value_parser = parse_duration)]
    #[arg(default_value = "1m")]
    timeout: Duration,
}

pub async fn run(verb: Verb, options: &Options) -> Result<()> {
    let connect = || remote::connect(options);
    let show = |result| output::changes(options, &remote::reply(result)?);
    match verb {
        Verb::Add { pool, address, weight, backup, quic_id, wait } => {
            let target = BackendRequest { pool, address, all_pools: false };
            let BackendRequest { pool, address, .. } = target.clone();
            let backup = backup.then_some(true);
            let request = AddBackendRequest { pool, address, weight, backup, quic_id };
            show(connect().await?.add_backend(request).await)?;
            wait.run(&target, options).await
        }
        Verb::Remove { target, force, wait } => {
            let target = target.request();
            let BackendRequest { pool, address, all_pools } = target.clone();
            let request = RemoveBackendRequest { pool, address, all_pools, force };
            show(connect().await?.remove_backend(request).await)?;
            wait.run(target, options).await
        }
        Verb::Drain { target, wait } => {
            let target = target.request();
            show(connect().await?.drain_backend(target.clone()).await)?;
            wait.run(target, options).await
        }
        Verb::Enable { target, wait } => {
            let target = target.request();
            show(connect().await?.enable_backend(target.clone()).await)?;
            wait.run(&target, options).await
        }
        Verb::Weight { words, all_pools } => {
            let request = weight_request(&words, all_pools)?;
            show(connect().await?.set_weight(request).await)
        }
        Verb::Reset { target } => show(connect().await?.reset_backend(target.request()).await),
    }
}

impl Target {
    fn request(self) -> BackendRequest {
        match (self.all_pools, self.second) {
            (false, Some(address)) => {
                BackendRequest { pool: self.first, address, all_pools: false }
            }
            (_, address) => BackendRequest {
                pool: String::new(),
                address: address.unwrap_or(self.first),
                all_pools: true,
            },
        }
    }
}

impl UntilIdle {
    async fn run(self, target: BackendRequest, options: &Options) -> Result<()> {
        if self.wait { wait::until_idle(target, self.timeout, options).await } else { Ok(()) }
    }
}

impl UntilUp {
    async fn run(self, target: &BackendRequest, options: &Options) -> Result<()> {
        if self.wait { wait::until_up(target, self.timeout, options).await } else { Ok(()) }
    }
}

fn weight_request(words: &[String], all_pools: bool) -> Result<SetWeightRequest> {
    let wrong = |message| usage_error(&["backend", "weight"], message);
    let (pool, address, weight) = match words {
        [.., address, weight] if all_pools => ("", address, weight),
        [pool, address, weight] => (pool.as_str(), address, weight),
        _ => return Err(wrong("give a pool, an address and a weight".into())),
    };
    let weight = weight
        .parse()
        .map_err(|_| wrong(format!("{weight:?} is not a weight: use a whole number from 0 up")))?;
    Ok(SetWeightRequest {
        pool: pool.into(),
        address: address.clone(),
        weight: Some(weight),
        all_pools,
    })
}
