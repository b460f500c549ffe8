//! Times several programs on the same traffic, in turns.

use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use etherparse::{LaxNetSlice, LaxSlicedPacket};
use lb_tests::median;

use crate::{
    driver::{Burst, Callee, Driver, Sample, XDP_PASS, XDP_TX, find_program},
    traffic::{BALANCER_MAC, Packet, Target, Traffic},
};

/// 100,000 a second, below the rate at which a balancer suspects a flood and stops recording.
const OPENING_BATCH: u32 = 100;
const OPENING_PAUSE: Duration = Duration::from_millis(1);

/// Single packets whose verdict and destination are checked in full.
const SAMPLES: usize = 200;

pub struct Contender {
    name: String,
    callee: Callee,
}

impl Contender {
    pub fn new(driver: &mut Driver, name: &str, program_id: u32) -> Result<Self> {
        Ok(Self { name: name.into(), callee: driver.callee(&find_program(program_id)?)? })
    }
}

/// Opens every flow in every program: its first packet, and soon after it one more.
pub fn open_flows(driver: &mut Driver, contenders: &[Contender], traffic: Traffic) -> Result<()> {
    for first in (0..traffic.flows).step_by(OPENING_BATCH as usize) {
        let next_batch = Instant::now() + OPENING_PAUSE;
        let flows = first..traffic.flows.min(first + OPENING_BATCH);
        for Contender { name, callee } in contenders {
            for traffic in [traffic.opening(), traffic] {
                let verdicts = driver.send_each(callee, traffic, flows.clone())?;
                ensure!(
                    verdicts.iter().all(|&verdict| verdict == XDP_TX),
                    "{name} does not forward packets to {}. `--help` says what a peer must serve",
                    traffic.target.vip(0)
                );
            }
        }
        thread::sleep(next_batch.saturating_duration_since(Instant::now()));
    }
    Ok(())
}

/// Each program's median nanoseconds a packet, less the driver's.
pub fn time(
    driver: &mut Driver,
    contenders: &[Contender],
    traffic: Traffic,
    rounds: u32,
) -> Result<Vec<f64>> {
    let mut turns = Vec::new();
    for contender in contenders {
        let turn = Turn::prepare(driver, &contender.callee, traffic);
        turns.push((turn.with_context(|| contender.name.clone())?, Vec::new()));
    }
    for _ in 0..rounds {
        for ((turn, times), contender) in turns.iter_mut().zip(contenders) {
            times.push(turn.take(driver).with_context(|| contender.name.clone())?);
        }
    }
    Ok(turns.into_iter().map(|(_, times)| median(times)).collect())
}

struct Turn<'a> {
    callee: &'a Callee,
    traffic: Traffic,
    expected: Sample,
    /// The latest time for a packet, from which the next turn takes its length.
    nanoseconds: f64,
}

impl<'a> Turn<'a> {
    fn prepare(driver: &mut Driver, callee: &'a Callee, traffic: Traffic) -> Result<Self> {
        for _ in 0..SAMPLES {
            let sample = driver.sample(callee, traffic)?;
            check_verdict(&sample, traffic)?;
            check_destination(&sample, traffic.target)?;
        }
        let expected = driver.sample(callee, traffic)?;
        let trial = Burst { warm_up: 500_000, timed: 200_000 };
        let nanoseconds = driver.send(callee, traffic, trial, &expected)?;
        Ok(Self { callee, traffic, expected, nanoseconds })
    }

    /// A flood is timed for a whole second once it is under way, because balancers budget their
    /// new flows by the second. Other traffic first gets time to refill the caches.
    fn take(&mut self, driver: &mut Driver) -> Result<f64> {
        let packets = |seconds: f64| (seconds * 1e9 / self.nanoseconds) as u32;
        let burst = match self.traffic.packet {
            Packet::Syn => Burst { warm_up: packets(0.5), timed: packets(1.0) },
            _ => Burst { warm_up: packets(0.02).max(self.traffic.flows), timed: packets(0.1) },
        };
        self.nanoseconds = driver.send(self.callee, self.traffic, burst, &self.expected)?;

        let untouched = Sample { verdict: XDP_PASS, frame: self.traffic.template() };
        let burst = Burst { warm_up: 100_000, timed: 1_000_000 };
        let empty = driver.empty(self.callee)?;
        Ok(self.nanoseconds - driver.send(&empty, self.traffic, burst, &untouched)?)
    }
}

fn check_verdict(sample: &Sample, traffic: Traffic) -> Result<()> {
    let forwards = traffic.target != Target::NoVip;
    let verdict = if forwards { XDP_TX } else { XDP_PASS };
    ensure!(
        sample.verdict == verdict && sample.frame.starts_with(&BALANCER_MAC) != forwards,
        "a packet to {} got the verdict {} and the MAC {:02x?}, where {verdict} was due. \
         `--help` says what a peer must serve",
        traffic.target.vip(0),
        sample.verdict,
        &sample.frame[..6],
    );
    Ok(())
}

/// Only `forward = "l2"` leaves the VIP as the destination, and it keeps the length too.
fn check_destination(sample: &Sample, target: Target) -> Result<()> {
    let destination: IpAddr = match LaxSlicedPacket::from_ethernet(&sample.frame)?.net {
        Some(LaxNetSlice::Ipv4(ip)) => ip.header().destination_addr().into(),
        Some(LaxNetSlice::Ipv6(ip)) => ip.header().destination_addr().into(),
        _ => anyhow::bail!("a forwarded frame holds no IP packet"),
    };
    let vips = || (0..=u8::MAX).take(target.vips().into());
    let unwrapped = sample.frame.len() == lb_common::driver::FRAME_LENGTH;
    ensure!(
        unwrapped && vips().any(|vip| target.vip(vip) == destination)
            || vips().flat_map(|vip| target.backends(vip)).any(|backend| backend == destination),
        "a packet went to {destination}, which is not one of the backends that `--help` lists"
    );
    Ok(())
}
