//! What `lodestone status` shows of the DNS tier's servers and names.

use super::output::table;
use crate::api::proto::{DnsServerStatus, DnsStatus};

pub fn queries(dns: &DnsStatus) -> u64 {
    dns.servers.iter().map(|server| server.udp_queries + server.tcp_queries).sum()
}

pub fn describe_server(server: &DnsServerStatus) -> String {
    let DnsServerStatus { name, udp_queries, tcp_queries, .. } = server;
    let listen = server.listen.join(", ");
    let mut lines =
        vec![format!("dns server {name} on {listen}: {udp_queries} by UDP, {tcp_queries} by TCP")];
    let others = [
        ("truncated", server.truncated),
        ("ignored", server.ignored),
        ("TCP clients", server.tcp_clients),
        ("TCP clients evicted", server.tcp_evictions),
    ];
    let responses = server.responses.iter().map(|(code, count)| (code.as_str(), *count));
    let counts = responses.chain(others).filter(|(_, count)| *count > 0);
    let counts: Vec<_> = counts.map(|(what, count)| format!("{what}: {count}")).collect();
    lines.extend((!counts.is_empty()).then(|| format!("  {}", counts.join(", "))));
    let rows = server.names.iter().map(|name| {
        let regions = name.regions.iter().map(|(region, pool)| format!("\n{pool} for {region}"));
        let pools = name.pool.clone() + &regions.collect::<String>();
        let (ttl, queries) = (format!("{}s", name.ttl_seconds), name.queries.to_string());
        vec![name.name.clone(), pools, name.policy.clone(), ttl, queries]
    });
    lines.push(table(&["NAME", "POOL", "POLICY", ">TTL", ">QUERIES"], rows));
    lines.join("\n")
}
