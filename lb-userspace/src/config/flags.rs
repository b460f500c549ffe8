//! A config from command-line flags alone. It becomes TOML, and takes the road of a file.

use std::net::IpAddr;

use toml::{Table, Value};

use super::{Error, Listen, Source};

#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub interfaces: Vec<String>,
    pub listen: Vec<String>,
    pub backends: Vec<String>,
    pub balancers: Vec<String>,
    pub forward: Option<String>,
    pub xdp_mode: Option<String>,
    /// The VIPs that get `announce = "address"`.
    pub held: Vec<IpAddr>,
}

impl Flags {
    /// The name of the pool and its service. If only some VIPs are held, they get a service `held`.
    pub const NAME: &str = "default";

    /// Gives a valid config, or an error that names the flag.
    pub fn source(&self) -> Result<Source, Error> {
        let list = |values: &[String]| Some(Value::from(values.to_vec()));
        let word = |value: &Option<String>| value.clone().map(Value::from);
        let node =
            table([("interfaces", list(&self.interfaces)), ("xdp_mode", word(&self.xdp_mode))]);
        let service = |listen: &[String], announce: Option<&str>| {
            Some(Value::from(table([
                ("listen", list(listen)),
                ("pool", Some(Self::NAME.into())),
                ("forward", word(&self.forward)),
                ("announce", announce.map(Value::from)),
            ])))
        };
        let (held, other): (Vec<_>, Vec<_>) = self.listen.iter().cloned().partition(|listen| {
            listen.parse().is_ok_and(|listen: Listen| self.held.contains(&listen.address))
        });
        let services = match (held.is_empty(), other.is_empty()) {
            (true, _) => table([(Self::NAME, service(&other, None))]),
            (_, true) => table([(Self::NAME, service(&held, Some("address")))]),
            _ => table([
                (Self::NAME, service(&other, None)),
                ("held", service(&held, Some("address"))),
            ]),
        };
        let pool = table([("backends", list(&self.backends))]);
        let root = table([
            ("node", Some(node.into())),
            ("fleet", Some(table([("balancers", list(&self.balancers))]).into())),
            ("service", Some(services.into())),
            ("pool", Some(table([(Self::NAME, Some(pool.into()))]).into())),
        ]);
        let source = Source { name: "the command line".into(), text: root.to_string() };
        source.parse().map_err(|error| {
            let place = &error.problem.place;
            let flag = match (place.key_at(0), place.key_at(1), place.key_at(2)) {
                (Some("node"), Some("xdp_mode"), _) => "--xdp-mode",
                (Some("node"), ..) => "--interface",
                (Some("fleet"), ..) => "--balancers",
                (Some("service"), _, Some("forward")) => "--forward",
                (Some("service"), ..) => "--listen",
                (Some("pool"), ..) => "--backend",
                _ => &source.name,
            };
            Error::about(flag, *error.problem)
        })?;
        Ok(source)
    }
}

fn table<const N: usize>(entries: [(&str, Option<Value>); N]) -> Table {
    entries.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}
