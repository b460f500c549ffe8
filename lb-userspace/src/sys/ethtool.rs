//! Reads a device's driver, offloads and queues (`SIOCETHTOOL`).

use std::{ffi::CStr, io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use super::interface_request::interface_request;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_STRINGS: u32 = 0x1b;
const GET_STRING_SET_INFO: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const GET_CHANNELS: u32 = 0x3c;
const FEATURE_NAMES: u32 = 4;
const WORDS_PER_NAME: usize = 8;

pub struct Feature {
    pub name: String,
    /// The driver cannot turn it off.
    pub is_fixed: bool,
}

pub struct Queues {
    pub used: u32,
    pub most: u32,
}

pub fn driver(device: &str) -> io::Result<String> {
    let mut info = [0; 49];
    info[0] = GET_DRIVER_INFO;
    // SAFETY: `struct ethtool_drvinfo` is 49 words long.
    unsafe { call(device, &mut info) }?;
    Ok(name(&info[1..=WORDS_PER_NAME]))
}

pub fn combined_queues(device: &str) -> io::Result<Queues> {
    let mut channels = [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: `struct ethtool_channels` is 9 words long.
    unsafe { call(device, &mut channels) }?;
    Ok(Queues { most: channels[4], used: channels[8] })
}

/// The offloads that are on.
pub fn active_features(device: &str) -> io::Result<Vec<Feature>> {
    let mut sets = [GET_STRING_SET_INFO, 0, 0, 0, 0];
    sets[2..4].copy_from_slice(&bytemuck::cast::<u64, [u32; 2]>(1 << FEATURE_NAMES));
    // SAFETY: `struct ethtool_sset_info` is 4 words, and one more for the one set asked about.
    unsafe { call(device, &mut sets) }?;
    let count = sets[4];

    let mut names = vec![GET_STRINGS, FEATURE_NAMES, count];
    names.resize(3 + count as usize * WORDS_PER_NAME, 0);
    // SAFETY: there is room for every name, and a kernel's number of features never changes.
    unsafe { call(device, &mut names) }?;

    // Each block covers 32 features: changeable, requested, active, never changed.
    let blocks = count.div_ceil(32);
    let mut states = vec![GET_FEATURES, blocks];
    states.resize(2 + blocks as usize * 4, 0);
    // SAFETY: the kernel writes no more blocks than the request says there is room for.
    unsafe { call(device, &mut states) }?;

    let is_set = |feature: usize, word: usize| {
        states[2 + feature / 32 * 4 + word] >> (feature % 32) & 1 == 1
    };
    let features = names[3..].chunks(WORDS_PER_NAME).enumerate();
    Ok(features
        .filter(|(feature, _)| is_set(*feature, 2))
        .map(|(feature, words)| Feature { name: name(words), is_fixed: !is_set(feature, 0) })
        .collect())
}

/// # Safety
///
/// `command` must have room for all that the kernel writes for the command in its first word.
unsafe fn call(device: &str, command: &mut [u32]) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut request = interface_request(device)?;
    request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: the request is valid, and the caller vouches for the buffer that it points to.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
    nix::errno::Errno::result(result).map(drop).map_err(io::Error::from)
}

fn name(words: &[u32]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(words)).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loopbacks_features_are_read_by_name() {
        let features = active_features("lo").unwrap();
        let is_fixed = |name| features.iter().find(|it| it.name == name).map(|it| it.is_fixed);
        assert_eq!(is_fixed("loopback"), Some(true));
        assert_eq!(is_fixed("rx-gro"), Some(false));
        assert_eq!(is_fixed("rx-vlan-hw-parse"), None);
    }
}
