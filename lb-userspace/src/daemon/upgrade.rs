//! Handing over to the binary that is installed now.

use std::{
    env, io,
    os::unix::process::CommandExt,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

/// Given this flag beside a daemon's own, a binary checks that it could start, and changes nothing.
pub const PREFLIGHT_FLAG: &str = "--preflight";
/// What it then prints. An exit status alone would pass any program that ignores its flags.
pub const CAN_START: &str = "lodestone can start";

const PREFLIGHT_TIME: Duration = Duration::from_secs(30);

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
        let error = self.command().exec();
        tracing::error!("cannot run {:?}, so the old binary goes on: {error}", self.0);
        Self("/proc/self/exe".into()).command().arg0(&self.0).exec()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0);
        command.args(env::args_os().skip(1));
        command
    }
}
