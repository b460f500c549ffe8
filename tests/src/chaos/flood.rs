//! Short floods from made-up clients, inside the lab.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use crate::{
    Family, Host, Site, VIP,
    raw::{self, RawSender},
};

const LENGTH: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub enum Flood {
    Syn,
    Ack,
}

/// Errors from the router would close the half-open sockets that a SYN flood is meant to leave.
pub fn swallow_replies(site: &Site) {
    site.router.sh("ip route add blackhole 100.64.0.0/16; ip route add blackhole 2001:db8:f::/64");
}

/// A slow machine sends fewer packets, never for longer.
pub fn send(client: &Host, flood: Flood, per_second: u32, seed: u64) {
    let senders = Family::BOTH.map(|family| (family, RawSender::new(client, VIP.of(family))));
    let (mut random, start, mut sent) = (fastrand::Rng::with_seed(seed), Instant::now(), 0);
    while start.elapsed() < LENGTH {
        if f64::from(sent) > start.elapsed().as_secs_f64() * f64::from(per_second) {
            thread::sleep(Duration::from_millis(5));
            continue;
        }
        for (family, sender) in &senders {
            let source: IpAddr = match family {
                Family::V4 => [100, 64, random.u8(..), random.u8(..)].into(),
                Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, random.u16(..)).into(),
            };
            let (from, to) = (SocketAddr::new(source, random.u16(1024..)), VIP.port(*family, 80));
            sender.send(&match flood {
                Flood::Syn => raw::syn(from, to),
                Flood::Ack => raw::ack(from, to, random.u32(..)),
            });
            sent += 1;
        }
    }
}
