//! Differences in the DNS tier.

use humantime::format_duration;

use super::{Diff, join};
use crate::config::{
    Keyword,
    dns::{Name, NameServer, Region, Server},
};

impl Diff {
    pub(super) fn dns_server(&mut self, path: &str, old: &Server, new: &Server) {
        self.set(&format!("{path}.listen"), &old.listen, &new.listen, ToString::to_string);
        let [old_zones, new_zones] = [old, new].map(|it| Vec::from_iter(&it.zones));
        self.set(&format!("{path}.zones"), &old_zones, &new_zones, ToString::to_string);
        self.sections(&format!("{path}.names"), &old.names, &new.names, Self::dns_name);
        self.sections(&format!("{path}.regions"), &old.regions, &new.regions, Self::region);
        self.settings(path, old, new, |server| {
            let Server {
                listen: _,
                names: _,
                zones: _,
                regions: _,
                name_servers,
                hostmaster,
                negative_ttl,
                geo_database,
                client_subnet,
                max_tcp_clients,
            } = server;
            let name_servers = join(name_servers.iter().map(describe_name_server));
            let database = geo_database.as_ref().map_or("none".into(), |it| format!("{it:?}"));
            vec![
                (
                    "name_servers",
                    if name_servers.is_empty() { "default".into() } else { name_servers },
                ),
                ("hostmaster", hostmaster.clone().unwrap_or("default".into())),
                ("negative_ttl", format_duration(*negative_ttl).to_string()),
                ("geo_database", database),
                ("client_subnet", client_subnet.to_string()),
                ("max_tcp_clients", max_tcp_clients.to_string()),
            ]
        });
    }

    fn dns_name(&mut self, path: &str, old: &Name, new: &Name) {
        self.settings(path, old, new, |Name { pool, regions: _, ttl, policy, answers }| {
            vec![
                ("pool", pool.clone()),
                ("ttl", format_duration(*ttl).to_string()),
                ("policy", policy.name().into()),
                ("answers", answers.to_string()),
            ]
        });
        let [old, new] = [old, new].map(|it| Vec::from_iter(&it.regions));
        self.set(&format!("{path}.regions"), &old, &new, |(region, pool)| {
            format!("{region} to {pool}")
        });
    }

    fn region(&mut self, path: &str, old: &Region, new: &Region) {
        self.set(path, &old.prefixes, &new.prefixes, ToString::to_string);
        self.set(path, &old.areas, &new.areas, ToString::to_string);
    }
}

fn describe_name_server(NameServer { name, addresses }: &NameServer) -> String {
    if addresses.is_empty() { name.clone() } else { format!("{name} at {addresses:?}") }
}
