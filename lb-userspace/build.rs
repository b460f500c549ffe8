//! Builds the eBPF objects that the library embeds, and the code of the gRPC API.

mod ebpf_cargo;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

const OBJECTS: [&str; 3] = ["balancer", "agent", "driver"];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=proto/lodestone/agent");
    tonic_prost_build::compile_fds(protox::compile(
        ["lodestone/agent/v1/agent.proto"],
        ["proto"],
    )?)?;
    let etcd = protox::compile(["etcd/etcd.proto"], ["proto"])?;
    tonic_prost_build::configure().build_server(false).compile_fds(etcd)?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    build_api(&out_dir)?;
    build_ebpf(out_dir)
}

fn build_api(out_dir: &Path) -> Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).open_file("lodestone/v1/balancer.proto")?;
    fs::write(out_dir.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .type_attribute(".lodestone.v1.Event", "#[derive(serde::Deserialize)] #[serde(default)]")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

fn build_ebpf(out_dir: PathBuf) -> Result<()> {
    for source in ["../lb-ebpf", "../lb-common"] {
        println!("cargo::rerun-if-changed={source}");
    }
    check_tools()?;
    let target_dir = out_dir.ancestors().nth(4).context("OUT_DIR is too shallow")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.arg("build").env_remove("RUSTC_WORKSPACE_WRAPPER");
    let built = ebpf_cargo::aim(&mut cargo, &env::var("CARGO_CFG_TARGET_ARCH")?, target_dir);
    ensure!(cargo.status()?.success(), "the eBPF programs did not build");
    for object in OBJECTS {
        fs::copy(built.join(object), out_dir.join(object))?;
    }
    Ok(())
}

/// `cargo install` brings neither, and the compiler's own errors do not say what to do.
fn check_tools() -> Result<()> {
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let core =
        Path::new(str::from_utf8(&sysroot)?.trim()).join("lib/rustlib/src/rust/library/core");
    ensure!(core.exists(), "rust-src is missing: run `rustup component add rust-src`");
    ensure!(
        Command::new("bpf-linker").arg("--version").output().is_ok(),
        "bpf-linker is missing: run `cargo install bpf-linker@0.10.4 --locked`"
    );
    Ok(())
}
