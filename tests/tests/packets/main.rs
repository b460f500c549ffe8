//! Frames through the real balancer program, by the kernel's test run: exact bytes and reasons.
//!
//! Expected frames are built with etherparse, from the RFCs. These tests also run under
//! emulation, so most share one loaded program, and none depends on the machine's speed.

mod counters;
mod flows;
mod fragments;
mod generated;
mod generations;
mod hand_back;
mod icmp;
mod interfaces;
mod listens;
mod modes;
mod mtu;
mod nat;
mod replay;
mod rig;
mod schedulers;
mod slot_cache;
mod tshark;
mod updates;
