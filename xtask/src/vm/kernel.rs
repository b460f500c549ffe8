//! Fetches Debian's kernels. An apt state of its own needs no root, and works whichever
//! release this machine runs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::image;
use crate::shell::{command, printed_by, run, say};

/// Each series, and the package that depends on its current release.
const SERIES: [(&str, &str); 2] =
    [("6.1", "linux-image-cloud-amd64"), ("6.12", "linux-image-6.12-cloud-amd64")];
const ARCHIVE: &str = "http://deb.debian.org/debian-security bookworm-security main";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The modules that a guest may load, as shell patterns.
const MODULES: &str = "net/802 net/8021q net/bridge net/ipv4 net/ipv6 net/llc net/netfilter \
                       net/sched net/tls drivers/net/bonding drivers/net/tun.* drivers/net/veth.* \
                       lib/libcrc32c.*";

pub struct Kernel {
    pub series: &'static str,
    pub folder: PathBuf,
}

/// Keeps what it fetched in `cache`. Delete that to move on to newer releases.
pub fn fetch_all(cache: &Path) -> Result<Vec<Kernel>> {
    let kernels = SERIES.map(|(series, _)| Kernel { series, folder: cache.join(series) });
    if kernels.iter().all(|kernel| kernel.image().exists()) {
        return Ok(kernels.into());
    }
    say(&format!("Fetching Debian's kernels into {}", cache.display()));
    let apt = Apt::new(cache.join("apt"))?;
    for (kernel, (_, metapackage)) in kernels.iter().zip(SERIES) {
        kernel.unpack(&apt.download(metapackage)?)?;
    }
    fs::remove_dir_all(apt.folder)?;
    Ok(kernels.into())
}

impl Kernel {
    pub fn image(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    /// A part of an initramfs.
    pub fn modules(&self) -> PathBuf {
        self.folder.join("modules.cpio")
    }

    fn unpack(&self, package: &Path) -> Result<()> {
        image::empty_folder(&self.folder)?;
        let [whole, root] = ["package", "root"].map(|name| self.folder.join(name));
        run(command("dpkg-deb --extract").arg(package).arg(&whole))?;
        let release = fs::read_dir(whole.join("lib/modules"))?.next().context("no modules")??;
        let release = release.file_name().display().to_string();
        ensure!(
            release.starts_with(&format!("{}.", self.series)),
            "Debian's package holds Linux {release}, not {}",
            self.series
        );
        let script = format!(
            r#"modules="$PWD/root/lib/modules/$0"
            mkdir -p "$modules"
            cd "package/lib/modules/$0/kernel"
            cp -R --parents {MODULES} "$modules"
            find "$modules" -name '*.xz' -exec busybox unxz {{}} +"#
        );
        run(command("sh -ec").args([&script, &release]).current_dir(&self.folder))?;
        run(command("busybox depmod -b").arg(&root).arg(&release))?;
        image::archive(&root, &self.modules())?;
        // Last, because it marks the folder as complete.
        fs::rename(whole.join(format!("boot/vmlinuz-{release}")), self.image())?;
        Ok([whole, root].iter().try_for_each(fs::remove_dir_all)?)
    }
}

struct Apt {
    folder: PathBuf,
}

impl Apt {
    fn new(folder: PathBuf) -> Result<Self> {
        image::empty_folder(&folder)?;
        fs::create_dir(folder.join("lists"))?;
        let source = format!("deb [arch=amd64 signed-by={KEYRING}] {ARCHIVE}\n");
        fs::write(folder.join("sources.list"), source)?;
        fs::write(folder.join("status"), "")?;
        // The machine's other settings, such as a proxy, still apply. Its hooks would need root.
        let settings = format!(
            r#"Dir::Etc::SourceList "{0}/sources.list";
            Dir::Etc::SourceParts "/dev/null";
            Dir::State::Lists "{0}/lists";
            Dir::State::Status "{0}/status";
            Dir::Cache "{0}";
            Acquire::Languages "none";
            Acquire::Retries "3";
            APT::Sandbox::User "root";
            #clear APT::Update;
            "#,
            folder.display()
        );
        fs::write(folder.join("apt.conf"), settings)?;
        let apt = Self { folder };
        run(&mut apt.command("apt-get -qq --error-on=any update"))?;
        Ok(apt)
    }

    /// Fetches the kernel package that `metapackage` depends on.
    fn download(&self, metapackage: &str) -> Result<PathBuf> {
        let relations = printed_by(self.command("apt-cache depends").arg(metapackage))?;
        let package = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let package = package.with_context(|| format!("{metapackage} names no kernel"))?;
        run(self.command("apt-get -qq download").arg(package))?;
        let mut files = fs::read_dir(&self.folder)?.flatten();
        let file = files.find(|file| file.file_name().to_string_lossy().starts_with(package));
        Ok(file.with_context(|| format!("apt-get did not fetch {package}"))?.path())
    }

    fn command(&self, line: &str) -> Command {
        let mut apt = command(line);
        apt.args(["--config-file", "apt.conf"]).current_dir(&self.folder).env("LC_ALL", "C");
        apt
    }
}
