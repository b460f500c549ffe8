//! Running `lodestone` on a host, with a socket, state and pins that are that host's alone.

use std::{env, path::PathBuf, process::Command};

use serde_json::Value;

use crate::{Host, Output, Process, wait_until};

/// What `lodestone status --json` printed.
#[derive(Clone, Debug)]
pub struct Status(pub Value);

/// The binary under test: `$LAB_LODESTONE`, or else `lab-lodestone` in this program's folder or
/// the one above, which is where cargo builds it for every test.
pub fn lodestone_binary() -> PathBuf {
    env::var_os("LAB_LODESTONE").map(PathBuf::from).unwrap_or_else(|| {
        let program = env::current_exe().expect("this program's path");
        let mut places = program.ancestors().skip(1).take(2).map(|dir| dir.join("lab-lodestone"));
        places.find(|path| path.exists()).expect("lab-lodestone is built beside this program")
    })
}

impl Host {
    pub fn socket(&self) -> PathBuf {
        self.dir().join("lodestone.sock")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir().join("state")
    }

    /// Seen only from inside this host.
    pub fn pin_dir(&self) -> PathBuf {
        "/sys/fs/bpf/lodestone".into()
    }

    /// Runs a `lodestone` command that must succeed. `arguments` are split at spaces.
    #[track_caller]
    pub fn lodestone(&self, arguments: &str) -> String {
        let output = self.try_lodestone(arguments);
        assert!(output.succeeded(), "on {}, `lodestone {arguments}`: {output:#?}", self.name());
        output.stdout
    }

    #[track_caller]
    pub fn try_lodestone(&self, arguments: &str) -> Output {
        self.output(&mut command(arguments))
    }

    /// Starts a `lodestone` command in the background.
    pub fn spawn_lodestone(&self, arguments: &str) -> Process {
        let verb = arguments.split_whitespace().next().unwrap_or("status");
        self.spawn(verb, &mut command(arguments))
    }

    /// Saves `config` as `lodestone.toml`, starts `run`, and waits until its API answers.
    #[track_caller]
    pub fn start_balancer(&self, config: &str) -> Process {
        self.start_balancer_with(config, "")
    }

    #[track_caller]
    pub fn start_balancer_with(&self, config: &str, flags: &str) -> Process {
        let path = self.write("lodestone.toml", config);
        let mut daemon = self.spawn_lodestone(&format!("run {flags} --config {}", path.display()));
        wait_until("the daemon answers", || {
            daemon.assert_running();
            // It listens before it loads its program, which an emulator makes outlast a call.
            std::os::unix::net::UnixStream::connect(self.socket()).is_ok()
                && self.try_lodestone("status --json").succeeded()
        });
        daemon
    }

    /// Saves `config` as `agent.toml`, and starts `agent`. The balancer's checks tell when it works.
    pub fn start_agent(&self, config: &str) -> Process {
        let path = self.write("agent.toml", config);
        self.spawn_lodestone(&format!("agent --config {}", path.display()))
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        Status(serde_json::from_str(&self.lodestone("status --json")).expect("JSON from status"))
    }

    /// Waits until a backend is `up`, `down`, `draining`, `drained` or `unknown`.
    #[track_caller]
    pub fn wait_for_state(&self, pool: &str, address: impl ToString, state: &str) {
        let address = address.to_string();
        self.wait_for_status(&format!("{address} is {state}"), |status| {
            status.state(pool, &address) == Some(state)
        });
    }

    /// Waits until the balancer is ready, and every backend of every pool is up.
    #[track_caller]
    pub fn wait_until_all_up(&self) {
        self.wait_for_status("every backend is up", |status| {
            let mut backends = items(&status.0["pools"]).flat_map(|pool| items(&pool["backends"]));
            backends.all(|backend| backend["state"] == "up")
                && self.try_lodestone("ready").succeeded()
        });
    }

    /// Polls the status. The last one is printed with the logs if the test fails.
    #[track_caller]
    pub fn wait_for_status(&self, what: &str, mut condition: impl FnMut(&Status) -> bool) {
        let record = self.lab().dir().join(format!("logs/{}.last-status", self.name()));
        wait_until(what, || {
            let status = self.status();
            std::fs::write(&record, status.0.to_string()).expect("a log file");
            condition(&status)
        });
    }
}

impl Status {
    pub fn backend(&self, pool: &str, address: impl ToString) -> Option<&Value> {
        let address = address.to_string();
        let pool = items(&self.0["pools"]).find(|candidate| candidate["name"] == pool)?;
        items(&pool["backends"]).find(|backend| backend["address"] == address)
    }

    pub fn state(&self, pool: &str, address: impl ToString) -> Option<&str> {
        self.backend(pool, address)?["state"].as_str()
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn command(arguments: &str) -> Command {
    let mut command = Command::new("lodestone");
    command.args(arguments.split_whitespace());
    command
}
