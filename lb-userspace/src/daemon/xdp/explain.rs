//! Asks the real program where a packet would go, and puts its answer in words.

use std::net::{IpAddr, SocketAddr};

use etherparse::{Ethernet2Header, IpHeaders, PacketBuilder, PacketBuilderStep};
use lb_common::{
    flows::state,
    wire::{GUE_PORT, Try, protocol},
};

use crate::{
    api::proto::{Explanation, FlowEntry},
    config::{Endpoint, Listen, Protocol},
    daemon::{Pools, Refusal},
    dataplane::{Choice, Entry, Outcome, Reason, Replay},
    plan::{Plan, Road},
    pool::{Pool, Serving},
};

/// For a client that was given without a port.
const CLIENT_PORT: u16 = 49152;
const HOLDERS_SHOWN: usize = 16;

pub fn explain(
    client: &str,
    destination: &str,
    replay: &Replay,
    plan: &Plan,
    pools: &Pools,
) -> Result<Explanation, Refusal> {
    let client: Endpoint =
        client.parse().map_err(|problem| Refusal::Invalid(format!("client: {problem}")))?;
    let client = SocketAddr::new(client.ip, client.port.unwrap_or(CLIENT_PORT));
    let destination: Listen = destination
        .parse()
        .map_err(|problem| Refusal::Invalid(format!("destination: {problem}")))?;

    // A packet of an open connection if the flow table knows one, else the first of a new one.
    let segment = frame(client, &destination, false)?;
    let mut outcome = replay.explain(&segment).map_err(Refusal::Failed)?;
    let entry = outcome.entry.map(entry);
    if outcome.choice != Choice::FlowTable {
        outcome = replay.explain(&frame(client, &destination, true)?).map_err(Refusal::Failed)?;
    }
    let pool = outcome.pool.as_deref().and_then(|name| pools.get(name));
    let mut holders = match (destination.protocol, outcome.backend) {
        (Protocol::Tcp, Some(first)) => {
            holders(&segment, first, replay).map_err(Refusal::Failed)?
        }
        _ => Vec::new(),
    };
    Ok(Explanation {
        entry,
        owner: outcome.owner.map(|owner| owner.to_string()),
        more_holders: holders.len() > HOLDERS_SHOWN,
        holders: holders.drain(..).take(HOLDERS_SHOWN).map(|it| it.to_string()).collect(),
        client: client.to_string(),
        destination: destination.to_string(),
        verdict: outcome.reason.verdict().name().into(),
        reason: outcome.reason.name().into(),
        why: why(&outcome, pool),
        next_hop: next_hop(&outcome, plan),
        backend: outcome.backend.map(|backend| backend.to_string()),
        service: outcome.service,
        pool: outcome.pool,
        slot: outcome.slot,
    })
}

fn entry(entry: Entry) -> FlowEntry {
    let state = match entry.state {
        _ if entry.seconds_left.is_none() => "expired",
        state::TCP_OPENING | state::UDP_OPENING => "opening",
        state::TCP_ADOPTED => "adopted",
        state::TCP_CLOSING => "closing",
        _ => "open",
    };
    FlowEntry {
        state: state.into(),
        seconds_left: entry.seconds_left.unwrap_or(0),
        backend: entry.backend.map(|backend| backend.to_string()),
    }
}

/// Plays each backend in turn, handing `segment` back, to see where the program sends it next.
fn holders(segment: &[u8], first: Endpoint, replay: &Replay) -> anyhow::Result<Vec<Endpoint>> {
    let packet = &segment[Ethernet2Header::LEN..];
    let inner = if packet[0] >> 4 == 6 { protocol::IPV6 } else { protocol::IPV4 };
    let gue = [&[0, inner, 0, 0], packet].concat();
    let (mut sender, mut attempt, mut holders) = (first, Try::first(0), Vec::new());
    // A backend may be on several of the program's lists.
    for _ in 0..4 * HOLDERS_SHOWN {
        let mut frame = Vec::new();
        let port = u16::from_be(attempt.handed_back().port());
        let outer = ip(sender.ip, sender.ip).expect("one family");
        outer.udp(port, GUE_PORT).write(&mut frame, &gue)?;
        let outcome = replay.explain(&frame)?;
        let goes_on = matches!(outcome.reason, Reason::HandedOn | Reason::LocalBackend);
        let Some(next) = outcome.backend.filter(|_| goes_on && !outcome.attempt.is_last()) else {
            break;
        };
        if next != first && !holders.contains(&next) {
            holders.push(next);
        }
        (sender, attempt) = (next, outcome.attempt);
    }
    Ok(holders)
}

