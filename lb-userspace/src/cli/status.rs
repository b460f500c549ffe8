//! `lodestone status`, and the bare command.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use serde_json::json;

use super::{
    Options, dns_status,
    output::{self, count, table},
    proxy_status,
    remote::{self, NoDaemon},
};
use crate::api::proto::{
    BackendStatus, GetStatusRequest, PoolStatus, ReasonCount, ServiceStatus, Status, Traffic,
};
use crate::{agent, config::Role, observe::overview::RELOAD_REFUSED};

/// A service with more listens shows these and a count; `--json` has them all.
const LISTENS_SHOWN: usize = 4;

#[derive(clap::Args, Default)]
pub struct Arguments {
    /// Show this pool and its services alone
    pool: Option<String>,
}

pub async fn run(arguments: Arguments, options: &Options) -> Result<()> {
    let mut daemon = match remote::connect(options).await {
        Ok(daemon) => daemon,
        Err(error) => return without_daemon(error, options),
    };
    let request = GetStatusRequest { pool: arguments.pool.unwrap_or_default() };
    output::report(options, &remote::reply(daemon.get_status(request).await)?, describe)
}

fn without_daemon(error: anyhow::Error, options: &Options) -> Result<()> {
    let Some(NoDaemon { forwarding, .. }) = error.downcast_ref() else { return Err(error) };
    if !forwarding && let Some(packets) = agent::counters(&super::agent::settings(options))? {
        return report_agent(packets.into_iter().collect(), options);
    }
    if options.json {
        let status =
            json!({ "pid": null, "attached": forwarding, "warnings": [error.to_string()] });
        output::print(&format!("{status:#}"))?;
    }
    Err(error)
}

fn report_agent(packets: BTreeMap<&str, u64>, options: &Options) -> Result<()> {
    output::report(options, &json!({ "agent": { "packets": packets } }), |_| {
        let rows =
            packets.iter().map(|(reason, count)| vec![reason.to_string(), count.to_string()]);
        format!(
            "this host is a backend, set up by the agent\n{}",
            table(&["REASON", ">PACKETS"], rows)
        )
    })
}

fn describe(status: &Status) -> String {
    let mut sections = vec![heading(status)];
    if !status.services.is_empty() {
        let headings = ["SERVICE", "LISTEN", "POOL", "FORWARD", ">PACKETS/S", ">BITS/S", "STATE"];
        sections.push(table(&headings, status.services.iter().map(service_row)));
    }
    let sites = status.proxy.iter().flat_map(|proxy| &proxy.sites);
    sections.extend(sites.map(proxy_status::describe_site));
    let servers = status.dns.iter().flat_map(|dns| &dns.servers);
    sections.extend(servers.map(dns_status::describe_server));
    sections.extend(status.pools.iter().map(|pool| describe_pool(pool, tier(status))));
    if tier(status) == Role::Balancer {
        sections.push(describe_packets(&status.packets));
    }
    let drops = status.slow_path_drops.iter().filter(|(_, packets)| **packets > 0);
    let drops: Vec<_> = drops.map(|(reason, packets)| format!("{packets} {reason}")).collect();
    if !drops.is_empty() {
        sections.push(format!("dropped on the slow path: {}", drops.join(", ")));
    }
    sections.join("\n\n")
}

fn tier(status: &Status) -> Role {
    match (&status.proxy, &status.dns) {
        (Some(_), _) => Role::Proxy,
        (_, Some(_)) => Role::Dns,
        _ => Role::Balancer,
    }
}

fn heading(status: &Status) -> String {
    let started = UNIX_EPOCH + Duration::from_millis(status.started_unix_ms);
    let uptime = SystemTime::now().duration_since(started).unwrap_or_default().as_secs();
    let (kind, load) = match (&status.proxy, &status.dns) {
        (Some(proxy), _) => (
            format!("proxy with {}", count(proxy.workers.into(), "worker")),
            count(proxy.connections, "connection"),
        ),
        (_, Some(dns)) => ("DNS tier".into(), count(dns_status::queries(dns), "response")),
        _ => (
            format!("on {} ({} XDP)", status.interfaces.join(", "), status.xdp_mode),
            count(status.flows, "flow"),
        ),
    };
    let uptime = humantime::format_duration(Duration::from_secs(uptime));
    let mut lines = vec![format!("lodestone {} {kind}, up {uptime}, {load}", status.version)];
    if status.withdrawn {
        let effect = match tier(status) {
            Role::Balancer => "no VIP is announced",
            Role::Proxy => "`health_path` fails",
            Role::Dns => "`ready` fails",
        };
        lines.push(format!("withdrawn: {effect} until `lodestone announce`"));
    }
    lines.extend(status.fleet.iter().flat_map(super::fleet_status::describe));
    if status.reload_failed {
        lines.push(format!("warning: {RELOAD_REFUSED}"));
    }
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.join("\n")
}

