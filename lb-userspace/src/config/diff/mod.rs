//! The difference between two configs. The order of a list is no difference.

mod dns;
mod http;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::RangeInclusive,
};

use humantime::format_duration;
use serde::Serialize;

use super::{Api, Keyword, format_ports, format_quic_id, model::*};

/// Displays as one line for each change, marked `+`, `-` or `~`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Diff {
    pub changes: Vec<Difference>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    /// Such as `pool.web`, `pool.web.scheduler` or `pool.web.backends[10.0.2.1].weight`.
    pub path: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DifferenceKind {
    Added,
    Removed,
    Changed,
}

pub fn diff(old: &Config, new: &Config) -> Diff {
    let mut diff = Diff::default();
    diff.node(&old.node, &new.node);
    diff.set("fleet.balancers", &old.fleet.balancers, &new.fleet.balancers, ToString::to_string);
    diff.unshown("fleet", &old.fleet, &new.fleet, |fleet| {
        vec![("etcd", format!("{:?}", fleet.etcd))]
    });
    diff.sections("service", &old.services, &new.services, Diff::service);
    diff.sections("pool", &old.pools, &new.pools, Diff::pool);
    diff.proxy(&old.proxy, &new.proxy);
    diff.sections("http", &old.sites, &new.sites, Diff::site);
    diff.sections("dns", &old.dns, &new.dns, Diff::dns_server);
    diff
}

impl Diff {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    fn node(&mut self, old: &Node, new: &Node) {
        self.set("node.interfaces", &old.interfaces, &new.interfaces, String::clone);
        self.settings("node", old, new, |node| {
            let Node {
                interfaces: _,
                xdp_mode,
                max_flows,
                max_nat_flows,
                nat_ports,
                tcp_timeout,
                udp_timeout,
                route_table,
                resolvers,
                api,
                metrics,
            } = node;
            let api = api.as_ref().map_or("off".into(), |Api { listen, identity, client_ca }| {
                let [cert, key, ca] =
                    [&identity.cert, &identity.key, client_ca].map(|it| it.display());
                format!("{listen} as {cert} with {key}, for clients of {ca}")
            });
            let metrics = join(metrics.iter().map(|(tier, at)| format!("{at} for the {tier}")));
            let resolvers = join(resolvers.iter().map(ToString::to_string));
            vec![
                ("xdp_mode", xdp_mode.to_string()),
                ("max_flows", max_flows.to_string()),
                ("max_nat_flows", max_nat_flows.to_string()),
                ("nat_ports", nat_ports.as_ref().map_or("automatic".into(), format_ports)),
                ("tcp_timeout", format_duration(*tcp_timeout).to_string()),
                ("udp_timeout", format_duration(*udp_timeout).to_string()),
                ("route_table", route_table.to_string()),
                ("resolvers", if resolvers.is_empty() { "the system's".into() } else { resolvers }),
                ("api", api),
                ("metrics", if metrics.is_empty() { "off".into() } else { metrics }),
            ]
        });
    }

    fn service(&mut self, path: &str, old: &Service, new: &Service) {
        self.set(&format!("{path}.listen"), &old.listen, &new.listen, Listen::to_string);
        self.set(
            &format!("{path}.except_ports"),
            &old.except_ports,
            &new.except_ports,
            format_ports,
        );
        self.settings(path, old, new, |service| {
            let Service {
                listen: _,
                except_ports: _,
                pools,
                forward,
                affinity,
                flow_table,
                hand_off,
                announce,
            } = service;
            let affinity = match affinity {
                Affinity::Source { timeout } => format!("source for {}", format_duration(*timeout)),
                other => other.to_string(),
            };
            vec![
                ("pool", describe_split(pools)),
                ("forward", forward.name().to_owned()),
                ("affinity", affinity),
                ("flow_table", flow_table.to_string()),
                ("hand_off", hand_off.to_string()),
                ("announce", announce.to_string()),
            ]
        });
    }

