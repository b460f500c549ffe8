//! Reads, checks and compares configs. Uses neither aya nor tokio.

mod model;

pub use model::*;
