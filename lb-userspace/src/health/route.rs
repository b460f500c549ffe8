//! How a probe reaches its target.

use std::{any::Any, io, net::IpAddr, sync::Arc};

use socket2::Socket;

use crate::config::{Endpoint, Forward};

/// Where a probe goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// An address that the kernel's own routes lead to.
    Direct(IpAddr),
    Tunnel(Tunnel),
}

/// The road that clients take: to a VIP, forwarded to one chosen backend.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tunnel {
    pub vip: IpAddr,
    pub pool: Arc<str>,
    pub backend: Endpoint,
    pub forward: Forward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
    /// Echo requests on a raw socket. No other probe in flight has the same identifier.
    Icmp {
        identifier: u16,
    },
}

/// Prepares a probe's socket for its target.
pub trait Route: Send + Sync + 'static {
    /// `socket` is new, unbound, non-blocking and of the family of [`Target::address`].
    ///
    /// An error of kind `HostUnreachable` or `NetworkUnreachable` fails the check. Any other
    /// is the balancer's own, and the probe is tried again.
    fn open(&self, target: &Target, socket: &Socket, transport: Transport) -> io::Result<Passage>;
}

/// An open way to a target.
pub struct Passage {
    /// The address to dial: the target's own, or a stand-in for it.
    pub dial: IpAddr,
    /// Dropped when the probe is over, after its socket is closed.
    pub guard: Box<dyn Any + Send + Sync>,
}

/// The route of a process that has no tunnels.
pub struct Direct;

impl Target {
    /// The address at which the backend sees the probe arrive.
    pub fn address(&self) -> IpAddr {
        match self {
            Self::Direct(address) => *address,
            Self::Tunnel(tunnel) => tunnel.vip,
        }
    }
}

impl Route for Direct {
    fn open(&self, target: &Target, _: &Socket, _: Transport) -> io::Result<Passage> {
        match target {
            Target::Direct(address) => Ok(Passage { dial: *address, guard: Box::new(()) }),
            Target::Tunnel(_) => {
                Err(io::Error::new(io::ErrorKind::Unsupported, "this process has no tunnels"))
            }
        }
    }
}
