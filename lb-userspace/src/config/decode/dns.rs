//! `[dns.NAME]`.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use ipnet::IpNet;

use super::{
    http::{file, listen},
    named,
    reader::{Result, Value},
    section,
};
use crate::config::{
    Problem,
    dns::{Area, Name, NameServer, Policy, Region, Server, lineage},
    limits,
    problem::{choose, quote},
    text::{parse_dns_name, parse_ip, parse_prefix},
};

const KEYS: &[&str] = &[
    "listen",
    "names",
    "zones",
    "name_servers",
    "hostmaster",
    "negative_ttl",
    "regions",
    "geo_database",
    "client_subnet",
    "max_tcp_clients",
];
const NAME_KEYS: &[&str] = &["name", "pool", "ttl", "policy", "answers", "regions"];
const REGION_KEYS: &[&str] = &["prefixes", "continents", "countries", "subdivisions"];
const CONTINENTS: [&str; 7] = ["AF", "AN", "AS", "EU", "NA", "OC", "SA"];
const LONGEST_NAME: usize = 253;

pub fn server(value: &Value) -> Result<Server> {
    let table = section(value, "dns", KEYS)?;
    let default = Server::default();
    let addresses = table.required("listen", "[\"0.0.0.0:53\"]")?;
    let mut server = Server {
        listen: addresses.list(limits::SITE_LISTENS, "listens", |value| value.with(listen))?,
        zones: table.or("zones", BTreeSet::new(), |value| {
            value.list(limits::DNS_NAMES, "zones", |it| it.with(zone)).map(BTreeSet::from_iter)
        })?,
        hostmaster: table.optional("hostmaster", |value| value.with(mailbox))?,
        negative_ttl: table.or("negative_ttl", default.negative_ttl, ttl)?,
        regions: table.or("regions", BTreeMap::new(), regions)?,
        geo_database: table.optional("geo_database", file)?,
        client_subnet: table.or("client_subnet", default.client_subnet, Value::boolean)?,
        max_tcp_clients: table
            .or("max_tcp_clients", default.max_tcp_clients, |v| v.number(1..=65_536))?,
        ..default
    };
    if server.listen.is_empty() {
        let fix = "give it an address, such as 0.0.0.0:53";
        return Err(addresses.refuse("the server listens on nothing", fix));
    }
    if server.regions.values().all(|region| region.areas.is_empty()) {
        table.forbid("geo_database", "a region's `continents`, `countries` or `subdivisions`")?;
    } else {
        table.required("geo_database", "\"/var/lib/GeoIP/GeoLite2-Country.mmdb\"")?;
    }

    let listed = table.required("names", "[{ name = \"www.example.com\", pool = \"web\" }]")?;
    server.names = names(&listed, &server)?;
    if server.zones.is_empty() {
        server.zones = own_zones(&server.names).map_err(|problem| listed.here(problem))?;
    }
    server.name_servers = table.or("name_servers", Vec::new(), |v| name_servers(v, &server))?;
    Ok(server)
}

/// Claims no more than the names themselves. Resolvers reject the SOA of a zone that is wider
/// than what was delegated.
fn own_zones(names: &BTreeMap<String, Name>) -> Result<BTreeSet<String>> {
    let tops: HashSet<_> = names.keys().map(|name| name.trim_start_matches("*.")).collect();
    let is_highest = |top: &&&str| !lineage(top).skip(1).any(|above| tops.contains(above));
    tops.iter().filter(is_highest).map(|top| zone(top)).collect()
}

fn names(value: &Value, server: &Server) -> Result<BTreeMap<String, Name>> {
    let mut names = BTreeMap::new();
    value.list(limits::DNS_NAMES, "names", |value| {
        let table = value.table(NAME_KEYS)?;
        let given = table.required("name", "\"www.example.com\"")?;
        let owner = given.with(owner)?;
        if !server.zones.is_empty() && server.zone_of(&owner).is_none() {
            let fix = "write the whole name, or add its zone to `zones`";
            return Err(given.refuse(format!("{owner} is in none of the zones"), fix));
        }
        let default = Name::default();
        let policy = table.or("policy", default.policy, Value::keyword)?;
        let answers = if policy == Policy::Rotate { default.answers } else { 1 };
        let name = Name {
            pool: table.required("pool", "\"web\"")?.text()?.into(),
            regions: table.or("regions", default.regions, |v| regional_pools(v, server))?,
            ttl: table.or("ttl", default.ttl, ttl)?,
            policy,
            answers: table.or("answers", answers, |v| v.number(1..=limits::ANSWERS))?,
        };
        match names.insert(owner.clone(), name) {
            Some(_) => Err(given.refuse(format!("{owner} is listed twice"), "remove one")),
            None => Ok(()),
        }
    })?;
    if names.is_empty() {
        let fix = "add one, such as { name = \"www.example.com\", pool = \"web\" }";
        return Err(value.refuse("the server has no name", fix));
    }
    Ok(names)
}

fn regional_pools(value: &Value, server: &Server) -> Result<BTreeMap<String, String>> {
    named(value, limits::REGIONS, "regions", |region, pool| {
        if server.regions.contains_key(region) {
            return Ok(pool.text()?.into());
        }
        let fix = match server.regions.is_empty() {
            true => "define it in the server's `regions`".into(),
            false => choose(region, server.regions.keys().map(String::as_str)),
        };
        Err(pool.refuse(format!("unknown region {}", quote(region)), fix))
    })
}

