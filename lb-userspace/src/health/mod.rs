//! Sends health checks and looks up backends by name. Uses tokio, but never aya.

mod route;

pub use route::{Direct, Passage, Route, Target, Transport, Tunnel};
