//! Turns TOML into a `Config`, checking each value by itself. `rules` checks them together.
//!
//! A new key needs an entry in its table's `KEYS`, a line in that table's function, and one in `diff`.

mod check;
mod dns;
mod http;
mod metrics;
mod node;
mod pool;
mod reader;
mod remote;
mod service;

use std::collections::{BTreeMap, BTreeSet};

use reader::{Result, Table, Value};
use toml::de::DeTable;

use super::{
    Config, Node, Problem, Protocol, limits,
    problem::{at_most, quote},
};

const KEYS: &[&str] = &["node", "fleet", "service", "pool", "proxy", "http", "dns"];

pub fn config<'a>(root: &'a DeTable<'a>) -> Result<Config> {
    if root.is_empty() {
        let fix = "write at least [node], a [service.NAME] and its [pool.NAME]";
        return Err(Problem::new("the config is empty", fix));
    }
    let root = Table::root(root).only(KEYS)?;
    let services = root.or("service", BTreeMap::new(), |value| {
        named(value, limits::LISTENS, "services", |_, value| service::service(value))
    })?;
    let tcp_pools: BTreeSet<_> = services
        .values()
        .filter(|service| service.listen.iter().any(|listen| listen.protocol == Protocol::Tcp))
        .flat_map(|service| service.pools.keys().map(String::as_str))
        .collect();
    let used_pools: BTreeSet<_> =
        services.values().flat_map(|service| service.pools.keys().map(String::as_str)).collect();
    let pools = root.or("pool", BTreeMap::new(), |value| {
        named(value, limits::POOLS, "pools", |name, value| {
            let udp_only = used_pools.contains(name) && !tcp_pools.contains(name);
            pool::pool(value, if udp_only { Protocol::Udp } else { Protocol::Tcp })
        })
    })?;
    let fleet = root.optional("fleet", node::fleet)?.unwrap_or_default();
    let proxy = root.optional("proxy", http::proxy)?.unwrap_or_default();
    let sites = root.or("http", BTreeMap::new(), |value| {
        named(value, limits::SITE_LISTENS, "sites", |_, value| http::site(value))
    })?;
    let dns = root.or("dns", BTreeMap::new(), |value| {
        named(value, limits::SITE_LISTENS, "DNS servers", |_, value| dns::server(value))
    })?;
    let is_for_balancer = !services.is_empty() || sites.is_empty() && dns.is_empty();
    let node = root.optional("node", |value| node::node(value, is_for_balancer))?;
    let node = node.or((!is_for_balancer).then(Node::default)).ok_or_else(|| {
        Problem::new("[node] is missing", "add it, and under it interfaces = [\"eth0\"]")
    })?;
    let mut config = Config { node, fleet, services, pools, proxy, sites, dns };
    config.node.metrics = metrics::addresses(&root, &config)?;
    Ok(config)
}

/// Reads a table whose keys are names that the user chose.
fn named<T>(
    value: &Value,
    limit: usize,
    what: &str,
    read: impl Fn(&str, &Value) -> Result<T>,
) -> Result<BTreeMap<String, T>> {
    let table = value.any_table()?;
    at_most(table.keys().len(), limit, what).map_err(|problem| value.here(problem))?;
    let entry = |name: &str| {
        check_name(name).map_err(|it| table.refuse_key(name, it.cause, it.fix))?;
        Ok((name.to_owned(), read(name, &table.required(name, "{}")?)?))
    };
    table.keys().map(entry).collect()
}

fn check_name(name: &str) -> Result<()> {
    let is_valid = name.len() <= limits::NAME_LENGTH
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_valid {
        return Ok(());
    }
    let fix = format!(
        "use up to {} ASCII letters, digits, `-`, `_` and `.`, starting with a letter or digit",
        limits::NAME_LENGTH
    );
    Err(Problem::new(format!("{} is not a valid name", quote(name)), fix))
}

/// Opens `[kind.NAME]`, and tells a header that lacks its name from other mistakes.
fn section<'a>(value: &Value<'a>, kind: &str, keys: &[&str]) -> Result<Table<'a>> {
    if !value.is_table() {
        let cause = format!("this setting belongs to no {kind}");
        return Err(value.refuse(cause, format!("name it in the header, such as [{kind}.web]")));
    }
    value.table(keys)
}

/// Where a key that was found in the wrong table belongs.
fn home_of(key: &str) -> Option<&'static str> {
    let homes = [
        (node::KEYS, "[node]"),
        (node::FLEET_KEYS, "[fleet]"),
        (service::KEYS, "[service.NAME]"),
        (pool::KEYS, "[pool.NAME]"),
        (check::KEYS, "a pool's `check`"),
    ];
    homes.into_iter().find(|(keys, _)| keys.contains(&key)).map(|(_, home)| home)
}

#[cfg(test)]
#[test]
fn the_schema_has_the_same_keys() {
    let schema: serde_json::Value = serde_json::from_str(super::SCHEMA).unwrap();
    let tables = [
        ("", KEYS),
        ("/definitions/node", node::KEYS),
        ("/definitions/fleet", node::FLEET_KEYS),
        ("/definitions/service", service::KEYS),
        ("/definitions/pool", pool::KEYS),
        ("/definitions/check/anyOf/1", check::KEYS),
    ];
    for (place, keys) in tables {
        let listed = schema.pointer(place).unwrap()["properties"].as_object().unwrap().keys();
        let listed: BTreeSet<_> = listed.map(String::as_str).collect();
        assert_eq!(listed, keys.iter().copied().collect(), "schema.json at {place:?}");
    }
}
