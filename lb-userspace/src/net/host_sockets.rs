//! The sockets that programs on this host have open.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use crate::config::Protocol;

const TCP_ESTABLISHED: &str = "01";
const TCP_LISTEN: &str = "0A";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HostSocket {
    pub protocol: Protocol,
    pub local: SocketAddr,
    /// A TCP listener or an unconnected UDP socket, rather than one end of a connection.
    pub is_listener: bool,
    pub inode: u64,
}

/// Listeners and open connections in the calling thread's network namespace.
pub(super) fn read() -> io::Result<Vec<HostSocket>> {
    use Protocol::{Tcp, Udp};
    let mut sockets = Vec::new();
    for (table, protocol) in [("tcp", Tcp), ("tcp6", Tcp), ("udp", Udp), ("udp6", Udp)] {
        let file = match File::open(format!("/proc/thread-self/net/{table}")) {
            // A kernel without IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            sockets.extend(HostSocket::parse(&line?, protocol));
        }
    }
    Ok(sockets)
}

impl HostSocket {
    /// Whether a packet to `ip` can reach it. `[::]` is taken to cover IPv4, as it does by default.
    pub fn covers(&self, ip: IpAddr) -> bool {
        let own = self.local.ip();
        own == ip || own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4())
    }

    /// The name of a process that has it open, if we may see that. Reads all of /proc.
    pub fn program(&self) -> Option<String> {
        let wanted = PathBuf::from(format!("socket:[{}]", self.inode));
        fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let mut files = fs::read_dir(process.path().join("fd")).ok()?.flatten();
            files.find(|file| fs::read_link(file.path()).is_ok_and(|target| target == wanted))?;
            Some(fs::read_to_string(process.path().join("comm")).ok()?.trim().to_owned())
        })
    }

    fn parse(line: &str, protocol: Protocol) -> Option<Self> {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (address, port) = fields.get(1)?.split_once(':')?;
        let is_listener = match (protocol, *fields.get(3)?) {
            (_, TCP_ESTABLISHED) => false,
            (Protocol::Tcp, TCP_LISTEN) | (Protocol::Udp, _) => true,
            _ => return None,
        };
        let local = SocketAddr::new(parse_address(address)?, u16::from_str_radix(port, 16).ok()?);
        Some(Self { protocol, local, is_listener, inode: fields.get(9)?.parse().ok()? })
    }
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn parse_address(hex: &str) -> Option<IpAddr> {
    let mut bytes = Vec::with_capacity(16);
    for start in (0..hex.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(hex.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => Some(v4.into()),
        Err(bytes) => Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
    }
}
