//! What the data path should do, as plain values. Uses neither aya nor tokio.

mod model;
mod pool_plan;

pub use model::*;
