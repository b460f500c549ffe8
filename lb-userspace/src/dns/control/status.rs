//! Reads every counter of the DNS tier into the API's status.

use std::sync::atomic::Ordering::Relaxed;

use super::Control;
use crate::{
    api::proto::{DnsNameStatus, DnsServerStatus, DnsStatus, Status},
    config::{Endpoint, Keyword},
    dns::serve::Desk,
};

impl Control {
    pub(super) fn describe(&self, status: &mut Status) {
        status.warnings.extend(self.databases.faults());
        self.lineage.describe(status);
        let servers = self.desks.iter().map(|(name, desk)| self.describe_server(name, desk));
        status.dns = Some(DnsStatus { servers: servers.collect() });
        for pool in &mut status.pools {
            for backend in &mut pool.backends {
                if let Ok(Endpoint { ip, .. }) = backend.address.parse() {
                    backend.answers = self.offers.answers(&pool.name, ip);
                }
                if backend.state == "draining" {
                    backend.reason = "in no new answer; waiting for the TTL of earlier ones".into();
                }
            }
        }
    }

    fn describe_server(
        &self,
        section: &str,
        Desk { server, clients, .. }: &Desk,
    ) -> DnsServerStatus {
        let (settings, counters) = (&server.settings, &server.counters);
        let names = settings.names.iter().map(|(owner, name)| DnsNameStatus {
            name: owner.clone(),
            pool: name.pool.clone(),
            regions: name.regions.clone(),
            policy: name.policy.name().into(),
            ttl_seconds: name.ttl.as_secs() as u32,
            queries: self.queries[&(section.into(), owner.clone())].load(Relaxed),
        });
        DnsServerStatus {
            name: section.into(),
            listen: settings.listen.iter().map(ToString::to_string).collect(),
            zones: settings.zones.iter().cloned().collect(),
            names: names.collect(),
            udp_queries: counters.udp.load(Relaxed),
            tcp_queries: counters.tcp.load(Relaxed),
            responses: counters.responses(),
            truncated: counters.truncated.load(Relaxed),
            ignored: counters.ignored.load(Relaxed),
            tcp_clients: clients.count() as u64,
            tcp_evictions: clients.evictions(),
        }
    }
}
