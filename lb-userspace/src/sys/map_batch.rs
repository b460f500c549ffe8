//! Reads a BPF hash map thousands of entries at a time, which aya does not offer.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use aya::maps::MapData;
use bytemuck::Pod;

const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;
const BATCH: usize = 4096;

/// The `batch` member of `union bpf_attr`.
#[repr(C)]
struct Request {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    flags: [u64; 2],
}

/// Visits once each entry that is there throughout.
pub fn for_each<K: Pod, V: Pod>(map: &MapData, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
    use aya::maps::MapType::{Hash, LruHash};
    let info = map.info().map_err(io::Error::other)?;
    let sizes = (info.key_size() as usize, info.value_size() as usize);
    if !matches!(info.map_type(), Ok(Hash | LruHash)) || sizes != (size_of::<K>(), size_of::<V>()) {
        return Err(io::Error::other("the map has another layout"));
    }
    let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
    let mut bucket = 0_u32;
    loop {
        let position = &raw mut bucket as u64;
        let mut request = Request {
            from: position,
            next: position,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: BATCH as u32,
            map: map.fd().as_fd().as_raw_fd() as u32,
            flags: [0; 2],
        };
        // SAFETY: the kernel writes one bucket number and at most `count` keys and values,
        // whose sizes were checked above, and of which any bits are valid.
        let status = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                BPF_MAP_LOOKUP_BATCH,
                &raw mut request,
                size_of::<Request>(),
            )
        };
        let is_last = status != 0;
        if is_last && io::Error::last_os_error().raw_os_error() != Some(libc::ENOENT) {
            return Err(io::Error::last_os_error());
        }
        keys.iter()
            .zip(&values)
            .take(request.count as usize)
            .for_each(|(key, value)| visit(key, value));
        if is_last {
            return Ok(());
        }
    }
}
