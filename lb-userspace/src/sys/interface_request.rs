//! The argument of the ioctls that name a network device.

use std::{io, ptr};

pub(super) fn interface_request(name: &str) -> io::Result<libc::ifreq> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    if name.len() >= ifr_name.len() {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    ifr_name[..name.len()].copy_from_slice(bytemuck::cast_slice(name.as_bytes()));
    Ok(libc::ifreq {
        ifr_name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: ptr::null_mut() },
    })
}
