//! A pool's `check`.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use humantime::format_duration;

use super::reader::{Result, Table, Value};
use crate::config::{
    BackendAddress, Check, CheckKind, HttpCheck, Keyword, Problem, Protocol, Tls, limits,
    problem::quote, text::parse_dns_name,
};

pub const KEYS: &[&str] = &[
    "type",
    "port",
    "interval",
    "timeout",
    "rise",
    "fall",
    "method",
    "path",
    "host",
    "status",
    "expect",
    "load_field",
    "ca",
    "tls",
    "service",
    "query",
];

/// The keys that only some types take.
const TYPED_KEYS: &[(&str, &[Type])] = {
    use Type::*;
    &[
        ("method", &[Http, Https]),
        ("path", &[Http, Https]),
        ("status", &[Http, Https]),
        ("load_field", &[Http, Https]),
        ("host", &[Http, Https, Grpc]),
        ("expect", &[Http, Https, Dns]),
        ("ca", &[Https, Grpc]),
        ("tls", &[Grpc]),
        ("service", &[Grpc]),
        ("query", &[Dns]),
        ("port", &[Tcp, Udp, Http, Https, Grpc, Dns]),
    ]
};
const PERIODS: RangeInclusive<Duration> = Duration::from_millis(10)..=limits::DURATION;

/// `protocol` is the type of a check that names none.
pub fn checks(value: &Value, protocol: Protocol) -> Result<Vec<Check>> {
    let checks = value.list(limits::CHECKS_IN_POOL, "checks", |value| check(value, protocol))?;
    if checks.len() > 1 && checks.contains(&None) {
        return Err(value.refuse("`none` is listed beside other checks", "remove it, or them"));
    }
    Ok(checks.into_iter().flatten().collect())
}

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Tcp,
    Udp,
    Http,
    Https,
    Grpc,
    Dns,
    Ping,
    Off,
}

impl Keyword for Type {
    const WHAT: &str = "check type";
    const WORDS: &[(&str, Self)] = &[
        ("tcp", Self::Tcp),
        ("udp", Self::Udp),
        ("http", Self::Http),
        ("https", Self::Https),
        ("grpc", Self::Grpc),
        ("dns", Self::Dns),
        ("ping", Self::Ping),
        ("none", Self::Off),
    ];
}

fn check(value: &Value, protocol: Protocol) -> Result<Option<Check>> {
    let (table, kind) = if value.is_table() {
        let table = value.table(KEYS)?;
        let default = if protocol == Protocol::Udp { Type::Udp } else { Type::Tcp };
        let kind = table.or("type", default, Value::keyword)?;
        (table, kind)
    } else {
        (value.empty_table(), value.keyword()?)
    };
    for (key, takers) in TYPED_KEYS.iter().filter(|(_, takers)| !takers.contains(&kind)) {
        let names: Vec<_> = takers.iter().map(|taker| format!("\"{}\"", taker.name())).collect();
        table.forbid(key, &format!("type = {}", names.join(" or ")))?;
    }
    let default = Check::new(match kind {
        Type::Off => return Ok(None),
        Type::Tcp => CheckKind::Tcp,
        Type::Udp => CheckKind::Udp,
        Type::Ping => CheckKind::Ping,
        Type::Http => CheckKind::Http(http(&table, None)?),
        Type::Https => CheckKind::Http(http(&table, Some(tls(&table)?))?),
        Type::Grpc => grpc(&table)?,
        Type::Dns => CheckKind::Dns {
            query: table.required("query", "\"www.example.com\"")?.with(query)?,
            expect: table.optional("expect", expect)?,
        },
    });
    let interval = table.or("interval", default.interval, |value| value.duration(PERIODS))?;
    let count = |value: &Value| value.number(1..=1000);
    Ok(Some(Check {
        port: table.optional("port", Value::port)?,
        interval,
        timeout: table.or("timeout", default.timeout.min(interval), |v| timeout(v, interval))?,
        rise: table.or("rise", default.rise, count)?,
        fall: table.or("fall", default.fall, count)?,
        ..default
    }))
}

