//! What ties a lab's hosts, files and processes to the life of this process.

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::{fs::symlink, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
};

use nix::sched::{CloneFlags, unshare};

use crate::{Host, lodestone_binary};

/// A set of hosts. It ends when the last handle to it, its hosts or its processes is dropped,
/// or when this process dies. If a panic ends it, it prints the logs of its processes.
#[derive(Clone)]
pub struct Lab(Arc<Keeper>);

impl Lab {
    #[expect(clippy::new_without_default, reason = "it starts a process")]
    pub fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("lab-").tempdir().expect("a temporary folder");
        let init = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWPID).expect("the lab needs root: use `cargo xtask test`");
            Command::new("sh")
                .args(["-c", r#"read -r _; rm -rf "$0" || rm -rf "$0""#])
                .arg(dir.path())
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .process_group(0)
                .spawn()
                .expect("sh starts")
        });
        let pids = File::open(format!("/proc/{}/ns/pid", init.id())).expect("a PID namespace");
        let dir = dir.keep();
        for folder in ["bin", "logs"] {
            fs::create_dir(dir.join(folder)).expect("the lab's folder is writable");
        }
        symlink(lodestone_binary(), dir.join("bin/lodestone")).expect("a link to the binary");
        Self(Arc::new(Keeper { init, pids, dir }))
    }

    /// Adds a host that has only its loopback interface.
    pub fn host(&self, name: &str) -> Host {
        Host::new(self, name)
    }

    /// A folder that every host sees, and that is removed with the lab.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// A path to the PID namespace, for `nsenter --pid`. What enters it ends with the lab.
    pub fn pids_path(&self) -> String {
        descriptor_path(&self.0.pids)
    }

    pub(crate) fn pid_namespace(&self) -> &File {
        &self.0.pids
    }
}

/// Namespaces belong to a thread, so whatever changes them gets one of its own.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn descriptor_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

struct Keeper {
    /// The first process of the lab's PID namespace. It exits when its input closes, however
    /// this process ends, and the kernel then ends every other process in that namespace.
    init: Child,
    pids: File,
    dir: PathBuf,
}

impl Keeper {
    fn print_logs(&self) {
        const TAIL: usize = 60;
        let entries = fs::read_dir(self.dir.join("logs")).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.sort();
        for path in paths {
            let bytes = fs::read(&path).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let lines: Vec<_> = text.lines().collect();
            if !lines.is_empty() {
                let name = path.file_name().unwrap_or_default().display();
                eprintln!("--- {name}\n{}", lines[lines.len().saturating_sub(TAIL)..].join("\n"));
            }
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_logs();
        }
        // This closes its input first.
        let _ = self.init.wait();
    }
}