    fn pool(&mut self, path: &str, old: &Pool, new: &Pool) {
        self.backends(&format!("{path}.backends"), &old.backends, &new.backends);
        self.upstream(&format!("{path}.http"), &old.http, &new.http);
        self.unshown(path, old, new, |pool| vec![("follow", format!("{:?}", pool.follow))]);
        self.settings(path, old, new, |pool| {
            let Pool {
                backends: _,
                scheduler,
                table_size,
                checks,
                passive,
                slow_start,
                drain_timeout,
                all_down,
                http: _,
                follow: _,
            } = pool;
            let scheduler = match scheduler {
                Scheduler::Ring { virtual_nodes } => {
                    format!("ring of {virtual_nodes} virtual nodes")
                }
                other => other.to_string(),
            };
            let checks = match checks.as_deref() {
                None => "default".into(),
                Some([]) => "none".into(),
                Some(checks) => join(checks.iter().map(describe_check).collect::<BTreeSet<_>>()),
            };
            let passive =
                passive.map_or("off".into(), |Passive { eject_for, max_ejected_percent }| {
                    format!("eject up to {max_ejected_percent}% for {}", format_duration(eject_for))
                });
            vec![
                ("scheduler", scheduler),
                ("table_size", table_size.to_string()),
                ("check", checks),
                ("passive", passive),
                ("slow_start", format_duration(*slow_start).to_string()),
                ("drain_timeout", format_duration(*drain_timeout).to_string()),
                ("all_down", all_down.to_string()),
            ]
        });
    }

    fn backends(&mut self, path: &str, old: &[Backend], new: &[Backend]) {
        let [old, new] = [old, new]
            .map(|list| list.iter().map(|it| (&it.address, it)).collect::<BTreeMap<_, _>>());
        for address in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            match (old.get(address).copied(), new.get(address).copied()) {
                (old, new) if old == new => {}
                (Some(old), Some(new)) => {
                    self.settings(&format!("{path}[{address}]"), old, new, backend_settings);
                }
                (old, new) => self.push(path, old.map(describe_backend), new.map(describe_backend)),
            }
        }
    }

    /// A new section is shown by what it sets, a removed one by its name alone.
    fn sections<T: Default + PartialEq>(
        &mut self,
        kind: &str,
        old: &BTreeMap<String, T>,
        new: &BTreeMap<String, T>,
        compare: fn(&mut Self, &str, &T, &T),
    ) {
        for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let path = format!("{kind}.{name}");
            let whole = |kind| Difference { kind, path: path.clone(), old: None, new: None };
            match (old.get(name), new.get(name)) {
                (old, new) if old == new => {}
                (Some(old), Some(new)) => compare(self, &path, old, new),
                (None, Some(new)) => {
                    let first = self.changes.len();
                    self.changes.push(whole(DifferenceKind::Added));
                    compare(self, &path, &T::default(), new);
                    for change in &mut self.changes[first..] {
                        (change.kind, change.old) = (DifferenceKind::Added, None);
                    }
                }
                _ => self.changes.push(whole(DifferenceKind::Removed)),
            }
        }
    }

    fn settings<T>(&mut self, path: &str, old: &T, new: &T, show: fn(&T) -> Settings) {
        for ((key, old), (_, new)) in show(old).into_iter().zip(show(new)) {
            if old != new {
                self.push(&format!("{path}.{key}"), Some(old), Some(new));
            }
        }
    }

    fn set<T>(&mut self, path: &str, old: &[T], new: &[T], show: fn(&T) -> String) {
        let [old, new] = [old, new].map(|list| list.iter().map(show).collect::<BTreeSet<_>>());
        old.difference(&new).for_each(|item| self.push(path, Some(item.clone()), None));
        new.difference(&old).for_each(|item| self.push(path, None, Some(item.clone())));
    }

    fn push(&mut self, path: &str, old: Option<String>, new: Option<String>) {
        let kind = match (&old, &new) {
            (None, _) => DifferenceKind::Added,
            (_, None) => DifferenceKind::Removed,
            _ => DifferenceKind::Changed,
        };
        self.changes.push(Difference { kind, path: path.to_owned(), old, new });
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.changes.iter().try_for_each(|change| writeln!(f, "{change}"))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mark = match self.kind {
            DifferenceKind::Added => '+',
            DifferenceKind::Removed => '-',
            DifferenceKind::Changed => '~',
        };
        write!(f, "{mark} {}", self.path)?;
        match (&self.old, &self.new) {
            (Some(old), Some(new)) => write!(f, ": {old} -> {new}"),
            (Some(value), None) | (None, Some(value)) => write!(f, ": {value}"),
            (None, None) => Ok(()),
        }
    }
}

