//! A config from command-line flags alone. It becomes TOML, and takes the road of a file.

use toml::{Table, Value};

use super::{Error, Source};

#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub interfaces: Vec<String>,
    pub listen: Vec<String>,
    pub backends: Vec<String>,
    pub balancers: Vec<String>,
    pub forward: Option<String>,
    pub xdp_mode: Option<String>,
}

impl Flags {
    /// The name of the one service, and of its pool.
    pub const NAME: &str = "default";

    /// Gives a valid config, or an error that names the flag.
    pub fn source(&self) -> Result<Source, Error> {
        let list = |values: &[String]| Some(Value::from(values.to_vec()));
        let word = |value: &Option<String>| value.clone().map(Value::from);
        let node =
            table([("interfaces", list(&self.interfaces)), ("xdp_mode", word(&self.xdp_mode))]);
        let service = table([
            ("listen", list(&self.listen)),
            ("pool", Some(Self::NAME.into())),
            ("forward", word(&self.forward)),
        ]);
        let pool = table([("backends", list(&self.backends))]);
        let root = table([
            ("node", Some(node.into())),
            ("fleet", Some(table([("balancers", list(&self.balancers))]).into())),
            ("service", Some(table([(Self::NAME, Some(service.into()))]).into())),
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
