//! What is measured.

use lb_tests::Family::{V4, V6};

use crate::traffic::{
    Packet::{self, Ack, Syn, Udp},
    Target::{self, ManyVips, NoVip, Vip},
    Traffic,
};

/// One kind of traffic, timed through each main set-up and the peers.
pub struct Row {
    pub name: &'static str,
    pub traffic: Traffic,
    /// Every backend is replaced once the flows are open, so every packet reads the flow table.
    pub unsettled: bool,
}

/// Lines that a set-up adds to each service and each pool. All else is the default.
#[derive(Clone, Copy)]
pub struct Setup {
    pub name: &'static str,
    pub service: &'static str,
    pub pool: &'static str,
}

/// The flood comes last, because it leaves a peer's flow table full of rubbish.
pub const ROWS: [Row; 10] = [
    row("TCP, 1k flows", Vip(V4), Ack, 1 << 10),
    row("TCP, 64k flows", Vip(V4), Ack, 1 << 16),
    row("TCP, 1M flows", Vip(V4), Ack, 1 << 20),
    row("TCP, 1M flows, 256 VIPs", ManyVips, Ack, 1 << 20),
    row("TCP over IPv6, 64k flows", Vip(V6), Ack, 1 << 16),
    row("UDP, 64k flows", Vip(V4), Udp, 1 << 16),
    Row { unsettled: true, ..row("TCP, 64k flows, all slots moved", Vip(V4), Ack, 1 << 16) },
    Row { unsettled: true, ..row("TCP, 1M flows, all slots moved", Vip(V4), Ack, 1 << 20) },
    row("Not for a VIP", NoVip, Ack, 1 << 16),
    row("SYN flood", Vip(V4), Syn, u32::MAX),
];

pub const IPIP: Setup = service("IPIP", "forward = 'ipip'");
pub const GUE: Setup = service("GUE", "");
pub const STATELESS_IPIP: Setup = service("IPIP", "forward = 'ipip'\nflow_table = false");
pub const STATELESS_GUE: Setup = service("GUE", "flow_table = false");

/// The traffic of [`VARIANTS`].
pub const VARIANT_ROW: &Row = &ROWS[1];

/// Each is timed beside the default, which is GUE and Maglev.
pub const VARIANTS: [Setup; 10] = [
    service("forward = fou", "forward = 'fou'"),
    service("forward = gre", "forward = 'gre'"),
    service("forward = l2", "forward = 'l2'"),
    service("forward = nat", "forward = 'nat'"),
    service("affinity = source", "affinity = 'source'"),
    pool("scheduler = ring", "scheduler = 'ring'"),
    pool("scheduler = round-robin", "scheduler = 'round-robin'"),
    pool("scheduler = random", "scheduler = 'random'"),
    pool("scheduler = least-connections", "scheduler = 'least-connections'"),
    pool("scheduler = least-latency", "scheduler = 'least-latency'"),
];

const fn row(name: &'static str, target: Target, packet: Packet, flows: u32) -> Row {
    Row { name, traffic: Traffic { target, packet, flows }, unsettled: false }
}

const fn service(name: &'static str, service: &'static str) -> Setup {
    Setup { name, service, pool: "" }
}

const fn pool(name: &'static str, pool: &'static str) -> Setup {
    Setup { name, service: "", pool }
}
