//! Where a tier stands among upgrades.

use std::os::fd::BorrowedFd;

use anyhow::Result;

use super::{Predecessor, Successor};
use crate::{api::proto::Status, daemon::Installed};

pub struct Lineage {
    has_predecessor: bool,
    failed_upgrade: Option<String>,
}

impl Lineage {
    pub fn new(has_predecessor: bool) -> Self {
        Self { has_predecessor, failed_upgrade: None }
    }

    /// After a failed upgrade, the next daemon takes over from this same process.
    pub fn takes_over(&self) -> bool {
        self.has_predecessor || self.failed_upgrade.is_some()
    }

    pub fn hand_over<'a>(
        &mut self,
        installed: &Installed,
        predecessor: Option<&Predecessor>,
        sockets: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Result<Successor> {
        Successor::start(installed, predecessor, sockets)
            .inspect_err(|error| self.failed_upgrade = Some(format!("{error:#}")))
    }

    pub fn describe(&self, status: &mut Status) {
        status.failed_upgrade = self.failed_upgrade.clone().unwrap_or_default();
    }
}
