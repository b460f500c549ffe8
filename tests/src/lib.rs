//! The namespace lab that the tests, the demo and the benchmarks share.
//!
//! A [`Lab`] holds [`Host`]s that have no route out. [`Site`] wires the usual ones together.
//! Everything needs root, and panics with the cause when it fails, as a test should.

pub mod chaos;
pub mod fleet;
mod host;
pub mod http;
mod lab;
mod planner;
mod process;
mod product;
pub mod raw;
mod servers;
mod site;
mod statistics;
mod wait;
mod wiring;

pub use host::{Host, Output, assert_fails};
pub use lab::Lab;
pub use nix::sys::signal::Signal;
pub use planner::{LOOPBACK, Planner};
pub use process::Process;
pub use product::{Status, lodestone_binary};
pub use servers::{Nginx, UdpEcho};
pub use site::{DualStack, Family, Machine, ON_LINK_VIP, Site, SiteBuilder, VIP};
pub use statistics::{median, quantile};
pub use wait::{DEADLINE, wait_for, wait_until};
