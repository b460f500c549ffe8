//! Passes open files to another process.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

pub fn send(socket: &UnixStream, tag: u8, file: BorrowedFd) -> io::Result<()> {
    let (tag, files) = ([tag], [file.as_raw_fd()]);
    let (data, control) = ([IoSlice::new(&tag)], [ControlMessage::ScmRights(&files)]);
    sendmsg::<()>(socket.as_raw_fd(), &data, &control, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// One byte, and the file that came with it.
pub fn receive(socket: &UnixStream) -> io::Result<(u8, Option<OwnedFd>)> {
    let (mut tag, mut control) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut tag)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags)?;
    if message.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut file = None;
    for control in message.cmsgs()? {
        let ControlMessageOwned::ScmRights(received) = control else { continue };
        for descriptor in received {
            // SAFETY: the kernel has just opened it for this process, so nothing else owns it.
            file = Some(unsafe { OwnedFd::from_raw_fd(descriptor) });
        }
    }
    Ok((tag[0], file))
}