fn timeout(value: &Value, interval: Duration) -> Result<Duration> {
    let timeout = value.duration(PERIODS)?;
    if timeout > interval {
        let [timeout, interval] = [timeout, interval].map(format_duration);
        return Err(value.refuse(
            format!("the timeout of {timeout} is longer than the interval of {interval}"),
            format!("shorten it, or set interval = \"{timeout}\" or more"),
        ));
    }
    Ok(timeout)
}

fn http(table: &Table, tls: Option<Tls>) -> Result<HttpCheck> {
    let default = HttpCheck::default();
    let method = table.or("method", default.method, |value| value.with(method))?;
    if method == "HEAD" {
        table.forbid("expect", "method = \"GET\"")?;
    }
    Ok(HttpCheck {
        method,
        path: table.or("path", default.path, |value| value.with(path))?,
        host: table.optional("host", |value| value.with(host))?,
        status: table.or("status", default.status, statuses)?,
        expect: table.optional("expect", expect)?,
        load_field: table.or("load_field", default.load_field, |v| v.text().map(str::to_owned))?,
        tls,
    })
}

fn grpc(table: &Table) -> Result<CheckKind> {
    let uses_tls = table.or("tls", table.get("ca").is_some(), Value::boolean)?;
    if !uses_tls {
        table.forbid("ca", "tls = true")?;
    }
    Ok(CheckKind::Grpc {
        service: table.or("service", "", Value::text)?.to_owned(),
        host: table.optional("host", |value| value.with(host))?,
        tls: uses_tls.then(|| tls(table)).transpose()?,
    })
}

fn tls(table: &Table) -> Result<Tls> {
    // The text may be applied from another folder or machine, so nothing is relative to it.
    let ca = table.optional("ca", |value| match value.text()? {
        path if path.starts_with('/') => Ok(PathBuf::from(path)),
        path => Err(value.refuse(
            format!("{} is not an absolute path", quote(path)),
            "write the whole path, such as /etc/lodestone/ca.pem",
        )),
    })?;
    Ok(Tls { ca })
}

fn method(text: &str) -> Result<String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphabetic()) {
        let cause = format!("{} is not an HTTP method", quote(text));
        return Err(Problem::new(cause, "write one such as \"GET\" or \"HEAD\""));
    }
    Ok(text.to_ascii_uppercase())
}

fn path(text: &str) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"#<>`\"".contains(&byte);
    if !text.starts_with('/') || !text.bytes().all(is_allowed) {
        let fix = "start it with `/`, and percent-encode spaces and special characters";
        return Err(Problem::new(format!("{} is not an HTTP path", quote(text)), fix));
    }
    Ok(text.to_owned())
}

fn host(text: &str) -> Result<String> {
    let fix = "write a name or an address, such as \"www.example.com\"";
    text.parse::<BackendAddress>()
        .map(|_| text.to_ascii_lowercase().replace(char::is_whitespace, ""))
        .map_err(|_| Problem::new(format!("{} is not a host", quote(text)), fix))
}

fn query(text: &str) -> Result<String> {
    if text == "." { Ok(text.to_owned()) } else { parse_dns_name(text) }
}

fn expect(value: &Value) -> Result<String> {
    match value.verbatim()? {
        "" => Err(value.refuse("any reply holds the empty text", "write some, or remove `expect`")),
        text => Ok(text.to_owned()),
    }
}

fn statuses(value: &Value) -> Result<Vec<RangeInclusive<u16>>> {
    let fix = "write codes from 100 to 599, such as 200, \"200-299\" or [200, 204]";
    let statuses = value.list(limits::STATUSES, "statuses", |value| {
        let codes = value.ports().ok().filter(|codes| *codes.start() >= 100 && *codes.end() <= 599);
        codes.ok_or_else(|| value.refuse("this is not an HTTP status", fix))
    })?;
    if statuses.is_empty() {
        return Err(value.refuse("no status would pass", fix));
    }
    Ok(statuses)
}
