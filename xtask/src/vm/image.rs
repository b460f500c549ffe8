//! A guest's whole file system: an initramfs of this machine's programs and their libraries.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};

use crate::shell::{command, find_program, run};

/// What tests call. Busybox stands in for the rest, `modprobe` included.
const TOOLS: &[&str] =
    &["busybox", "ethtool", "ip", "nft", "nginx", "sed", "sh", "ss", "sysctl", "tc"];

const BOOT: &str = "#!/usr/bin/sh
export PATH=/usr/bin:/bin
/usr/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
modprobe tun
";

/// The guest finds `programs` on its path, runs `script`, and switches itself off.
pub fn build<'a>(
    folder: &Path,
    programs: impl Iterator<Item = &'a Path>,
    script: &str,
) -> Result<PathBuf> {
    let root = folder.join("root");
    empty_folder(&root)?;
    for name in ["bin", "dev", "etc", "proc", "run", "sbin", "sys", "tmp", "usr/bin"] {
        fs::create_dir_all(root.join(name))?;
    }
    for tool in TOOLS {
        install(&find_program(tool).with_context(|| format!("{tool} is missing"))?, &root)?;
    }
    for program in programs {
        install(program, &root)?;
    }
    // The kernel calls this to load a module.
    symlink("/usr/bin/busybox", root.join("sbin/modprobe"))?;
    fs::write(root.join("etc/passwd"), "root:x:0:0::/:/usr/bin/sh\n")?;
    fs::write(root.join("etc/group"), "root:x:0:\n")?;
    // `stty` waits until the console has sent everything.
    fs::write(root.join("init"), format!("{BOOT}{script}stty sane\npoweroff -f\n"))?;
    fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;

    let image = folder.join("programs.cpio");
    archive(&root, &image)?;
    fs::remove_dir_all(root)?;
    Ok(image)
}

pub fn archive(root: &Path, to: &Path) -> Result<()> {
    let script = "find . | busybox cpio -o -H newc -R 0:0";
    run(command("sh -c").arg(script).current_dir(root).stdout(File::create(to)?))
}

/// The kernel unpacks archives that follow each other into one file system.
pub fn join(archives: &[&Path], to: &Path) -> Result<()> {
    run(command("cat").args(archives).stdout(File::create(to)?))
}

pub fn empty_folder(folder: &Path) -> io::Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)
}

fn install(program: &Path, root: &Path) -> Result<()> {
    copy(program, &root.join("usr/bin").join(program.file_name().unwrap_or_default()))?;
    // It fails on a static program, which needs no library.
    let listing = command("ldd").arg(program).stderr(Stdio::null()).output()?.stdout;
    let listing = String::from_utf8(listing)?;
    for library in listing.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
        copy(&Path::new("/").join(library), &root.join(library))?;
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}
