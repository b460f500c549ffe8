//! The DNS tier's part of a validated config. Names are in lower case, without the final dot.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, iter,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;

use super::Keyword;

/// One `[dns.NAME]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub listen: Vec<SocketAddr>,
    /// A wildcard starts with `*.`. Each lies in one of the zones.
    pub names: BTreeMap<String, Name>,
    pub zones: BTreeSet<String>,
    /// If empty, each zone has `ns.ZONE`, at whatever address was asked.
    pub name_servers: Vec<NameServer>,
    /// A mail address; by default `hostmaster@ZONE`.
    pub hostmaster: Option<String>,
    pub negative_ttl: Duration,
    pub regions: BTreeMap<String, Region>,
    pub geo_database: Option<PathBuf>,
    pub client_subnet: bool,
    pub max_tcp_clients: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub pool: String,
    /// Regions that have a pool of their own.
    pub regions: BTreeMap<String, String>,
    pub ttl: Duration,
    pub policy: Policy,
    /// The most addresses in one answer.
    pub answers: usize,
}

/// How a pool's usable backends become an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Policy {
    #[default]
    Rotate,
    /// As `Rotate`, but one address at a time, since resolvers reorder several.
    Weighted,
    Client,
    Latency,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NameServer {
    pub name: String,
    /// Given if, and only if, it lies in one of the zones.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Region {
    pub prefixes: Vec<IpNet>,
    pub areas: Vec<Area>,
}

/// A part of the world, by the code that a MaxMind database gives it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    Continent(String),
    Country(String),
    /// Such as `US-CA`.
    Subdivision(String),
}

impl Server {
    pub fn pools(&self) -> impl Iterator<Item = &str> {
        self.names.values().flat_map(Name::pools)
    }

    /// The closest zone that holds `name`.
    pub fn zone_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        lineage(name).find(|it| self.zones.contains(*it))
    }
}

impl Name {
    /// Its own, then its regions'.
    pub fn pools(&self) -> impl Iterator<Item = &str> {
        iter::once(&self.pool).chain(self.regions.values()).map(String::as_str)
    }
}

/// `name`, and then each domain above it.
pub fn lineage(name: &str) -> impl Iterator<Item = &str> {
    iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            names: BTreeMap::new(),
            zones: BTreeSet::new(),
            name_servers: Vec::new(),
            hostmaster: None,
            negative_ttl: Duration::from_secs(60),
            regions: BTreeMap::new(),
            geo_database: None,
            client_subnet: true,
            max_tcp_clients: 1024,
        }
    }
}

impl Default for Name {
    fn default() -> Self {
        Self {
            pool: String::new(),
            regions: BTreeMap::new(),
            ttl: Duration::from_secs(30),
            policy: Policy::Rotate,
            answers: 8,
        }
    }
}

impl Keyword for Policy {
    const WHAT: &str = "policy";
    const WORDS: &[(&str, Self)] = &[
        ("rotate", Self::Rotate),
        ("weighted", Self::Weighted),
        ("client", Self::Client),
        ("latency", Self::Latency),
    ];
}

impl fmt::Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Continent(code) => write!(f, "continent {code}"),
            Self::Country(code) => write!(f, "country {code}"),
            Self::Subdivision(code) => write!(f, "subdivision {code}"),
        }
    }
}
