//! What a config asks of one backend. The agent stores it, so that `doctor` needs no config.

use std::{collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::rules;
use crate::config::{Config, Endpoint, Forward, Keyword, Listen, Service};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Duties {
    pub interfaces: Vec<String>,
    pub vips: BTreeSet<IpAddr>,
    /// The host's addresses that pools list.
    pub members: BTreeSet<IpAddr>,
    /// Where the application must listen, and the mode that leads there, as in the config.
    listens: BTreeSet<(String, String)>,
}

impl Duties {
    /// A host that no pool lists may join any by DNS or the API, so it has every service's duties.
    pub fn new(config: &Config, is_own: impl Fn(IpAddr) -> bool) -> Self {
        let members_of = |service: &Service| -> Vec<Endpoint> {
            let pools = service.pools.keys().filter_map(|name| config.pools.get(name));
            let backends = pools.flat_map(|pool| &pool.backends);
            backends.filter_map(|it| it.address.endpoint()).filter(|it| is_own(it.ip)).collect()
        };
        let services: Vec<_> = config.services.values().map(|it| (it, members_of(it))).collect();
        let members: BTreeSet<_> = services.iter().flat_map(|it| &it.1).map(|it| it.ip).collect();
        let mut listens = BTreeSet::new();
        for (service, own) in &services {
            for listen in &service.listen {
                let mut add = |listen: Listen| {
                    listens.insert((listen.to_string(), service.forward.name().to_owned()));
                };
                if service.forward == Forward::Nat {
                    own.iter().map(|&member| translated(*listen, member)).for_each(add);
                } else if members.is_empty() || !own.is_empty() {
                    add(*listen);
                }
            }
        }
        let interfaces = config.node.interfaces.clone();
        Self { interfaces, vips: rules::vips(config), members, listens }
    }

    pub fn listens(&self) -> impl Iterator<Item = (Listen, Forward)> {
        self.listens.iter().filter_map(|(listen, forward)| {
            Some((listen.parse().ok()?, Forward::from_name(forward).ok()?))
        })
    }
}

fn translated(listen: Listen, Endpoint { ip, port }: Endpoint) -> Listen {
    let [first_port, last_port] = port.map_or([listen.first_port, listen.last_port], |it| [it; 2]);
    Listen { address: ip, first_port, last_port, ..listen }
}
