//! `[pool.NAME]`.

use std::time::Duration;

use super::{
    check,
    reader::{Result, Value},
    section,
};
use crate::config::{
    Backend, BackendAddress, Passive, Pool, Protocol, Scheduler, limits, parse_quic_id,
};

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
    Ok(Pool {
        backends: table.or("backends", default.backends, |value| {
            value.list(limits::BACKENDS_IN_POOL, "backends in one pool", backend)
        })?,
        scheduler,
        table_size: table.or("table_size", default.table_size, table_size)?,
        checks: table.optional("check", |value| check::checks(value, protocol))?,
        passive: table.or("passive", default.passive, passive)?,
        slow_start: table.or("slow_start", default.slow_start, duration)?,
        drain_timeout: table.or("drain_timeout", default.drain_timeout, duration)?,
        all_down: table.or("all_down", default.all_down, Value::keyword)?,
    })
}

fn backend(value: &Value) -> Result<Backend> {
    if !value.is_table() {
        return value.parse::<BackendAddress>().map(Backend::new);
    }
    let table = value.table(BACKEND_KEYS)?;
    let default =
        Backend::new(table.required("address", "\"10.0.2.1\"")?.parse::<BackendAddress>()?);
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