fn name_servers(value: &Value, server: &Server) -> Result<Vec<NameServer>> {
    let mut seen = HashSet::new();
    value.list(limits::NAME_SERVERS, "name servers", |value| {
        let (name, mut addresses) = if value.is_table() {
            let table = value.table(&["name", "addresses"])?;
            let addresses = table.or("addresses", Vec::new(), |value| {
                value.list(limits::NAME_SERVERS, "addresses", |value| value.with(parse_ip))
            })?;
            (table.required("name", "\"ns1.example.com\"")?.with(parse_dns_name)?, addresses)
        } else {
            (value.with(parse_dns_name)?, Vec::new())
        };
        addresses.sort_unstable();
        addresses.dedup();
        let (cause, fix) = match (server.zone_of(&name).is_some(), addresses.is_empty()) {
            _ if !seen.insert(name.clone()) => ("is listed twice", "remove one".into()),
            _ if server.names.contains_key(&name) => {
                ("is also among the `names`", "give the name server a name of its own".into())
            }
            (true, true) => (
                "lies in a zone of this server, so nobody else can give its address",
                format!("write {{ name = \"{name}\", addresses = [\"192.0.2.53\"] }}"),
            ),
            (false, false) => {
                ("is in none of the zones, so its addresses have no effect", "remove them".into())
            }
            _ => return Ok(NameServer { name, addresses }),
        };
        Err(value.refuse(format!("{name} {cause}"), fix))
    })
}

fn regions(value: &Value) -> Result<BTreeMap<String, Region>> {
    named(value, limits::REGIONS, "regions", |_, value| {
        let table = value.table(REGION_KEYS)?;
        let mut region = Region {
            prefixes: table.or("prefixes", Vec::new(), |value| {
                value.list(limits::PREFIXES, "prefixes", |value| value.with(prefix))
            })?,
            areas: Vec::new(),
        };
        let mut add = |key, area: fn(&str) -> Result<Area>| {
            let areas = table.optional(key, |v| v.list(limits::AREAS, key, |v| v.with(area)))?;
            region.areas.extend(areas.into_iter().flatten());
            Ok::<_, Problem>(())
        };
        add("continents", continent)?;
        add("countries", country)?;
        add("subdivisions", subdivision)?;
        if region == Region::default() {
            let fix = "give it `prefixes`, `continents`, `countries` or `subdivisions`";
            return Err(value.refuse("the region holds no client", fix));
        }
        Ok(region)
    })
}

fn prefix(text: &str) -> Result<IpNet> {
    Ok(parse_prefix(text)?.trunc())
}

fn continent(text: &str) -> Result<Area> {
    let code = text.to_ascii_uppercase();
    if CONTINENTS.contains(&code.as_str()) {
        return Ok(Area::Continent(code));
    }
    let fix = format!("write one of {}", CONTINENTS.join(", "));
    Err(Problem::new(format!("{} is not a continent's code", quote(text)), fix))
}

fn country(text: &str) -> Result<Area> {
    let code = text.to_ascii_uppercase();
    if code.len() == 2 && code.bytes().all(|it| it.is_ascii_uppercase()) && code != "UK" {
        return Ok(Area::Country(code));
    }
    let fix = "write its two letters in ISO 3166-1, such as DE or GB";
    Err(Problem::new(format!("{} is not a country's code", quote(text)), fix))
}

fn subdivision(text: &str) -> Result<Area> {
    let is_part = |part: &str| {
        (1..=3).contains(&part.len()) && part.bytes().all(|it| it.is_ascii_alphanumeric())
    };
    if text.split_once('-').is_some_and(|(whole, part)| country(whole).is_ok() && is_part(part)) {
        return Ok(Area::Subdivision(text.to_ascii_uppercase()));
    }
    let fix = "write it as in ISO 3166-2, such as US-CA";
    Err(Problem::new(format!("{} is not a subdivision's code", quote(text)), fix))
}

fn owner(text: &str) -> Result<String> {
    match text.strip_prefix("*.") {
        Some(domain) => leaving_room("*", domain).map(|domain| format!("*.{domain}")),
        None => parse_dns_name(text),
    }
}

fn zone(text: &str) -> Result<String> {
    leaving_room("hostmaster", text)
}

fn mailbox(text: &str) -> Result<String> {
    let is_label =
        |user: &str| (1..=63).contains(&user.len()) && user.bytes().all(|it| it.is_ascii_graphic());
    match text.split_once('@') {
        Some((user, domain)) if is_label(user) => {
            Ok(format!("{user}@{}", leaving_room(user, domain)?))
        }
        _ => Err(Problem::new(
            format!("{} is not a mail address", quote(text)),
            "write one such as hostmaster@example.com",
        )),
    }
}

/// A domain that is still a name with `label` before it.
fn leaving_room(label: &str, domain: &str) -> Result<String> {
    let (domain, most) = (parse_dns_name(domain)?, LONGEST_NAME - label.len() - 1);
    if domain.len() <= most {
        return Ok(domain);
    }
    let cause = format!("{} leaves no room for `{label}` before it", quote(&domain));
    Err(Problem::new(cause, format!("use at most {most} characters")))
}

fn ttl(value: &Value) -> Result<Duration> {
    let ttl = value.duration(Duration::ZERO..=limits::DURATION)?;
    match ttl.subsec_nanos() {
        0 => Ok(ttl),
        _ => Err(value.refuse("a TTL has no fractions", "write whole seconds, such as \"30s\"")),
    }
}
