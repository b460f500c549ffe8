//! `cargo xtask test`.

use std::{env::consts::ARCH, fs, iter, process::Command, sync::Mutex, thread};

use anyhow::{Result, ensure};

use crate::{
    ebpf_cargo,
    shell::{cargo, cargo_as_root, run, say, target_dir},
    vm::GUESTS_ONLY,
};

/// Lab tests mostly wait, so many more of them run at once than there are cores.
const LAB_THREADS: &str = "--test-threads=6";
/// Test programs that run side by side, so that one's last slow test leaves no core idle.
const LANES: usize = 2;
/// These start first.
const LONGEST: &[&str] = &["fields", "fleet", "handoff", "packets"];

pub fn lint() -> Result<()> {
    say("Checking the formatting");
    run(&mut cargo("fmt --all --check"))?;

    say("Linting for this machine");
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    run(&mut cargo(&format!("clippy --workspace --test {GUESTS_ONLY} -- -D warnings")))?;
    run(&mut cargo("check --locked --workspace"))?;

    say("Linting for eBPF");
    let mut clippy = cargo("clippy --locked --lib");
    ebpf_cargo::aim(&mut clippy, ARCH, &target_dir()?);
    run(clippy.args(["--", "-D", "warnings"]))
}

pub fn run_tests(filter: Option<&str>) -> Result<()> {
    say("Building the tests");
    run(&mut cargo("test --locked --workspace --no-run"))?;

    say("Running the unit, property and doc tests");
    run(cargo("test --workspace --no-fail-fast --quiet --lib").args(filter))?;
    run(cargo("test --workspace --no-fail-fast --quiet --doc").args(filter))?;

    say("Running the packet and network tests");
    let mut commands = Vec::new();
    for file in fs::read_dir("tests/tests")? {
        if let Some(program) = file?.path().file_stem().filter(|name| *name != GUESTS_ONLY) {
            let mut command = cargo_as_root("test --workspace")?;
            command.arg("--test").arg(program).args(filter).args(["--", LAB_THREADS]);
            commands.push((program.display().to_string(), command));
        }
    }
    commands.sort_by_key(|(name, _)| (!LONGEST.contains(&name.as_str()), name.clone()));
    let queue = Mutex::new(commands.into_iter());
    let lane = || {
        let next = || queue.lock().expect("no lane panics").next();
        iter::from_fn(next)
            .filter_map(|(name, command)| run_whole(command).err().map(|_| name))
            .collect()
    };
    let failed: Vec<Vec<String>> = thread::scope(|scope| {
        [(); LANES].map(|()| scope.spawn(lane)).map(|it| it.join().expect("no lane panics")).into()
    });
    let failed = failed.concat();
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    Ok(())
}

/// Prints a program's output in one piece, when it ends.
fn run_whole(mut command: Command) -> Result<()> {
    let output = command.output().inspect_err(|error| eprintln!("cannot start cargo: {error}"))?;
    print!("{}", String::from_utf8_lossy(&[output.stderr, output.stdout].concat()));
    ensure!(output.status.success());
    Ok(())
}
