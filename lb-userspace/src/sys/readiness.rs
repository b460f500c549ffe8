//! Lets tokio wait for a file descriptor.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

/// Tells when `file` has something to read. It keeps the file open.
pub fn readiness(file: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let own = file.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}
