//! Sends and receives whole Ethernet frames (`AF_PACKET`).

use std::{
    io::{self, Read},
    time::{Duration, Instant},
};

use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

pub struct PacketSocket(Socket);

impl PacketSocket {
    /// A socket that receives nothing.
    pub fn sender() -> io::Result<Self> {
        Socket::new(Domain::PACKET, Type::RAW, None).map(Self)
    }

    /// A socket that also receives the frames of one type that arrive on `device`.
    pub fn listener(device: u32, ether_type: u16) -> io::Result<Self> {
        let socket = Self::sender()?;
        socket.0.bind(&address(device, ether_type))?;
        Ok(socket)
    }

    /// Never blocks: a full queue is an error.
    pub fn send(&self, device: u32, frame: &[u8]) -> io::Result<()> {
        // With no protocol given, the kernel takes the frame's own.
        self.0.send_to_with_flags(frame, &address(device, 0), libc::MSG_DONTWAIT).map(drop)
    }

    /// Returns the length of the next frame, or `None` at the deadline.
    pub fn receive(&self, frame: &mut [u8], deadline: Instant) -> io::Result<Option<usize>> {
        let left = deadline.saturating_duration_since(Instant::now());
        // A timeout that rounds down to zero would mean none.
        if left < Duration::from_millis(1) {
            return Ok(None);
        }
        self.0.set_read_timeout(Some(left))?;
        match (&self.0).read(frame) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            other => other.map(Some),
        }
    }
}

fn address(device: u32, ether_type: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of this platform's socket address types.
    let link = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    link.sll_family = libc::AF_PACKET as u16;
    link.sll_protocol = ether_type.to_be();
    link.sll_ifindex = device as i32;
    // SAFETY: the storage holds a `sockaddr_ll`, as its family and this length say.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) }
}
