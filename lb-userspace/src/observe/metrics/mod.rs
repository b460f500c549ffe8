//! A `Status` as Prometheus metrics. A family that a tier has no figures for is left out.

mod dns;
mod families;

use std::{fmt, sync::Arc};

use self::families::{Families, Labels, encode};
use super::{snapshot::Snapshot, unix_ms};
use crate::api::proto::{BackendStatus, FleetStatus, PoolStatus, ProxyStatus, Status};

const STATES: [&str; 5] = ["up", "down", "draining", "drained", "unknown"];

pub fn of_status(snapshot: Arc<Snapshot>) -> String {
    encode(move |out| {
        let status = &snapshot.status;
        daemon(out, &snapshot)?;
        packets(out, status)?;
        services(out, status)?;
        pools(out, &status.pools)?;
        backends(out, &status.pools)?;
        agents(out, &status.pools)?;
        status.fleet.iter().try_for_each(|it| fleet(out, it))?;
        requests(out, &status.pools)?;
        status.dns.iter().try_for_each(|it| dns::servers(out, it, &status.pools))?;
        status.proxy.iter().try_for_each(|proxy| sites(out, proxy))
    })
}

pub fn of_liveness(responding: bool) -> String {
    let help = "0 if the daemon did not answer in time, so that all other figures are old";
    encode(move |out| out.single("responding", help, flag(responding)))
}

fn daemon(out: &mut Families, snapshot: &Snapshot) -> fmt::Result {
    let Snapshot { status, ready, taken, cost, .. } = snapshot;
    let seconds = |unix_ms: u64| unix_ms as f64 / 1000.0;
    out.gauges("build_info", "The release", [([("version", &*status.version)], 1)])?;
    out.single("start_time_seconds", "When it started", seconds(status.started_unix_ms))?;
    out.single("status_time_seconds", "When these figures were read", seconds(unix_ms(*taken)))?;
    out.single("status_duration_seconds", "How long reading them took", cost.as_secs_f64())?;
    out.single("ready", "Whether `lodestone ready` passes", flag(*ready))?;
    out.single("withdrawn", "Whether an operator has withdrawn it", flag(status.withdrawn))?;
    out.single("behind", "Whether forwarding could not be updated", flag(status.behind))?;
    out.single("warnings", "Warnings that `lodestone status` shows", status.warnings.len())?;
    let help = "0 from a refused reload until a config is put in force";
    out.single("config_last_reload_successful", help, flag(!status.reload_failed))?;
    out.single("flows", "Live flows, or requests in flight", status.flows)
}

fn packets(out: &mut Families, status: &Status) -> fmt::Result {
    let attached = (!status.xdp_mode.is_empty())
        .then(|| ([("mode", &*status.xdp_mode)], flag(status.attached)));
    out.gauges("attached", "Whether the XDP program is on every interface", attached)?;
    let reasons = (status.packets.iter())
        .map(|it| ([("verdict", &*it.verdict), ("reason", &*it.reason)], it.packets));
    out.counters("packets_total", "Packets received, by what became of them", reasons)?;
    let drops = status.slow_path_drops.iter().map(|(why, count)| ([("reason", &**why)], *count));
    out.counters("slow_path_dropped_packets_total", "Packets that the daemon dropped", drops)
}

fn services(out: &mut Families, status: &Status) -> fmt::Result {
    let all = || status.services.iter().map(|it| ([("service", &*it.name)], it));
    let ready = all().map(|(labels, it)| (labels, flag(it.ready)));
    out.gauges("service_ready", "Whether the service can be served", ready)?;
    let announced = all().filter(|(_, it)| it.announce != "none");
    let announced = announced.map(|(labels, it)| (labels, flag(it.announced)));
    out.gauges("service_announced", "Whether its VIPs are announced", announced)?;
    let packets = all().filter_map(|(labels, it)| Some((labels, it.traffic?.packets)));
    out.counters("service_packets_total", "Packets from clients", packets)?;
    let bytes = all().filter_map(|(labels, it)| Some((labels, it.traffic?.bytes)));
    out.counters("service_bytes_total", "Bytes from clients", bytes)
}

fn pools(out: &mut Families, pools: &[PoolStatus]) -> fmt::Result {
    let current = || pools.iter().filter(|pool| !pool.removed);
    let all = || current().map(|it| ([("pool", &*it.name)], it));
    for (name, help, serving) in [
        ("pool_fail_open", "Whether backends that are down get traffic", "fail-open"),
        ("pool_on_backups", "Whether the backups serve", "backups"),
        ("pool_unavailable", "Whether no backend takes new flows", "nobody"),
    ] {
        out.gauges(name, help, all().map(|(labels, it)| (labels, flag(it.serving == serving))))?;
    }
    let warnings = all().map(|(labels, it)| (labels, it.warnings.len()));
    out.gauges("pool_warnings", "Faults of the pool, such as a failing DNS name", warnings)?;
    let states = current().flat_map(|pool| {
        STATES.map(|state| {
            let count = pool.backends.iter().filter(|it| it.state == state).count();
            ([("pool", &*pool.name), ("state", state)], count)
        })
    });
    out.gauges("pool_backends", "Backends in each state", states)
}

