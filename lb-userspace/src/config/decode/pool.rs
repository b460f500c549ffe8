//! `[pool.NAME]`.

use std::time::Duration;

use super::{
    check,
    http::upstream::{self, Urls},
    reader::{Result, Value},
    section,
};
use crate::config::{Backend, Passive, Pool, Protocol, Scheduler, limits, parse_quic_id};

pub const KEYS: &[&str] = &[
    "backends",
    "scheduler",
    "virtual_nodes",
    "table_size",
    "check",
    "passive",
    "slow_start",
    "drain_timeout",
    "all_down",
    "http",
    "follow",
];
const BACKEND_KEYS: &[&str] = &["address", "weight", "backup", "quic_id"];
const PASSIVE_KEYS: &[&str] = &["eject_for", "max_ejected_percent"];

/// `protocol` is the type of a check that names none.
pub fn pool(value: &Value, protocol: Protocol) -> Result<Pool> {
    let table = section(value, "pool", KEYS)?;
    let default = Pool::default();
    let mut scheduler = table.or("scheduler", default.scheduler, Value::keyword)?;
    match &mut scheduler {
        Scheduler::Ring { virtual_nodes } => {
            *virtual_nodes = table
                .or("virtual_nodes", *virtual_nodes, |v| v.number(1..=limits::VIRTUAL_NODES))?;
        }
        _ => table.forbid("virtual_nodes", "scheduler = \"ring\"")?,
    }
    let duration = |value: &Value| value.duration(Duration::ZERO..=limits::DURATION);
    let follow = table.optional("follow", upstream::follow)?;
    let taken_from_source = ["backends", "scheduler", "table_size", "slow_start"];
    if let Some(key) = follow.as_ref().and(table.keys().find(|it| taken_from_source.contains(it))) {
        let cause = format!("a pool with `follow` takes `{key}` from the instance that it follows");
        return Err(table.refuse_key(key, cause, "remove one of the two"));
    }
    let mut urls = Urls::default();
    Ok(Pool {
        backends: table.or("backends", default.backends, |value| {
            value.list(limits::BACKENDS_IN_POOL, "backends in one pool", |v| backend(v, &mut urls))
        })?,
        scheduler,
        table_size: table.or("table_size", default.table_size, table_size)?,
        // The instance that it follows does the checking.
        checks: (table.optional("check", |value| check::checks(value, protocol))?)
            .or(follow.is_some().then(Vec::new)),
        passive: table.or("passive", default.passive, passive)?,
        slow_start: table.or("slow_start", default.slow_start, duration)?,
        drain_timeout: table.or("drain_timeout", default.drain_timeout, duration)?,
        all_down: table.or("all_down", default.all_down, Value::keyword)?,
        http: upstream::upstream(&table, urls)?,
        follow,
    })
}

fn backend(value: &Value, urls: &mut Urls) -> Result<Backend> {
    let mut address = |value: &Value| value.with(|text| urls.address(text));
    if !value.is_table() {
        return address(value).map(Backend::new);
    }
    let table = value.table(BACKEND_KEYS)?;
    let default = Backend::new(address(&table.required("address", "\"10.0.2.1\"")?)?);
    Ok(Backend {
        weight: table.or("weight", default.weight, |value| value.number(0..=limits::WEIGHT))?,
        backup: table.or("backup", default.backup, Value::boolean)?,
        quic_id: table.optional("quic_id", |value| value.with(parse_quic_id))?,
        ..default
    })
}

fn table_size(value: &Value) -> Result<u32> {
    let size = value.number(2..=limits::TABLE_SIZE)?;
    match (size..).find(|size| crate::pool::is_prime(*size)) {
        Some(prime) if prime != size => Err(value.refuse(
            format!("{size} is not prime, so a backend could not reach every slot"),
            format!("use the next prime, {prime}"),
        )),
        _ => Ok(size),
    }
}

fn passive(value: &Value) -> Result<Option<Passive>> {
    let default = Passive::default();
    if !value.is_table() {
        return Ok(value.boolean()?.then_some(default));
    }
    let table = value.table(PASSIVE_KEYS)?;
    Ok(Some(Passive {
        eject_for: table.or("eject_for", default.eject_for, |v| {
            v.duration(Duration::from_secs(1)..=limits::DURATION)
        })?,
        max_ejected_percent: table
            .or("max_ejected_percent", default.max_ejected_percent, |v| v.number(1..=100))?,
    }))
}
