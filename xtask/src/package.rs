//! `cargo xtask package`.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use xtask::deb;

use crate::shell::{cargo, cargo_as_root, run, say, target_dir};

/// Builds the static binary that users get.
pub fn binary() -> Result<PathBuf> {
    say("Building a static binary");
    // Only the last link differs, so this shares its work with other release builds.
    run(cargo("rustc --locked --release --package lb-userspace --bin lodestone --")
        .args(["-Ctarget-feature=+crt-static", "-Cstrip=symbols"]))?;
    Ok(target_dir()?.join("release/lodestone"))
}

/// Returns the copy of the binary that lies beside the .deb.
pub fn build() -> Result<PathBuf> {
    let (built, folder) = (binary()?, target_dir()?.join("package"));
    let binary = folder.join("lodestone");
    fs::create_dir_all(&folder)?;
    fs::copy(built, &binary)?;
    let package = deb::build(&binary, &folder, "xz")?;
    say(&format!("Built {} and {}", binary.display(), package.display()));
    Ok(binary)
}

/// Runs the install tests on what users get. Too slow for every test run: two release builds.
pub fn test(packaged: &Path) -> Result<()> {
    say("Linting the builds that leave a tier out");
    for feature in ["", "dns", "proxy"] {
        let clippy = "clippy --locked --package lb-userspace --no-default-features";
        run(&mut cargo(&format!("{clippy} --features={feature} -- -D warnings")))?;
    }
    say("Installing the last commit with `cargo install --git`");
    let root = env::temp_dir().join(format!("lodestone-install-{}", std::process::id()));
    let url = format!("file://{}", env::current_dir()?.display());
    run(cargo("install --locked lb-userspace --git").args([&url, "--root"]).arg(&root))?;
    for binary in [packaged, &root.join("bin/lodestone")] {
        say(&format!("Serving traffic with {}", binary.display()));
        let mut tests = cargo_as_root("test --workspace --test install")?;
        run(tests.env("LAB_LODESTONE", binary))?;
    }
    Ok(fs::remove_dir_all(root)?)
}
