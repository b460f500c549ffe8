//! Installs what is missing, and nothing else.

use std::{env, fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::shell::{as_root, cargo, cargo_bin, command, is_installed, output, run, say, succeeds};

/// The newest release that links with rustc's own LLVM, and so needs no system package.
const BPF_LINKER: &str = "bpf-linker@0.10.4";
/// The newest release that Debian 12's Go can build.
const GRPCURL_MODULE: &str = "github.com/fullstorydev/grpcurl/cmd/grpcurl@v1.8.9";

/// A program, and the Debian package that has it.
type Tool = (&'static str, &'static str);

const LAB_TOOLS: &[Tool] = &[("ip", "iproute2")];
const DEMO_TOOLS: &[Tool] = &[
    ("curl", "curl"),
    ("ethtool", "ethtool"),
    ("nginx", "nginx-light"),
    ("nsenter", "util-linux"),
];
const TEST_TOOLS: &[Tool] = &[
    ("bpftool", "bpftool"),
    ("busybox", "busybox-static"),
    ("chromium", "chromium"),
    ("dig", "dnsutils"),
    ("etcd", "etcd-server"),
    ("etcdctl", "etcd-client"),
    ("jsonschema", "python3-jsonschema"),
    ("nft", "nftables"),
    ("ping", "iputils-ping"),
    ("promtool", "prometheus"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("setpriv", "util-linux"),
    ("sysctl", "procps"),
    ("systemd-analyze", "systemd"),
    ("tcpdump", "tcpdump"),
    ("tmux", "tmux"),
    ("tshark", "tshark"),
];
const HTTP_TOOLS: &[Tool] = &[("h2load", "nghttp2-client"), ("openssl", "openssl"), ("wrk", "wrk")];

const ROUTING_TOOLS: &[Tool] = &[("bird", "bird2"), ("keepalived", "keepalived"), ("vtysh", "frr")];

/// Programs whose packages start a service that the lab does not need, each with that service.
const SERVICES: &[(&str, &str)] = &[
    ("bird", "bird"),
    ("etcd", "etcd"),
    ("haproxy", "haproxy"),
    ("keepalived", "keepalived"),
    ("nginx", "nginx"),
    ("promtool", "prometheus"),
    ("vtysh", "frr"),
];

pub fn for_benchmark() -> Result<()> {
    ebpf_toolchain()?;
    packages(LAB_TOOLS)
}

pub fn for_package() -> Result<()> {
    ebpf_toolchain()?;
    packages(&[("dpkg-deb", "dpkg")])
}

pub fn for_whole_benchmarks() -> Result<()> {
    ebpf_toolchain()?;
    packages(
        &[LAB_TOOLS, DEMO_TOOLS, HTTP_TOOLS, &[("haproxy", "haproxy"), ("nft", "nftables")]]
            .concat(),
    )
}

pub fn for_demo() -> Result<()> {
    ebpf_toolchain()?;
    packages(&[LAB_TOOLS, DEMO_TOOLS].concat())
}

pub fn for_failover() -> Result<()> {
    ebpf_toolchain()?;
    packages(&[LAB_TOOLS, DEMO_TOOLS, ROUTING_TOOLS].concat())
}

pub fn for_tests() -> Result<()> {
    ebpf_toolchain()?;
    packages(&[LAB_TOOLS, DEMO_TOOLS, HTTP_TOOLS, TEST_TOOLS, ROUTING_TOOLS].concat())?;
    packages(&[(crate::vm::KEYRING, "debian-archive-keyring")])?;
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !succeeds(&format!("cargo {subcommand} --version")) {
            say(&format!("Installing {component} with rustup"));
            run(command("rustup component add").arg(component))?;
        }
    }
    grpcurl()
}

pub fn ebpf_toolchain() -> Result<()> {
    rust_src()?;
    if !is_installed("bpf-linker") {
        say(&format!("Installing {BPF_LINKER}, which links eBPF programs, with cargo"));
        run(cargo("install --locked").arg(BPF_LINKER))?;
    }
    Ok(())
}

fn rust_src() -> Result<()> {
    let rustlib = Path::new(&output("rustc --print sysroot")?).join("lib/rustlib");
    if rustlib.join("src/rust/library/core").exists() {
        return Ok(());
    }
    say("Installing rust-src, from which `core` is built for eBPF, with rustup");
    if succeeds("rustup component add rust-src") {
        return Ok(());
    }
    ensure!(
        is_installed("micromamba"),
        "`rustup component add rust-src` failed: run it to see why. Where rustup cannot download, \
         install micromamba, and rust-src will come from conda-forge"
    );
    say("rustup could not, so taking the same version from conda-forge");
    let version = output("rustc --version")?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    from_conda_forge(&format!("rust-src={version}"), "lib/rustlib/src", &rustlib)
}

/// Debian does not package it.
fn grpcurl() -> Result<()> {
    if is_installed("grpcurl") {
        return Ok(());
    }
    let bin = cargo_bin();
    if is_installed("micromamba") {
        say(&format!("Installing grpcurl from conda-forge into {}", bin.display()));
        return from_conda_forge("grpcurl", "bin/grpcurl", &bin);
    }
    packages(&[("go", "golang-go")])?;
    say(&format!("Installing grpcurl with Go into {}", bin.display()));
    run(command("go install").arg(GRPCURL_MODULE).env("GOBIN", bin))
}

/// Copies one file or folder of a package into `destination`.
fn from_conda_forge(package: &str, part: &str, destination: &Path) -> Result<()> {
    let prefix = env::temp_dir().join(format!("lodestone-setup-{}", std::process::id()));
    let mut create = command("micromamba create --yes --quiet --no-deps -c conda-forge --prefix");
    run(create.arg(&prefix).arg(package))?;
    fs::create_dir_all(destination)?;
    run(command("cp -R").arg(prefix.join(part)).arg(destination))?;
    Ok(fs::remove_dir_all(prefix)?)
}

fn packages(tools: &[Tool]) -> Result<()> {
    let (programs, packages): (Vec<_>, Vec<_>) =
        tools.iter().copied().filter(|(program, _)| !is_installed(program)).unzip();
    if programs.is_empty() {
        return Ok(());
    }
    ensure!(
        is_installed("apt-get"),
        "these programs are missing, and so is apt-get: {}. Install them with this system's \
         package manager, then run the command again",
        programs.join(", ")
    );
    say(&format!("Installing with apt-get, as root: {}", packages.join(" ")));
    let apt = "env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120";
    run(as_root(apt)?.arg("update"))?;
    run(as_root(apt)?.args(["install", "--no-install-recommends"]).args(packages))?;
    if Path::new("/run/systemd/system").exists() {
        for (_, service) in SERVICES.iter().filter(|(program, _)| programs.contains(program)) {
            say(&format!("Turning off the {service} service that its package just started"));
            run(as_root("systemctl disable --now")?.arg(service))?;
        }
    }
    Ok(())
}
