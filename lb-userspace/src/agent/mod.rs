//! Makes this host a backend: holds the VIPs, unwraps tunnels, and reports its connections.
//!
//! The config and the host's links give a `Setup`, and `Backend` makes the host match it.
//! Start, reload and repair are all that one step.

mod backend;
pub mod control;
mod duties;
mod filters;
pub mod inspect;
mod lock;
mod program;
mod record;
mod refusals;
pub mod reports;
mod rules;
mod setup;
mod stock;
mod sysctl;
mod translated;

use std::{
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{MissedTickBehavior, interval},
};
use tracing::{error, info, warn};

use self::{backend::Backend, lock::Lock, record::Record, refusals::Refusals, reports::Server};
use crate::{
    api,
    config::Config,
    daemon::{Exit, Installed},
    dataplane,
    net::LinkChanges,
};
pub use duties::Duties;
pub(crate) use program::pin_path;
pub use program::{counters, tap};
pub use stock::print;

const REPAIR_INTERVAL: Duration = Duration::from_secs(10);
const REFUSAL_INTERVAL: Duration = Duration::from_secs(1);

/// The agent keeps to names that start with `agent`, so a balancer can share both folders.
#[derive(Clone, Debug)]
pub struct Settings {
    pub state_dir: PathBuf,
    pub pin_dir: PathBuf,
}

/// Serves until a signal ends it, or a caller on `socket` asks for an upgrade. SIGINT undoes
/// everything, SIGTERM leaves the host unwrapping, and SIGHUP calls `load` again.
pub async fn run(
    settings: &Settings,
    socket: &Path,
    installed: &Installed,
    mut load: impl FnMut() -> Result<Config>,
) -> Result<Exit> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut config = load()?;
    dataplane::check_host()?;
    setup::check(&config)?;
    let _lock = Lock::take(&settings.state_dir)?;
    let listeners = Server::listen()?;
    let (callers, _socket_file) = api::listen(socket)?;
    let mut upgrade = pin!(control::await_upgrade(callers, installed));
    let mut changes = LinkChanges::open().context("cannot watch the network interfaces")?;
    let mut backend = Backend::start(settings, &config)?;
    crate::privilege::give_up_mounting()?;
    let server = Server::start(listeners, backend.setup(), settings)?;
    let mut refusals = Refusals::open(settings)?;
    info!("this host is a backend");
    crate::daemon::tell_service_manager();

    let [mut repair, mut look] = [REPAIR_INTERVAL, REFUSAL_INTERVAL].map(|period| {
        let mut timer = interval(period);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        timer.reset();
        timer
    });
    loop {
        tokio::select! {
            _ = interrupt.recv() => {
                backend.undo()?;
                info!("this host is no longer a backend");
                return Ok(Exit::Detach);
            }
            _ = terminate.recv() => {
                info!("unwrapping goes on; `lodestone detach` ends it");
                return Ok(Exit::Leave);
            }
            () = &mut upgrade => {
                info!("upgrading; unwrapping goes on");
                return Ok(Exit::Upgrade);
            }
            _ = hang_up.recv() => match load().and_then(|new| reload(&mut backend, new)) {
                Ok(new) => config = new,
                Err(error) => error!("the config was not reloaded: {error:#}"),
            },
            changed = changes.changed() => changed.context("cannot watch the network interfaces")?,
            _ = repair.tick() => {}
            _ = look.tick() => {
                refusals.log();
                continue;
            }
        }
        if let Err(error) = backend.apply(&config) {
            warn!("this host is not fully set up, and the agent will try again: {error:#}");
        }
        server.follow(backend.setup());
    }
}

/// Checks that this binary could take over from the running agent, and changes nothing.
pub fn preflight(settings: &Settings, config: &Config) -> Result<()> {
    dataplane::check_host()?;
    setup::check(config)?;
    Backend::preflight(settings, config)
}

/// Undoes all that an agent set up, after stopping it if it runs. False if there was nothing.
pub async fn detach(settings: &Settings) -> Result<bool> {
    if !Record::exists(&settings.state_dir) {
        return Ok(false);
    }
    dataplane::check_host()?;
    let _lock = Lock::take_over(&settings.state_dir).await?;
    Backend::detach(settings)?;
    Ok(true)
}

/// Whether an agent has set this host up. It may have stopped since.
pub fn is_set_up(settings: &Settings) -> bool {
    Record::exists(&settings.state_dir)
}

fn reload(backend: &mut Backend, config: Config) -> Result<Config> {
    setup::check(&config)?;
    backend.apply(&config)?;
    info!("reloaded the config");
    Ok(config)
}
