//! Sends packets through any loaded XDP program, by way of the driver in lb-ebpf.

use std::{net::IpAddr, ops::Range};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::{Array, ProgramArray},
    programs::{
        Program, ProgramFd, ProgramInfo, SchedClassifier, TestRun, TestRunOptions, Xdp, XdpMode,
        loaded_programs,
    },
};
use lb_common::driver::{FRAME_LENGTH, RESTORED_WORDS, Run, Sender, shape};

use crate::traffic::{ETHERNET, PORT, Packet, Traffic, innermost};

pub const XDP_PASS: u32 = 2;
pub const XDP_TX: u32 = 3;

pub struct Driver(Ebpf);

/// A program that the driver can call.
pub struct Callee {
    program: ProgramFd,
    kind: &'static Kind,
}

/// How many packets of random flows a test run sends before it starts the clock, and after.
#[derive(Clone, Copy)]
pub struct Burst {
    pub warm_up: u32,
    pub timed: u32,
}

/// The timed part of a test run.
pub struct Timed {
    /// For each packet, with the driver's share.
    pub nanoseconds: f64,
    /// By the monotonic clock.
    pub period: Range<u64>,
}

/// What a program made of one packet.
pub struct Sample {
    pub verdict: u32,
    pub frame: Vec<u8>,
}

impl Driver {
    pub fn load() -> Result<Self> {
        let mut object = Ebpf::load(lodestone::BENCHMARK_DRIVER)?;
        for (name, program) in object.programs_mut() {
            let loaded = match program {
                Program::SchedClassifier(filter) => filter.load(),
                program => <&mut Xdp>::try_from(program)?.load(),
            };
            loaded.with_context(|| format!("cannot load {name}"))?;
        }
        Ok(Self(object))
    }

    /// A TC program that does nothing.
    pub fn empty_filter(&self) -> Result<&SchedClassifier> {
        Ok(self.0.program("empty_filter").context("the driver has its programs")?.try_into()?)
    }

    /// Has an interface send back whatever arrives, for as long as the driver lives.
    pub fn attach_reflector(&mut self, interface: &str) -> Result<()> {
        let program = self.0.program_mut("reflect").context("the driver has its programs")?;
        <&mut Xdp>::try_from(program)?.attach(interface, XdpMode::Driver)?;
        Ok(())
    }

    /// Says where each flow's packets come from, in traffic that comes from backends.
    pub fn set_senders(&mut self, senders: impl IntoIterator<Item = Sender>) -> Result<()> {
        let map = self.0.map_mut("SENDERS").context("the driver has its map")?;
        let mut map = Array::<_, u64>::try_from(map)?;
        for (flow, sender) in (0..).zip(senders) {
            map.set(flow, bytemuck::cast::<_, u64>(sender), 0)?;
        }
        Ok(())
    }

    /// The kernel does not tell a program's kind, but refuses it in the wrong program array.
    pub fn callee(&mut self, program: &ProgramInfo) -> Result<Callee> {
        for kind in &KINDS {
            let callee = Callee { program: program.fd()?, kind };
            if self.aim(&callee).is_ok() {
                return Ok(callee);
            }
        }
        anyhow::bail!("program {} cannot be called: it must be an XDP program", program.id())
    }

    /// A program that does nothing, behind the same driver as `like`.
    pub fn empty(&self, like: &Callee) -> Result<Callee> {
        let program = self.program(like.kind.empty)?.fd()?.try_clone()?;
        Ok(Callee { program, kind: like.kind })
    }

    /// Sends one packet of a random flow.
    pub fn sample(&mut self, callee: &Callee, traffic: Traffic) -> Result<Sample> {
        self.prepare(callee, at_random(traffic, Burst { warm_up: 0, timed: 1 }))?;
        self.test_run(callee, &traffic.template(), 1)
    }

    /// Sends one packet of each flow, and shows `inspect` its verdict and frame. Each takes a test
    /// run of its own: one that repeats sleeps for milliseconds, then sends faster than any client.
    pub fn send_each(
        &mut self,
        callee: &Callee,
        traffic: Traffic,
        flows: Range<u32>,
        mut inspect: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        // Over 2^32 flows, the cursor's upper half is the flow's number.
        let run = Run {
            cursor: u64::from(flows.start) << 32,
            step: 1 << 32,
            flows: 1 << 32,
            total_packets: flows.len() as u64,
            ..describe(traffic)
        };
        self.prepare(callee, run)?;
        let (program, frame) = (self.program(callee.kind.driver)?, traffic.template());
        let mut out = [0; 4 * FRAME_LENGTH];
        for _ in flows {
            let (data_in, data_out) = (Some(&frame[..]), Some(&mut out[..]));
            let options = TestRunOptions { data_in, data_out, ..TestRunOptions::default() };
            let result = program.test_run(options)?;
            inspect(result.return_value, &out[..result.data_size_out as usize])?;
        }
        Ok(())
    }

