//! Finds out whether a VIP is ours to take.

use std::{
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Context;
use etherparse::EtherType;

use super::frames;
use crate::{
    net::{Holder, Netlink, host::Mirror},
    sys::packet_socket::PacketSocket,
};

const QUESTIONS: usize = 3;
const WAIT_PER_QUESTION: Duration = Duration::from_millis(200);

/// Whether `vip` is in a subnet of `interface`, and no machine answers for it. An address that
/// an earlier daemon holds counts as free. Blocks for up to 0.6 s.
pub fn is_free_on_link(interface: &str, vip: IpAddr) -> anyhow::Result<bool> {
    let mirror = Mirror::read(&Netlink::open()?)?;
    let (_, link) = mirror.interface(interface)?;
    if let Some(place) = mirror.places_of(vip).find(|place| place.link == link.index) {
        return Ok(place.holder == Some(Holder::Balancer));
    }
    let is_on_link = mirror.addresses().any(|own| own.link == link.index && own.subnet_holds(vip));
    match link.mac {
        Some(mac) if is_on_link => is_answered(link.index, mac, vip)
            .map(|is_answered| !is_answered)
            .with_context(|| format!("cannot ask on {interface} who has {vip}")),
        _ => Ok(false),
    }
}

fn is_answered(link: u32, mac: [u8; 6], vip: IpAddr) -> io::Result<bool> {
    let ether_type = if vip.is_ipv4() { EtherType::ARP } else { EtherType::IPV6 };
    let socket = PacketSocket::listener(link, ether_type.0)?;
    let mut frame = [0; 256];
    for _ in 0..QUESTIONS {
        socket.send(link, &frames::question(mac, vip))?;
        let deadline = Instant::now() + WAIT_PER_QUESTION;
        while let Some(length) = socket.receive(&mut frame, deadline)? {
            if frames::claims(&frame[..length], vip) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
