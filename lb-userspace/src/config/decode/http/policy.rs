//! The settings that a site gives its routes, and that a route may change.

use std::time::Duration;

use hyper::http::{HeaderName, HeaderValue};

use super::{file, route::whole_path, switch, timeout};
use crate::config::{
    Problem,
    decode::reader::{Result, Table, Value},
    http::{ApiKeys, HeaderEdit, HeaderText, Hook, Jwt, JwtKeys, Key, Policy, RateLimit, Sticky},
    limits,
    problem::{at_most, quote},
};

pub const KEYS: &[&str] = &[
    "request_headers",
    "response_headers",
    "hash",
    "sticky",
    "timeout",
    "retries",
    "rate_limit",
    "jwt",
    "api_keys",
    "hook",
];
const HOOK_KEYS: &[&str] = &["pool", "path", "timeout", "copy_headers", "body_bytes", "fail_open"];

/// Changing one of these would let the two sides disagree about where a message ends.
const FRAMING: &[&str] = &["connection", "content-length", "te", "transfer-encoding", "upgrade"];

/// Header edits and rate limits add to `base`'s; all else replaces it.
pub fn policy(table: &Table, base: &Policy, route: Option<&str>) -> Result<Policy> {
    let base = base.clone();
    let edits = |key, inherited: Vec<_>| {
        table.or(key, Vec::new(), header_edits).map(|own| [inherited, own].concat())
    };
    let rate_limits = match table.get("rate_limit") {
        None => base.rate_limits,
        Some(value) if value.boolean() == Ok(false) => Vec::new(),
        Some(value) => {
            let own = value.list(limits::RATE_LIMITS, "rate limits", |v| rate_limit(v, route))?;
            [base.rate_limits, own].concat()
        }
    };
    Ok(Policy {
        request_headers: edits("request_headers", base.request_headers)?,
        response_headers: edits("response_headers", base.response_headers)?,
        hash: table.or("hash", base.hash, |value| match value.boolean() {
            Ok(false) => Ok(None),
            _ => key(value).map(Some),
        })?,
        sticky: table.or("sticky", base.sticky, |v| switch(v, &["cookie", "max_age"], sticky))?,
        timeout: table.or("timeout", base.timeout, |value| timeout(value).map(Some))?,
        retries: table.or("retries", base.retries, |value| value.number(0..=limits::RETRIES))?,
        rate_limits,
        jwt: table.or("jwt", base.jwt, |value| {
            switch(value, &["keys_file", "secret_file", "issuer", "audience"], jwt)
        })?,
        api_keys: table
            .or("api_keys", base.api_keys, |value| switch(value, &["file", "header"], api_keys))?,
        hook: table.or("hook", base.hook, |value| switch(value, HOOK_KEYS, hook))?,
    })
}

pub fn header_name(text: &str) -> Result<HeaderName> {
    text.trim().parse().map_err(|_| {
        Problem::new(format!("{} is not a header name", quote(text)), "write one such as x-team")
    })
}

fn editable_name(text: &str) -> Result<HeaderName> {
    match header_name(text)? {
        name if FRAMING.contains(&name.as_str()) => {
            Err(Problem::new(format!("the proxy itself writes `{name}`"), "remove it"))
        }
        name => Ok(name),
    }
}

fn editable_names(value: &Value) -> Result<Vec<HeaderName>> {
    value.list(limits::CONDITIONS, "headers", |value| value.with(editable_name))
}

fn header_edits(value: &Value) -> Result<Vec<HeaderEdit>> {
    let table = value.table(&["remove", "set", "add"])?;
    let removed = table.or("remove", Vec::new(), editable_names)?;
    let mut edits: Vec<_> = removed.into_iter().map(HeaderEdit::Remove).collect();
    for (key, edit) in [("set", HeaderEdit::Set as fn(_, _) -> _), ("add", HeaderEdit::Add)] {
        let Some(value) = table.get(key) else { continue };
        let headers = value.any_table()?;
        at_most(headers.keys().len(), limits::CONDITIONS, "headers")
            .map_err(|it| value.here(it))?;
        for name in headers.keys() {
            let text = headers.required(name, "\"text\"")?;
            edits.push(edit(editable_name(name).map_err(|it| text.here(it))?, header_text(&text)?));
        }
    }
    Ok(edits)
}

