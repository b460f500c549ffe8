//! The DNS tier's families.

use std::fmt;

use super::{backends_of, families::Families};
use crate::api::proto::{DnsStatus, PoolStatus};

pub fn servers(out: &mut Families, dns: &DnsStatus, pools: &[PoolStatus]) -> fmt::Result {
    let all = || dns.servers.iter().map(|it| ([("server", &*it.name)], it));
    let queries = all().flat_map(|([server], it)| {
        [("udp", it.udp_queries), ("tcp", it.tcp_queries)]
            .map(|(transport, count)| ([server, ("transport", transport)], count))
    });
    out.counters("dns_queries_total", "Queries that got a response", queries)?;
    let responses = all().flat_map(|([server], it)| {
        it.responses.iter().map(move |(code, count)| ([server, ("rcode", &**code)], *count))
    });
    out.counters("dns_responses_total", "Responses, by their code", responses)?;
    let truncated = all().map(|(labels, it)| (labels, it.truncated));
    out.counters("dns_truncated_total", "Responses that sent the client to TCP", truncated)?;
    let ignored = all().map(|(labels, it)| (labels, it.ignored));
    out.counters("dns_ignored_total", "Messages that got no response", ignored)?;
    let clients = all().map(|(labels, it)| (labels, it.tcp_clients));
    out.gauges("dns_tcp_clients", "Open connections", clients)?;
    let evictions = all().map(|(labels, it)| (labels, it.tcp_evictions));
    out.counters("dns_tcp_evictions_total", "Connections closed to make room", evictions)?;
    let names = all().flat_map(|([server], it)| {
        it.names.iter().map(move |it| ([server, ("name", &*it.name)], it.queries))
    });
    out.counters("dns_name_queries_total", "Queries for a name's addresses", names)?;
    let answers = backends_of(pools).map(|(labels, it)| (labels, it.answers));
    out.counters("backend_answers_total", "Answers in which its address came first", answers)
}
