//! What is measured.

use lb_tests::Family::{V4, V6};

use crate::traffic::{
    Packet::{self, Ack, HandedBack, NatReply, Syn, Udp},
    Target::{self, ManyListens, ManyPools, ManyVips, NoVip, Vip},
    Traffic,
};

/// One kind of traffic.
#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub traffic: Traffic,
    /// Every backend is replaced once the flows are open, so every packet reads the flow table.
    pub unsettled: bool,
}

/// Lines that a set-up adds to each service and each pool. All else is the default.
#[derive(Clone, Copy, PartialEq)]
pub struct Setup {
    pub name: &'static str,
    pub service: &'static str,
    pub pool: &'static str,
}

/// One kind of traffic through one set-up.
pub struct Case {
    pub row: Row,
    pub setup: Setup,
}

/// Each is timed through every main set-up and the peers.
/// The flood comes last, because it leaves a peer's flow table full of rubbish.
pub const ROWS: [Row; 10] = [
    row("TCP, 1k flows", Vip(V4), Ack, 1 << 10),
    row("TCP, 64k flows", Vip(V4), Ack, 1 << 16),
    row("TCP, 1M flows", Vip(V4), Ack, 1 << 20),
    row("TCP, 1M flows, 256 VIPs", ManyVips, Ack, 1 << 20),
    row("TCP over IPv6, 64k flows", Vip(V6), Ack, 1 << 16),
    row("UDP, 64k flows", Vip(V4), Udp, 1 << 16),
    moved("TCP, 64k flows, all slots moved", 1 << 16),
    moved("TCP, 1M flows, all slots moved", 1 << 20),
    row("Not for a VIP", NoVip, Ack, 1 << 16),
    row("SYN flood", Vip(V4), Syn, u32::MAX),
];

pub const IPIP: Setup = service("IPIP", "forward = 'ipip'");
pub const GUE: Setup = service("GUE", "");
pub const STATELESS_IPIP: Setup = service("IPIP", "forward = 'ipip'\nflow_table = false");
pub const STATELESS_GUE: Setup = service("GUE", "flow_table = false");

/// What [`CASES`] are timed beside.
pub const USUAL: Case = case(ROWS[1]);

/// The default is GUE and Maglev. A case with its forerunner's set-up and traffic keeps its flows.
pub const CASES: [Case; 16] = [
    variant(service("forward = fou", "forward = 'fou'")),
    variant(service("forward = gre", "forward = 'gre'")),
    variant(service("forward = l2", "forward = 'l2'")),
    variant(NAT),
    Case { row: row("forward = nat, replies", Vip(V4), NatReply, 1 << 16), setup: NAT },
    variant(service("affinity = source", "affinity = 'source'")),
    variant(pool("scheduler = ring", "scheduler = 'ring'")),
    variant(pool("scheduler = round-robin", "scheduler = 'round-robin'")),
    variant(pool("scheduler = random", "scheduler = 'random'")),
    variant(pool("scheduler = least-connections", "scheduler = 'least-connections'")),
    variant(pool("scheduler = least-latency", "scheduler = 'least-latency'")),
    case(row("Hand-back", Vip(V4), HandedBack, 1 << 16)),
    case(row("16,000 listens", ManyListens, Ack, 1 << 16)),
    case(row("1,000 pools, 1M flows", ManyPools, Ack, 1 << 20)),
    case(row("4M flows", Vip(V4), Ack, 4_000_000)),
    case(moved("4M flows, all slots moved", 4_000_000)),
];

/// Timed with default settings, while a second core sends the same flows and while it does not.
pub const TWO_CORES: [Row; 3] = [
    row("Two cores, 64k flows", Vip(V4), Ack, 1 << 16),
    moved("Two cores, 1M flows moved", 1 << 20),
    row("Two cores, new flows", Vip(V4), Syn, u32::MAX),
];

const NAT: Setup = service("forward = nat", "forward = 'nat'");

const fn row(name: &'static str, target: Target, packet: Packet, flows: u32) -> Row {
    Row { name, traffic: Traffic { target, packet, flows }, unsettled: false }
}

const fn moved(name: &'static str, flows: u32) -> Row {
    Row { unsettled: true, ..row(name, Vip(V4), Ack, flows) }
}

const fn case(row: Row) -> Case {
    Case { row, setup: GUE }
}

const fn variant(setup: Setup) -> Case {
    Case { row: Row { name: setup.name, ..USUAL.row }, setup }
}

const fn service(name: &'static str, service: &'static str) -> Setup {
    Setup { name, service, pool: "" }
}

const fn pool(name: &'static str, pool: &'static str) -> Setup {
    Setup { name, service: "", pool }
}
