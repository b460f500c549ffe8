//! Makes a Debian package of a built binary and the files in packaging/.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::shell::{command, output, printed_by};

/// From the checkout, to a folder of the package.
const FILES: &[(&str, &str)] = &[
    ("packaging/debian/.", "DEBIAN"),
    ("packaging/systemd/.", "lib/systemd/system"),
    ("packaging/prometheus/alerts.yml", "usr/share/doc/lodestone/examples"),
    ("packaging/lodestone.toml", "usr/share/doc/lodestone/examples"),
    ("README.md", "usr/share/doc/lodestone"),
    ("CHANGELOG.md", "usr/share/doc/lodestone"),
    ("LICENSE-APACHE", "usr/share/doc/lodestone"),
    ("LICENSE-MIT", "usr/share/doc/lodestone"),
    ("docs", "usr/share/doc/lodestone"),
    ("lb-userspace/proto", "usr/share/lodestone"),
];

/// What `lodestone generate` prints, and where it goes.
const GENERATED: &[(&str, &str)] = &[
    ("completions bash", "usr/share/bash-completion/completions/lodestone"),
    ("completions fish", "usr/share/fish/vendor_completions.d/lodestone.fish"),
    ("completions zsh", "usr/share/zsh/vendor-completions/_lodestone"),
    ("schema", "usr/share/lodestone/config.schema.json"),
];

/// Writes the package into `folder`, and returns its path.
pub fn build(binary: &Path, folder: &Path, compression: &str) -> Result<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let root = folder.join("root");
    if root.exists() {
        fs::remove_dir_all(&root)?;
    }
    let make = |folder: &str| fs::create_dir_all(root.join(folder)).map(|()| root.join(folder));
    for (file, folder) in FILES {
        printed_by(command("cp -R").arg(checkout.join(file)).arg(make(folder)?))?;
    }
    make("etc/lodestone")?;
    fs::copy(binary, make("usr/bin")?.join("lodestone"))?;

    let generate = || std::process::Command::new(binary);
    for (what, file) in GENERATED {
        let text = printed_by(generate().arg("generate").args(what.split(' ')))?;
        let (folder, name) = file.rsplit_once('/').context("a file in a folder")?;
        fs::write(make(folder)?.join(name), text + "\n")?;
    }
    let manual = make("usr/share/man/man1")?;
    printed_by(generate().args(["generate", "man"]).arg(&manual))?;
    printed_by(command("gzip -9 --no-name --recursive").arg(manual))?;

    let (version, architecture) = (env!("CARGO_PKG_VERSION"), output("dpkg --print-architecture")?);
    let control = root.join("DEBIAN/control");
    let fields = fs::read_to_string(&control)?;
    fs::write(
        control,
        fields.replace("{version}", version).replace("{architecture}", &architecture),
    )?;
    printed_by(command("chmod -R u+rwX,go=rX").arg(&root))?;

    let package = folder.join(format!("lodestone_{version}_{architecture}.deb"));
    let mut dpkg = command(&format!("dpkg-deb --root-owner-group -Z{compression} --build"));
    printed_by(dpkg.arg(&root).arg(&package))?;
    fs::remove_dir_all(root)?;
    Ok(package)
}
