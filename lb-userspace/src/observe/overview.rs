//! A `Status` of any tier as three plain lists, which `top` and the status page both show.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::Serialize;

use super::unix_ms;
use crate::api::proto::{
    BackendStatus, DnsServerStatus, PoolStatus, ServiceStatus, SiteStatus, Status,
};

pub const RELOAD_REFUSED: &str = "the last reload was refused; `lodestone events` says why";

#[derive(Clone, Debug, Default, Serialize)]
pub struct Overview {
    pub unix_ms: u64,
    pub title: String,
    /// What a row's `count` counts.
    pub unit: &'static str,
    pub flows: u64,
    pub warnings: Vec<String>,
    pub services: Vec<Row>,
    pub backends: Vec<Row>,
    /// Only reasons that have occurred.
    pub drops: Vec<Row>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    pub name: String,
    /// Its pool, or what else sets it apart from others of its name.
    pub group: String,
    pub state: String,
    pub mood: Mood,
    pub note: String,
    pub share: Option<f64>,
    pub flows: Option<u64>,
    /// Totals, from which a viewer works out rates.
    pub count: u64,
    pub bytes: Option<u64>,
}

/// The most urgent first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mood {
    Bad,
    Notice,
    #[default]
    Good,
}

impl Overview {
    pub fn new(status: &Status, taken: SystemTime) -> Self {
        let unix_ms = unix_ms(taken);
        let uptime = Duration::from_secs(unix_ms.saturating_sub(status.started_unix_ms) / 1000);
        let (place, unit) = match status.proxy {
            Some(_) => ("proxy".into(), "requests"),
            None if status.dns.is_some() => ("DNS tier".into(), "queries"),
            None => (format!("on {}", status.interfaces.join(", ")), "packets"),
        };
        let sites = || status.proxy.iter().flat_map(|proxy| &proxy.sites);
        let backends =
            status.pools.iter().flat_map(|pool| pool.backends.iter().map(|it| backend(pool, it)));
        let servers = || status.dns.iter().flat_map(|dns| &dns.servers);
        let services = status.services.iter().map(service).chain(sites().map(site));
        let drops = dropped_packets(status).chain(sites().flat_map(rejections));
        let drops = drops.chain(servers().flat_map(unanswered));
        Self {
            unix_ms,
            title: format!(
                "lodestone {} {place}, up {}",
                status.version,
                humantime::format_duration(uptime)
            ),
            unit,
            flows: status.flows,
            warnings: warnings(status),
            services: services.chain(servers().flat_map(dns_names)).collect(),
            backends: backends.collect(),
            drops: drops.filter(|row| row.count > 0).collect(),
        }
    }
}

fn warnings(status: &Status) -> Vec<String> {
    let mut warnings = status.warnings.clone();
    if status.withdrawn {
        warnings.push("withdrawn until `lodestone announce`".into());
    }
    if status.reload_failed {
        warnings.push(RELOAD_REFUSED.into());
    }
    for pool in status.pools.iter().filter(|pool| !pool.removed) {
        let serving = match &*pool.serving {
            "fail-open" => Some("no backend is up, so it fails open"),
            "backups" => Some("the backups serve"),
            "nobody" => Some("no backend takes new flows"),
            _ => None,
        };
        let is_open = pool.requests.as_ref().is_some_and(|requests| requests.breaker_open);
        let breaker = is_open.then_some("the circuit breaker is open");
        let faults = serving.into_iter().chain(breaker).chain(pool.warnings.iter().map(|it| &**it));
        warnings.extend(faults.map(|fault| format!("pool {}: {fault}", pool.name)));
    }
    warnings
}