fn ip(from: IpAddr, to: IpAddr) -> Option<PacketBuilderStep<IpHeaders>> {
    const HOPS: u8 = 64;
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => Some(ethernet.ipv4(from.octets(), to.octets(), HOPS)),
        (IpAddr::V6(from), IpAddr::V6(to)) => Some(ethernet.ipv6(from.octets(), to.octets(), HOPS)),
        _ => None,
    }
}

fn frame(client: SocketAddr, destination: &Listen, opens: bool) -> Result<Vec<u8>, Refusal> {
    if destination.is_range() {
        return Err(Refusal::Invalid(format!(
            "destination: {destination} is a range; give one port"
        )));
    }
    let (from, to) = (client.ip(), destination.address);
    let ip = ip(from, to).ok_or_else(|| {
        Refusal::Invalid(format!("{from} cannot reach {to}; give a client of the same family"))
    })?;
    let (from, to, mut frame) = (client.port(), destination.first_port, Vec::new());
    match destination.protocol {
        Protocol::Tcp if opens => ip.tcp(from, to, 0, u16::MAX).syn().write(&mut frame, &[]),
        Protocol::Tcp => ip.tcp(from, to, 1, u16::MAX).ack(1).write(&mut frame, &[]),
        Protocol::Udp => ip.udp(from, to).write(&mut frame, &[]),
    }
    .map_err(|error| Refusal::Failed(error.into()))?;
    Ok(frame)
}

fn why(outcome: &Outcome, pool: Option<&Pool>) -> String {
    let Some((pool, backend)) = pool.zip(outcome.backend) else {
        return outcome.reason.meaning().into();
    };
    let mut why = match outcome.choice {
        Choice::Slot => "the flow hashes to a slot that this backend owns".into(),
        Choice::FlowTable => "the flow table holds this flow".into(),
        Choice::Affinity => "source affinity keeps this client on this backend".into(),
        Choice::QuicId => "the QUIC connection ID names this backend".into(),
        Choice::Scheduler => {
            format!("{} would choose it just now, and may not next time", pool.settings().scheduler)
        }
    };
    if outcome.choice == Choice::FlowTable
        && let Some(owner) = outcome.owner.filter(|&owner| owner != backend)
    {
        why += &format!(", though its slot belongs to {owner}");
    }
    if let Some(backend) = pool.backend(backend) {
        why += &format!("; it is {} ({})", backend.state(), backend.reason());
    }
    if pool.serving() == Serving::FailOpen {
        why += "; the pool is failing open";
    }
    why
}

fn next_hop(outcome: &Outcome, plan: &Plan) -> Option<String> {
    let backends = &plan.pools.get(outcome.pool.as_ref()?)?.backends;
    let backend = backends.iter().find(|backend| Some(backend.endpoint) == outcome.backend)?;
    let Road::Via(hop) = backend.road? else { return Some("this host".into()) };
    let mut interfaces = plan.host.interfaces.iter();
    let interface = interfaces.find(|it| it.device.index == hop.device && it.vlan == hop.vlan)?;
    let mac = hop.destination_mac.map(|byte| format!("{byte:02x}")).join(":");
    let whose = if hop.on_link { "the backend" } else { "a router" };
    Some(format!("{mac} ({whose}) on {}, from {}, MTU {}", interface.name, hop.source, hop.mtu))
}
