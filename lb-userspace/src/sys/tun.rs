//! Makes a TUN device (`TUNSETIFF`).

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
};

use nix::{errno::Errno, net::if_::if_nametoindex};

use super::interface_request::interface_request;

/// Returns a non-blocking file of bare IP packets, and the index of the device, which lasts as
/// long as the file. The kernel puts a free number in place of a `%d` in `name`.
pub fn create(name: &str) -> io::Result<(File, u32)> {
    let mut options = File::options();
    let file =
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let mut request = interface_request(name)?;
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: this ioctl reads and writes one `ifreq`, and keeps no pointer to it.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    let name: Vec<u8> = request.ifr_name.iter().map(|c| *c as u8).take_while(|c| *c != 0).collect();
    Ok((file, if_nametoindex(name.as_slice())?))
}
