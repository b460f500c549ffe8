//! `[service.NAME]`.

use std::collections::BTreeMap;

use super::{
    named,
    node::flow_timeout,
    reader::{Result, Value},
    section,
};
use crate::config::{Affinity, Forward, Service, limits};

pub const KEYS: &[&str] = &[
    "listen",
    "except_ports",
    "pool",
    "forward",
    "affinity",
    "affinity_timeout",
    "flow_table",
    "hand_off",
    "announce",
];

pub fn service(value: &Value) -> Result<Service> {
    let table = section(value, "service", KEYS)?;
    let default = Service::default();
    let mut affinity = table.or("affinity", default.affinity, Value::keyword)?;
    match &mut affinity {
        Affinity::Source { timeout } => {
            *timeout = table.or("affinity_timeout", *timeout, flow_timeout)?
        }
        _ => table.forbid("affinity_timeout", "affinity = \"source\"")?,
    }
    let forward = table.or("forward", default.forward, Value::keyword)?;
    if forward != Forward::Gue {
        table.forbid("hand_off", "forward = \"gue\"")?;
    }
    let listen = table.required("listen", "[\"192.0.2.10:80/tcp\"]")?;
    Ok(Service {
        listen: listen.list(limits::LISTENS, "listens", Value::parse)?,
        except_ports: table.or("except_ports", default.except_ports, |value| {
            value.list(limits::EXCEPT_PORTS, "excepted ports and ranges", Value::ports)
        })?,
        pools: pools(&table.required("pool", "\"web\"")?)?,
        forward,
        affinity,
        flow_table: table.or("flow_table", default.flow_table, Value::boolean)?,
        hand_off: table.or("hand_off", default.hand_off, Value::boolean)?,
        announce: table.or("announce", default.announce, Value::keyword)?,
    })
}

pub fn pools(value: &Value) -> Result<BTreeMap<String, u32>> {
    if !value.is_table() {
        let name = value.text().map_err(|problem| {
            value.refuse(
                problem.cause,
                "write a pool's name, or a split such as { stable = 90, canary = 10 }",
            )
        })?;
        return Ok(BTreeMap::from([(name.to_owned(), 1)]));
    }
    let parts = named(value, limits::POOLS_IN_SPLIT, "pools in a split", |_, part| {
        part.number(0..=limits::WEIGHT)
    })?;
    if parts.values().all(|part| *part == 0) {
        return Err(
            value.refuse("the split gives no pool any traffic", "give a pool a part above 0")
        );
    }
    Ok(parts)
}
