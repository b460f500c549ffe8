//! Answers to questions. Nothing here changes the state.

use std::time::Instant;

use futures_util::future::BoxFuture;

use super::{Daemon, Refusal, Selection, Tier, pools::unknown_pool};
use crate::{
    api::proto::{GetReadinessRequest, Readiness, ServiceStatus, Status},
    config::{Keyword, Service},
    doctor::Findings,
    observe::unix_ms,
};

/// How far a drain or a removal has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idleness {
    Idle,
    /// `flows` may be 0 while a count has yet to confirm it.
    Busy {
        flows: u64,
        deadline: Instant,
    },
}

impl<T: Tier> Daemon<T> {
    /// Of everything, or of one pool and its services.
    pub fn status(&self, only: Option<&str>) -> Result<Status, Refusal> {
        let services = self.desired.config().services.iter();
        let services = services
            .filter(|(_, service)| only.is_none_or(|pool| service.pools.contains_key(pool)))
            .map(|(name, service)| self.service_status(name, service));
        let mut status = Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            started_unix_ms: unix_ms(self.started),
            withdrawn: self.withdrawn,
            services: services.collect(),
            pools: self.pools.status(only, &self.desired)?,
            warnings: self.fault.iter().cloned().collect(),
            behind: self.fault.is_some(),
            reload_failed: self.reload_failed,
            failed_upgrade: super::Installed::failed_upgrade().unwrap_or_default(),
            ..Status::default()
        };
        self.tier.describe(&mut status);
        self.describe_fleet(&mut status);
        Ok(status)
    }

    /// Of every service, or of one.
    pub fn readiness(&self, only: Option<&str>) -> Result<Readiness, Refusal> {
        let services = &self.desired.config().services;
        if let Some(name) = only.filter(|name| !services.contains_key(*name)) {
            let message = format!("there is no service {name:?}; `lodestone status` lists them");
            return Err(Refusal::NotFound(message));
        }
        let unready = services
            .iter()
            .filter(|(name, _)| only.is_none_or(|only| only == *name))
            .filter_map(|(name, service)| {
                Some(format!("service {name}: {}", self.pools.obstacle(service)?))
            });
        let reasons: Vec<_> = self.obstacle().into_iter().chain(unready).collect();
        Ok(Readiness { ready: reasons.is_empty(), reasons })
    }

    pub fn readiness_for(&self, request: &GetReadinessRequest) -> Result<Readiness, Refusal> {
        match (&*request.service, request.any) {
            ("", true) if self.serves_any() => Ok(Readiness { ready: true, reasons: Vec::new() }),
            ("", _) => self.readiness(None),
            (service, _) => self.readiness(Some(service)),
        }
    }

    pub fn serves_any(&self) -> bool {
        let mut services = self.desired.config().services.values();
        self.obstacle().is_none() && services.any(|service| self.pools.can_serve(service))
    }

    /// Of every pool's backends, or of one's.
    pub fn examine(&self, only: Option<&str>) -> Result<BoxFuture<'static, Findings>, Refusal> {
        if let Some(name) = only.filter(|name| self.pools.get(name).is_none()) {
            return Err(unknown_pool(name));
        }
        self.tier.examine(self.desired.config(), &self.pools, only)
    }

    pub fn idleness(&self, selection: &Selection) -> Result<Idleness, Refusal> {
        let mut idleness = Idleness::Idle;
        for (pool, backend) in self.pools.selected(selection)? {
            let Some(deadline) = backend.drain_deadline() else {
                let endpoint = backend.endpoint();
                let message = format!("{endpoint} is in service in pool {pool}; drain it first");
                return Err(Refusal::NotNow(message));
            };
            let flows = backend.kept_flows();
            idleness = match idleness {
                _ if backend.is_idle() => idleness,
                Idleness::Idle => Idleness::Busy { flows, deadline },
                Idleness::Busy { flows: others, deadline: other } => {
                    Idleness::Busy { flows: flows + others, deadline: deadline.max(other) }
                }
            };
        }
        Ok(idleness)
    }

    fn service_status(&self, name: &str, service: &Service) -> ServiceStatus {
        let obstacle = self.obstacle().or_else(|| self.pools.obstacle(service));
        ServiceStatus {
            name: name.into(),
            listen: service.listen.iter().map(ToString::to_string).collect(),
            pools: service.pools.clone(),
            forward: service.forward.name().into(),
            ready: obstacle.is_none(),
            reason: obstacle.unwrap_or_default(),
            announce: service.announce.name().into(),
            ..ServiceStatus::default()
        }
    }

    /// Why no service is ready, whatever the pools say.
    pub(super) fn obstacle(&self) -> Option<String> {
        let withdrawn = self.withdrawn.then(|| "withdrawn until `lodestone announce`".into());
        withdrawn.or_else(|| self.tier.obstacle())
    }
}
