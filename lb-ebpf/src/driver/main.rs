//! The benchmark's driver. The kernel's test run feeds a program its own output, so this one
//! checks that output, restores the frame, picks a flow, and tail-calls the program under test.
//!
//! It does the same work whatever that program did, so that its own cost can be subtracted.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![allow(unsafe_code, reason = "packet and map access")]

use aya_ebpf::{
    bindings::{
        TC_ACT_UNSPEC,
        xdp_action::{XDP_ABORTED, XDP_PASS, XDP_TX},
    },
    helpers::{bpf_ktime_get_ns, bpf_xdp_adjust_head},
    macros::{classifier, map, xdp},
    maps::{Array, ProgramArray},
    programs::{TcContext, XdpContext},
};
use lb_common::{
    checksum,
    driver::{MAX_SENDERS, RESTORED_WORDS, Run, Sender, TUNNEL_LENGTH, shape},
    hash::{mix, slot},
};

lb_ebpf::program_preamble!();

#[map]
static RUN: Array<Run> = Array::with_max_entries(1, 0);
/// By flow. It is read in order, so that it costs no cache miss.
#[map]
static SENDERS: Array<Sender> = Array::with_max_entries(MAX_SENDERS, 0);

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

/// The least that any balancer in XDP must do.
#[xdp(frags)]
fn reflect(context: XdpContext) -> u32 {
    let Some(frame) = frame(&context) else { return XDP_PASS };
    // SAFETY: `frame` checked the bounds.
    let [to, from] = unsafe { (frame.0 as *const [[u16; 3]; 2]).read() };
    frame.write(0, [from, to]);
    XDP_TX
}

#[classifier]
fn empty_filter(_context: TcContext) -> i32 {
    TC_ACT_UNSPEC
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
    unsafe { bpf_xdp_adjust_head(context.ctx, length as i32 - run.length as i32) };
    let flow = next_flow(run);
    frame(context)?.restore(run, flow)?;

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

    /// A flow's number gives the low 24 bits of its client's address, its port and its VIP.
    #[inline(always)]
    fn restore(&self, run: &Run, flow: u32) -> Option<()> {
        for (word, &value) in run.template.iter().enumerate() {
            self.write(8 * word, value);
        }
        let (client, hash) = (100 << 24 | flow & 0xff_ffff, mix(mix(flow.into())));
        let port = 0x8000 | hash as u16;
        let vip = u64::from(slot((hash >> 32) as u32, run.vips as u32));
        match run.shape {
            shape::IPV4 => {
                self.write_source(0, client, run.inner_sum + vip);
                self.write_vip_and_port(run, IPV4_DESTINATION_END, vip, port);
            }
            shape::IPV6 => {
                self.write(IPV6_SOURCE_END - 4, client.to_be());
                self.write_vip_and_port(run, IPV6_DESTINATION_END, vip, port);
            }
            shape::NAT_REPLY => {
                let sender = SENDERS.get(flow)?;
                self.write_source(0, sender.address, run.outer_sum);
                let ports = (run.vip_port as u32) << 16 | sender.port;
                self.write(IPV4_DESTINATION_END, ports.to_be());
            }
            _ => {
                self.write_source(0, SENDERS.get(flow)?.address, run.outer_sum);
                self.write_source(TUNNEL_LENGTH, client, run.inner_sum + vip);
                self.write_vip_and_port(run, TUNNEL_LENGTH + IPV4_DESTINATION_END, vip, port);
            }
        }
        Some(())
    }

    /// For the IPv4 header that lies `depth` bytes behind the first, and whose rest adds to `sum`.
    #[inline(always)]
    fn write_source(&self, depth: usize, source: u32, sum: u64) {
        self.write(depth + IPV4_CHECKSUM, (!checksum::fold(sum + u64::from(source))).to_be());
        self.write(depth + IPV4_SOURCE, source.to_be());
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
