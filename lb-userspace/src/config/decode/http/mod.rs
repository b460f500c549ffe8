//! `[proxy]` and `[http.NAME]`.

mod policy;
mod route;
pub mod upstream;

use std::{net::SocketAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use ipnet::IpNet;

use super::{
    reader::{Result, Table, Value},
    section,
};
use crate::config::{
    Endpoint, Problem, Protocol,
    http::{ClientLimits, KeyPair, Passthrough, Policy, Proxy, ServerTls, Site, TlsVersion},
    limits,
    problem::quote,
    text::parse_prefix,
};

const PROXY_KEYS: &[&str] = &["workers", "max_connections", "stop_timeout", "secret_file"];
const SITE_KEYS: &[&str] = &[
    "listen",
    "routes",
    "tls",
    "passthrough",
    "trusted_proxies",
    "limits",
    "encoded_slashes",
    "health_path",
];
const TLS_KEYS: &[&str] = &["cert", "key", "certificates", "min_version", "client_ca"];
const LIMIT_KEYS: &[&str] = &[
    "header_bytes",
    "body_bytes",
    "header_timeout",
    "body_timeout",
    "idle_timeout",
    "stream_timeout",
];
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(10)..=limits::DURATION;

pub fn proxy(value: &Value) -> Result<Proxy> {
    let table = value.table(PROXY_KEYS)?;
    let default = Proxy::default();
    Ok(Proxy {
        workers: table.optional("workers", |v| v.number(1..=limits::WORKERS))?,
        max_connections: table
            .or("max_connections", default.max_connections, |v| v.number(1..=10_000_000))?,
        stop_timeout: table.or("stop_timeout", default.stop_timeout, timeout)?,
        secret_file: table.optional("secret_file", file)?,
    })
}

pub fn site(value: &Value) -> Result<Site> {
    let table = section(value, "http", &[SITE_KEYS, policy::KEYS].concat())?;
    let policy = policy::policy(&table, &Policy::default(), None)?;
    let addresses = table.required("listen", "[\"0.0.0.0:8080\"]")?;
    let site = Site {
        listen: addresses.list(limits::SITE_LISTENS, "listens", |value| value.with(listen))?,
        tls: table.optional("tls", tls)?,
        passthrough: table.or("passthrough", Vec::new(), |value| {
            value.list(limits::ROUTES, "passthrough rules", passthrough)
        })?,
        routes: table.or("routes", Vec::new(), |value| route::routes(value, &policy))?,
        trusted_proxies: table.or("trusted_proxies", Vec::new(), |value| {
            value.list(limits::BALANCERS, "trusted proxies", |value| value.with(trusted))
        })?,
        limits: table.or("limits", ClientLimits::default(), client_limits)?,
        encoded_slashes: table.or("encoded_slashes", false, Value::boolean)?,
        health_path: table.optional("health_path", |value| value.with(route::whole_path))?,
    };
    if site.listen.is_empty() {
        let fix = "give it an address, such as 0.0.0.0:8080";
        return Err(addresses.refuse("the site listens on nothing", fix));
    }
    match (site.routes.is_empty(), site.passthrough.is_empty(), &site.tls) {
        (true, true, _) => {
            Err(value.refuse("the site has no route", "add routes = [{ pool = \"web\" }]"))
        }
        (false, false, None) => Err(table.refuse_key(
            "routes",
            "with `passthrough` every client speaks TLS, and routes cannot read it without `tls`",
            "add `tls`, or move the routes to another site",
        )),
        _ => Ok(site),
    }
}

pub fn listen(text: &str) -> Result<SocketAddr> {
    let with_protocol = text.rsplit_once('/').filter(|(_, name)| name.parse() == Ok(Protocol::Tcp));
    match with_protocol.map_or(text, |(socket, _)| socket).parse()? {
        Endpoint { ip, port: Some(port) } => Ok(SocketAddr::new(ip, port)),
        _ => Err(Problem::new(
            format!("{} has no port", quote(text)),
            "write address:port, such as 0.0.0.0:8080 or [::]:8080",
        )),
    }
}

fn tls(value: &Value) -> Result<ServerTls> {
    let table = value.table(TLS_KEYS)?;
    let mut certificates = Vec::from_iter(optional_key_pair(&table)?);
    certificates.extend(table.or("certificates", Vec::new(), |value| {
        value.list(limits::CERTIFICATES, "certificates", |v| key_pair(&v.table(&["cert", "key"])?))
    })?);
    if certificates.is_empty() {
        return Err(value.refuse("`tls` has no certificate", "add `cert` and `key`"));
    }
    Ok(ServerTls {
        certificates,
        min_version: table.or("min_version", TlsVersion::V1_2, Value::keyword)?,
        client_ca: table.optional("client_ca", file)?,
    })
}

fn passthrough(value: &Value) -> Result<Passthrough> {
    let table = value.table(&["host", "pool"])?;
    Ok(Passthrough {
        hosts: table.or("host", Vec::new(), route::hosts)?,
        pool: table.required("pool", "\"web\"")?.text()?.into(),
    })
}

fn client_limits(value: &Value) -> Result<ClientLimits> {
    let table = value.table(LIMIT_KEYS)?;
    let default = ClientLimits::default();
    Ok(ClientLimits {
        header_bytes: table
            .or("header_bytes", default.header_bytes, |v| v.number(1024..=limits::HEADER_BYTES))?,
        body_bytes: table.optional("body_bytes", |v| v.number(0..=i64::MAX as u64))?,
        header_timeout: table.or("header_timeout", default.header_timeout, timeout)?,
        body_timeout: table.or("body_timeout", default.body_timeout, timeout)?,
        idle_timeout: table.or("idle_timeout", default.idle_timeout, timeout)?,
        stream_timeout: table.or("stream_timeout", default.stream_timeout, timeout)?,
    })
}

fn trusted(text: &str) -> Result<IpNet> {
    let fix = "list the proxies' own addresses or subnets, such as 10.0.1.0/24";
    match parse_prefix(text)? {
        prefix if prefix.prefix_len() > 0 => Ok(prefix),
        prefix => Err(Problem::new(format!("{prefix} lets anyone forge their address"), fix)),
    }
}

fn optional_key_pair(table: &Table) -> Result<Option<KeyPair>> {
    table.get("cert").or(table.get("key")).map(|_| key_pair(table)).transpose()
}

pub fn key_pair(table: &Table) -> Result<KeyPair> {
    Ok(KeyPair {
        cert: file(&table.required("cert", "\"/etc/lodestone/site.pem\"")?)?,
        key: file(&table.required("key", "\"/etc/lodestone/site.key\"")?)?,
    })
}

pub fn file(value: &Value) -> Result<PathBuf> {
    match value.text()? {
        text if text.is_empty() || text.contains('\n') => {
            Err(value.refuse("this is not the name of a file", "write a file's path"))
        }
        text => Ok(text.into()),
    }
}

fn timeout(value: &Value) -> Result<Duration> {
    value.duration(TIMEOUTS)
}

/// A table of settings, or `true` for their defaults, or `false` for none.
fn switch<'a, T>(
    value: &Value<'a>,
    keys: &[&str],
    read: impl FnOnce(&Table<'a>) -> Result<T>,
) -> Result<Option<T>> {
    match value.boolean() {
        Ok(on) => on.then(|| read(&value.empty_table())).transpose(),
        Err(_) => read(&value.table(keys)?).map(Some),
    }
}
