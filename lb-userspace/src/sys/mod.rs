//! System calls that need `unsafe`, each behind a safe function.

#![allow(unsafe_code)]

pub mod bpf_link;
#[cfg(feature = "socket-tier")]
pub mod descriptors;
pub mod ethtool;
#[cfg(target_env = "gnu")]
pub mod heap;
mod interface_request;
pub mod map_batch;
pub mod packet_socket;
pub mod readiness;
pub mod tun;