fn header_text(value: &Value) -> Result<HeaderText> {
    if value.is_table() {
        return file(&value.table(&["file"])?.required("file", "\"/etc/lodestone/token\"")?)
            .map(HeaderText::File);
    }
    HeaderValue::from_bytes(value.text()?.as_bytes()).map(HeaderText::Given).map_err(|_| {
        value.refuse("a header cannot hold a line break or control character", "remove it")
    })
}

fn key(value: &Value) -> Result<Key> {
    let fix = "write \"client\", \"path\", \"user\", { header = \"x-user\" }, \
               { cookie = \"session\" } or { query = \"id\" }";
    if !value.is_table() {
        return match value.text().unwrap_or_default().to_ascii_lowercase().as_str() {
            "client" => Ok(Key::Client),
            "path" => Ok(Key::Path),
            "user" => Ok(Key::User),
            _ => Err(value.refuse("this names no part of a request", fix)),
        };
    }
    let table = value.table(&["header", "cookie", "query"])?;
    match (table.get("header"), table.get("cookie"), table.get("query")) {
        (Some(name), None, None) => name.with(header_name).map(Key::Header),
        (None, Some(name), None) => name.with(cookie_name).map(Key::Cookie),
        (None, None, Some(name)) => Ok(Key::Query(name.text()?.into())),
        _ => Err(value.refuse("this must name exactly one part of a request", fix)),
    }
}

/// Cookies and headers are named from the same characters, but a cookie's case matters.
fn cookie_name(text: &str) -> Result<String> {
    header_name(text).map(|_| text.into()).map_err(|_| {
        Problem::new(format!("{} is not a cookie name", quote(text)), "write one such as session")
    })
}

fn sticky(table: &Table) -> Result<Sticky> {
    let ages = Duration::from_secs(1)..=Duration::from_secs(400 * 24 * 3600);
    Ok(Sticky {
        cookie: table.or("cookie", "lodestone".into(), |value| value.with(cookie_name))?,
        max_age: table.optional("max_age", |value| value.duration(ages))?,
    })
}

fn rate_limit(value: &Value, route: Option<&str>) -> Result<RateLimit> {
    let table = value.table(&["requests", "per", "burst", "by"])?;
    let count = |value: &Value| value.number(1..=10_000_000);
    let requests = count(&table.required("requests", "100")?)?;
    Ok(RateLimit {
        requests,
        per: table.or("per", Duration::from_secs(1), timeout)?,
        burst: table.or("burst", requests, count)?,
        by: table.or("by", Key::Client, key)?,
        route: route.map(String::from),
    })
}

fn jwt(table: &Table) -> Result<Jwt> {
    let keys = match (table.get("secret_file"), table.get("keys_file")) {
        (Some(secret), Some(_)) => {
            let cause = "tokens are checked by public keys or by a secret, not both";
            return Err(secret.refuse(cause, "remove `secret_file` or `keys_file`"));
        }
        (Some(secret), None) => JwtKeys::Secret(file(&secret)?),
        _ => JwtKeys::Public(file(&table.required("keys_file", "\"/etc/lodestone/jwks.json\"")?)?),
    };
    let text = |key| table.optional(key, |value| value.text().map(String::from));
    Ok(Jwt { keys, issuer: text("issuer")?, audience: text("audience")? })
}

fn api_keys(table: &Table) -> Result<ApiKeys> {
    let usual = HeaderName::from_static("x-api-key");
    Ok(ApiKeys {
        file: file(&table.required("file", "\"/etc/lodestone/api-keys\"")?)?,
        header: table.or("header", usual, |value| value.with(editable_name))?,
    })
}

fn hook(table: &Table) -> Result<Hook> {
    Ok(Hook {
        pool: table.required("pool", "\"firewall\"")?.text()?.into(),
        path: table.or("path", "/".into(), |value| value.with(whole_path))?,
        timeout: table.or("timeout", Duration::from_secs(1), timeout)?,
        copy_headers: table.or("copy_headers", Vec::new(), editable_names)?,
        body_bytes: table.optional("body_bytes", |v| v.number(1..=limits::HOOK_BODY_BYTES))?,
        fail_open: table.or("fail_open", false, Value::boolean)?,
    })
}
