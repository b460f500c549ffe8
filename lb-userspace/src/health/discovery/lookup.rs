//! Looks up one name: A and AAAA, or SRV (RFC 2782) and then its targets.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures_util::future::{join, join_all};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::{DnsError, NetError, runtime::TokioRuntimeProvider},
};

use crate::config::limits;

const MAX_ADDRESSES: usize = limits::BACKENDS_IN_POOL;
const HOSTS_AT_ONCE: usize = 8;
const FAMILIES: [RecordType; 2] = [RecordType::A, RecordType::AAAA];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Found {
    pub ip: IpAddr,
    pub port: Option<u16>,
    pub weight: Option<u16>,
    pub backup: bool,
}

pub struct Answer {
    /// Sorted. If it is empty, there is a `problem`.
    pub found: Vec<Found>,
    pub problem: Option<String>,
    pub ttl: Duration,
}

/// Remembers each host's addresses by family, so that one lost query removes no backend.
#[derive(Default)]
pub struct Lookup {
    known: HashMap<(Name, RecordType), Vec<IpAddr>>,
}

/// The name itself, or a target of its SRV records.
struct Host {
    name: Name,
    port: Option<u16>,
    weight: Option<u16>,
    priority: u16,
}

impl Lookup {
    pub async fn run(&mut self, name: &str, servers: &[SocketAddr]) -> Answer {
        let mut answer = Answer { found: Vec::new(), problem: None, ttl: Duration::MAX };
        if let Err(error) = self.fill(&mut answer, name, servers).await {
            answer.problem = Some(describe(&error));
        } else if answer.found.len() > MAX_ADDRESSES {
            answer.found.clear();
            answer.problem = Some(format!("more than {MAX_ADDRESSES} addresses"));
        } else if answer.found.is_empty() {
            answer.problem.get_or_insert_with(|| "no address".into());
        }
        answer
    }

    async fn fill(
        &mut self,
        answer: &mut Answer,
        name: &str,
        servers: &[SocketAddr],
    ) -> Result<(), NetError> {
        let resolver = resolver(servers)?;
        let parsed = Name::from_str_relaxed(name)?;
        let hosts = if name.starts_with('_') {
            let lookup = resolver.srv_lookup(parsed).await?;
            answer.expire_with(lookup.answers());
            lookup.answers().iter().filter_map(Host::of_srv).collect()
        } else {
            vec![Host { name: parsed, port: None, weight: None, priority: 0 }]
        };

        let names = Vec::from_iter(BTreeSet::from_iter(hosts.iter().map(|host| &host.name)));
        let mut before = mem::take(&mut self.known);
        let mut absence = None;
        for names in names.chunks(HOSTS_AT_ONCE) {
            let lookups = names.iter().map(|&name| {
                let [v4, v6] = FAMILIES.map(|family| resolver.lookup(name.clone(), family));
                join(v4, v6)
            });
            for (&name, (v4, v6)) in names.iter().zip(join_all(lookups).await) {
                for (family, result) in FAMILIES.into_iter().zip([v4, v6]) {
                    let key = (name.clone(), family);
                    match result {
                        Ok(lookup) => {
                            answer.expire_with(lookup.answers());
                            self.known.insert(key, addresses(lookup.answers()));
                        }
                        Err(error) if error.is_no_records_found() => absence = Some(error),
                        Err(error) => {
                            answer.problem = Some(describe(&error));
                            self.known.extend(before.remove_entry(&key));
                        }
                    }
                }
            }
        }

        answer.found = self.backends(&hosts);
        if answer.found.is_empty() {
            // The last good answer stays in force, so it must stay known too.
            self.known.extend(before);
            answer.problem = answer.problem.take().or(absence.as_ref().map(describe));
        }
        Ok(())
    }

    fn backends(&self, hosts: &[Host]) -> Vec<Found> {
        let addresses = |host: &Host| {
            FAMILIES
                .map(|family| self.known.get(&(host.name.clone(), family)))
                .into_iter()
                .flatten()
        };
        let best = hosts.iter().map(|host| host.priority).min();
        let found = hosts.iter().flat_map(|host| {
            let Host { port, weight, priority, .. } = *host;
            let backup = Some(priority) != best;
            addresses(host).flatten().map(move |&ip| Found { ip, port, weight, backup })
        });
        BTreeSet::from_iter(found.take(MAX_ADDRESSES + 1)).into_iter().collect()
    }
}

impl Answer {
    fn expire_with(&mut self, records: &[Record]) {
        let ttls = records.iter().map(|record| Duration::from_secs(record.ttl.into()));
        self.ttl = ttls.fold(self.ttl, Duration::min);
    }
}

impl Host {
    fn of_srv(record: &Record) -> Option<Self> {
        let RData::SRV(srv) = &record.data else { return None };
        // A target of "." means "no service". Weight 0 means "rarely", not "never".
        (!srv.target.is_root()).then(|| Self {
            name: srv.target.clone(),
            port: (srv.port != 0).then_some(srv.port),
            weight: Some(srv.weight.max(1)),
            priority: srv.priority,
        })
    }
}

/// Made for each look-up, which follows changes to the system's config and needs no cache.
fn resolver(servers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let mut builder = if servers.is_empty() {
        TokioResolver::builder_tokio()?
    } else {
        let servers = servers.iter().map(|address| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        });
        let config = ResolverConfig::from_name_servers(servers.collect());
        let mut builder =
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        builder.options_mut().use_hosts_file = ResolveHosts::Never;
        builder
    };
    let options = builder.options_mut();
    options.cache_size = 0;
    // The kernel's choice stays clear of the ports of NAT and of services.
    options.os_port_selection = true;
    builder.build()
}

/// Leaves out what no host can have, such as the 0.0.0.0 of a blocked name.
fn addresses(records: &[Record]) -> Vec<IpAddr> {
    let addresses = records.iter().filter_map(|record| Some(record.data.ip_addr()?.to_canonical()));
    addresses.filter(|ip| !ip.is_unspecified() && !ip.is_multicast()).collect()
}

fn describe(error: &NetError) -> String {
    match error {
        _ if error.is_nx_domain() => "no such name".into(),
        _ if error.is_no_records_found() => "no address".into(),
        NetError::Timeout => "no answer from the name servers".into(),
        NetError::Dns(DnsError::ResponseCode(code)) => {
            format!("the name server says: {}", code.to_str().to_lowercase())
        }
        _ => error.to_string(),
    }
}
