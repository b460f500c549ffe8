//! Does for a few packets what XDP cannot: splits them, holds them, or learns from them.
//!
//! Whatever leaves again is run through the XDP program, so no forwarding logic lives here.

mod early;
mod split;
mod too_big;
mod worker;

pub use worker::SlowPath;
