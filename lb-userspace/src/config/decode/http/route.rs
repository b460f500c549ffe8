//! A site's `routes`.

use std::{collections::BTreeSet, net::IpAddr};

use hyper::http::{Method, uri::PathAndQuery};

use super::policy::{self, header_name};
use crate::config::{
    Problem,
    decode::{
        check_name,
        reader::{Result, Value},
        service,
    },
    http::{HostPattern, Match, Policy, Route, Wanted},
    limits, normalise_path,
    problem::{at_most, quote},
    text::parse_dns_name,
};

const KEYS: &[&str] = &["name", "host", "path", "method", "headers", "query", "pool", "rewrite"];

pub fn routes(value: &Value, site_policy: &Policy) -> Result<Vec<Route>> {
    let keys = [KEYS, policy::KEYS].concat();
    let mut names = BTreeSet::new();
    let mut catches_all = false;
    value.list(limits::ROUTES, "routes in one site", |value| {
        if catches_all {
            let cause = "an earlier route takes every request, so none reaches this one";
            return Err(value.refuse(cause, "put the route without conditions last"));
        }
        let table = value.table(&keys)?;
        let name = table.or("name", names.len().to_string(), |value| {
            value.with(|name| check_name(name).map(|()| name.into()))
        })?;
        if !names.insert(name.clone()) {
            return Err(value.refuse(format!("two routes are named {name}"), "rename one"));
        }
        let when = Match {
            hosts: table.or("host", Vec::new(), hosts)?,
            path: table.or("path", String::new(), |value| value.with(path_prefix))?,
            methods: table.or("method", Vec::new(), |value| {
                value.list(limits::CONDITIONS, "methods", |value| value.with(method))
            })?,
            headers: table.or("headers", Vec::new(), |value| conditions(value, header_name))?,
            query: table.or("query", Vec::new(), |v| conditions(v, |name| Ok(name.into())))?,
        };
        catches_all = when == Match::default();
        Ok(Route {
            when,
            pools: service::pools(&table.required("pool", "\"web\"")?)?,
            rewrite: table.optional("rewrite", |value| value.with(path_prefix))?,
            policy: policy::policy(&table, site_policy, Some(&name))?,
            name,
        })
    })
}

pub fn hosts(value: &Value) -> Result<Vec<HostPattern>> {
    value.list(limits::CONDITIONS, "hosts", |value| {
        value.with(|text| {
            Ok(HostPattern(
                match (text.strip_prefix("*."), text.trim_matches(['[', ']']).parse()) {
                    (Some(domain), _) => format!("*.{}", parse_dns_name(domain)?),
                    (None, Ok(IpAddr::V6(ip))) => format!("[{ip}]"),
                    (None, _) => parse_dns_name(text)?,
                },
            ))
        })
    })
}

/// In the form that requests are given before they are compared with it.
pub fn whole_path(text: &str) -> Result<String> {
    let refuse = |cause: &dyn std::fmt::Display| {
        let fix = "write whole segments such as /api, which also covers all below it";
        Problem::new(format!("{} cannot be used: {cause}", quote(text)), fix)
    };
    if text.contains(['?', '#', '*', ';']) {
        return Err(refuse(&"a path takes no query, parameter or wildcard"));
    }
    let path = normalise_path(text, true).map_err(|cause| refuse(&cause))?;
    path.parse::<PathAndQuery>().map_err(|cause| refuse(&cause))?;
    Ok(path.into())
}

pub fn path_prefix(text: &str) -> Result<String> {
    Ok(whole_path(text)?.trim_end_matches('/').into())
}

fn method(text: &str) -> Result<Method> {
    text.to_ascii_uppercase().parse().map_err(|_| {
        Problem::new(format!("{} is not a method", quote(text)), "write one such as GET")
    })
}

fn conditions<T>(value: &Value, name: fn(&str) -> Result<T>) -> Result<Vec<(T, Wanted)>> {
    let table = value.any_table()?;
    at_most(table.keys().len(), limits::CONDITIONS, "conditions").map_err(|it| value.here(it))?;
    let condition = |key: &str| {
        let value = table.required(key, "true")?;
        let wanted = match value.boolean() {
            Ok(true) => Wanted::Present,
            Ok(false) => Wanted::Absent,
            Err(_) => Wanted::Exactly(value.text()?.into()),
        };
        Ok((name(key).map_err(|problem| value.here(problem))?, wanted))
    };
    table.keys().map(condition).collect()
}
