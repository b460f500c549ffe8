//! Lists this host's TCP connections through sock_diag(7).

use std::{
    io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use bytemuck::{Pod, Zeroable};
use rtnetlink::{
    packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR},
    sys::{Socket, protocols::NETLINK_SOCK_DIAG},
};

use crate::net;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HALF_OPEN: u8 = 3;
const FIN_WAIT2: u8 = 5;
/// Established, half-open, both FIN waits, CLOSE_WAIT, LAST_ACK and closing.
const STATES: u32 = 1 << 1 | 1 << HALF_OPEN | 1 << 4 | 1 << FIN_WAIT2 | 1 << 8 | 1 << 9 | 1 << 11;

pub struct Connection {
    pub client: SocketAddr,
    pub local: SocketAddr,
    /// False once its owner has closed it and the client has had everything, and for a
    /// handshake that has stalled, as a spoofed one does.
    pub is_open: bool,
}

/// The kernel leaves out those with other local `ports`, which saves much of their cost.
pub fn for_each(ports: &RangeInclusive<u16>, mut visit: impl FnMut(Connection)) -> io::Result<()> {
    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    // IPv6 sockets also hold the IPv4 connections of a dual-stack listener.
    dump(&socket, libc::AF_INET, ports, &mut visit)?;
    match dump(&socket, libc::AF_INET6, ports, &mut visit) {
        // A kernel without IPv6.
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(()),
        other => other,
    }
}

/// `nlmsghdr`, `inet_diag_req_v2`, and an attribute.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Request {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    socket: [u32; 12],
    filter: [u16; 10],
}

/// `inet_diag_msg`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    family: u8,
    state: u8,
    timer: u8,
    retransmissions: u8,
    local_port: [u8; 2],
    remote_port: [u8; 2],
    local: [u8; 16],
    remote: [u8; 16],
    unused: [u32; 7],
    inode: u32,
}

fn dump(
    socket: &Socket,
    family: i32,
    ports: &RangeInclusive<u16>,
    visit: &mut impl FnMut(Connection),
) -> io::Result<()> {
    let request = Request {
        length: size_of::<Request>() as u32,
        kind: SOCK_DIAG_BY_FAMILY,
        flags: NLM_F_REQUEST | NLM_F_DUMP,
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        states: STATES,
        filter: filter(ports),
        ..Request::default()
    };
    socket.send(bytemuck::bytes_of(&request), 0)?;
    let mut datagram = Vec::with_capacity(32 * 1024);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        for message in net::messages(&datagram) {
            if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                return match read::<i32>(message.payload())? {
                    0 => Ok(()),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            visit(read::<Entry>(message.payload())?.connection());
        }
    }
}

/// Two comparisons. Each steps on eight bytes if it holds, or else jumps past the end, which rejects.
fn filter(ports: &RangeInclusive<u16>) -> [u16; 10] {
    const BYTECODE: u16 = 1;
    const AT_LEAST: u16 = u16::from_ne_bytes([2, 8]);
    const AT_MOST: u16 = u16::from_ne_bytes([3, 8]);
    [20, BYTECODE, AT_LEAST, 20, 0, *ports.start(), AT_MOST, 12, 0, *ports.end()]
}

impl Entry {
    fn connection(&self) -> Connection {
        let end = |address: [u8; 16], port| {
            let ip = match (self.family.into(), address) {
                (libc::AF_INET, [a, b, c, d, ..]) => IpAddr::from([a, b, c, d]),
                _ => IpAddr::from(address).to_canonical(),
            };
            SocketAddr::new(ip, u16::from_be_bytes(port))
        };
        Connection {
            client: end(self.remote, self.remote_port),
            local: end(self.local, self.local_port),
            is_open: match self.state {
                HALF_OPEN => self.retransmissions < 2,
                FIN_WAIT2 => self.inode != 0,
                _ => true,
            },
        }
    }
}

fn read<T: Pod>(payload: &[u8]) -> io::Result<T> {
    let bytes = payload.get(..size_of::<T>()).ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(bytemuck::pod_read_unaligned(bytes))
}
