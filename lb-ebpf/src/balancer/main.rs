//! The balancer: finds the service, picks the backend, and sends the packet on.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![allow(unsafe_code, reason = "packet and map access")]

mod choose;
mod fast;
mod flow_table;
mod fragments;
mod general;
mod hand_off;
mod host;
mod icmp;
mod local;
mod maps;
mod nat;
mod punt;
mod schedule;
mod slots;
#[path = "../tap.rs"]
mod tap;
mod tapped;
mod tunnel;

use aya_ebpf::{bindings::xdp_action::XDP_ABORTED, macros::xdp, programs::XdpContext};

use crate::general::Job;

lb_ebpf::program_preamble!();

#[xdp(frags)]
pub fn lodestone(ctx: XdpContext) -> u32 {
    if let Some(action) = fast::balance(&ctx) {
        return action;
    }
    core::hint::cold_path();
    general::balance(ctx.ctx, maps::cpu_number())
}

/// Takes the place of `lodestone` while a capture runs, so that none costs nothing.
#[xdp(frags)]
pub fn lodestone_tapped(ctx: XdpContext) -> u32 {
    Job::on(maps::cpu_number()).map_or(XDP_ABORTED, |job| tapped::balance(ctx.ctx, job))
}

/// Never attached. The daemon calls it through the kernel's test run, for the slow path,
/// probes and `explain`, and leaves its orders in a `Cpu` that no wire packet uses.
#[xdp(frags)]
pub fn lodestone_replay(ctx: XdpContext) -> u32 {
    general::balance(ctx.ctx, maps::constants().replay_cpu)
}
