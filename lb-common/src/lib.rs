//! What the eBPF programs and the daemon must agree on, written once for both.
#![no_std]
// The eBPF target offers compare-and-swap only as an intrinsic.
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics), allow(internal_features))]

pub mod agent;
pub mod checksum;
pub mod driver;
pub mod flows;
pub mod hash;
pub mod index;
pub mod maps;
pub mod nat;
pub mod packet;
pub mod reason;
pub mod shared;
pub mod slot_cache;
pub mod tap;
pub mod wire;
