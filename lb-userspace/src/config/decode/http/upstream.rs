//! What a pool says to the proxy: `http`, `follow`, and backends that are URLs.

use super::{file, optional_key_pair, route::path_prefix, switch, timeout};
use crate::config::{
    BackendAddress, Endpoint, Problem, Server,
    decode::reader::{Result, Table, Value},
    http::{Breaker, ClientTls, Follow, FollowSource, Upstream},
    text::parse_dns_name,
};

const KEYS: &[&str] = &[
    "protocol",
    "tls",
    "port",
    "connect_timeout",
    "eject_after",
    "retry_budget_percent",
    "max_requests",
    "breaker",
];
const TLS_KEYS: &[&str] = &["ca", "cert", "key", "server_name"];

/// Reads a pool's backends one by one, and keeps what their URLs have in common.
#[derive(Default)]
pub struct Urls(Option<Option<UrlBase>>);

#[derive(Clone, PartialEq)]
struct UrlBase {
    https: bool,
    path: String,
}

impl Urls {
    pub fn address(&mut self, text: &str) -> Result<BackendAddress> {
        let (address, base) = match text.split_once("://") {
            Some((scheme, rest)) => {
                url(scheme, rest).map(|(address, base)| (address, Some(base)))?
            }
            None => (text.parse()?, None),
        };
        if *self.0.get_or_insert_with(|| base.clone()) != base {
            return Err(Problem::new(
                "a pool's backends must all be addresses, or URLs that differ only in host and port",
                "give this one its own pool, and use a split",
            ));
        }
        Ok(address)
    }
}

pub fn upstream(pool: &Table, urls: Urls) -> Result<Upstream> {
    let mut upstream = pool.or("http", Upstream::default(), settings)?;
    let Some(UrlBase { https, path }) = urls.0.flatten() else { return Ok(upstream) };
    if https {
        upstream.tls.get_or_insert_default();
    } else if upstream.tls.is_some() {
        let cause = "`tls` is set, and the backends' URLs say http://";
        return Err(pool.refuse_key("http", cause, "write https://, or remove `tls`"));
    }
    Ok(Upstream { url_path: Some(path), ..upstream })
}

pub fn follow(value: &Value) -> Result<Follow> {
    if !value.is_table() {
        return Ok(Follow { source: FollowSource::Socket(file(value)?), pool: None });
    }
    let table = value.table(&[&["socket", "server", "pool"], TLS_KEYS].concat())?;
    let source = match table.get("server") {
        None => {
            TLS_KEYS.iter().try_for_each(|key| table.forbid(key, "`server`"))?;
            let socket = table.required("socket", "\"/run/lodestone/lodestone.sock\"")?;
            FollowSource::Socket(file(&socket)?)
        }
        Some(server) if table.get("socket").is_some() => {
            return Err(server.refuse("a pool follows one source", "remove `server` or `socket`"));
        }
        Some(server) => {
            let Server { host, port } = server.parse()?;
            table.required("cert", "\"/etc/lodestone/client.pem\"")?;
            FollowSource::Server { host, port, tls: client_tls(&table)? }
        }
    };
    Ok(Follow { source, pool: table.optional("pool", |value| value.text().map(String::from))? })
}

fn settings(value: &Value) -> Result<Upstream> {
    let table = value.table(KEYS)?;
    let default = Upstream::default();
    let breaker_keys = ["failure_percent", "min_requests", "open_for"];
    Ok(Upstream {
        protocol: table.or("protocol", default.protocol, Value::keyword)?,
        tls: table.or("tls", None, |value| switch(value, TLS_KEYS, client_tls))?,
        port: table.optional("port", Value::port)?,
        url_path: None,
        connect_timeout: table.or("connect_timeout", default.connect_timeout, timeout)?,
        eject_after: table.or("eject_after", default.eject_after, |v| v.number(1..=1_000_000))?,
        retry_budget_percent: table.or(
            "retry_budget_percent",
            default.retry_budget_percent,
            |v| v.number(0..=1000),
        )?,
        max_requests: table.optional("max_requests", |value| value.number(1..=10_000_000))?,
        breaker: table.or("breaker", None, |value| switch(value, &breaker_keys, breaker))?,
    })
}

pub fn client_tls(table: &Table) -> Result<ClientTls> {
    Ok(ClientTls {
        ca: table.optional("ca", file)?,
        identity: optional_key_pair(table)?,
        server_name: table.optional("server_name", |value| value.with(parse_dns_name))?,
    })
}

fn breaker(table: &Table) -> Result<Breaker> {
    let default = Breaker::default();
    Ok(Breaker {
        failure_percent: table
            .or("failure_percent", default.failure_percent, |v| v.number(1..=100))?,
        min_requests: table
            .or("min_requests", default.min_requests, |v| v.number(1..=1_000_000))?,
        open_for: table.or("open_for", default.open_for, timeout)?,
    })
}

fn url(scheme: &str, rest: &str) -> Result<(BackendAddress, UrlBase)> {
    let https = scheme.eq_ignore_ascii_case("https");
    if !https && !scheme.eq_ignore_ascii_case("http") {
        return Err(Problem::new("a backend's URL is not HTTP", "start it with https://"));
    }
    if rest.contains(['@', '?']) {
        let fix = "remove them, and send credentials with `request_headers`";
        return Err(Problem::new("a backend's URL takes no credentials and no query", fix));
    }
    let (authority, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
    let mut address = authority.parse()?;
    let (BackendAddress::Ip(Endpoint { port, .. }) | BackendAddress::Name { port, .. }) =
        &mut address;
    port.get_or_insert(if https { 443 } else { 80 });
    Ok((address, UrlBase { https, path: path_prefix(path)? }))
}
