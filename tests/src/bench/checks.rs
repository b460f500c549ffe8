//! Checks in full what a program makes of single packets.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Result, ensure};
use lb_common::{driver::FRAME_LENGTH, wire::Try};

use crate::{
    driver::{Callee, Driver, Sample, XDP_PASS, XDP_TX},
    traffic::{BALANCER_MAC, ETHERNET, PORT, Packet, Target, Traffic, ends, innermost},
};

const SAMPLES: usize = 200;

pub fn check_samples(driver: &mut Driver, callee: &Callee, traffic: Traffic) -> Result<()> {
    let mut vips = BTreeSet::new();
    for _ in 0..SAMPLES {
        let sample = driver.sample(callee, traffic)?;
        check_verdict(&sample, traffic)?;
        let vip = vip_number(&sample.frame, traffic.target)?;
        check_destination(&sample.frame, traffic, vip)?;
        vips.insert(vip);
    }
    let due = usize::from(traffic.target.vips()).min(SAMPLES / 2);
    ensure!(vips.len() >= due, "{SAMPLES} packets went to only {} VIPs", vips.len());
    Ok(())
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

fn vip_number(frame: &[u8], target: Target) -> Result<u16> {
    Ok(match ends(innermost(frame))?[1].ip() {
        IpAddr::V4(vip) if target.vips() > 1 => vip.to_bits() as u16,
        _ => 0,
    })
}

fn check_destination(frame: &[u8], traffic: Traffic, vip: u16) -> Result<()> {
    let (target, [from, to]) = (traffic.target, ends(&frame[ETHERNET..])?);
    let is_for_a_backend = target.backends(vip).any(|backend| backend == to.ip());
    let is_right = match traffic.packet {
        Packet::NatReply => {
            let is_client = matches!(to.ip(), IpAddr::V4(ip) if ip.octets()[0] == 100);
            from == (target.vip(vip), PORT).into() && is_client
        }
        // The first try is for the slot's owner, which sent it.
        Packet::HandedBack => is_for_a_backend && Try::from_port(from.port().to_be()).number() > 1,
        // Only `forward = "l2"` leaves the VIP as the destination, and it keeps the length too.
        _ => is_for_a_backend || frame.len() == FRAME_LENGTH && to.ip() == target.vip(vip),
    };
    ensure!(
        is_right,
        "a packet of {} went from {from} to {to}. `--help` lists each VIP's backends",
        target.vip(vip)
    );
    Ok(())
}
