//! What `capture` and `doctor` ask of the XDP tier.

use tokio::task::spawn_blocking;

use super::Xdp;
use crate::{
    capture::{Order, Reasons, Source},
    config::Config,
    daemon::{Pools, Reach, Refusal},
    dataplane::{Dataplane, tap::Filter},
    doctor::{
        Findings,
        balancer::{self, Members},
        probes::{self, Trial},
    },
    health::Recipe,
    pool::Backend,
};

pub fn examine(
    xdp: &Xdp,
    mut config: Config,
    pools: &Pools,
    only: Option<&str>,
) -> impl Future<Output = Findings> + Send + use<> {
    // The default check is a plain handshake with the service's own port.
    config.pools.values_mut().for_each(|pool| pool.checks = None);
    let (mut members, mut trials) = (Members::new(), Vec::new());
    for (name, pool) in pools.iter().filter(|(name, _)| only.is_none_or(|only| only == *name)) {
        // One that was taken out on purpose may well be off.
        let serving = pool.backends().iter().filter(|backend| backend.drain_deadline().is_none());
        let endpoints = serving.map(Backend::endpoint);
        let roads = endpoints.clone().map(|it| (it.ip, xdp.roads.known(it.ip).cloned()));
        members.insert(name.into(), roads.collect());
        let reachable = endpoints.filter(|endpoint| xdp.roads.to(endpoint.ip).is_some());
        let recipe = Recipe::new(&config, name, |vip| xdp.can_send_to(vip));
        for (backend, probes) in recipe.probes(reachable, |ip| xdp.is_this_host(ip)) {
            let probes = probes.into_iter().filter(|_| xdp.roads.is_used(name));
            trials.extend(probes.map(|probe| Trial { pool: name.into(), backend, probe }));
        }
    }
    let road = xdp.probe_road.clone();
    async move {
        let host = spawn_blocking(move || {
            let mut findings = Findings::default();
            balancer::examine(&config, &members, true, &mut findings);
            findings
        });
        let mut findings = host.await.unwrap_or_default();
        probes::examine(road, trials, &mut findings).await;
        findings
    }
}

pub fn tap(dataplane: &mut Dataplane, order: &Order) -> Result<Source, Refusal> {
    let unknown =
        |what| Refusal::NotFound(format!("there is no {what}; `lodestone status` lists them"));
    let service = order.service.as_ref().map(|name| {
        dataplane.service_number(name).ok_or_else(|| unknown(format!("service {name:?}")))
    });
    let backends = order.backend.map(|backend| {
        let numbers = Some(dataplane.backend_numbers(backend)).filter(|it| !it.is_empty());
        numbers.ok_or_else(|| unknown(format!("backend {backend}")))
    });
    let (service, backends) = (service.transpose()?, backends.transpose()?);
    if dataplane.is_capturing() {
        return Err(Refusal::NotNow("another capture is running; wait for it, or end it".into()));
    }
    let filter = Filter { service, backends, ..order.filter.clone() };
    let (tap, names) = dataplane.tap(&filter).map_err(Refusal::Failed)?;
    Ok(Source { tap, reasons: Reasons::of_balancer(), names: Some(names) })
}
