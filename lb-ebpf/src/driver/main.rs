//! The benchmark's driver. The kernel's test run feeds a program its own output, so this one
//! checks that output, restores the frame, picks a flow, and tail-calls the program under test.
//!
//! It does the same work whatever that program did, so that its own cost can be subtracted.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![allow(unsafe_code, reason = "packet and map access")]

use aya_ebpf::{
    bindings::xdp_action::{XDP_ABORTED, XDP_PASS},
    helpers::{bpf_ktime_get_ns, bpf_xdp_adjust_head},
    macros::{map, xdp},
    maps::{Array, ProgramArray},
    programs::XdpContext,
};
use lb_common::{
    driver::{FRAME_LENGTH, RESTORED_WORDS, Run},
    hash::mix,
};

lb_ebpf::program_preamble!();

#[map]
static RUN: Array<Run> = Array::with_max_entries(1, 0);

// A program array cannot mix programs that take multi-buffer frames with those that do not.
#[map]
static TARGET: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static TARGET_FRAGS: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[xdp]
fn drive(context: XdpContext) -> u32 {
    send_one(&context, &TARGET).unwrap_or(XDP_ABORTED)
}

#[xdp(frags)]
fn drive_frags(context: XdpContext) -> u32 {
    send_one(&context, &TARGET_FRAGS).unwrap_or(XDP_ABORTED)
}

#[xdp]
fn empty(_context: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp(frags)]
fn empty_frags(_context: XdpContext) -> u32 {
    XDP_PASS
}

const IPV4_CHECKSUM: usize = 24;
const IPV4_SOURCE: usize = 26;
const IPV4_DESTINATION_END: usize = 34;
const IPV6_SOURCE_END: usize = 38;
const IPV6_DESTINATION_END: usize = 54;

#[inline(always)]
fn send_one(context: &XdpContext, target: &ProgramArray) -> Option<u32> {
    // SAFETY: the pointer is to a map value, and the benchmark makes one test run at a time.
    let run = unsafe { &mut *RUN.get_ptr_mut(0)? };

    let length = (context.data_end() - context.data()) as u64;
    let mac = frame(context)?.first_word() & 0xffff_ffff_ffff;
    if run.sent > 0 && (length ^ run.expected_length) | (mac ^ run.expected_mac) == 0 {
        run.as_expected += 1;
    }
    if run.sent == run.total_packets {
        // SAFETY: the helper takes no arguments.
        run.ended_ns = unsafe { bpf_ktime_get_ns() };
        return Some(XDP_PASS);
    }
    if run.sent == run.warm_up_packets {
        // SAFETY: the helper takes no arguments.
        run.started_ns = unsafe { bpf_ktime_get_ns() };
    }
    run.sent += 1;

    // SAFETY: the context is the kernel's, and no pointer into the frame is kept across the call.
    unsafe { bpf_xdp_adjust_head(context.ctx, length as i32 - FRAME_LENGTH as i32) };
    let flow = next_flow(run);
    frame(context)?.restore(run, flow);

    // SAFETY: nothing is left to drop.
    unsafe { target.tail_call(context, 0) };
    None
}

#[inline(always)]
fn next_flow(run: &mut Run) -> u32 {
    let cursor = run.cursor;
    run.cursor = cursor.wrapping_add(run.step);
    let fraction = (mix(mix(cursor)) & run.scramble | cursor & !run.scramble) >> 32;
    ((fraction * run.flows) >> 32) as u32
}

/// The start of a frame whose first `RESTORED_WORDS` words are in bounds.
struct Frame(usize);

#[inline(always)]
fn frame(context: &XdpContext) -> Option<Frame> {
    let start = context.data();
    (start + 8 * RESTORED_WORDS <= context.data_end()).then_some(Frame(start))
}

impl Frame {
    #[inline(always)]
    fn first_word(&self) -> u64 {
        // SAFETY: `frame` checked the bounds.
        unsafe { (self.0 as *const u64).read_volatile() }
    }

    /// A flow's number gives the low 24 bits of its client's address, and its port.
    #[inline(always)]
    fn restore(&self, run: &Run, flow: u32) {
        for (word, &value) in run.template.iter().enumerate() {
            self.write(8 * word, value);
        }
        let client = 100 << 24 | flow & 0xff_ffff;
        let port = (0x8000 | mix(mix(flow.into()))) as u16;
        let vip = u64::from(flow) & run.vip_mask;
        if run.ipv6 == 0 {
            let sum = run.header_sum + u64::from(client >> 16) + u64::from(client & 0xffff) + vip;
            let sum = (sum & 0xffff) + (sum >> 16);
            self.write(IPV4_CHECKSUM, (!(sum + (sum >> 16)) as u16).to_be());
            self.write(IPV4_SOURCE, client.to_be());
            self.write_vip_and_port(run, IPV4_DESTINATION_END, vip, port);
        } else {
            self.write(IPV6_SOURCE_END - 4, client.to_be());
            self.write_vip_and_port(run, IPV6_DESTINATION_END, vip, port);
        }
    }

    /// Whole fields, because a read that spans two recent writes stalls the processor.
    #[inline(always)]
    fn write_vip_and_port(&self, run: &Run, ports: usize, vip: u64, port: u16) {
        self.write(ports - 4, ((run.vip_end + vip) as u32).to_be());
        self.write(ports, (u32::from(port) << 16 | run.vip_port as u32).to_be());
    }

    #[inline(always)]
    fn write<T>(&self, offset: usize, value: T) {
        // SAFETY: `frame` checked the bounds, and eBPF allows unaligned access to a frame.
        unsafe { ((self.0 + offset) as *mut T).write_volatile(value) }
    }
}
