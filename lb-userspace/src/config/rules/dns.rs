//! The rules that tie DNS servers to each other and to pools.

use std::{collections::HashMap, fmt::Display, hash::Hash};

use super::{Result, http::check_overlaps, unknown_pool};
use crate::config::{
    Config, Place, Problem,
    dns::{Name, Policy, Region, Server},
    limits,
    problem::at_most,
};

pub fn check(config: &Config) -> Result {
    let total = |count: fn(&Server) -> usize| config.dns.values().map(count).sum();
    let prefixes = total(|it| it.regions.values().map(|region| region.prefixes.len()).sum());
    at_most(total(|it| it.listen.len()), limits::SITE_LISTENS, "listens of DNS servers")
        .and(at_most(total(|it| it.names.len()), limits::DNS_NAMES, "names in all"))
        .and(at_most(total(|it| it.zones.len()), limits::DNS_NAMES, "zones in all"))
        .and(at_most(prefixes, limits::PREFIXES, "prefixes in all"))
        .map_err(|problem| problem.at(Place::of(&["dns"])))?;
    let listens = config.dns.iter().map(|(name, server)| (name, &server.listen));
    check_overlaps("dns", "server", listens, "listen once, and list all the names there")?;

    for (section, server) in &config.dns {
        for (owner, name) in &server.names {
            check_pools(owner, name, config)
                .map_err(|problem| problem.at(Place::of(&["dns", section, "names"])))?;
        }
        check_apart(section, server, |region| &region.prefixes)?;
        check_apart(section, server, |region| &region.areas)?;
    }
    Ok(())
}

fn check_pools(owner: &str, name: &Name, config: &Config) -> Result {
    for used in name.pools() {
        let Some(pool) = config.pools.get(used) else {
            let Problem { cause, fix, .. } = unknown_pool(used, config);
            return Err(Problem::new(format!("{cause} for {owner}"), fix));
        };
        let (lack, fix) = match name.policy {
            _ if pool.follow.is_some() => (
                "follows another instance, which only the proxy can",
                "list the pool's `backends`, or give the name its own pool",
            ),
            Policy::Latency if pool.checks.as_ref().is_some_and(Vec::is_empty) => (
                "has no check for policy = \"latency\" to time",
                "give the pool a check, or choose another policy",
            ),
            Policy::Client if pool.scheduler.needs_flow_table() => (
                "has a scheduler that does not hash, as policy = \"client\" must",
                "choose `maglev` or `ring`, or another policy",
            ),
            _ => continue,
        };
        return Err(Problem::new(format!("pool `{used}` of {owner} {lack}"), fix));
    }
    Ok(())
}

fn check_apart<T: Display + Eq + Hash>(
    section: &str,
    server: &Server,
    parts: fn(&Region) -> &Vec<T>,
) -> Result {
    let mut homes = HashMap::new();
    for (name, region) in &server.regions {
        for part in parts(region) {
            if let Some(other) = homes.insert(part, name).filter(|other| *other != name) {
                let cause = format!("{part} is in both `{other}` and `{name}`");
                let place = Place::of(&["dns", section, "regions", name]);
                return Err(Problem::new(cause, "keep it in one region").at(place));
            }
        }
    }
    Ok(())
}
