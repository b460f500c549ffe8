//! One machine of a lab, and ways to run things on it.

use std::{
    cell::Cell,
    env,
    fs::{self, File},
    io,
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::Arc,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
};

use crate::{
    DEADLINE, Lab, Process,
    lab::{descriptor_path, on_own_thread},
};

/// A network namespace with its own /sys and its own BPF file system at /sys/fs/bpf.
#[derive(Clone)]
pub struct Host(Arc<Namespaces>);

/// What a finished command left.
#[derive(Clone, Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Host {
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn lab(&self) -> &Lab {
        &self.0.lab
    }

    /// This host's folder, in which its commands start.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// Writes a file into this host's folder, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::write(&path, contents).expect("the host's folder is writable");
        path
    }

    /// Runs `work` on a thread inside this host. Sockets that it opens, and threads or
    /// runtimes that it starts, stay inside.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS).expect("a thread can have its own root");
            setns(&self.0.mounts, CloneFlags::CLONE_NEWNS).expect("the host's mounts");
            setns(&self.0.network, CloneFlags::CLONE_NEWNET).expect("the host's network");
            INSIDE.set(Arc::as_ptr(&self.0));
            work()
        })
    }

    /// Opens a socket inside this host. Within [`Self::run`] that takes no further thread.
    pub fn open<T: Send>(&self, socket: impl FnOnce() -> T + Send) -> T {
        if INSIDE.get() == Arc::as_ptr(&self.0) { socket() } else { self.run(socket) }
    }

    /// Runs a future inside this host, on a runtime that ends with it.
    pub fn block_on<T: Send>(&self, work: impl AsyncFnOnce() -> T + Send) -> T {
        self.run(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime").block_on(work())
        })
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.try_sh(script);
        assert!(output.succeeded(), "on {}, `{script}` failed: {output:#?}", self.name());
        output.stdout
    }

    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Output {
        self.output(Command::new("sh").args(["-ec", script]))
    }

    /// Runs a command to its end, which must come within the deadline.
    #[track_caller]
    pub fn output(&self, command: &mut Command) -> Output {
        let [stdout, stderr] =
            [(); 2].map(|()| tempfile::NamedTempFile::new_in(self.dir()).expect("a file"));
        command.stdout(stdout.reopen().expect("a file")).stderr(stderr.reopen().expect("a file"));
        let code = Process::start(self, command, stderr.path().into()).wait().code();
        let [stdout, stderr] = [stdout, stderr]
            .map(|file| String::from_utf8_lossy(&fs::read(file).expect("a file")).into_owned());
        Output { code, stdout, stderr }
    }

    /// Starts a command in the background. Its output goes to a log called `name`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Process {
        let logs = self.lab().dir().join("logs");
        let (log, path) = (1..)
            .map(|run| logs.join(format!("{}.{name}.{run}", self.name())))
            .find(|path| !path.exists())
            .map(|path| (File::create(&path).expect("a log file"), path))
            .expect("a free name");
        command.stdout(log.try_clone().expect("a log file")).stderr(log);
        Process::start(self, command, path)
    }

    /// Starts one shell command in the background; signals reach the command itself.
    pub fn spawn_sh(&self, name: &str, command: &str) -> Process {
        self.spawn(name, Command::new("sh").args(["-c", &format!("exec {command}")]))
    }

    /// Sets one of this host's `net.*` settings, such as `net.ipv4.ip_forward`.
    pub fn sysctl(&self, key: &str, value: impl ToString) {
        assert!(key.starts_with("net."), "{key} would change the real machine");
        let (path, value) = (format!("/proc/sys/{}", key.replace('.', "/")), value.to_string());
        self.run(|| fs::write(path, value)).unwrap_or_else(|error| panic!("{key}: {error}"));
    }

    /// Connects, with the lab's deadline on that and on every read and write.
    pub fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let stream = self.open(|| TcpStream::connect_timeout(&address, DEADLINE))?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub fn listen(&self, address: SocketAddr) -> TcpListener {
        self.run(|| bind_when_free(|| TcpListener::bind(address)))
    }

    /// Binds a UDP socket, with the lab's deadline on every read.
    pub fn udp(&self, address: SocketAddr) -> UdpSocket {
        let socket = self.open(|| bind_when_free(|| UdpSocket::bind(address)));
        socket.set_read_timeout(Some(DEADLINE)).expect("a timeout");
        socket
    }

    /// A path to the network namespace, for `ip link set netns` and `nsenter --net`.
    pub fn network_path(&self) -> String {
        descriptor_path(&self.0.network)
    }

    /// A path to the mount namespace, for `nsenter --mount`.
    pub fn mounts_path(&self) -> String {
        descriptor_path(&self.0.mounts)
    }

    /// What commands on this host find in their environment: `lodestone` on the path, and
    /// a socket and state of its own.
    pub fn environment(&self) -> [(&'static str, PathBuf); 4] {
        let inherited = env::var("PATH").unwrap_or_default();
        let path = format!("{}/bin:{inherited}:/usr/sbin:/sbin", self.lab().dir().display());
        [
            ("PATH", path.into()),
            ("LODESTONE_SOCKET", self.socket()),
            ("LODESTONE_STATE_DIR", self.state_dir()),
            ("LODESTONE_PIN_DIR", self.pin_dir()),
        ]
    }

    pub(crate) fn new(lab: &Lab, name: &str) -> Self {
        let dir = lab.dir().join(name);
        fs::create_dir(&dir).expect("each host has its own name");
        let (network, mounts) = on_own_thread(new_namespaces).expect("new namespaces");
        let host = Self(Arc::new(Namespaces {
            name: name.into(),
            dir,
            network,
            mounts,
            lab: lab.clone(),
        }));
        // A new namespace inherits the real machine's IPv4 settings.
        for scope in ["all", "default"] {
            host.sysctl(&format!("net.ipv4.conf.{scope}.forwarding"), 0);
            host.sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), 0);
            host.sysctl(&format!("net.ipv6.conf.{scope}.accept_dad"), 0);
        }
        host.sh("ip link set lo up");
        host
    }

    pub(crate) fn fork(&self, command: &mut Command) -> io::Result<Child> {
        for (key, value) in self.environment() {
            if command.get_envs().all(|(set, _)| set != key) {
                command.env(key, value);
            }
        }
        if command.get_current_dir().is_none() {
            command.current_dir(self.dir());
        }
        self.run(|| {
            setns(self.lab().pid_namespace(), CloneFlags::CLONE_NEWPID)?;
            // Its own group keeps a terminal's Ctrl-C from it.
            command.process_group(0).spawn()
        })
    }
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }
}

/// Asserts a command's exit code, and some words of its error.
#[track_caller]
pub fn assert_fails(output: &Output, code: i32, words: &str) {
    assert!(output.code == Some(code) && output.stderr.contains(words), "{words:?}: {output:#?}");
}

thread_local! {
    /// The host that this thread has entered.
    static INSIDE: Cell<*const Namespaces> = const { Cell::new(std::ptr::null()) };
}

struct Namespaces {
    name: String,
    dir: PathBuf,
    network: File,
    mounts: File,
    lab: Lab,
}

/// A socket that was just closed lives on while another test's thread is between fork and exec.
fn bind_when_free<T>(bind: impl Fn() -> io::Result<T>) -> T {
    let is_settled = |bound: &io::Result<T>| {
        !bound.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    crate::wait_for("the address is free", || Some(bind()).filter(is_settled)).expect("a socket")
}

fn new_namespaces() -> io::Result<(File, File)> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), NONE)?;
    mount(Some("bpf"), "/sys/fs/bpf", Some("bpf"), MsFlags::empty(), NONE)?;
    Ok((File::open("/proc/thread-self/ns/net")?, File::open("/proc/thread-self/ns/mnt")?))
}
