//! Handing over to the binary that is installed now, and back if that cannot start.
//!
//! The old binary's file has been replaced by then, so the new one gets it as its standard input.

use std::{
    env,
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{sys::prctl, unistd::dup2_stdin};
use tracing::{error, warn};

/// Given this flag beside a daemon's own, a binary checks that it could start, and changes nothing.
pub const PREFLIGHT_FLAG: &str = "--preflight";
/// What it then prints. An exit status alone would pass any program that ignores its flags.
pub const CAN_START: &str = "lodestone can start";

const PREFLIGHT_TIME: Duration = Duration::from_secs(30);
/// Set for a binary that an upgrade starts.
const UPGRADING: &str = "LODESTONE_UPGRADING";
/// Tells the old binary why it runs again.
const FAILURE: &str = "LODESTONE_FAILED_UPGRADE";
const OWN_BINARY: &str = "/proc/self/exe";
const STANDARD_INPUT: &str = "/proc/self/fd/0";

/// The path that this daemon was started by. An upgrade puts another binary there.
#[derive(Clone, Debug)]
pub struct Installed(PathBuf);

impl Installed {
    /// Call it at the start: once the file is replaced, the kernel names the old one.
    pub fn find() -> io::Result<Self> {
        // A path as given may be a link that the upgrade points elsewhere.
        let given = env::args_os().next().map(PathBuf::from);
        match given.filter(|path| path.components().count() > 1) {
            Some(path) => path::absolute(path).map(Self),
            None => env::current_exe().map(Self),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub async fn preflight(&self) -> Result<()> {
        let path = self.0.display();
        let mut command = tokio::process::Command::from(self.command());
        command.arg(PREFLIGHT_FLAG).stdin(Stdio::null()).kill_on_drop(true);
        let output = tokio::time::timeout(PREFLIGHT_TIME, command.output())
            .await
            .with_context(|| format!("{path} did not finish its checks"))?
            .with_context(|| format!("cannot run {path}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = complaint.trim().trim_start_matches("error: ");
        ensure!(output.status.success(), "{path} cannot start ({}): {complaint}", output.status);
        ensure!(output.stdout.trim_ascii() == CAN_START.as_bytes(), "{path} is not Lodestone");
        Ok(())
    }

    /// Replaces this process, keeping its id and arguments. If the binary has vanished since the
    /// preflight, the running one starts again. Returns only if that fails too.
    pub fn execute(&self) -> io::Error {
        let own = File::open(OWN_BINARY).map_or_else(|_| Stdio::null(), Stdio::from);
        let error = self.command().env(UPGRADING, "1").stdin(own).exec();
        self.go_back_to(OWN_BINARY, &format!("cannot run {}: {error}", self.0.display()))
    }

    /// Runs the old binary again, if an upgrade started this one and its start has failed.
    pub fn fall_back(error: &anyhow::Error) {
        if env::var_os(UPGRADING).is_some()
            && Path::new(STANDARD_INPUT).is_file()
            && let Ok(installed) = Self::find()
        {
            let why = format!("{} cannot start: {error:#}", installed.0.display());
            error!(
                "cannot go back to the old binary: {}",
                installed.go_back_to(STANDARD_INPUT, &why)
            );
        }
    }

    /// Ends an upgrade, whichever binary it led to. A later error is no reason to go back.
    pub fn note_start() {
        if let Some(why) = Self::failed_upgrade() {
            error!("not upgraded, and the old binary runs again: {why}");
            // The kernel has named the process after the path in /proc.
            let _ = prctl::set_name(c"lodestone");
        }
        if [UPGRADING, FAILURE].iter().any(|name| env::var_os(name).is_some())
            && let Err(error) = File::open("/dev/null").and_then(|null| Ok(dup2_stdin(null)?))
        {
            warn!("cannot close the old binary: {error}");
        }
    }

    /// Why this process is not the binary that an upgrade was meant to start.
    pub fn failed_upgrade() -> Option<String> {
        env::var(FAILURE).ok()
    }

    pub fn command(&self) -> Command {
        self.command_for(&self.0)
    }

    fn go_back_to(&self, binary: &str, why: &str) -> io::Error {
        self.command_for(binary.as_ref()).env(FAILURE, why.replace('\0', "")).exec()
    }

    fn command_for(&self, binary: &Path) -> Command {
        let mut command = Command::new(binary);
        command.arg0(&self.0).args(env::args_os().skip(1));
        command.env_remove(UPGRADING).env_remove(FAILURE);
        command
    }
}
