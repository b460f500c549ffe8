//! Brings balancers to the state in which a row is timed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_common::{driver::Sender, hash::Flow, reason::Reason, wire::protocol};
use lodestone::agent::reports::Slots;

use crate::{
    balancer::Balancer,
    driver::{Driver, XDP_TX},
    rows::{Row, Setup},
    timing::Contender,
    traffic::{ETHERNET, Packet, Traffic, ends, innermost},
};

/// 100,000 a second, below the rate at which a balancer suspects a flood and stops recording.
const BATCH: u32 = 100;
const PAUSE: Duration = Duration::from_millis(1);

/// Loads a balancer, and opens the traffic's flows in it.
pub fn open(driver: &mut Driver, setup: Setup, traffic: Traffic) -> Result<Balancer> {
    Ok(open_beside(driver, &[setup], None, traffic)?.remove(0))
}

/// The same for several at once, and for a peer that tracks flows.
pub fn open_beside(
    driver: &mut Driver,
    setups: &[Setup],
    peer: Option<u32>,
    traffic: Traffic,
) -> Result<Vec<Balancer>> {
    let balancers = setups.iter().map(|setup| Balancer::new(*setup, traffic.target));
    let mut balancers = balancers.collect::<Result<Vec<_>>>()?;
    if traffic.is_established() {
        let mut trackers = Vec::new();
        for balancer in balancers.iter().filter(|balancer| balancer.tracks_flows()) {
            trackers.push(Contender::ours(driver, balancer, traffic)?);
        }
        trackers.extend(peer.map(|id| Contender::peer(driver, id, traffic)).transpose()?);
        let opened = open_flows(driver, &trackers, traffic);
        // Our own counters name the cause of a failure, so they speak first.
        balancers.iter_mut().try_for_each(|it| it.check_counters(Reason::Forwarded))?;
        opened?;
    }
    Ok(balancers)
}

/// Does what the row asks for once the flows are open.
pub fn enter(driver: &mut Driver, balancer: &mut Balancer, row: &Row) -> Result<Contender> {
    if row.unsettled {
        balancer.replace_backends()?;
    }
    if row.traffic.is_from_backends() {
        play_backends(driver, balancer, row.traffic)?;
    }
    balancer.settle(row.traffic)?;
    Contender::ours(driver, balancer, row.traffic)
}

/// Opens every flow in every program: its first packet, and soon after it one more.
fn open_flows(driver: &mut Driver, contenders: &[Contender], traffic: Traffic) -> Result<()> {
    for first in (0..traffic.flows).step_by(BATCH as usize) {
        let next_batch = Instant::now() + PAUSE;
        let flows = first..traffic.flows.min(first + BATCH);
        for Contender { name, callee, .. } in contenders {
            for traffic in traffic.opening() {
                driver.send_each(callee, traffic, flows.clone(), |verdict, _| {
                    ensure!(
                        verdict == XDP_TX,
                        "{name} does not forward packets to {}. `--help` says what a peer must serve",
                        traffic.target.vip(0)
                    );
                    Ok(())
                })?;
            }
        }
        thread::sleep(next_batch.saturating_duration_since(Instant::now()));
    }
    Ok(())
}

/// Sees where each flow goes, so that the driver can answer from there. For a hand-back, the
/// next backend reports the flow's slot, as if it had owned that slot before.
fn play_backends(driver: &mut Driver, balancer: &mut Balancer, traffic: Traffic) -> Result<()> {
    let backends: Vec<_> = traffic.target.backends(0).collect();
    let (mut senders, mut slots) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
    let (contender, [_, ack]) = (Contender::ours(driver, balancer, traffic)?, traffic.opening());
    driver.send_each(&contender.callee, ack, 0..traffic.flows, |_, frame| {
        let [from, to] = ends(&frame[ETHERNET..])?;
        let position = backends.iter().position(|&backend| backend == to.ip());
        let (Some(position), IpAddr::V4(backend)) = (position, to.ip()) else {
            anyhow::bail!("a packet went to {to}, which is no backend");
        };
        senders.push(Sender { address: backend.to_bits(), port: from.port().into() });
        let [client, vip] = ends(innermost(frame))?;
        let slot = Slots::of(&Flow::new(client, vip, protocol::TCP));
        slots.entry(backends[(position + 1) % backends.len()]).or_default().insert(slot);
        Ok(())
    })?;
    balancer.check_counters(Reason::Forwarded)?;
    if traffic.packet == Packet::HandedBack {
        balancer.report(slots)?;
    }
    driver.set_senders(senders).context("the driver has no room for so many flows")
}
