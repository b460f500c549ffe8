//! The HTTP tier: a [`Tier`](crate::daemon::Tier) that carries requests instead of packets.
//!
//! ```text
//! daemon -> control -> live <- serve -> guard
//!                                \----> upstream
//! ```
//!
//! `control` runs on the daemon's task, and publishes sites and pools in `live`. Each worker has
//! a thread and a runtime of its own, on which it `serve`s clients and keeps its own connections
//! to backends in `upstream`. So a request never changes thread.

mod clock;
mod control;
mod guard;
mod io;
mod live;
mod serve;
mod upstream;

pub use control::Proxy;
