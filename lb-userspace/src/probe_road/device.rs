//! The TUN device, and the stand-in addresses that are routed into it.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    num::NonZeroU32,
    os::fd::OwnedFd,
};

use anyhow::Context;
use ipnet::IpNet;
use socket2::Socket;
use tokio::io::unix::AsyncFd;

use crate::{
    net::{Netlink, OwnRoute},
    sys::{readiness::readiness, tun},
};

/// 1,024 blocks of the reserved 240.0.0.0/4 start here, away from its busier bottom end.
const IPV4_BLOCKS: Ipv4Addr = Ipv4Addr::new(248, 0, 0, 0);
/// The discard-only prefix (RFC 6666).
const IPV6_BLOCKS: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0);
/// The `local` table comes before every policy rule, and routing daemons leave it alone.
const TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
const QUEUED_PACKETS: u32 = 8192;

/// It goes when the process does, and its routes with it.
pub struct Device {
    file: File,
    readiness: AsyncFd<OwnedFd>,
    index: u32,
    has_ipv6: bool,
}

impl Device {
    pub fn create() -> anyhow::Result<Self> {
        let (file, index) = tun::create("lodestone%d").context(
            "cannot make the TUN device that health checks need; run `modprobe tun`, or give the \
             container /dev/net/tun",
        )?;
        let mut device = Self { readiness: readiness(&file)?, file, index, has_ipv6: false };
        let netlink = Netlink::open()?;
        netlink.set_up(index, QUEUED_PACKETS).context("cannot bring up the TUN device")?;
        let route = |is_ipv6, length| {
            let prefix = IpNet::new_assert(device.stand_in(is_ipv6, 0), length);
            netlink.add_route(OwnRoute { table: TABLE, prefix, link: index })
        };
        route(false, 16).context("cannot add a route to the TUN device")?;
        device.has_ipv6 = route(true, 112).is_ok();
        Ok(device)
    }

    /// The device's index sets the block, so that two daemons on a host do not meet.
    pub fn stand_in(&self, is_ipv6: bool, number: u16) -> IpAddr {
        if is_ipv6 {
            let offset = u128::from(self.index) << 16 | u128::from(number);
            Ipv6Addr::from_bits(IPV6_BLOCKS.to_bits() | offset).into()
        } else {
            let offset = (self.index % 1024) << 16 | u32::from(number);
            Ipv4Addr::from_bits(IPV4_BLOCKS.to_bits() | offset).into()
        }
    }

    /// Ensures that nothing the socket sends can leave by another device, whatever the routes say.
    pub fn confine(&self, socket: &Socket, is_ipv6: bool) -> io::Result<()> {
        if is_ipv6 && !self.has_ipv6 {
            return Err(io::Error::other(
                "IPv6 is off on new devices; set net.ipv6.conf.default.disable_ipv6 = 0, and restart",
            ));
        }
        // The option is the same for both families.
        socket.bind_device_by_index_v4(NonZeroU32::new(self.index))
    }

    pub async fn read(&self, packet: &mut [u8]) -> io::Result<usize> {
        self.readiness.async_io(tokio::io::Interest::READABLE, |_| (&self.file).read(packet)).await
    }

    pub fn write(&self, packet: &[u8]) -> io::Result<()> {
        (&self.file).write(packet).map(drop)
    }
}
