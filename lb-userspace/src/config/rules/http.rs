//! The rules that tie sites to each other and to pools.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{Result, unknown_pool};
use crate::config::{
    Config, Place, Problem, Role,
    http::{Key, Route},
    limits,
    problem::at_most,
};

pub fn check(config: &Config) -> Result {
    check_listens(config)?;
    let known = |pool: &str, place: Place| match config.pools.contains_key(pool) {
        true => Ok(()),
        false => Err(unknown_pool(pool, config).at(place)),
    };
    for (name, site) in &config.sites {
        for (index, route) in site.routes.iter().enumerate() {
            let place = || Place::of(&["http", name, "routes"]).index(index);
            route.pools.keys().try_for_each(|pool| known(pool, place().key("pool")))?;
            route.policy.hook.iter().try_for_each(|it| known(&it.pool, place().key("hook")))?;
            check_user(route).map_err(|problem| problem.at(place()))?;
        }
        for (index, rule) in site.passthrough.iter().enumerate() {
            known(&rule.pool, Place::of(&["http", name, "passthrough"]).index(index).key("pool"))?;
        }
    }
    let balanced = config.pools_of(Role::Balancer);
    match config.pools.iter().find(|(name, pool)| pool.follow.is_some() && balanced.contains(*name))
    {
        Some((name, _)) => Err(Problem::new(
            "a service uses this pool, and only the proxy can follow another instance",
            "list the pool's `backends`, or give the service its own pool",
        )
        .at(Place::of(&["pool", name, "follow"]))),
        None => Ok(()),
    }
}

fn check_listens(config: &Config) -> Result {
    let routes = config.sites.values().map(|site| site.routes.len()).sum();
    let listens = config.sites.values().map(|site| site.listen.len()).sum();
    at_most(listens, limits::SITE_LISTENS, "listens of sites")
        .and(at_most(routes, limits::ALL_ROUTES, "routes in all"))
        .map_err(|problem| problem.at(Place::of(&["http"])))?;
    let listens = config.sites.iter().map(|(name, site)| (name, &site.listen));
    check_overlaps(
        "http",
        "site",
        listens,
        "listen once, and tell requests apart by the `host` of routes",
    )
}

/// Among the sections `[key.NAME]`, each of which is one `what`.
pub fn check_overlaps<'a>(
    key: &str,
    what: &str,
    listens: impl Iterator<Item = (&'a String, &'a Vec<SocketAddr>)>,
    fix: &str,
) -> Result {
    let mut taken = BTreeMap::<_, Vec<(SocketAddr, &str)>>::new();
    for (name, listen) in listens {
        for (index, &address) in listen.iter().enumerate() {
            let on_port = taken.entry((address.is_ipv6(), address.port())).or_default();
            let is_any = |address: &SocketAddr| address.ip().is_unspecified();
            let clash =
                on_port.iter().find(|(it, _)| *it == address || is_any(it) || is_any(&address));
            if let Some((other, owner)) = clash {
                let cause = format!("{address} overlaps {other} of {what} `{owner}`");
                let place = Place::of(&[key, name, "listen"]).index(index);
                return Err(Problem::new(cause, fix).at(place));
            }
            on_port.push((address, name));
        }
    }
    Ok(())
}

/// A site's setting falls back to the client on its open routes, but a route's own is a mistake.
fn check_user(Route { policy, .. }: &Route) -> Result {
    let by_user = policy.rate_limits.iter().any(|it| it.by == Key::User && it.route.is_some());
    if by_user && policy.jwt.is_none() && policy.api_keys.is_none() {
        let cause = "this route limits each user, and nothing tells it who they are";
        return Err(Problem::new(cause, "add `jwt` or `api_keys`, or limit by \"client\""));
    }
    Ok(())
}
