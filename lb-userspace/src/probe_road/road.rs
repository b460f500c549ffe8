//! Opens a way for each probe, and carries its packets.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use etherparse::{EtherType, Ethernet2Header};
use socket2::Socket;

use super::{
    device::Device,
    table::{LINGER, Probe, Table},
    translate::{Ends, Way, ends_of, pad, translate},
};
use crate::{
    dataplane::Replay,
    health::{Direct, Passage, Route, Target, Transport, Tunnel},
    net::{self, packet::split_frame},
    sys::packet_socket::PacketSocket,
    task::Task,
};

/// Fits a path MTU of 1280 with the largest tunnel header.
const MAX_SEGMENT: u32 = 1024;
/// More than the TUN's MTU.
const MAX_PACKET: usize = 2048;
const WAIT_FOR_ROOM: Duration = Duration::from_millis(1);
const MOST_WAITS: u32 = 100;

/// By device: how often it was waited for since it last took a frame.
type Patience = HashMap<u32, u32>;

/// The [`Route`] of a balancer. Clones share one TUN device, which goes with the last of them.
#[derive(Clone)]
pub struct ProbeRoad {
    shared: Arc<Shared>,
    _carrier: Arc<Task>,
    /// Set if probes are padded. It holds the length of the last.
    padding: Option<Arc<AtomicU32>>,
}

struct Shared {
    device: Device,
    wire: PacketSocket,
    replay: Replay,
    network: net::Handle,
    table: Mutex<Table>,
}

/// Tells the table when its probe is over.
struct Guard {
    shared: Arc<Shared>,
    wire_port: u16,
}

impl ProbeRoad {
    /// Must be called within a tokio runtime.
    pub fn open(replay: Replay, network: net::Handle) -> anyhow::Result<Self> {
        let wire =
            PacketSocket::sender().context("cannot open a packet socket; it needs CAP_NET_RAW")?;
        let device = Device::create()?;
        let shared = Arc::new(Shared { device, wire, replay, network, table: Mutex::default() });
        Ok(Self { _carrier: Arc::new(Task::spawn(shared.clone().carry())), shared, padding: None })
    }

    /// The same road, on which each SYN and ping is padded to the most that fits.
    pub fn padding(&self) -> Self {
        Self { padding: Some(Arc::default()), ..self.clone() }
    }

    /// The length of the last IP packet that was padded.
    pub fn padded_to(&self) -> u32 {
        self.padding.as_ref().map_or(0, |length| length.load(Ordering::Relaxed))
    }

    /// Hands a punted frame to its probe's socket. Returns false if no probe awaits it.
    pub fn deliver(&self, frame: &[u8]) -> bool {
        self.shared.deliver(frame).is_some()
    }

    fn open_tunnel(
        &self,
        tunnel: &Tunnel,
        socket: &Socket,
        transport: Transport,
    ) -> io::Result<Passage> {
        let Shared { device, replay, network, .. } = &*self.shared;
        let vip = tunnel.vip;
        let source = network.source_near(vip, tunnel.backend.ip).ok_or_else(|| {
            let family = if vip.is_ipv4() { "IPv4" } else { "IPv6" };
            let cause = format!(
                "{vip} cannot be checked through the tunnel, because this host has no {family} \
                 address of its own for the reply; add one that is not a VIP"
            );
            io::Error::new(io::ErrorKind::AddrNotAvailable, cause)
        })?;
        device.confine(socket, vip.is_ipv6())?;
        socket.bind(&SocketAddr::new(source, 0).into())?;
        if transport == Transport::Tcp {
            socket.set_tcp_mss(MAX_SEGMENT)?;
        }
        let local_port = match transport {
            Transport::Icmp { identifier } => identifier,
            _ => socket.local_addr()?.as_socket().map_or(0, |local| local.port()),
        };

        let mut table = self.shared.table();
        let wire_port = table
            .free_port(local_port)
            .ok_or_else(|| io::Error::other("too many checks are under way"))?;
        let inside = Ends { remote: device.stand_in(vip.is_ipv6(), wire_port), local_port };
        let _claim = replay.claim_port(wire_port, vip);
        table.insert(
            wire_port,
            Probe { tunnel: tunnel.clone(), inside, padding: self.padding.clone(), _claim },
        );
        let guard = Box::new(Guard { shared: self.shared.clone(), wire_port });
        Ok(Passage { dial: inside.remote, guard })
    }
}

