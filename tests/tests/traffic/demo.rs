//! `cargo xtask demo`, which must leave nothing behind however it ends.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use lb_tests::{Signal, VIP, wait_until};
use nix::{sys::signal::kill, unistd::Pid};

/// The demo, with its lab's folder inside `temp`.
fn demo(temp: &Path) -> Command {
    // A test run in the background would pass on that it ignores Ctrl-C.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", env!("CARGO_BIN_EXE_demo")]);
    command.env("TMPDIR", temp);
    command
}

fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.into_owned()
}

/// Every process of a lab has its folder in the environment.
fn wait_until_lab_is_gone(temp: &Path) {
    let mentions_lab = |process: PathBuf| {
        let environment = fs::read(process.join("environ")).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(temp.to_str().unwrap())
    };
    wait_until("the lab's files and processes are gone", || {
        fs::read_dir(temp).unwrap().next().is_none()
            && !fs::read_dir("/proc").unwrap().flatten().any(|entry| mentions_lab(entry.path()))
    });
}

#[test]
fn the_demo_runs_and_cleans_up() {
    let temp = tempfile::tempdir().unwrap();
    let text = stdout_of(&mut demo(temp.path()));
    let idle: Vec<_> = text.lines().map(str::trim).filter(|line| line.ends_with("    0")).collect();
    assert_eq!(idle, ["b2    0", "b2    0", "b4    0"], "{text}");
    wait_until_lab_is_gone(temp.path());
}

#[test]
fn an_interrupted_demo_cleans_up() {
    let temp = tempfile::tempdir().unwrap();
    let mut child = demo(temp.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let started = lines.any(|line| line.unwrap().starts_with("1."));
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGINT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
    assert!(started);
    wait_until_lab_is_gone(temp.path());
}

#[test]
fn a_kept_demo_serves_until_it_is_ended_as_it_says() {
    let temp = tempfile::tempdir().unwrap();
    let text = stdout_of(demo(temp.path()).arg("--keep").env_remove("SUDO_USER"));
    let end = text.lines().last().unwrap().rsplit(": ").next().unwrap();
    let on = text.split("alias on='").nth(1).and_then(|rest| rest.split('\'').next());
    let page = on.map(|on| {
        Command::new(on).args(["client", "curl", "-sm60", &format!("http://{}/", VIP.v4)]).output()
    });
    stdout_of(Command::new("sh").args(["-c", end]));

    let page = String::from_utf8(page.unwrap().unwrap().stdout).unwrap();
    assert!(page.ends_with(" 198.51.100.2\n"), "{page:?}");
    wait_until_lab_is_gone(temp.path());
}
