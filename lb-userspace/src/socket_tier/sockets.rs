//! Binding the sockets that clients reach.

use std::{collections::BTreeMap, io, net::SocketAddr, os::fd::OwnedFd};

use anyhow::anyhow;
use socket2::{Domain, Socket, Type};

/// The kernel lowers it to `net.core.somaxconn`.
pub const BACKLOG: i32 = 65_535;

/// A non-blocking socket that shares its port, so that a reload can bind an address beside one
/// that overlaps it. [`check_free`] comes first.
pub fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    open(address, kind, true)
}

/// Sorts the sockets that an upgrade hands over.
pub fn by_address<T>(
    sockets: Vec<OwnedFd>,
    wrap: impl Fn(Socket) -> T,
) -> BTreeMap<SocketAddr, Vec<T>> {
    let mut sorted = BTreeMap::<_, Vec<_>>::new();
    for socket in sockets.into_iter().map(Socket::from) {
        if let Some(address) = socket.local_addr().ok().and_then(|it| it.as_socket()) {
            sorted.entry(address).or_default().push(wrap(socket));
        }
    }
    sorted
}

/// With SO_REUSEPORT, another process on this port would silently get half the clients. Nothing
/// can be told about a port that is among the addresses `held` by this one.
pub fn check_free<'a>(
    address: SocketAddr,
    kind: Type,
    mut held: impl Iterator<Item = &'a SocketAddr>,
) -> io::Result<()> {
    if held.any(|held| held.port() == address.port() && held.is_ipv4() == address.is_ipv4()) {
        return Ok(());
    }
    open(address, kind, false).map(drop)
}

/// Says why the config's `section` cannot have `address`, and what to do about it.
pub fn refusal(section: &str, address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => {
            "; stop what has it (`ss -ltunp` shows that), or choose another"
        }
        io::ErrorKind::AddrNotAvailable => "; write one of this host's addresses, or 0.0.0.0",
        io::ErrorKind::PermissionDenied => "; a port below 1024 needs CAP_NET_BIND_SERVICE",
        _ => "",
    };
    anyhow!("{section}: cannot listen on {address}: {error}{fix}")
}

fn open(address: SocketAddr, kind: Type, shares_port: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    if kind == Type::STREAM {
        socket.set_reuse_address(true)?;
        // Accepted connections inherit it.
        socket.set_tcp_nodelay(true)?;
    }
    socket.set_reuse_port(shares_port)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
