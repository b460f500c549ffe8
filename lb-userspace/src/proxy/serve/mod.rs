//! A worker's side towards clients: connections, then each request from arrival to response.

mod activity;
mod alarm;
mod client;
mod connection;
mod download;
mod exchange;
pub mod headers;
mod hook;
mod opening;
mod request;
mod routing;
mod sticky;
mod tunnel;
mod worker;

pub use activity::Wait;
pub use request::with_path;
pub use worker::{Door, Worker};
