//! What the pools say about themselves.

use super::{Driven, Pools};
use crate::{
    api::proto::{BackendStatus, PoolStatus},
    config::{BackendAddress, Desired, Service},
    daemon::{Refusal, Selection},
    pool::{Backend, Pool, Serving},
};

impl Pools {
    /// Has left the config, and is finishing its flows.
    pub(in crate::daemon) fn is_retired(&self, pool: &str) -> bool {
        self.pools.get(pool).is_some_and(|driven| driven.recipe.is_none())
    }

    /// One pool of a split is enough: were a dead canary to withdraw the VIP, every balancer would
    /// do so at once.
    pub(in crate::daemon) fn can_serve(&self, service: &Service) -> bool {
        let mut pools = self.used_by(service).peekable();
        pools.peek().is_none() || pools.any(|(_, pool)| pool.is_ready())
    }

    /// Why a service cannot be served.
    pub(in crate::daemon) fn obstacle(&self, service: &Service) -> Option<String> {
        if self.can_serve(service) {
            return None;
        }
        let (name, pool) = self.used_by(service).next()?;
        Some(match pool.backends().iter().find(|backend| !backend.is_removed()) {
            None => format!("pool {name} has no backends"),
            Some(first) => {
                format!(
                    "no backend of pool {name} answers ({}: {})",
                    first.endpoint(),
                    first.reason()
                )
            }
        })
    }

    /// The listed backends that a selection means, members or not, each with its pool's name.
    pub(in crate::daemon) fn selected(
        &self,
        Selection { pool, address }: &Selection,
    ) -> Result<Vec<(&str, &Backend)>, Refusal> {
        let mut selected = Vec::new();
        for (name, driven) in self.named(pool.as_deref())? {
            let backends = driven.pool.backends().iter();
            selected.extend(backends.filter(|it| driven.means(address, it)).map(|it| (name, it)));
        }
        Ok(selected)
    }

    pub(in crate::daemon) fn status(
        &self,
        only: Option<&str>,
        desired: &Desired,
    ) -> Result<Vec<PoolStatus>, Refusal> {
        let is_gone = |driven: &Driven| {
            driven.recipe.is_none() && driven.pool.backends().iter().all(Backend::is_gone)
        };
        let pools = self.named(only)?.into_iter().filter(|(_, driven)| !is_gone(driven));
        Ok(pools.map(|(name, driven)| self.pool_status(name, driven, desired)).collect())
    }

    fn used_by<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = (&'a String, &'a Pool)> {
        let used = service.pools.iter().filter(|(_, part)| **part > 0);
        used.filter_map(|(name, _)| Some((name, self.get(name)?)))
    }

    fn named(&self, only: Option<&str>) -> Result<Vec<(&str, &Driven)>, Refusal> {
        let pools = match only {
            Some(name) => vec![self.pools.get_key_value(name).ok_or_else(|| unknown_pool(name))?],
            None => self.pools.iter().collect(),
        };
        Ok(pools.into_iter().map(|(name, driven)| (name.as_str(), driven)).collect())
    }

    fn pool_status(&self, name: &str, driven: &Driven, desired: &Desired) -> PoolStatus {
        let Driven { pool, origins, recipe, .. } = driven;
        let members = desired.members(name);
        let load =
            |backend: &Backend| f64::from(backend.member().weight) * f64::from(backend.share());
        let whole_load = pool.backends().iter().map(load).sum::<f64>().max(1.0);
        let describe = |backend: &Backend| {
            let endpoint = backend.endpoint();
            let member = members.binary_search_by_key(&endpoint, |member| member.endpoint);
            let overrides = member.map(|position| members[position].overrides.as_slice());
            let unsent = self.monitor.problem(name, endpoint);
            BackendStatus {
                answers: 0,
                address: endpoint.to_string(),
                weight: backend.member().weight,
                state: backend.state().to_string(),
                reason: unsent
                    .map_or_else(|| backend.reason(), |why| format!("not checked: {why}")),
                share: load(backend) / whole_load,
                backup: backend.member().backup,
                overrides: overrides.unwrap_or_default().iter().map(|&it| it.into()).collect(),
                flows: backend.flows().tcp + backend.flows().udp,
                traffic: None,
                agent: None,
                requests: None,
                name: origins.get(&endpoint).map(ToString::to_string).unwrap_or_default(),
                removed: backend.is_removed(),
            }
        };
        PoolStatus {
            name: name.into(),
            scheduler: pool.settings().scheduler.to_string(),
            fail_open: pool.serving() == Serving::FailOpen,
            serving: pool.serving().to_string(),
            removed: recipe.is_none(),
            requests: None,
            backends: pool.backends().iter().filter(|it| !it.is_gone()).map(describe).collect(),
            warnings: self.names.warnings(name).collect(),
            removed_by_override: (desired.overrides().of(name))
                .filter(|(_, labels)| labels.contains(&"removed"))
                .map(|(address, _)| address.to_string())
                .collect(),
        }
    }
}

impl Driven {
    fn means(&self, address: &BackendAddress, backend: &Backend) -> bool {
        let origin = self.origins.get(&backend.endpoint());
        address.means(&backend.endpoint().into()) || origin.is_some_and(|name| address.means(name))
    }
}

pub fn unknown_pool(name: &str) -> Refusal {
    Refusal::NotFound(format!("there is no pool {name:?}; `lodestone status` lists them"))
}
