//! Detaches a pinned BPF link at once. Unpinning alone leaves that to the kernel's leisure.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::bpf_cmd;

pub fn detach(pin: &Path) -> io::Result<()> {
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let descriptor = bpf(bpf_cmd::BPF_OBJ_GET, path.as_ptr() as u64)?;
    // SAFETY: the kernel has just given us this descriptor.
    let link = unsafe { OwnedFd::from_raw_fd(descriptor) };
    bpf(bpf_cmd::BPF_LINK_DETACH, link.as_raw_fd() as u64).map(drop)
}

/// Both commands take one leading field; the kernel reads the rest as zero.
fn bpf(command: bpf_cmd, field: u64) -> io::Result<i32> {
    // SAFETY: the kernel reads eight bytes, and a path among them outlives the call.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw const field, 8) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
