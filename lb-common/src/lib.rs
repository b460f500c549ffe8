//! What the eBPF programs and the daemon must agree on, written once for both.
#![no_std]

pub mod driver;
pub mod hash;
pub mod wire;
