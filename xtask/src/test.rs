//! `cargo xtask test`.

use std::{
    env::{self, consts::ARCH},
    fs,
};

use anyhow::{Context, Result};

use crate::{
    shell::{cargo, cargo_as_root, run, say},
    vm::GUESTS_ONLY,
};

/// Lab tests mostly wait, so many more of them run at once than there are cores.
const LAB_THREADS: &str = "--test-threads=8";

pub fn lint() -> Result<()> {
    say("Checking the formatting");
    run(&mut cargo("fmt --all --check"))?;

    say("Linting for this machine");
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    run(&mut cargo(&format!("clippy --workspace --test {GUESTS_ONLY} -- -D warnings")))?;
    run(&mut cargo("check --locked --workspace"))?;

    say("Linting for eBPF");
    // The folder and flags of lb-userspace/build.rs, so that `core` is built only once.
    let arch = format!("--cfg=bpf_target_arch=\"{ARCH}\"");
    let flags = [&arch, "-Cdebuginfo=2", "-Clink-arg=--btf", "-Ctarget-cpu=v3"];
    let folder = env::current_exe()?.ancestors().nth(2).context("no target folder")?.join("bpf");
    run(cargo("clippy --locked --package lb-ebpf --lib --bins -Zbuild-std=core")
        .args(["--target=bpfel-unknown-none", "--profile=ebpf", "--target-dir"])
        .arg(folder)
        .args(["--", "-D", "warnings"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

pub fn run_tests(filter: Option<&str>) -> Result<()> {
    say("Building the tests");
    run(&mut cargo("test --locked --workspace --no-run"))?;

    say("Running the unit, property and doc tests");
    run(cargo("test --workspace --no-fail-fast --quiet --lib").args(filter))?;
    run(cargo("test --workspace --no-fail-fast --quiet --doc").args(filter))?;

    say("Running the packet and network tests");
    let mut lab_tests = cargo_as_root("test --workspace --no-fail-fast")?;
    for file in fs::read_dir("tests/tests")? {
        if let Some(program) = file?.path().file_stem().filter(|name| *name != GUESTS_ONLY) {
            lab_tests.arg("--test").arg(program);
        }
    }
    run(lab_tests.args(filter).args(["--", LAB_THREADS]))
}
