//! What the daemon does for those who watch it.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::Result;
use tracing::{info, warn};

use super::{Daemon, Tier};
use crate::{
    config::{Announce, Config},
    observe,
};

impl<T: Tier> Daemon<T> {
    /// Refuses a config that moves the metrics to where they cannot be served.
    pub(super) fn admit_metrics(&self, config: &Config) -> Result<()> {
        observe::check_address(*self.metrics.borrow(), Self::metrics_address(config))
    }

    pub(super) fn follow_metrics(&self) {
        let wanted = Self::metrics_address(self.desired.config());
        self.metrics.send_if_modified(|address| std::mem::replace(address, wanted) != wanted);
    }

    /// Logs each service that has become ready, or stopped being so.
    pub(super) fn note_ready(&mut self, ready: &BTreeSet<String>) {
        let kind = "announce";
        for service in ready.symmetric_difference(&self.ready) {
            let Some(settings) = self.desired.config().services.get(service) else { continue };
            let effect = match (settings.announce, ready.contains(service)) {
                (Announce::None, _) => String::new(),
                (way, true) => format!(", and announced by {way}"),
                (_, false) => ", and no longer announced".into(),
            };
            match self.obstacle().or_else(|| self.pools.obstacle(settings)) {
                None => info!(kind, service, "service {service} is ready{effect}"),
                Some(reason) => {
                    warn!(reason, kind, service, "service {service} is not ready{effect}");
                }
            }
        }
        self.ready.clone_from(ready);
    }

    pub(super) fn metrics_address(config: &Config) -> Option<SocketAddr> {
        config.node.metrics.get(&T::ROLE).copied()
    }
}