/// Keys and values as text. Each list names every field, so a new one cannot be forgotten.
type Settings = Vec<(&'static str, String)>;

fn backend_settings(Backend { address: _, weight, backup, quic_id }: &Backend) -> Settings {
    vec![
        ("weight", weight.to_string()),
        ("backup", backup.to_string()),
        ("quic_id", quic_id.as_deref().map_or("none".into(), format_quic_id)),
    ]
}

fn check_settings(Check { kind, port, interval, timeout, rise, fall }: &Check) -> Settings {
    let ca = |tls: &Option<Tls>| {
        tls.as_ref().and_then(|tls| Some(tls.ca.as_ref()?.display().to_string()))
    };
    let statuses = |codes: &[RangeInclusive<u16>]| {
        join(codes.iter().map(format_ports).collect::<BTreeSet<_>>())
    };
    let texts = match kind.clone() {
        CheckKind::Tcp | CheckKind::Udp | CheckKind::Ping => vec![],
        CheckKind::Http(HttpCheck { method, path, host, status, expect, load_field, tls }) => vec![
            ("method", Some(method)),
            ("path", Some(path)),
            ("host", host),
            ("status", Some(statuses(&status))),
            ("expect", expect),
            ("load_field", Some(load_field)),
            ("ca", ca(&tls)),
        ],
        CheckKind::Grpc { service, host, tls } => vec![
            ("service", Some(service).filter(|service| !service.is_empty())),
            ("host", host),
            ("tls", tls.is_some().then(|| "true".into())),
            ("ca", ca(&tls)),
        ],
        CheckKind::Dns { query, expect } => vec![("query", Some(query)), ("expect", expect)],
    };
    let texts = texts.into_iter().filter_map(|(key, text)| Some((key, format!("{:?}", text?))));
    let timing = [
        ("interval", format_duration(*interval).to_string()),
        ("timeout", format_duration(*timeout).to_string()),
        ("rise", rise.to_string()),
        ("fall", fall.to_string()),
    ];
    texts.chain(port.map(|port| ("port", port.to_string()))).chain(timing).collect()
}

fn describe_split(pools: &BTreeMap<String, u32>) -> String {
    join(pools.iter().map(|(name, part)| match pools.len() {
        1 => name.clone(),
        _ => format!("{name} = {part}"),
    }))
}

fn describe_backend(backend: &Backend) -> String {
    let default = Backend::new(backend.address.clone());
    describe(&backend.address.to_string(), backend_settings(backend), &backend_settings(&default))
}

fn describe_check(check: &Check) -> String {
    let default = Check::new(CheckKind::Http(HttpCheck::default()));
    describe(check.kind.name(), check_settings(check), &check_settings(&default))
}

/// A name, and in brackets the settings that are not defaults.
fn describe(name: &str, settings: Settings, defaults: &Settings) -> String {
    let own = settings.into_iter().filter(|setting| !defaults.contains(setting));
    match join(own.map(|(key, value)| format!("{key} = {value}"))).as_str() {
        "" => name.to_owned(),
        own => format!("{name} ({own})"),
    }
}

fn join(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
