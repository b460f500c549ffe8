//! A process on a host.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Host, wait_for, wait_until};

/// Killed when dropped, as in a crash.
#[must_use = "dropping a process kills it"]
pub struct Process {
    child: Child,
    description: String,
    log: PathBuf,
    _host: Host,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("a log file")).into_owned()
    }

    /// Waits for a line of the log that holds `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) -> String {
        let find = |log: String| log.lines().find(|line| line.contains(text)).map(String::from);
        wait_until(&format!("{} prints {text:?}", self.description), || {
            !self.is_running() || find(self.log()).is_some()
        });
        find(self.log()).unwrap_or_else(|| panic!("{} ended without {text:?}", self.description))
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("our own child").is_none()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert!(self.is_running(), "{} ended:\n{}", self.description, self.log());
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        self.assert_running();
        kill(Pid::from_raw(self.id().cast_signed()), signal).expect("our own child");
    }

    /// Sends `signal`, and waits for the end. `SIGINT` is Ctrl-C.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let what = format!("{} ends", self.description);
        wait_for(&what, || self.child.try_wait().expect("our own child"))
    }

    pub(crate) fn start(host: &Host, command: &mut Command, log: PathBuf) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let description = format!("`{}` on {}", words.join(" "), host.name());
        let child = host.fork(command.stdin(Stdio::null())).unwrap_or_else(|error| {
            panic!("{description} did not start: {error}. `cargo xtask setup` installs the tools")
        });
        Self { child, description, log, _host: host.clone() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