fn backends(out: &mut Families, pools: &[PoolStatus]) -> fmt::Result {
    let all = || backends_of(pools);
    let up = all().map(|(labels, it)| (labels, flag(it.state == "up")));
    out.gauges("backend_up", "Whether it is healthy and not drained", up)?;
    let states = all().map(|([pool, backend], it)| ([pool, backend, ("state", &*it.state)], 1));
    out.gauges("backend_state", "1, with the backend's present state", states)?;
    out.gauges("backend_weight", "Its weight", all().map(|(labels, it)| (labels, it.weight)))?;
    let shares = all().map(|(labels, it)| (labels, it.share));
    out.gauges("backend_share_ratio", "Its part of the pool's new flows", shares)?;
    let flows = all().map(|(labels, it)| (labels, it.flows));
    out.gauges("backend_flows", "Live flows, or requests in flight", flows)?;
    let packets = all().filter_map(|(labels, it)| Some((labels, it.traffic?.packets)));
    out.counters("backend_packets_total", "Packets sent to it", packets)?;
    let bytes = all().filter_map(|(labels, it)| Some((labels, it.traffic?.bytes)));
    out.counters("backend_bytes_total", "Bytes sent to it", bytes)
}

fn agents(out: &mut Families, pools: &[PoolStatus]) -> fmt::Result {
    let all = || backends_of(pools).filter_map(|(labels, it)| Some((labels, it.agent.as_ref()?)));
    let states = all().map(|([pool, backend], it)| ([pool, backend, ("state", &*it.state)], 1));
    out.gauges("agent_state", "1, with the present state of the backend's agent", states)?;
    let reporting = || all().filter(|(_, it)| it.state == "reporting");
    let connections = reporting().map(|(labels, it)| (labels, it.connections));
    out.gauges("agent_connections", "TCP connections, by way of all balancers", connections)?;
    let loads = reporting().map(|(labels, it)| (labels, it.load));
    out.gauges("agent_load_ratio", "The busy part of the backend's processors", loads)
}

fn fleet(out: &mut Families, fleet: &FleetStatus) -> fmt::Result {
    out.single("fleet_connected", "Whether etcd answers", flag(!fleet.endpoint.is_empty()))?;
    out.single("fleet_agrees", "Whether all members have the same tables", flag(fleet.agree))?;
    out.single("fleet_other_members", "Other daemons that etcd hears from", fleet.others.len())
}

fn requests(out: &mut Families, pools: &[PoolStatus]) -> fmt::Result {
    let of_pools =
        || pools.iter().filter_map(|it| Some(([("pool", &*it.name)], it.requests.as_ref()?)));
    let responses = of_pools().flat_map(|([pool], it)| {
        it.responses.iter().map(move |(class, count)| ([pool, ("code", &**class)], *count))
    });
    out.counters("pool_responses_total", "Responses from its backends", responses)?;
    let errors = of_pools().map(|(labels, it)| (labels, it.errors));
    out.counters("pool_errors_total", "Tries that got no response", errors)?;
    let retries = of_pools().map(|(labels, it)| (labels, it.retries));
    out.counters("pool_retries_total", "Tries on another backend", retries)?;
    let denied = of_pools().map(|(labels, it)| (labels, it.retries_denied));
    out.counters("pool_retries_denied_total", "Retries that the budget forbade", denied)?;
    let open = of_pools().map(|(labels, it)| (labels, flag(it.breaker_open)));
    out.gauges("pool_breaker_open", "Whether its circuit breaker is open", open)?;

    let of_backends =
        || backends_of(pools).filter_map(|(labels, it)| Some((labels, it.requests.as_ref()?)));
    let responses = of_backends().flat_map(|([pool, backend], it)| {
        it.responses.iter().map(move |(class, count)| ([pool, backend, ("code", &**class)], *count))
    });
    out.counters("backend_responses_total", "Responses from it", responses)?;
    let errors = of_backends().map(|(labels, it)| (labels, it.errors));
    out.counters("backend_errors_total", "Tries that got no response", errors)
}

fn sites(out: &mut Families, proxy: &ProxyStatus) -> fmt::Result {
    out.single("http_connections", "Clients' open connections", proxy.connections)?;
    let all = || proxy.sites.iter().map(|it| ([("site", &*it.name)], it));
    let accepted = all().map(|(labels, it)| (labels, it.accepted));
    out.counters("http_accepted_connections_total", "Connections from clients", accepted)?;
    let passed = all().map(|(labels, it)| (labels, it.passed_through));
    out.counters("http_passthrough_connections_total", "Those passed on unopened", passed)?;
    let routes = all().flat_map(|([site], it)| it.routes.iter().map(move |route| (site, route)));
    let responses = routes.flat_map(|(site, it)| {
        let route = ("route", &*it.name);
        it.responses.iter().map(move |(class, count)| ([site, route, ("code", &**class)], *count))
    });
    out.counters("http_responses_total", "Responses to clients", responses)?;
    let rejections = all().flat_map(|([site], it)| {
        it.rejections.iter().map(move |it| ([site, ("reason", &*it.reason)], it.count))
    });
    out.counters("http_rejections_total", "What the proxy itself ended", rejections)
}

fn backends_of(pools: &[PoolStatus]) -> impl Iterator<Item = (Labels<'_, 2>, &BackendStatus)> {
    pools.iter().flat_map(|pool| {
        pool.backends.iter().map(|it| ([("pool", &*pool.name), ("backend", &*it.address)], it))
    })
}

fn flag(is_so: bool) -> u64 {
    is_so.into()
}
