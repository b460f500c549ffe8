//! Running other programs.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn say(message: &str) {
    eprintln!("==> {message}");
}

/// `line` is split at spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).env("PATH", search_path());
    // These describe xtask. Build scripts watch them, and would run again on each change.
    for (key, _) in env::vars_os() {
        let inherited = ["CARGO_PKG_", "CARGO_MANIFEST_"];
        if inherited.iter().any(|prefix| key.to_string_lossy().starts_with(prefix)) {
            command.env_remove(key);
        }
    }
    command
}

pub fn as_root(line: &str) -> Result<Command> {
    Ok(command(&format!("{} {line}", if needs_sudo()? { "sudo" } else { "" })))
}

pub fn cargo(line: &str) -> Command {
    command(&format!("cargo {line}"))
}

/// Cargo itself stays unprivileged; the programs that it builds and starts run as root.
pub fn cargo_as_root(line: &str) -> Result<Command> {
    let mut cargo = cargo(line);
    cargo.arg("--config").arg(format!("target.'cfg(all())'.runner={:?}", root_words()?));
    Ok(cargo)
}

/// Runs as root the program that is added as its argument.
pub fn root_runner() -> Result<Command> {
    let runner = root_words()?;
    let mut command = command(&runner[0]);
    command.args(&runner[1..]);
    Ok(command)
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start `{}`", show(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", show(command));
    Ok(())
}

/// Becomes the command, so that signals and the exit status are its own.
pub fn hand_over(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot start `{}`", show(command)))
}

pub fn output(line: &str) -> Result<String> {
    printed_by(&mut command(line))
}

pub fn printed_by(command: &mut Command) -> Result<String> {
    let line = show(command);
    let output = command.output().with_context(|| format!("cannot start `{line}`"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "`{line}`: {stdout}{stderr}");
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

pub fn succeeds(line: &str) -> bool {
    let status = command(line).stdout(Stdio::null()).stderr(Stdio::null()).status();
    status.is_ok_and(|status| status.success())
}

pub fn is_installed(program: &str) -> bool {
    find_program(program).is_some()
}

pub fn find_program(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Wherever cargo was told to build: xtask itself lies in its `debug`.
pub fn target_dir() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("xtask is in no target folder")?.into())
}

/// Where `cargo install` puts programs.
pub fn cargo_bin() -> PathBuf {
    let default = || env::home_dir().unwrap_or_default().join(".cargo");
    env::var_os("CARGO_HOME").map_or_else(default, PathBuf::from).join("bin")
}

/// The words that make a program run as root, with this user's path.
fn root_words() -> Result<Vec<String>> {
    let mut words = vec!["env".into(), format!("PATH={}", search_path().display())];
    if needs_sudo()? {
        say("Network namespaces and eBPF need root, so this step uses sudo");
        words.insert(0, "sudo".into());
    }
    Ok(words)
}

fn needs_sudo() -> Result<bool> {
    let is_root = output("id -u")? == "0";
    ensure!(is_root || is_installed("sudo"), "this step needs root: install sudo, or run as root");
    Ok(!is_root)
}

/// Debian leaves the sbin folders out of a user's path.
fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin:");
    path.push(cargo_bin());
    path
}

fn show(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
