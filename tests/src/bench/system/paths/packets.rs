//! Small UDP packets out over a veth pair, and back to be counted.
//!
//! Veth does all its work on the sender's core, so a turn's time is the sum of the sender's, the
//! link's and the middle host's. A middle host that only drops gives the part to subtract.

use std::{io::IoSlice, net::Ipv4Addr, os::fd::AsRawFd, time::Instant};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use lb_common::driver::FRAME_LENGTH;
use lb_tests::{Family::V4, Host, Lab, VIP};
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{LinkAddr, MsgFlags, MultiHeaders, bind, sendmmsg},
};
use socket2::{Domain, Socket, Type};

use super::{NAME_WIDTH, in_turns};
use crate::{
    cores,
    driver::Driver,
    traffic::{BALANCER, PORT, Target},
};

const ROUNDS: usize = 15;
const FLOWS: u32 = 1 << 16;
const BATCH: usize = 256;
const TESTER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const BACKENDS: &str = "10.1.0.0/24";

pub fn compare() -> Result<()> {
    let (lab, vip, backend) = (Lab::new(), VIP.v4, Ipv4Addr::new(10, 1, 0, 1));
    let backends: Vec<_> = Target::Vip(V4).backends(0).map(|ip| ip.to_string()).collect();

    let ours = Link::new(&lab, "lodestone", vip)?;
    let _daemon = ours.middle.start_balancer(&format!(
        "[node]\ninterfaces = ['eth0']\n[service.udp]\nlisten = ['{vip}:{PORT}/udp']\npool = 'all'\n\
         [pool.all]\nbackends = {backends:?}\ncheck = 'none'\n"
    ));
    ours.middle.wait_until_all_up();

    let theirs = Link::new(&lab, "nftables", vip)?;
    let numbered = backends.iter().enumerate().map(|(number, ip)| format!("{number} : {ip}"));
    theirs.middle.sh(&format!(
        "nft 'add table ip balance
         add chain ip balance in {{ type nat hook prerouting priority dstnat; }}
         add rule ip balance in ip daddr {vip} udp dport {PORT} \
             dnat to jhash ip saddr . udp sport mod {} map {{ {} }}'",
        backends.len(),
        numbered.collect::<Vec<_>>().join(", ")
    ));

    let (reflected, mut driver) = (Link::new(&lab, "reflector", backend)?, Driver::load()?);
    reflected.middle.run(|| driver.attach_reflector("eth0"))?;

    let mut dropped = Link::new(&lab, "dropper", backend)?;
    dropped.far_end = dropped.middle.clone();
    count_and_drop(&dropped.far_end);

    let ways = [
        ("Lodestone", ours),
        ("nftables DNAT with jhash", theirs),
        ("Plain routing", Link::new(&lab, "router", backend)?),
        ("An XDP program that only sends back", reflected),
        ("A bare drop", dropped),
    ];
    let times @ [ours, theirs, _, reflected, dropped] = in_turns(ROUNDS, &ways, Link::take_turn)?;
    println!("\n{:NAME_WIDTH$}{:>10}{:>8}{:>18}", "Packets", "a second", "ns", "less a bare drop");
    for ((name, _), time) in ways.iter().zip(times) {
        println!("{name:NAME_WIDTH$}{:10.0}{time:8.0}{:18.0}", 1e9 / time, time - dropped);
    }
    for (name, time) in [("Lodestone", ours), ("Any XDP program, at most,", reflected)] {
        let (raw, net) = (theirs / time, (theirs - dropped) / (time - dropped));
        println!("{name} over nftables: {raw:.2}x, and {net:.2}x less a bare drop");
    }
    Ok(())
}

/// A middle host, on a cable to a tester that plays its clients and the router to its backends.
struct Link {
    middle: Host,
    far_end: Host,
    socket: Socket,
    /// One for each flow, in a random order.
    frames: Vec<Vec<u8>>,
}

