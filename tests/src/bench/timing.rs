//! Times several programs, in turns.

use anyhow::{Context, Result};
use lb_tests::median;

use crate::{
    balancer::Balancer,
    checks::check_samples,
    cores::SecondCore,
    driver::{Burst, Callee, Driver, Sample, XDP_PASS, find_program},
    traffic::{Packet, Traffic},
};

/// A program, and what is sent through it.
pub struct Contender {
    pub name: String,
    pub callee: Callee,
    traffic: Traffic,
}

/// Nanoseconds a packet.
#[derive(Clone, Copy)]
pub struct Cost {
    /// Less the driver's.
    pub net: f64,
    pub driver: f64,
}

impl Contender {
    pub fn ours(driver: &mut Driver, balancer: &Balancer, traffic: Traffic) -> Result<Self> {
        let name = balancer.name().into();
        Ok(Self { name, ..Self::peer(driver, balancer.program_id()?, traffic)? })
    }

    pub fn peer(driver: &mut Driver, id: u32, traffic: Traffic) -> Result<Self> {
        Ok(Self { name: format!("peer {id}"), callee: driver.callee(&find_program(id)?)?, traffic })
    }
}

/// Each program's median nanoseconds a packet, less the driver's.
pub fn time(driver: &mut Driver, contenders: &[Contender], rounds: u32) -> Result<Vec<f64>> {
    let mut turns = Vec::new();
    for contender in contenders {
        let turn = Turn::prepare(driver, contender);
        turns.push((turn.with_context(|| contender.name.clone())?, Vec::new()));
    }
    for _ in 0..rounds {
        for ((turn, times), contender) in turns.iter_mut().zip(contenders) {
            times.push(turn.take(driver, None).with_context(|| contender.name.clone())?.net);
        }
    }
    Ok(turns.into_iter().map(|(_, times)| median(times)).collect())
}

/// The median cost on one core alone, and on one of two.
pub fn time_two_cores(
    driver: &mut Driver,
    second: &mut SecondCore,
    contender: &Contender,
    rounds: u32,
) -> Result<[Cost; 2]> {
    let (mut turn, mut costs) = (Turn::prepare(driver, contender)?, [Vec::new(), Vec::new()]);
    for _ in 0..rounds {
        costs[0].push(turn.take(driver, None)?);
        costs[1].push(turn.take(driver, Some(second))?);
    }
    Ok(costs.map(|costs| Cost {
        net: median(costs.iter().map(|cost| cost.net).collect()),
        driver: median(costs.iter().map(|cost| cost.driver).collect()),
    }))
}

struct Turn<'a> {
    contender: &'a Contender,
    expected: Sample,
    /// The latest time for a packet, from which the next turn takes its length.
    nanoseconds: f64,
}

impl<'a> Turn<'a> {
    fn prepare(driver: &mut Driver, contender: &'a Contender) -> Result<Self> {
        let (callee, traffic) = (&contender.callee, contender.traffic);
        check_samples(driver, callee, traffic)?;
        let expected = driver.sample(callee, traffic)?;
        let trial = Burst { warm_up: 500_000, timed: 200_000 };
        let nanoseconds = driver.send(callee, traffic, trial, &expected)?.nanoseconds;
        Ok(Self { contender, expected, nanoseconds })
    }

    /// A flood is timed for a whole second once it is under way, because balancers budget their
    /// new flows by the second. Other traffic first gets time to refill the caches.
    fn take(&mut self, driver: &mut Driver, mut second: Option<&mut SecondCore>) -> Result<Cost> {
        let (callee, traffic) = (&self.contender.callee, self.contender.traffic);
        let packets = |seconds: f64| (seconds * 1e9 / self.nanoseconds) as u32;
        let burst = match traffic.packet {
            Packet::Syn => Burst { warm_up: packets(0.5), timed: packets(1.0) },
            _ => Burst { warm_up: packets(0.02).max(traffic.flows), timed: packets(0.1) },
        };
        let empty = driver.empty(callee)?;
        let mut time = |callee: &Callee, burst, lead, expected: &Sample| {
            let send = |driver: &mut Driver, burst| driver.send(callee, traffic, burst, expected);
            let timed = match &mut second {
                Some(second) => second.accompany(driver, burst, lead, send),
                None => send(driver, burst),
            };
            timed.map(|timed| timed.nanoseconds)
        };
        self.nanoseconds = time(callee, burst, packets(0.05), &self.expected)?;

        let untouched = Sample { verdict: XDP_PASS, frame: traffic.template() };
        let burst = Burst { warm_up: 100_000, timed: 1_000_000 };
        let driver = time(&empty, burst, 4_000_000, &untouched)?;
        Ok(Cost { net: self.nanoseconds - driver, driver })
    }
}
