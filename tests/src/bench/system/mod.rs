//! Benchmarks of the running product, as against its XDP program alone.

mod calls;
mod control;
mod failures;
mod farm;
mod paths;
mod soak;

use std::time::Duration;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Whole {
    /// Time the daemon: start, each call, and its memory and CPU, at 100 and 10,000 backends
    Control {
        /// Time only this many backends, in pools of 10
        #[arg(long, value_parser = clap::value_parser!(u16).range(30..=10_000))]
        backends: Option<u16>,
    },
    /// Time whole paths over veth, beside nftables, HAProxy and plain routing
    Paths { only: Option<paths::Path> },
    /// Keep up load and churn, and fail if memory, descriptors or backend numbers grow
    Soak {
        #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=1440))]
        minutes: u64,
    },
}

impl Whole {
    pub fn run(&self) -> Result<()> {
        match *self {
            Self::Control { backends } => control::run(backends.map(usize::from)),
            Self::Paths { only } => paths::run(only),
            Self::Soak { minutes } => soak::run(Duration::from_secs(minutes * 60)),
        }
    }
}