impl Link {
    fn new(lab: &Lab, name: &str, destination: Ipv4Addr) -> Result<Self> {
        let (tester, middle) = (lab.host(&format!("{name}-tester")), lab.host(name));
        tester.wire("eth0", &middle, "eth0", 1500);
        tester.add_address("eth0", &format!("{TESTER}/24"));
        middle.add_address("eth0", &format!("{BALANCER}/24"));
        middle.sh(&format!("ip route add default via {TESTER}"));
        super::route_on_one_link(&middle);
        count_and_drop(&tester);
        // Lets packets arrive in batches, as a card's interrupt delay does.
        middle.sh("cd /sys/class/net/eth0; echo 100000 > gro_flush_timeout; echo 1 > napi_defer_hard_irqs");

        let macs = [&tester, &middle].map(|host| host.mac("eth0"));
        let mut frames: Vec<_> = (0..FLOWS).map(|flow| frame(macs, flow, destination)).collect();
        fastrand::shuffle(&mut frames);
        Ok(Self { socket: tester.run(packet_socket)?, far_end: tester, middle, frames })
    }

    /// The nanoseconds for each packet that arrived, which nearly all must. Each flow gets two,
    /// and the first only refills the caches.
    fn take_turn(&self) -> Result<f64> {
        let (before, sent) = (self.arrivals()?, 2 * FLOWS);
        let packets: Vec<_> = self.frames.iter().map(|frame| [IoSlice::new(frame)]).collect();
        let time = self.middle.run(|| {
            cores::keep_to_this_cpu()?;
            self.send(&packets)?;
            let began = Instant::now();
            self.send(&packets)?;
            anyhow::Ok(began.elapsed())
        })?;
        let arrived = self.arrivals()? - before;
        let share = arrived as f64 / f64::from(sent);
        ensure!((0.99..=1.0).contains(&share), "{arrived} of {sent} packets arrived");
        Ok(time.as_secs_f64() * 1e9 / f64::from(FLOWS) / share)
    }

    fn send(&self, packets: &[[IoSlice; 1]]) -> Result<()> {
        let mut headers = MultiHeaders::<LinkAddr>::preallocate(BATCH, None);
        for batch in packets.chunks(BATCH) {
            sendmmsg(
                self.socket.as_raw_fd(),
                &mut headers,
                batch,
                [None; BATCH],
                [],
                MsgFlags::empty(),
            )?;
        }
        Ok(())
    }

    fn arrivals(&self) -> Result<u64> {
        let listed = self.far_end.sh("nft --json list counter netdev far arrived");
        let listed: serde_json::Value = serde_json::from_str(&listed)?;
        listed["nftables"][1]["counter"]["packets"].as_u64().context("nft shows no counter")
    }
}

/// Only what is addressed to a backend counts.
fn count_and_drop(host: &Host) {
    host.sh(&format!(
        "nft 'add table netdev far
         add counter netdev far arrived
         add chain netdev far in {{ type filter hook ingress device eth0 priority 0; }}
         add rule netdev far in ip daddr {BACKENDS} ip protocol udp counter name arrived drop'"
    ));
}

fn packet_socket() -> Result<Socket> {
    let mut own = getifaddrs()?.filter(|address| address.interface_name == "eth0");
    let link = own.find_map(|it| it.address?.as_link_addr().copied()).context("no eth0")?;
    let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
    bind(socket.as_raw_fd(), &link)?;
    Ok(socket)
}

fn frame([from, to]: [[u8; 6]; 2], flow: u32, destination: Ipv4Addr) -> Vec<u8> {
    let client = Ipv4Addr::from_bits(100 << 24 | flow).octets();
    let ip = PacketBuilder::ethernet2(from, to).ipv4(client, destination.octets(), 64);
    let (udp, mut frame) = (ip.udp(fastrand::u16(0x8000..), PORT), Vec::new());
    let payload = vec![0; FRAME_LENGTH - udp.size(0)];
    udp.write(&mut frame, &payload).expect("a small frame");
    frame
}
