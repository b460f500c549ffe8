//! The `net` module against the kernel's own routes, neighbours and addresses.

mod announce;
mod check;
mod follower;
mod host;
mod roads;