    /// Fails unless every packet came out with the length and destination MAC of `expected`.
    pub fn send(
        &mut self,
        callee: &Callee,
        traffic: Traffic,
        burst: Burst,
        expected: &Sample,
    ) -> Result<Timed> {
        let mut run = at_random(traffic, burst);
        run.expected_length = expected.frame.len() as u64;
        bytemuck::bytes_of_mut(&mut run.expected_mac)[..6].copy_from_slice(&expected.frame[..6]);
        self.prepare(callee, run)?;
        // One more turn, in which the driver checks the last packet and reads the clock.
        self.test_run(callee, &traffic.template(), u32::try_from(run.total_packets + 1)?)?;
        let run: Run = bytemuck::cast(self.run_map()?.get(&0, 0)?);
        ensure!(run.sent == run.total_packets && run.ended_ns != 0, "the run was cut short");
        ensure!(
            run.as_expected == run.sent,
            "{} of {} packets were not forwarded like the others",
            run.sent - run.as_expected,
            run.sent
        );
        let nanoseconds = (run.ended_ns - run.started_ns) as f64 / f64::from(burst.timed);
        Ok(Timed { nanoseconds, period: run.started_ns..run.ended_ns })
    }

    fn prepare(&mut self, callee: &Callee, run: Run) -> Result<()> {
        self.aim(callee)?;
        Ok(self.run_map()?.set(0, bytemuck::cast::<_, RunWords>(run), 0)?)
    }

    fn test_run(&self, callee: &Callee, template: &[u8], repeat: u32) -> Result<Sample> {
        let mut frame = vec![0; 4 * FRAME_LENGTH];
        let result = self.program(callee.kind.driver)?.test_run(TestRunOptions {
            data_in: Some(template),
            data_out: Some(&mut frame),
            repeat,
            ..TestRunOptions::default()
        })?;
        frame.truncate(result.data_size_out as usize);
        Ok(Sample { verdict: result.return_value, frame })
    }

    fn aim(&mut self, callee: &Callee) -> Result<()> {
        let map = self.0.map_mut(callee.kind.array).context("the driver has its arrays")?;
        Ok(ProgramArray::try_from(map)?.set(0, &callee.program, 0)?)
    }

    fn run_map(&mut self) -> Result<Array<&mut aya::maps::MapData, RunWords>> {
        Ok(self.0.map_mut("RUN").context("the driver has its map")?.try_into()?)
    }

    fn program(&self, name: &str) -> Result<&Xdp> {
        Ok(self.0.program(name).context("the driver has its programs")?.try_into()?)
    }
}

pub fn find_program(id: u32) -> Result<ProgramInfo> {
    let found = loaded_programs().flatten().find(|program| program.id() == id);
    found.with_context(|| format!("no program has the ID {id}; `bpftool prog` lists them"))
}

type RunWords = [u64; size_of::<Run>() / 8];

/// The names of the driver's parts for one kind of program: with frags, or without.
struct Kind {
    driver: &'static str,
    array: &'static str,
    empty: &'static str,
}

static KINDS: [Kind; 2] = [
    Kind { driver: "drive", array: "TARGET", empty: "empty" },
    Kind { driver: "drive_frags", array: "TARGET_FRAGS", empty: "empty_frags" },
];

/// Flows whose senders are looked up are taken in order, from a random one.
fn at_random(traffic: Traffic, burst: Burst) -> Run {
    let (step, scramble) = if traffic.is_from_backends() {
        (u64::MAX / u64::from(traffic.flows), 0)
    } else {
        (0x9e37_79b9_7f4a_7c15, u64::MAX)
    };
    Run {
        cursor: fastrand::u64(..),
        step,
        scramble,
        flows: traffic.flows.into(),
        warm_up_packets: burst.warm_up.into(),
        total_packets: u64::from(burst.warm_up) + u64::from(burst.timed),
        ..describe(traffic)
    }
}

fn describe(traffic: Traffic) -> Run {
    let frame = traffic.template();
    let sum = |ipv4: &[u8]| u64::from(!u16::from_be_bytes([ipv4[10], ipv4[11]]));
    let (shape, vip_end) = match traffic.target.vip(0) {
        IpAddr::V6(vip) => (shape::IPV6, vip.to_bits() as u32),
        IpAddr::V4(vip) => match traffic.packet {
            Packet::NatReply => (shape::NAT_REPLY, vip.to_bits()),
            Packet::HandedBack => (shape::HANDED_BACK, vip.to_bits()),
            _ => (shape::IPV4, vip.to_bits()),
        },
    };
    Run {
        template: bytemuck::pod_read_unaligned(&frame[..8 * RESTORED_WORDS]),
        length: frame.len() as u64,
        shape,
        outer_sum: sum(&frame[ETHERNET..]),
        inner_sum: sum(innermost(&frame)),
        vip_end: vip_end.into(),
        vip_port: PORT.into(),
        vips: traffic.target.vips().into(),
        ..Run::default()
    }
}
