//! `[node]` and `[fleet]`.

use std::{net::SocketAddr, time::Duration};

use ipnet::IpNet;

use super::{
    reader::{Result, Value},
    remote,
};
use crate::config::{Endpoint, Fleet, Node, Problem, limits, problem::quote, text::parse_prefix};

pub const KEYS: &[&str] = &[
    "interfaces",
    "xdp_mode",
    "max_flows",
    "max_nat_flows",
    "nat_ports",
    "tcp_timeout",
    "udp_timeout",
    "route_table",
    "resolvers",
    "api",
    "metrics",
];
pub const FLEET_KEYS: &[&str] = &["balancers", "etcd"];

/// Only a balancer needs interfaces.
pub fn node(value: &Value, is_for_balancer: bool) -> Result<Node> {
    let table = value.table(KEYS)?;
    let default = Node::default();
    Ok(Node {
        interfaces: match is_for_balancer {
            true => interfaces(&table.required("interfaces", "[\"eth0\"]")?)?,
            false => table.or("interfaces", default.interfaces, interfaces)?,
        },
        xdp_mode: table.or("xdp_mode", default.xdp_mode, Value::keyword)?,
        max_flows: table.or("max_flows", default.max_flows, |v| v.number(1..=limits::FLOWS))?,
        max_nat_flows: table
            .or("max_nat_flows", default.max_nat_flows, |v| v.number(1..=limits::NAT_FLOWS))?,
        nat_ports: table.optional("nat_ports", Value::ports)?,
        tcp_timeout: table.or("tcp_timeout", default.tcp_timeout, flow_timeout)?,
        udp_timeout: table.or("udp_timeout", default.udp_timeout, flow_timeout)?,
        route_table: table.or("route_table", default.route_table, |v| v.number(1..=254))?,
        resolvers: table.or("resolvers", default.resolvers, |v| {
            v.list(limits::RESOLVERS, "resolvers", resolver)
        })?,
        api: table.optional("api", remote::api)?,
        // It depends on the tiers that the rest of the file uses.
        metrics: default.metrics,
    })
}

pub fn fleet(value: &Value) -> Result<Fleet> {
    let table = value.table(FLEET_KEYS)?;
    let balancers = table.or("balancers", Vec::new(), |value| {
        value.list(limits::BALANCERS, "balancers", |value| value.with(balancer))
    })?;
    Ok(Fleet { balancers, etcd: table.optional("etcd", remote::etcd)? })
}

pub fn flow_timeout(value: &Value) -> Result<Duration> {
    value.duration(Duration::from_secs(1)..=limits::FLOW_TIMEOUT).map_err(|mut problem| {
        problem.fix += ", as the flow table holds no other";
        problem
    })
}

fn interfaces(value: &Value) -> Result<Vec<String>> {
    let mut names = Vec::new();
    value.list(limits::INTERFACES, "interfaces", |value| {
        let name = value.text()?.to_owned();
        // The kernel's own rule, from dev_valid_name().
        let is_banned = |c: char| c.is_whitespace() || c.is_control() || "/:".contains(c);
        if !(1..=15).contains(&name.len()) || name.contains(is_banned) {
            let cause = format!("{} is not an interface name", quote(&name));
            return Err(value.refuse(cause, "write one name that `ip link` shows, such as eth0"));
        }
        if names.contains(&name) {
            return Err(value.refuse(format!("{} is listed twice", quote(&name)), "remove one"));
        }
        names.push(name);
        Ok(())
    })?;
    if names.is_empty() {
        return Err(value.refuse("no interface is named", "name the one that traffic arrives on"));
    }
    Ok(names)
}

fn resolver(value: &Value) -> Result<SocketAddr> {
    let Endpoint { ip, port } = value.parse()?;
    Ok(SocketAddr::new(ip, port.unwrap_or(53)))
}

fn balancer(text: &str) -> Result<IpNet> {
    let prefix = parse_prefix(text)?;
    let (address, network) = (prefix.addr(), prefix.trunc());
    if prefix.prefix_len() == 0 || prefix == IpNet::from(address) && address.is_unspecified() {
        let cause = format!(
            "{} names no particular host, and agents must not take tunnels from anyone",
            quote(text)
        );
        return Err(Problem::new(cause, "list the balancers' own addresses, or their subnet"));
    }
    if prefix != network {
        let fix = format!("write {address} for that host, or {network} for its whole subnet");
        return Err(Problem::new(format!("{prefix} could mean a host or a subnet"), fix));
    }
    Ok(prefix)
}
