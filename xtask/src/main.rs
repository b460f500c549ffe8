//! `cargo xtask`. It builds with nothing but cargo, because it installs everything else.

#[path = "../../lb-userspace/ebpf_cargo.rs"]
mod ebpf_cargo;
mod fuzz;
mod package;
mod setup;
mod test;
mod vm;

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use clap::Parser;
use xtask::shell;

use crate::shell::{cargo, hand_over, root_runner, run};

/// Sets up, demonstrates, tests and measures Lodestone. Each command installs what it lacks,
/// and uses sudo only for system packages and for what runs in network namespaces.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that the other commands need
    Setup,
    /// Balance real HTTP traffic in network namespaces, and drain and kill backends
    Demo {
        /// Leave it running afterwards, to play with
        #[arg(long)]
        keep: bool,
    },
    /// Check formatting and lints, then run every test
    Test {
        /// Run only the tests whose names hold this text, and no lints
        filter: Option<String>,
        /// Run only the tests on Debian's kernels, in QEMU
        #[arg(long)]
        kernels: bool,
    },
    /// Feed the parsers damaged addresses, configs, reports, stored state and packets
    Fuzz {
        /// Run only the tests whose names start with `fuzz_` and this text
        name: Option<String>,
        #[arg(long, default_value_t = 300)]
        seconds: u64,
        /// The first seed, to repeat a run [default: from the clock]
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Build a static binary and a .deb, in target/package
    Package {
        /// Then serve traffic with it, and with `cargo install --git` of the last commit
        #[arg(long)]
        test: bool,
    },
    /// Time a failover under BIRD, FRR and keepalived; `failover --help` has the options
    #[command(disable_help_flag = true)]
    Failover {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Break everything around 10,000 connections, and count those lost; `chaos --help` has the options
    #[command(disable_help_flag = true)]
    Chaos {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Time a packet through the XDP program, or else `control`, `paths`, `soak` or `proxy`
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

fn main() -> ExitCode {
    match perform(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<()> {
    env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    match task {
        Task::Setup => {
            setup::for_tests()?;
            shell::say("Everything is installed");
            Ok(())
        }
        Task::Demo { keep } => {
            setup::for_demo()?;
            let demo = build("--bin demo", "demo")?;
            hand_over(root_runner()?.arg(demo).args(keep.then_some("--keep")))
        }
        Task::Test { filter, kernels } => {
            setup::for_tests()?;
            if !kernels {
                if filter.is_none() {
                    test::lint()?;
                }
                test::run_tests(filter.as_deref())?;
            }
            vm::run_tests(filter.as_deref())
        }
        Task::Fuzz { name, seconds, seed } => {
            setup::ebpf_toolchain()?;
            fuzz::run_for(Duration::from_secs(seconds), seed, &name.unwrap_or_default())
        }
        Task::Package { test } => {
            setup::for_package()?;
            let binary = package::build()?;
            if test {
                setup::for_tests()?;
                package::test(&binary)?;
            }
            Ok(())
        }
        Task::Failover { options } => {
            setup::for_failover()?;
            let failover = build("--example failover", "examples/failover")?;
            hand_over(root_runner()?.args(["nice", "-n", "-20"]).arg(failover).args(options))
        }
        Task::Chaos { options } => {
            setup::for_demo()?;
            let chaos = build("--example chaos", "examples/chaos")?;
            hand_over(root_runner()?.arg(chaos).args(options))
        }
        Task::Bench { options } => bench(&options),
    }
}

fn bench(options: &[String]) -> Result<()> {
    // Time that other processes took would be counted as the product's.
    let mut command = root_runner()?;
    command.args(["nice", "-n", "-20"]);
    match options.first().map(String::as_str) {
        Some("proxy") => {
            setup::for_whole_benchmarks()?;
            command.arg(build("--example proxy-bench", "examples/proxy-bench")?);
            return hand_over(command.arg("--binary").arg(package::binary()?).args(&options[1..]));
        }
        Some("control" | "paths" | "soak") => {
            setup::for_whole_benchmarks()?;
            command.arg("env").arg(format!("LAB_LODESTONE={}", package::binary()?.display()));
        }
        _ => setup::for_benchmark()?,
    }
    hand_over(command.arg(build("--example bench", "examples/bench")?).args(options))
}

/// The dev profile serves the benchmark too: it times only eBPF, which is always optimised.
fn build(target: &str, file: &str) -> Result<PathBuf> {
    shell::say("Building");
    run(&mut cargo(&format!("build --workspace --bin lab-lodestone {target}")))?;
    Ok(env::current_exe()?.with_file_name(file))
}