impl Route for ProbeRoad {
    fn open(&self, target: &Target, socket: &Socket, transport: Transport) -> io::Result<Passage> {
        match target {
            Target::Direct(_) => Direct.open(target, socket, transport),
            Target::Tunnel(tunnel) => self.open_tunnel(tunnel, socket, transport),
        }
    }
}

impl Shared {
    async fn carry(self: Arc<Self>) {
        let mut frame = [0; Ethernet2Header::LEN + MAX_PACKET];
        let mut patience = Patience::new();
        let mut upkeep = tokio::time::interval(LINGER / 2);
        loop {
            let packet = &mut frame[Ethernet2Header::LEN..];
            tokio::select! {
                // A probe's last packets are sent before it is forgotten, however late we run.
                biased;
                read = self.device.read(packet) => match read {
                    Ok(length) => {
                        let frame = &mut frame[..Ethernet2Header::LEN + length];
                        if let Err(error) = self.send(frame, &mut patience).await {
                            tracing::debug!("a probe's packet was not sent: {error:#}");
                        }
                    }
                    Err(error) => {
                        return tracing::error!("health checks lost their TUN device; restart the daemon: {error}");
                    }
                },
                _ = upkeep.tick() => self.table().expire(Instant::now()),
            }
        }
    }

    /// `frame` is a packet from the TUN behind room for an Ethernet header.
    async fn send(&self, frame: &mut [u8], patience: &mut Patience) -> anyhow::Result<()> {
        let (ethernet, packet) = frame.split_at_mut(Ethernet2Header::LEN);
        // The kernel also sends its router solicitations and such.
        let Some(inside) = ends_of(packet, Way::Out) else { return Ok(()) };
        let wire_port = number_of(inside.remote);
        let (tunnel, padding) = match self.table().get(wire_port) {
            Some(probe) if probe.inside == inside => (probe.tunnel.clone(), probe.padding.clone()),
            _ => return Ok(()),
        };
        translate(packet, Way::Out, Ends { remote: tunnel.vip, local_port: wire_port })
            .context("it is cut short")?;
        let ether_type = if tunnel.vip.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
        ethernet.copy_from_slice(&Ethernet2Header { ether_type, ..<_>::default() }.to_bytes());

        let wrap = |frame| self.replay.send_to(frame, &tunnel.pool, tunnel.backend, tunnel.forward);
        let (mut outcome, (ethernet, packet)) =
            (wrap(frame)?, frame.split_at(Ethernet2Header::LEN));
        let padded = padding.and_then(|length| {
            let padded = pad(packet, outcome.mtu.try_into().unwrap_or(u16::MAX))?;
            length.store(padded.len() as u32, Ordering::Relaxed);
            Some([ethernet, &padded].concat())
        });
        if let Some(padded) = &padded {
            outcome = wrap(padded)?;
        }
        let Some(device) = outcome.device else { bail!("{}", outcome.reason.meaning()) };
        self.transmit(device, &outcome.frame, patience).await
    }

    /// A full queue here is no fault of the backend's, so the frame waits for room, and the TUN holds
    /// those behind it. Only a frame that gets out renews the `patience`, so that a dead interface
    /// cannot hold up the others for long.
    async fn transmit(
        &self,
        device: u32,
        frame: &[u8],
        patience: &mut Patience,
    ) -> anyhow::Result<()> {
        let waits = patience.entry(device).or_default();
        loop {
            match self.wire.send(device, frame) {
                Ok(()) => {
                    *waits = 0;
                    return Ok(());
                }
                Err(error) if is_full(&error) && *waits < MOST_WAITS => {
                    *waits += 1;
                    tokio::time::sleep(WAIT_FOR_ROOM).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn deliver(&self, frame: &[u8]) -> Option<()> {
        let mut packet = split_frame(frame)?.1.to_vec();
        let wire = ends_of(&packet, Way::Back)?;
        let inside = self
            .table()
            .get(wire.local_port)
            .filter(|probe| probe.tunnel.vip == wire.remote)?
            .inside;
        translate(&mut packet, Way::Back, inside)?;
        self.device.write(&packet).ok()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("the table's methods do not panic")
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.shared.table().finish(self.wire_port, Instant::now());
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EAGAIN))
}

fn number_of(stand_in: IpAddr) -> u16 {
    match stand_in {
        IpAddr::V4(address) => address.to_bits() as u16,
        IpAddr::V6(address) => address.to_bits() as u16,
    }
}
