//! The agent's two TC programs. Whatever they leave to the host goes on to its other filters.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![allow(unsafe_code, reason = "packet and map access")]

mod connections;
mod egress;
mod ingress;
mod maps;
mod packet;
mod tables;
#[path = "../tap.rs"]
mod tap;
mod tapped;
mod tunnel;

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use lb_common::reason::Verdict;

lb_ebpf::program_preamble!();

#[classifier]
fn lodestone_in(ctx: TcContext) -> i32 {
    // Asked twice, because the verifier would check `receive` once for each remembered answer.
    if tap::is_on() {
        tapped::keep(&ctx);
    }
    let reason = ingress::receive(&ctx);
    if tap::is_on() {
        tapped::send(reason);
    }
    maps::count(reason);
    match reason.verdict() {
        Verdict::Passed => TC_ACT_UNSPEC,
        Verdict::Forwarded => TC_ACT_REDIRECT,
        _ => TC_ACT_SHOT,
    }
}

#[classifier]
fn lodestone_out(ctx: TcContext) -> i32 {
    egress::send(&ctx);
    TC_ACT_UNSPEC
}
