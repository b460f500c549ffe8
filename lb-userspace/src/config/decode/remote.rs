//! `node.api` and `fleet.etcd`.

use super::{
    http::{file, key_pair, listen, upstream::client_tls},
    reader::{Result, Value},
};
use crate::config::{Api, Etcd, Problem, Server, limits, problem::quote};

const LONGEST_PREFIX: usize = 255;

pub fn api(value: &Value) -> Result<Api> {
    let table = value.table(&["listen", "cert", "key", "client_ca"])?;
    Ok(Api {
        listen: table.required("listen", "\"10.0.1.1:9443\"")?.with(listen)?,
        identity: key_pair(&table)?,
        client_ca: file(&table.required("client_ca", "\"/etc/lodestone/clients.pem\"")?)?,
    })
}

pub fn etcd(value: &Value) -> Result<Etcd> {
    let table = value.table(&["endpoints", "prefix", "cert", "key", "ca"])?;
    let list = table.required("endpoints", "[\"https://10.0.0.1:2379\"]")?;
    let mut uses_tls = None;
    let endpoints = list.list(limits::ETCD_ENDPOINTS, "endpoints", |value| {
        let (is_tls, server) = value.with(endpoint)?;
        if *uses_tls.get_or_insert(is_tls) != is_tls {
            return Err(value.refuse("some endpoints use TLS and some do not", "use it for all"));
        }
        Ok(server)
    })?;
    let tls = match uses_tls {
        None => return Err(list.refuse("no endpoint is named", "list etcd's client URLs")),
        Some(true) => Some(client_tls(&table)?),
        Some(false) => {
            let forbid = |key| table.forbid(key, "https:// endpoints");
            ["cert", "key", "ca"].into_iter().try_for_each(forbid)?;
            None
        }
    };
    let prefix = table.or("prefix", "/lodestone".into(), |value| value.with(prefix))?;
    Ok(Etcd { endpoints, prefix, tls })
}

/// Also says whether it uses TLS.
fn endpoint(text: &str) -> Result<(bool, Server)> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let is_tls = scheme.eq_ignore_ascii_case("https");
    if !is_tls && !scheme.eq_ignore_ascii_case("http") {
        let cause = format!("{} is not a client URL of etcd", quote(text));
        return Err(Problem::new(cause, "write one such as https://10.0.0.1:2379"));
    }
    Ok((is_tls, rest.trim_end_matches('/').parse()?))
}

fn prefix(text: &str) -> Result<String> {
    let prefix = text.trim_end_matches('/');
    if (1..=LONGEST_PREFIX).contains(&prefix.len())
        && prefix.bytes().all(|it| it.is_ascii_graphic())
    {
        return Ok(prefix.into());
    }
    let fix = format!(
        "write up to {LONGEST_PREFIX} ASCII characters and no space, such as /lodestone/paris"
    );
    Err(Problem::new(format!("{} is not a prefix for keys", quote(text)), fix))
}
