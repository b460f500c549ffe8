//! Reads every counter of the proxy into the API's status.

use super::Control;
use crate::{
    api::proto::{
        PoolStatus, ProxyStatus, RejectionCount, Requests, RouteStatus, SiteStatus, Status,
    },
    proxy::live::{Responses, Route, Site},
};

impl Control {
    pub(super) fn describe(&self, status: &mut Status) {
        status.warnings.extend(self.file_fault.clone());
        status.pools.iter_mut().for_each(|pool| self.describe_pool(pool));
        status.flows = status.pools.iter().flat_map(|pool| &pool.backends).map(|it| it.flows).sum();
        self.lineage.describe(status);
        status.proxy = Some(ProxyStatus {
            workers: super::workers(&self.config) as u32,
            connections: self.shared.connections.get(),
            sites: self.sites.values().map(|site| describe_site(site)).collect(),
        });
    }

    fn describe_pool(&self, status: &mut PoolStatus) {
        status.warnings.extend(self.followers.warning(&status.name));
        status.requests = self.pools.get(&status.name).map(|pool| Requests {
            responses: by_class(&pool.responses),
            errors: pool.errors.get(),
            retries: pool.retries.get(),
            retries_denied: pool.retries_denied.get(),
            breaker_open: pool.view.load().settings.breaker.is_some() && pool.breaker.is_open(),
            ..Requests::default()
        });
        for listed in &mut status.backends {
            let endpoint = listed.address.parse().ok();
            let Some(backend) = endpoint.and_then(|it| self.pools.backend(&status.name, it)) else {
                continue;
            };
            listed.flows = backend.in_flight.get();
            listed.requests = Some(Requests {
                responses: by_class(&backend.responses),
                errors: backend.errors.get(),
                last_error: backend.last_error.lock().expect("no holder panics").clone(),
                ..Requests::default()
            });
        }
    }
}

fn describe_site(Site { name, settings, tls, routes, counters, .. }: &Site) -> SiteStatus {
    let rejections = counters.rejections().map(|(reason, count)| RejectionCount {
        reason: reason.name().into(),
        count,
        meaning: reason.meaning().into(),
    });
    SiteStatus {
        name: name.clone(),
        listen: settings.listen.iter().map(ToString::to_string).collect(),
        tls: tls.is_some(),
        accepted: counters.accepted.get(),
        passed_through: counters.passed_through.get(),
        routes: routes.iter().map(describe_route).collect(),
        rejections: rejections.collect(),
    }
}

fn describe_route(Route { settings, responses, .. }: &Route) -> RouteStatus {
    RouteStatus {
        name: settings.name.clone(),
        matches: settings.when.to_string(),
        pools: settings.pools.clone(),
        responses: by_class(responses),
    }
}

fn by_class(responses: &Responses) -> std::collections::BTreeMap<String, u64> {
    responses.by_class().map(|(class, count)| (class.into(), count)).collect()
}
