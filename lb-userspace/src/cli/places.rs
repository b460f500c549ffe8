//! Where each tier keeps its socket and state, and which one a command means.

use std::{
    env,
    path::{Path, PathBuf},
};

use nix::unistd::geteuid;

use super::output;
use crate::{api, config::Role};

pub struct Places {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
}

/// The other tiers have folders of their own, which a service manager can give to another user.
/// Where none was made, an ordinary user's tier keeps to that user's home.
pub fn of(role: Role) -> Places {
    if role == Role::Balancer {
        return Places {
            socket: api::DEFAULT_SOCKET.into(),
            state_dir: "/var/lib/lodestone".into(),
        };
    }
    let name = format!("lodestone-{role}");
    let (run, state) = (PathBuf::from("/run").join(&name), PathBuf::from("/var/lib").join(&name));
    let home = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".local/state")));
    let home = home.filter(|_| !geteuid().is_root() && !run.exists()).map(|it| it.join(&name));
    let (run, state_dir) = home.map_or((run, state), |home| (home.clone(), home));
    Places { socket: run.join("lodestone.sock"), state_dir }
}

/// The tier that a command means when it names none, with a note about any others.
///
/// The socket's folder counts, which lasts until a reboot:
/// a stopped balancer must not pass its commands to the proxy.
pub fn first_present() -> Role {
    let has_run = |role: &Role| of(*role).socket.parent().is_some_and(Path::exists);
    let tier = Role::all().find(has_run).unwrap_or_default();
    for other in Role::all().filter(|role| *role != tier && of(*role).socket.exists()) {
        output::note(&format!("this is for the {tier}; add `--tier {other}` for the {other}"));
    }
    tier
}
