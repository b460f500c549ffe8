//! The clock and the sockets of one sending of a probe.

use std::{
    net::SocketAddr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpSocket, TcpStream, UdpSocket},
    time::Instant,
};

use super::{Failure, Pass};
use crate::health::{Passage, Probe, Route, Transport};

pub struct Attempt<'a> {
    pub probe: &'a Probe,
    route: &'a dyn Route,
    started: Instant,
    connected: AtomicBool,
    /// Kept here because they must outlive the sockets, which the check owns.
    passages: Mutex<Vec<Passage>>,
}

impl<'a> Attempt<'a> {
    pub fn new(route: &'a dyn Route, probe: &'a Probe) -> Self {
        Self {
            probe,
            route,
            started: Instant::now(),
            connected: AtomicBool::new(false),
            passages: Mutex::default(),
        }
    }

    pub fn deadline(&self) -> Instant {
        self.started + self.probe.timeout
    }

    pub fn connected(&self) -> bool {
        self.connected.load(Ordering::Relaxed)
    }

    pub fn pass(&self) -> Pass {
        Pass { latency: self.started.elapsed(), load: None }
    }

    /// The `tcp` check. The last ACK of the handshake is held back and a reset goes in its
    /// place, so the application never sees a connection, and has nothing to log.
    pub async fn handshake(&self) -> Result<Pass, Failure> {
        let socket = self.socket(Type::STREAM)?;
        socket.set_tcp_quickack(false).map_err(Failure::own)?;
        self.connect(socket).await?;
        Ok(self.pass())
    }

    pub async fn tcp(&self) -> Result<TcpStream, Failure> {
        let socket = self.socket(Type::STREAM)?;
        socket.set_tcp_nodelay(true).map_err(Failure::own)?;
        self.connect(socket).await
    }

    pub fn udp(&self) -> Result<UdpSocket, Failure> {
        self.datagrams(self.socket(Type::DGRAM)?, Transport::Udp)
    }

    /// Connects a UDP or ICMP socket, so that it hears its target alone, and errors about it.
    pub fn datagrams(&self, socket: Socket, transport: Transport) -> Result<UdpSocket, Failure> {
        socket.connect(&self.open(&socket, transport)?.into())?;
        UdpSocket::from_std(socket.into()).map_err(Failure::own)
    }

    pub fn domain(&self) -> Domain {
        if self.probe.target.address().is_ipv6() { Domain::IPV6 } else { Domain::IPV4 }
    }

    fn socket(&self, kind: Type) -> Result<Socket, Failure> {
        Socket::new(self.domain(), kind.nonblocking(), None).map_err(Failure::own)
    }

    async fn connect(&self, socket: Socket) -> Result<TcpStream, Failure> {
        // Closing with a reset leaves neither side in TIME_WAIT.
        socket.set_linger(Some(Duration::ZERO)).map_err(Failure::own)?;
        let address = self.open(&socket, Transport::Tcp)?;
        let stream = TcpSocket::from_std_stream(socket.into()).connect(address).await?;
        // Dialling a closed local port from that same port makes a socket its own peer.
        if stream.local_addr().is_ok_and(|local| local == address) {
            return Err(Failure::Wrong(super::failure::REFUSED.into()));
        }
        self.connected.store(true, Ordering::Relaxed);
        Ok(stream)
    }

    fn open(&self, socket: &Socket, transport: Transport) -> Result<SocketAddr, Failure> {
        let passage =
            self.route.open(&self.probe.target, socket, transport).map_err(Failure::of_route)?;
        let port = if let Transport::Icmp { .. } = transport { 0 } else { self.probe.port };
        let address = SocketAddr::new(passage.dial, port);
        self.passages.lock().expect("pushing does not panic").push(passage);
        Ok(address)
    }
}
