//! Tests that need a kernel with every tunnel, VLANs and bonds. They load modules, so
//! `cargo xtask test` runs them only in its guests, on Debian's kernels.
//!
//! An emulated verifier takes seconds, so each test starts one balancer and asks much of it.

mod backends;
mod bond;
mod doctor;
mod merging;
mod rig;
mod vlan;
