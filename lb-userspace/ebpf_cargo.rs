//! How cargo is run on lb-ebpf. The build script and xtask's lint share it, so `core` is built once.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

const TARGET: &str = "bpfel-unknown-none";

/// Returns the folder in which the objects appear.
pub fn aim(cargo: &mut Command, host_arch: &str, target_dir: &Path) -> PathBuf {
    // Beside the profiles' folders, so that check, clippy and every build share one result.
    let folder = target_dir.join("bpf");
    let arch = format!("--cfg=bpf_target_arch=\"{host_arch}\"");
    // aya-build cannot select the v3 instruction set, which has atomics and 32-bit jumps.
    let flags = [&arch, "-Cdebuginfo=2", "-Clink-arg=--btf", "-Ctarget-cpu=v3"];
    cargo
        .args(["--package=lb-ebpf", "--bins", "--profile=ebpf", "-Zbuild-std=core"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&folder)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    folder.join(TARGET).join("ebpf")
}
