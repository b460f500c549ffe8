//! `--keep`: the demo runs in a background process, whose lab lasts until it is killed.

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    process::{self, Command, ExitCode, Stdio},
    thread,
};

use lb_tests::{Site, VIP};
use nix::unistd::{dup2_stderr, dup2_stdout, setsid};

const LAST_LINE: &str = "To end it and clean up:";

/// Relays the keeper's output. If this process is interrupted, the keeper's next write fails,
/// which ends it too.
pub fn start_keeper() -> ExitCode {
    let (output, input) = io::pipe().expect("a pipe");
    #[expect(clippy::zombie_processes, reason = "it is meant to outlive this process")]
    Command::new(env::current_exe().expect("this program's path"))
        .arg("--keeper")
        .stdin(Stdio::null())
        .stdout(input.try_clone().expect("a pipe"))
        .stderr(input)
        .spawn()
        .expect("the demo starts");
    let lines = BufReader::new(output).lines().map_while(Result::ok);
    let last = lines.inspect(|line| println!("{line}")).last().unwrap_or_default();
    if last.starts_with(LAST_LINE) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub fn leave_terminal() {
    setsid().expect("a child can start a session");
}

pub fn stay(site: &Site) -> ! {
    let on = site.lab.dir().join("on");
    fs::write(&on, entry_script(site)).expect("the lab's folder is writable");
    fs::set_permissions(&on, Permissions::from_mode(0o755)).expect("our own file");
    let sudo = if env::var_os("SUDO_USER").is_some() { "sudo " } else { "" };
    println!(
        "
The demo is still running, with all four backends back. Try:

    alias on='{sudo}{on}'
    on client curl http://{v4}/
    on client curl http://[{v6}]/
    on lb1 lodestone status
    on lb1 lodestone backend weight web {backend} 5
    on b1 bash

{LAST_LINE} {sudo}kill {pid}",
        on = on.display(),
        v4 = VIP.v4,
        v6 = VIP.v6,
        backend = site.backends[0].ip.v4,
        pid = process::id(),
    );
    let null = File::options().write(true).open("/dev/null").expect("/dev/null");
    dup2_stdout(&null).and_then(|()| dup2_stderr(&null)).expect("our own descriptors");
    loop {
        thread::park();
    }
}

/// A script that runs a command on the host that its first argument names.
fn entry_script(site: &Site) -> String {
    let machines = [&site.client, &site.router].into_iter().chain(&site.balancers);
    let mut cases = String::new();
    let mut names = Vec::new();
    for host in machines.chain(&site.backends) {
        let variables = host.environment().map(|(key, value)| {
            format!("{key}='{}'", value.to_string_lossy().replace('\'', r"'\''"))
        });
        cases += &format!(
            "{}) shift; exec nsenter --net={} --mount={} --pid={} env no_proxy='*' {} \"$@\" ;;\n",
            host.name(),
            host.network_path(),
            host.mounts_path(),
            site.lab.pids_path(),
            variables.join(" ")
        );
        names.push(host.name());
    }
    let usage = format!("usage: on {} COMMAND...", names.join("|"));
    format!("#!/bin/sh\ncase $1 in\n{cases}*) echo '{usage}' >&2; exit 2 ;;\nesac\n")
}
