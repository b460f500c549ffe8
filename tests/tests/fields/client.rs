//! What clients do.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use lb_tests::{
    DEADLINE, Family, Host, Machine,
    http::{self, Connection},
    raw::{self, RawSender},
    wait_for,
};
use socket2::{Domain, Socket, Type};

pub fn family_of(address: SocketAddr) -> Family {
    if address.is_ipv4() { Family::V4 } else { Family::V6 }
}

pub fn payload(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Uploads `data`, and downloads it again.
#[track_caller]
pub fn round_trip(connection: &mut Connection, data: &[u8]) {
    let server = connection.stream().peer_addr().unwrap();
    connection.put("/files/data", data).unwrap_or_else(|error| panic!("to {server}: {error}"));
    let reply = connection.get("/files/data").unwrap_or_else(|error| panic!("{server}: {error}"));
    assert!(reply.body == data, "the data changed on its way through {server}");
}

/// The backends that enough new connections reach for each of three to be sure of one.
#[track_caller]
pub fn reached(client: &Host, server: SocketAddr) -> Vec<String> {
    http::spread(client, server, 50).into_keys().collect()
}

/// A connection that has reached `backend`.
#[track_caller]
pub fn hold(client: &Host, server: SocketAddr, backend: &str) -> Connection {
    wait_for(&format!("a connection to {server} reaches {backend}"), || {
        (0..10).find_map(|_| {
            let mut connection = Connection::open(client, server).unwrap();
            (connection.backend().unwrap() == backend).then_some(connection)
        })
    })
}

/// Opens them all from one thread, and only then asks where they are.
pub fn open_many(client: &Host, server: SocketAddr, count: usize) -> Vec<(String, Connection)> {
    let streams: Vec<_> =
        client.run(|| (0..count).map(|_| client.connect(server).unwrap()).collect());
    let connections = streams.into_iter().map(Connection::from);
    connections.map(|mut connection| (connection.backend().unwrap(), connection)).collect()
}

pub fn count_on(connections: &[(String, Connection)], backend: &str) -> usize {
    connections.iter().filter(|(name, _)| name == backend).count()
}

pub fn tcp_socket(client: &Host, server: SocketAddr) -> Socket {
    let socket = client.open(|| Socket::new(Domain::for_address(server), Type::STREAM, None));
    let socket = socket.unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.set_write_timeout(Some(DEADLINE)).unwrap();
    socket
}

#[track_caller]
pub fn connect(socket: Socket, server: SocketAddr) -> Connection {
    socket.connect(&server.into()).unwrap_or_else(|error| panic!("{server}: {error}"));
    socket.set_tcp_nodelay(true).unwrap();
    Connection::from(std::net::TcpStream::from(socket))
}

/// Who answers a connection from `source`, which is free again afterwards.
pub fn backend_from(client: &Host, source: SocketAddr, server: SocketAddr) -> String {
    let socket = tcp_socket(client, server);
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    socket.bind(&source.into()).unwrap();
    connect(socket, server).backend().unwrap()
}

pub fn udp_socket(client: &Machine, server: SocketAddr) -> UdpSocket {
    let socket = client.udp(client.ip.port(family_of(server), 0));
    socket.connect(server).unwrap();
    socket
}

/// A socket whose flow has reached `backend`, and is confirmed.
#[track_caller]
pub fn udp_socket_on(client: &Machine, server: SocketAddr, backend: &str) -> UdpSocket {
    wait_for(&format!("a datagram to {server} reaches {backend}"), || {
        let mut sockets = (0..10).map(|_| udp_socket(client, server));
        sockets.find(|socket| (0..2).all(|_| echo(socket, b"hello") == backend))
    })
}

/// Sends `data` once, and returns who echoed it.
#[track_caller]
pub fn echo(socket: &UdpSocket, data: &[u8]) -> String {
    socket.send(data).unwrap();
    await_echo(socket, data)
}

#[track_caller]
pub fn await_echo(socket: &UdpSocket, data: &[u8]) -> String {
    let (server, mut reply) = (socket.peer_addr().unwrap(), vec![0; data.len() + 100]);
    let length = match socket.recv(&mut reply) {
        Ok(length) => length,
        Err(error) => panic!("no echo of {} bytes from {server}: {error}", data.len()),
    };
    let name = reply[..length].strip_suffix(data).expect("an intact echo");
    String::from_utf8_lossy(name).trim().into()
}

/// The MTU that `host` has learnt for its path to `to`.
pub fn learnt_mtu(host: &Host, to: IpAddr) -> Option<u32> {
    let route = host.sh(&format!("ip route get {to}"));
    route.split_whitespace().skip_while(|word| *word != "mtu").nth(1)?.parse().ok()
}

pub fn names(backends: &[Machine]) -> BTreeSet<String> {
    backends.iter().map(|backend| backend.name().into()).collect()
}

/// Sends SYNs from addresses that nobody holds, whose replies the router drops.
pub struct Spoofer {
    sender: RawSender,
    server: SocketAddr,
    random: fastrand::Rng,
}

impl Spoofer {
    pub fn new(site: &lb_tests::Site, server: SocketAddr) -> Self {
        site.router.sh("ip route replace blackhole 198.18.0.0/16");
        let sender = RawSender::new(&site.client, server.ip());
        Self { sender, server, random: fastrand::Rng::with_seed(1) }
    }

    /// The SYNs come from random ports of the first `sources` addresses.
    pub fn send(&mut self, count: usize, sources: u16) {
        for _ in 0..count {
            let [high, low] = self.random.u16(1..=sources).to_be_bytes();
            let from = (Ipv4Addr::new(198, 18, high, low), self.random.u16(1024..));
            self.sender.send(&raw::syn(from.into(), self.server));
        }
    }
}

/// Calls `load` `rate` times a second on a thread inside `host`, for as long as `work` runs.
pub fn during<T>(
    host: &Host,
    rate: u32,
    mut load: impl FnMut() + Send,
    work: impl FnOnce() -> T,
) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    let paced = || {
        let start = Instant::now();
        for call in (0..).take_while(|_| !stopped.load(Relaxed)) {
            thread::sleep((Duration::from_secs(call) / rate).saturating_sub(start.elapsed()));
            load();
        }
    };
    thread::scope(|scope| {
        let _also_on_a_panic = Stop(&stopped);
        scope.spawn(|| host.run(paced));
        work()
    })
}
