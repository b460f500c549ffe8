//! `node.metrics`: an address for each tier, so that those on one host do not fight over a port.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{
    http::listen,
    reader::{Result, Table, Value},
};
use crate::config::{Config, Keyword, Role};

type Addresses = BTreeMap<Role, SocketAddr>;

pub fn addresses(root: &Table, config: &Config) -> Result<Addresses> {
    let value = root.optional("node", Value::any_table)?.and_then(|node| node.get("metrics"));
    match value {
        Some(value) if value.is_table() => by_tier(&value),
        Some(value) if !is_off(&value) => in_a_row(&value, config),
        _ => Ok(Addresses::new()),
    }
}

fn is_off(value: &Value) -> bool {
    value.boolean().is_ok_and(|on| !on)
        || value.text().is_ok_and(|text| text.eq_ignore_ascii_case("off"))
}

/// The first tier that the file uses takes the address, and each further one the next port.
fn in_a_row(value: &Value, config: &Config) -> Result<Addresses> {
    let first = address(value)?;
    let tiers = Role::all().filter(|tier| config.check_has_work(*tier).is_ok());
    let place = |(tier, step)| match first.port().checked_add(step) {
        Some(port) => Ok((tier, SocketAddr::new(first.ip(), port))),
        None => Err(value.refuse(format!("no port is left for the {tier}"), "use a lower port")),
    };
    tiers.zip(0..).map(place).collect()
}

fn by_tier(value: &Value) -> Result<Addresses> {
    let table = value.table(&Role::all().map(Role::name).collect::<Vec<_>>())?;
    let mut addresses = Addresses::new();
    for tier in Role::all() {
        let Some(value) = table.get(tier.name()).filter(|value| !is_off(value)) else { continue };
        let address = address(&value)?;
        if let Some((other, _)) = addresses.iter().find(|(_, taken)| **taken == address) {
            let cause = format!("the {other} already has {address}");
            return Err(value.refuse(cause, "give each tier a port of its own"));
        }
        addresses.insert(tier, address);
    }
    Ok(addresses)
}

fn address(value: &Value) -> Result<SocketAddr> {
    value.with(listen).map_err(|mut problem| {
        problem.fix = "write \"address:port\", such as \"127.0.0.1:9464\", or \"off\"".into();
        problem
    })
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    const BALANCER: &str = "interfaces = 'eth0'";

    fn read(node: &str, metrics: &str) -> Result<Vec<String>, String> {
        let text = format!(
            "[node]\n{node}\nmetrics = {metrics}\n[pool.web]\nbackends = '10.0.0.1'\n\
             [http.site]\nlisten = '0.0.0.0:80'\nroutes = [{{ pool = 'web' }}]"
        );
        let config = parse("lb.toml", &text).map_err(|error| error.to_string())?;
        Ok(config.node.metrics.iter().map(|(tier, at)| format!("{tier} {at}")).collect())
    }

    #[test]
    fn each_tier_gets_a_port_of_its_own() {
        for (node, metrics, expected) in [
            (BALANCER, "' [::1]:9464 '", &["balancer [::1]:9464", "proxy [::1]:9465"][..]),
            ("", "'127.0.0.1:9464'", &["proxy 127.0.0.1:9464"]),
            (BALANCER, "{ balancer = 'off', proxy = '0.0.0.0:1' }", &["proxy 0.0.0.0:1"]),
            (BALANCER, "'Off'", &[]),
            (BALANCER, "false", &[]),
        ] {
            assert_eq!(read(node, metrics).unwrap(), expected);
        }
    }

    #[test]
    fn a_refusal_names_the_place_and_the_fix() {
        for (metrics, says) in [
            ("9464", "127.0.0.1:9464"),
            ("true", "127.0.0.1:9464"),
            ("'127.0.0.1'", "has no port"),
            ("'127.0.0.1:0'", "127.0.0.1:9464"),
            ("'127.0.0.1:65535'", "no port is left for the proxy"),
            ("{ proxi = '127.0.0.1:1' }", "did you mean `proxy`"),
            ("{ balancer = '127.0.0.1:1', proxy = '127.0.0.1:1' }", "the balancer already has"),
        ] {
            let error = read(BALANCER, metrics).unwrap_err();
            assert!(error.contains("lb.toml:3:") && error.contains(says), "{error}");
        }
    }
}
