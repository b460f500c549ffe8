//! Keeps the program on the interfaces, by pinned links that outlive the daemon.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    programs::{
        ProgramError, Xdp,
        links::{FdLink, PinnedLink},
    },
    sys::SyscallError,
};

use super::pinned;
use crate::{
    config::{Keyword, XdpMode},
    net,
    plan::{Device, Host},
    sys,
};

pub struct Links {
    folder: PathBuf,
    mode: XdpMode,
    /// Links that carry this daemon's program, by file name; `None` until it attaches.
    ours: Option<BTreeSet<String>>,
    found_some: bool,
}

impl Links {
    pub fn adopt(folder: PathBuf, mode: XdpMode) -> Result<Self> {
        check_mode(&folder, mode)?;
        let found_some = !pinned_in(&folder)?.is_empty();
        Ok(Self { folder, mode, ours: None, found_some })
    }

    pub fn set_mode(&mut self, mode: XdpMode) {
        self.mode = mode;
    }

    pub fn is_wanted(&self) -> bool {
        self.ours.is_some()
    }

    /// An earlier daemon's program is still on the interfaces.
    pub fn has_predecessor(&self) -> bool {
        self.found_some && self.ours.is_none()
    }

    pub fn cover(&self, host: &Host) -> bool {
        !host.interfaces.is_empty() && self.ours.as_ref() == Some(&self.names(host))
    }

    /// Attaches to interfaces that have appeared, and leaves those that are gone.
    pub fn follow(&mut self, program: &mut Xdp, host: &Host) -> Result<()> {
        match &self.ours {
            Some(ours) if *ours != self.names(host) => self.attach(program, host),
            _ => Ok(()),
        }
    }

    /// Makes `program` the one on exactly the host's interfaces. Where there is a link it
    /// swaps the program, because detaching resets many NICs.
    pub fn attach(&mut self, program: &mut Xdp, host: &Host) -> Result<()> {
        let devices: BTreeSet<&Device> = host.interfaces.iter().map(|it| &it.device).collect();
        let wanted = self.names(host);
        let kept = pinned_in(&self.folder)?;

        // New links first, and unpinned: if a driver refuses, they vanish and nothing has changed.
        let mut new_links = Vec::new();
        for &device in devices.iter().filter(|device| !kept.contains(&self.name(device))) {
            new_links.push((device, self.create(program, device)?));
        }
        for &device in devices.iter().filter(|device| kept.contains(&self.name(device))) {
            let path = self.folder.join(self.name(device));
            if !swap(program, &path)
                .with_context(|| format!("cannot swap the program on {}", device.name))?
            {
                fs::remove_file(path)?;
                new_links.push((device, self.create(program, device)?));
            }
        }
        for (device, link) in new_links {
            link.pin(self.folder.join(self.name(device)))?;
        }
        for name in pinned_in(&self.folder)?.iter().filter(|name| !wanted.contains(*name)) {
            detach(&self.folder.join(name))?;
        }
        self.ours = Some(wanted);
        Ok(())
    }

    fn create(&self, program: &mut Xdp, device: &Device) -> Result<FdLink> {
        let mode = match self.mode {
            XdpMode::Native => aya::programs::XdpMode::Driver,
            XdpMode::Generic => aya::programs::XdpMode::Skb,
        };
        let refusal = |error: &io::Error| anyhow!(net::explain_xdp_refusal(&device.name, error));
        // On EINVAL aya tries netlink, whose attachment could not be pinned or swapped.
        let invalid = io::Error::from_raw_os_error(libc::EINVAL);
        match program.attach_to_if_index(device.index, mode) {
            Ok(id) => program.take_link(id)?.try_into().map_err(|_| refusal(&invalid)),
            Err(ProgramError::SyscallError(SyscallError { io_error, .. })) => {
                Err(refusal(&io_error))
            }
            Err(error) => Err(anyhow!(error).context(refusal(&invalid))),
        }
    }

    fn names(&self, host: &Host) -> BTreeSet<String> {
        host.interfaces.iter().map(|interface| self.name(&interface.device)).collect()
    }

    fn name(&self, device: &Device) -> String {
        format!("link-{}-{}", device.index, self.mode.name())
    }
}

/// The file names of the links in `folder`.
pub fn pinned_in(folder: &Path) -> Result<Vec<String>> {
    Ok(pinned::file_names(folder)?.into_iter().filter(|name| name.starts_with("link-")).collect())
}

pub fn detach_all(folder: &Path) -> Result<()> {
    pinned_in(folder)?.iter().try_for_each(|name| detach(&folder.join(name)))
}

/// A device takes one mode at a time, so a driver that refused the new one would be left with none.
pub fn check_mode(folder: &Path, mode: XdpMode) -> Result<()> {
    ensure!(
        pinned_in(folder)?.iter().all(|name| name.ends_with(mode.name())),
        "node.xdp_mode cannot become {mode} while the program is attached in the other mode. \
         Forwarding goes on as it is; to change the mode, run `lodestone detach` and start again"
    );
    Ok(())
}

/// False if the link has lost its device.
fn swap(program: &mut Xdp, path: &Path) -> Result<bool> {
    let link = FdLink::from(PinnedLink::from_pin(path)?);
    match program.attach_to_link(link.try_into()?) {
        Ok(id) => Ok(program.take_link(id).map(|_| true)?),
        Err(ProgramError::SyscallError(SyscallError { io_error, .. }))
            if io_error.raw_os_error() == Some(libc::ENOLINK) =>
        {
            Ok(false)
        }
        Err(error) => Err(error.into()),
    }
}

fn detach(path: &Path) -> Result<()> {
    sys::bpf_link::detach(path)
        .and_then(|()| fs::remove_file(path))
        .with_context(|| format!("cannot detach the link {}", path.display()))
}
