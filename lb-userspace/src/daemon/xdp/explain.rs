//! Asks the real program where a packet would go, and puts its answer in words.

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;

use crate::{
    api::proto::Explanation,
    config::{Endpoint, Listen, Protocol},
    daemon::{Pools, Refusal},
    dataplane::{Choice, Outcome, Replay},
    plan::{Plan, Road},
    pool::{Pool, Serving},
};

/// For a client that was given without a port.
const CLIENT_PORT: u16 = 49152;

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
    let mut outcome =
        replay.explain(&frame(client, &destination, false)?).map_err(Refusal::Failed)?;
    if outcome.choice != Choice::FlowTable {
        outcome = replay.explain(&frame(client, &destination, true)?).map_err(Refusal::Failed)?;
    }
    let pool = outcome.pool.as_deref().and_then(|name| pools.get(name));
    Ok(Explanation {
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

fn frame(client: SocketAddr, destination: &Listen, opens: bool) -> Result<Vec<u8>, Refusal> {
    const HOPS: u8 = 64;
    if destination.is_range() {
        return Err(Refusal::Invalid(format!(
            "destination: {destination} is a range; give one port"
        )));
    }
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    let ip = match (client.ip(), destination.address) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), HOPS),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), HOPS),
        (from, to) => {
            let message = format!("{from} cannot reach {to}; give a client of the same family");
            return Err(Refusal::Invalid(message));
        }
    };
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