fn service(service: &ServiceStatus) -> Row {
    let (state, mood, note) = match (service.ready, service.announced) {
        (true, true) => ("announced", Mood::Good, listens(&service.listen)),
        (true, false) => ("ready", Mood::Good, listens(&service.listen)),
        (false, _) => ("not ready", Mood::Bad, service.reason.clone()),
    };
    Row {
        name: service.name.clone(),
        group: service.pools.keys().map(|pool| &**pool).collect::<Vec<_>>().join(", "),
        state: state.into(),
        mood,
        note,
        count: service.traffic.map_or(0, |traffic| traffic.packets),
        bytes: service.traffic.map(|traffic| traffic.bytes),
        ..Row::default()
    }
}

fn site(site: &SiteStatus) -> Row {
    let mut pools: Vec<_> =
        site.routes.iter().flat_map(|route| route.pools.keys()).map(|pool| &**pool).collect();
    pools.sort_unstable();
    pools.dedup();
    Row {
        name: site.name.clone(),
        group: pools.join(", "),
        state: "listening".into(),
        note: listens(&site.listen),
        count: site.routes.iter().map(|route| total(&route.responses)).sum(),
        ..Row::default()
    }
}

fn dns_names(server: &DnsServerStatus) -> impl Iterator<Item = Row> {
    server.names.iter().map(|name| Row {
        name: name.name.clone(),
        group: server.name.clone(),
        state: "listening".into(),
        note: format!("pool {}, {}", name.pool, name.policy),
        count: name.queries,
        ..Row::default()
    })
}

fn backend(pool: &PoolStatus, backend: &BackendStatus) -> Row {
    let requests = backend.requests.as_ref().map(|it| total(&it.responses) + it.errors);
    let backup = if backend.backup { "backup; " } else { "" };
    let lost = backend.agent.as_ref().filter(|it| matches!(&*it.state, "silent" | "stopped"));
    let agent = lost.map(|it| format!("; its agent is {}", it.state)).unwrap_or_default();
    Row {
        name: backend.address.clone(),
        group: pool.name.clone(),
        state: backend.state.clone(),
        mood: match &*backend.state {
            "up" if lost.is_none() => Mood::Good,
            "down" => Mood::Bad,
            _ => Mood::Notice,
        },
        note: format!("{backup}{}{agent}", backend.reason),
        share: Some(backend.share),
        flows: Some(backend.flows),
        count: backend
            .traffic
            .map(|traffic| traffic.packets)
            .or(requests)
            .unwrap_or(backend.answers),
        bytes: backend.traffic.map(|traffic| traffic.bytes),
    }
}

fn dropped_packets(status: &Status) -> impl Iterator<Item = Row> {
    let dropped = status.packets.iter().filter(|it| it.verdict == "dropped");
    let by_program = dropped.map(|it| drop_row(&it.reason, "XDP", &it.meaning, it.packets));
    let by_daemon = status.slow_path_drops.iter();
    by_program.chain(by_daemon.map(|(reason, count)| drop_row(reason, "slow path", "", *count)))
}

fn rejections(site: &SiteStatus) -> impl Iterator<Item = Row> {
    site.rejections.iter().map(|it| drop_row(&it.reason, &site.name, &it.meaning, it.count))
}

fn unanswered(server: &DnsServerStatus) -> impl Iterator<Item = Row> {
    let errors = server.responses.iter().filter(|(code, _)| *code != "NOERROR");
    let ignored = drop_row("ignored", &server.name, "a scrap, or a response", server.ignored);
    errors.map(|(code, count)| drop_row(code, &server.name, "", *count)).chain([ignored])
}

fn drop_row(reason: &str, place: &str, meaning: &str, count: u64) -> Row {
    let (name, group, note) = (reason.into(), place.into(), meaning.into());
    Row { name, group, note, count, mood: Mood::Notice, ..Row::default() }
}

fn listens(listens: &[String]) -> String {
    match listens {
        [first, _, _, ..] => format!("{first} and {} more", listens.len() - 1),
        few => few.join(", "),
    }
}

fn total(responses: &BTreeMap<String, u64>) -> u64 {
    responses.values().sum()
}
