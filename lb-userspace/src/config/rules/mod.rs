//! Refuses settings that are each well formed, but cannot work together.

mod backends;
mod dns;
mod http;

use std::net::IpAddr;

pub use backends::BackendRules;

use super::{
    Affinity, CheckKind, Config, Forward, Listen, Place, Pool, Problem, Protocol, Role, Scheduler,
    Service, format_ports, limits, ports,
    problem::{at_most, choose, quote},
};

type Result = std::result::Result<(), Problem>;

pub fn check(config: &Config) -> Result {
    check_totals(config).map_err(|problem| problem.at(Place::of(&["service"])))?;
    for (name, service) in &config.services {
        check_listens(name, service)?;
        check_flow_table(name, service)?;
        for pool in service.pools.keys() {
            check_pairing(name, service, pool, config)?;
        }
    }
    ports::check_overlaps(&config.services)?;
    http::check(config)?;
    dns::check(config)?;
    // The proxy times real requests, so it needs no check.
    let [proxied, balanced, named] =
        [Role::Proxy, Role::Balancer, Role::Dns].map(|it| config.pools_of(it));
    let needs_check =
        |name: &String| balanced.contains(name) || named.contains(name) || !proxied.contains(name);
    for (name, pool) in config.pools.iter().filter(|(name, _)| needs_check(name)) {
        check_scheduler(name, pool)?;
    }
    BackendRules::new(config).check_all(config)
}

fn check_totals(config: &Config) -> Result {
    let services = || config.services.values();
    at_most(services().map(|service| service.listen.len()).sum(), limits::LISTENS, "listens")?;
    let exceptions = services().map(|service| {
        service.except_ports.len() * service.listen.iter().filter(|it| it.is_range()).count()
    });
    at_most(exceptions.sum(), limits::EXCEPTIONS, "pairs of a port range and an excepted port")
}

fn check_listens(name: &str, service: &Service) -> Result {
    let place = |key| Place::of(&["service", name, key]);
    if service.listen.is_empty() {
        let fix = "give it an address, such as 192.0.2.10:80/tcp";
        return Err(Problem::new("the service listens on nothing", fix).at(place("listen")));
    }
    for (index, listen) in service.listen.iter().enumerate() {
        let problem = if let Some(kind) = unusable(listen.address) {
            let cause = format!("{} is {kind}, which cannot be a VIP", listen.address);
            Problem::new(cause, "write the address that clients connect to")
        } else if service.served_ports(listen).is_empty() {
            Problem::new(format!("`except_ports` leaves nothing of {listen}"), "except fewer ports")
        } else {
            continue;
        };
        return Err(problem.at(place("listen").index(index)));
    }
    for (index, ports) in service.except_ports.iter().enumerate() {
        let meets = |listen: &Listen| {
            listen.is_range()
                && listen.first_port <= *ports.end()
                && *ports.start() <= listen.last_port
        };
        if !service.listen.iter().any(meets) {
            let cause = format!("{} is in no port range of this service", format_ports(ports));
            let fix = "remove it, or listen on a range or `*` that holds it";
            return Err(Problem::new(cause, fix).at(place("except_ports").index(index)));
        }
    }
    if service.affinity == Affinity::Quic
        && service.listen.iter().all(|it| it.protocol != Protocol::Udp)
    {
        let cause = "QUIC runs over UDP, and this service listens only on TCP";
        return Err(
            Problem::new(cause, "add a /udp listen, or remove `affinity`").at(place("affinity"))
        );
    }
    Ok(())
}

fn check_flow_table(name: &str, service: &Service) -> Result {
    match (service.flow_table, service.forward, service.affinity) {
        (false, Forward::Nat, _) => Err(needs_flow_table(name, "forward = \"nat\"")),
        (false, _, Affinity::Source { .. }) => Err(needs_flow_table(name, "affinity = \"source\"")),
        _ => Ok(()),
    }
}

fn check_pairing(name: &str, service: &Service, pool_name: &str, config: &Config) -> Result {
    let Some(pool) = config.pools.get(pool_name) else {
        let place = Place::of(&["service", name, "pool"]);
        let place = if service.pools.len() > 1 { place.key_itself(pool_name) } else { place };
        return Err(unknown_pool(pool_name, config).at(place));
    };
    if !service.flow_table && pool.scheduler.needs_flow_table() {
        let setting = format!("scheduler = \"{}\" of pool `{pool_name}`", pool.scheduler);
        return Err(needs_flow_table(name, &setting));
    }
    let mut checks = pool.checks.iter().flatten();
    if let Some(index) =
        checks.position(|check| check.port.is_none() && check.kind != CheckKind::Ping)
        && service.listen.iter().all(Listen::is_wildcard)
    {
        let cause = format!("service `{name}` listens on `*`, so this check has no port to probe");
        let place = Place::of(&["pool", pool_name, "check"]).index(index);
        return Err(Problem::new(cause, "give the check a `port`").at(place));
    }
    Ok(())
}

fn unknown_pool(name: &str, config: &Config) -> Problem {
    let fix = if config.pools.is_empty() {
        "define it in a [pool.NAME] table".to_owned()
    } else {
        choose(name, config.pools.keys().map(String::as_str))
    };
    Problem::new(format!("unknown pool {}", quote(name)), fix)
}

fn check_scheduler(name: &str, pool: &Pool) -> Result {
    if pool.scheduler == Scheduler::LeastLatency && pool.checks.as_ref().is_some_and(Vec::is_empty)
    {
        let cause = "`least-latency` times the checks, and this pool has none";
        let problem = Problem::new(cause, "give the pool a check, or choose another scheduler");
        return Err(problem.at(Place::of(&["pool", name, "scheduler"])));
    }
    Ok(())
}

fn needs_flow_table(service: &str, setting: &str) -> Problem {
    let cause = format!("{setting} must remember flows, and the flow table is off");
    Problem::new(cause, "remove `flow_table = false`, or change that setting").at(Place::of(&[
        "service",
        service,
        "flow_table",
    ]))
}

/// Says what an address is, if packets from other hosts cannot be routed to it.
fn unusable(ip: IpAddr) -> Option<&'static str> {
    match ip {
        _ if ip.is_unspecified() => Some("the unspecified address"),
        _ if ip.is_multicast() => Some("a multicast address"),
        _ if ip.is_loopback() => Some("a loopback address"),
        IpAddr::V4(ip) if ip.is_broadcast() => Some("the broadcast address"),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Some("a link-local address"),
        _ => None,
    }
}
