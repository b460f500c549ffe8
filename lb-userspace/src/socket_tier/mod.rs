//! What the HTTP and DNS tiers share: they serve from sockets, which an upgrade hands over.

pub mod files;
mod hand_over;
mod lineage;
pub mod sockets;

use std::{net::IpAddr, os::fd::OwnedFd, path::Path};

use anyhow::Result;
pub use hand_over::{Predecessor, Successor};
pub use lineage::Lineage;

use crate::{
    config::Config,
    daemon::{Installed, Reach, Tier},
};

/// Outlives the daemon that drives it, so that clients are served through an upgrade, failed or not.
#[expect(async_fn_in_trait)]
pub trait SocketTier: Tier + Clone {
    /// `inherited` are the listening sockets of the process that this one takes over from.
    fn new(config: &Config, state_dir: &Path, inherited: Option<Vec<OwnedFd>>) -> Self;

    /// Checks that every file that the config names can be used.
    fn preflight(config: &Config, state_dir: &Path) -> Result<()>;

    /// Starts the installed binary on this process's listening sockets. If that fails, this
    /// process serves on, and `status` says why.
    fn hand_over(
        &self,
        installed: &Installed,
        predecessor: Option<&Predecessor>,
    ) -> Result<Successor>;

    /// Takes no more connections, and gives the open ones a bounded time to finish.
    async fn stop(&self);

    /// Waits until the last connection has ended, once no more are taken.
    async fn idle(&self);
}

/// It has no VIPs and no tunnels, so every probe goes straight to its backend.
impl<T: SocketTier> Reach for T {
    fn can_send_to(&self, _: IpAddr) -> bool {
        false
    }

    fn is_this_host(&self, _: IpAddr) -> bool {
        false
    }

    fn is_pending(&self, _: IpAddr) -> bool {
        false
    }
}
