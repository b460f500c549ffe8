//! Lodestone's control plane. docs/architecture.md shows how the modules fit together.

pub mod agent;
pub mod api;
pub mod capture;
pub mod cli;
pub mod client;
pub mod config;
pub mod daemon;
pub mod dataplane;
mod disk;
#[cfg(feature = "dns")]
pub mod dns;
pub mod doctor;
mod fleet;
#[cfg(test)]
mod fuzz;
pub mod health;
pub mod net;
pub mod observe;
pub mod plan;
pub mod pool;
mod privilege;
pub mod probe_road;
#[cfg(feature = "proxy")]
pub mod proxy;
pub mod routing;
pub mod slow_path;
mod small_set;
#[cfg(feature = "socket-tier")]
pub mod socket_tier;
pub mod store;

mod sys;
mod task;
mod tls;

/// The eBPF object with which `cargo xtask bench` drives a program. The binary leaves it out.
#[doc(hidden)]
pub const BENCHMARK_DRIVER: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/driver"));