fn service_row(service: &ServiceStatus) -> Vec<String> {
    let mut listen: Vec<_> = service.listen.iter().take(LISTENS_SHOWN).cloned().collect();
    if service.listen.len() > LISTENS_SHOWN {
        listen.push(format!("and {} more", service.listen.len() - LISTENS_SHOWN));
    }
    let state = match (service.ready, service.announced) {
        (true, true) => format!("ready, announced by {}", service.announce),
        (true, false) => "ready".into(),
        (false, _) => format!("not ready: {}", service.reason),
    };
    let [packets, bits] = rates(service.traffic);
    let (name, forward) = (service.name.clone(), service.forward.clone());
    vec![name, listen.join("\n"), describe_split(&service.pools), forward, packets, bits, state]
}

fn describe_pool(pool: &PoolStatus, tier: Role) -> String {
    let members = pool.backends.iter().filter(|backend| !backend.removed);
    let up = members.clone().filter(|backend| backend.state == "up").count();
    let mut lines = vec![match pool.removed {
        true => format!("pool {}: removed, and finishing its flows", pool.name),
        false => format!("pool {} ({}): {up} of {} up", pool.name, pool.scheduler, members.count()),
    }];
    if pool.fail_open {
        lines.push(
            "warning: failing open: no backend passes its check, so they all get traffic".into(),
        );
    }
    lines.extend(pool.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.extend(pool.requests.iter().flat_map(proxy_status::pool_notes));
    if !pool.backends.is_empty() {
        let traffic = match tier {
            Role::Dns => vec![">ANSWERS"],
            Role::Proxy => [&[">ACTIVE"][..], &proxy_status::CLASSES, &[">ERRORS"]].concat(),
            Role::Balancer => vec![">FLOWS", ">PACKETS/S", ">BITS/S", ">AGENT"],
        };
        let headings =
            [&["BACKEND", "STATE", ">WEIGHT", ">SHARE"][..], &traffic, &["NOTES"]].concat();
        lines.push(table(&headings, pool.backends.iter().map(|it| backend_row(it, tier))));
    }
    if !pool.removed_by_override.is_empty() {
        lines.push(format!("  [override: removed] {}", pool.removed_by_override.join(", ")));
    }
    lines.join("\n")
}

fn backend_row(backend: &BackendStatus, tier: Role) -> Vec<String> {
    let requests = backend.requests.clone().unwrap_or_default();
    let silence = backend.agent.as_ref().filter(|agent| !agent.reason.is_empty());
    let notes = [
        (!backend.overrides.is_empty())
            .then(|| format!("[override: {}]", backend.overrides.join(", "))),
        backend.backup.then(|| "[backup]".into()),
        (!backend.name.is_empty()).then(|| format!("[{}]", backend.name)),
        Some(backend.reason.replace('\n', " ")),
        silence.map(|agent| format!("[agent: {}]", agent.reason)),
        (requests.errors > 0).then(|| format!("[last error: {}]", requests.last_error)),
    ];
    let mut row = vec![
        backend.address.clone(),
        backend.state.clone(),
        backend.weight.to_string(),
        percent(backend.share),
        if tier == Role::Dns { backend.answers } else { backend.flows }.to_string(),
    ];
    if tier == Role::Proxy {
        row.extend(proxy_status::by_class(&requests.responses));
        row.push(requests.errors.to_string());
    } else if tier == Role::Balancer {
        row.extend(rates(backend.traffic));
        row.push(backend.agent.as_ref().map_or("-".into(), |agent| match agent.state.as_str() {
            "reporting" => count(agent.connections, "connection"),
            state => state.into(),
        }));
    }
    row.push(notes.into_iter().flatten().collect::<Vec<_>>().join(" "));
    row
}

pub fn describe_split(pools: &BTreeMap<String, u32>) -> String {
    let whole: f64 = pools.values().map(|&part| f64::from(part)).sum();
    let lines = pools.iter().map(|(pool, &part)| match pools.len() {
        1 => pool.clone(),
        _ => format!("{pool} {}", percent(f64::from(part) / whole)),
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn describe_packets(reasons: &[ReasonCount]) -> String {
    let received: u64 = reasons.iter().map(|reason| reason.packets).sum();
    let heading = format!("{} received", count(received, "packet"));
    if received == 0 {
        return heading;
    }
    let rows = reasons.iter().filter(|reason| reason.packets > 0).map(|row| {
        vec![row.verdict.clone(), row.reason.clone(), row.packets.to_string(), row.meaning.clone()]
    });
    format!("{heading}\n{}", table(&["VERDICT", "REASON", ">PACKETS", "MEANING"], rows))
}

fn rates(traffic: Option<Traffic>) -> [String; 2] {
    let traffic = traffic.unwrap_or_default();
    [traffic.packets_per_second, traffic.bytes_per_second * 8.0].map(abbreviate)
}

pub fn abbreviate(number: f64) -> String {
    let units = [(1e12, 'T'), (1e9, 'G'), (1e6, 'M'), (1e3, 'k')];
    match units.into_iter().find(|(size, _)| number >= *size) {
        Some((size, unit)) => format!("{:.1}{unit}", number / size),
        None => format!("{number:.0}"),
    }
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}
