//! What a packet costs in the agent's TC programs, on a host that holds real connections.
//!
//! Each packet takes a test run of its own, and so has a fresh buffer, as one from a wire has.

use std::{
    collections::BTreeMap,
    io::Read,
    net::{Ipv4Addr, SocketAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use etherparse::{
    PacketBuilder, PacketBuilderStep, SlicedPacket, TcpHeader, TcpOptionElement, TransportSlice,
};
use lb_common::{agent::Reason, wire::Try};
use lb_tests::{DEADLINE, Family::V4, Host, Lab, Process, VIP, median};
use lodestone::agent::{self, Settings};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{
    driver::find_program,
    traffic::{BALANCER, PORT, wrap},
};

#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    /// What an arriving packet is counted as; `None` for one that leaves.
    reason: Option<Reason>,
    /// How many connections the packets are spread over.
    connections: usize,
    /// A connection's frame before the program, and after it.
    frames: fn(&Connection) -> [Vec<u8>; 2],
}

pub const ROWS: [Row; 6] = [
    UNWRAP,
    Row { name: "Agent, unwrap of one upload", connections: 1, ..UNWRAP },
    Row {
        name: "Agent, return to the balancer",
        reason: Some(Reason::HandedBack),
        connections: CONNECTIONS,
        frames: |connection| {
            let stranger = (Ipv4Addr::new(100, 0, 0, 1), connection.client.port()).into();
            let bare = data(stranger, VIP.port(V4, PORT), 1);
            let back = wrap(&bare, OWN, BALANCER, Try::first(0).handed_back());
            [wrap(&bare, BALANCER, OWN, Try::first(0)), back]
        },
    },
    Row {
        name: "Agent, the host's own packet",
        reason: Some(Reason::NotTunnel),
        connections: CONNECTIONS,
        frames: |connection| unchanged(data(connection.client, (OWN, 22).into(), 1)),
    },
    Row {
        name: "Agent, egress",
        reason: None,
        connections: CONNECTIONS,
        frames: |connection| unchanged(data(VIP.port(V4, PORT), connection.client, 1)),
    },
    Row {
        name: "Agent, egress of a SYN-ACK",
        reason: None,
        connections: CONNECTIONS,
        frames: |connection| [1460, 1408].map(|mss| syn_ack(connection.client, mss)),
    },
];

/// A host whose agent runs with default settings.
pub struct Backend {
    host: Host,
    connections: Vec<Connection>,
    _agent: Process,
}

impl Backend {
    pub fn start(lab: &Lab) -> Result<Self> {
        let host = lab.host("backend");
        host.sh("ip link add name eth0 up type veth peer name unplugged");
        host.add_address("eth0", &format!("{OWN}/24"));
        let mut agent = host.start_agent(&format!(
            "[node]\ninterfaces = ['eth0']\n[fleet]\nbalancers = ['{BALANCER}']\n\
             [service.web]\nlisten = ['{}/tcp']\npool = 'web'\n[pool.web]\nbackends = ['{OWN}']\n",
            VIP.port(V4, PORT)
        ));
        agent.wait_for_log("this host is a backend");
        Ok(Self { connections: host.run(connect)?, host, _agent: agent })
    }

    /// The median turn's nanoseconds a packet, less those of the `empty` program.
    pub fn time(&self, row: &Row, empty: &SchedClassifier, rounds: u32) -> Result<f64> {
        let link = self.host.index("eth0");
        let frames: Vec<_> = self.connections[..row.connections].iter().map(row.frames).collect();
        let untouched: Vec<_> = frames.iter().map(|[frame, _]| unchanged(frame.clone())).collect();
        let verdict = if row.reason == Some(Reason::HandedBack) { REDIRECT } else { CARRY_ON };
        // The programs see the sockets of the namespace that they are run from.
        self.host.run(|| {
            let id = agent::inspect::programs(link)?[usize::from(row.reason.is_none())];
            let info = find_program(id.context("the agent has no filter")?)?;
            let program = SchedClassifier::from_program_info(info, "agent".into())?;
            let before = self.count(row.reason)?;
            let turns = (0..rounds).map(|_| {
                Ok(take_turn(&program, &frames, verdict)? - take_turn(empty, &untouched, CARRY_ON)?)
            });
            let time = median(turns.collect::<Result<_>>()?);
            let counted = self.count(row.reason)? - before;
            let due = row.reason.map_or(0, |_| u64::from(rounds) * PACKETS as u64);
            ensure!(counted == due, "the agent counted {counted} of {due} as {:?}", row.reason);
            Ok(time)
        })
    }

    fn count(&self, reason: Option<Reason>) -> Result<u64> {
        let settings = Settings { state_dir: self.host.state_dir(), pin_dir: self.host.pin_dir() };
        let counters = BTreeMap::from_iter(agent::counters(&settings)?.context("no agent")?);
        Ok(reason.map_or(0, |reason| counters[reason.name()]))
    }
}

const UNWRAP: Row = Row {
    name: "Agent, unwrap",
    reason: Some(Reason::Unwrapped),
    connections: CONNECTIONS,
    frames: |connection| {
        let bare = data(connection.client, VIP.port(V4, PORT), connection.acknowledgement);
        [wrap(&bare, BALANCER, OWN, Try::first(0)), bare]
    },
};

const OWN: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 1);
const CONNECTIONS: usize = 1000;
/// In each turn.
const PACKETS: usize = 30_000;
const CARRY_ON: i32 = -1;
const REDIRECT: i32 = 7;

struct Connection {
    client: SocketAddr,
    /// What the server's socket expects.
    acknowledgement: u32,
    _ends: (Socket, TcpStream),
}

/// The clients are on the same host, so that nothing they send passes the agent.
fn connect() -> Result<Vec<Connection>> {
    let (_, most_files) = getrlimit(RLIMIT_NOFILE)?;
    setrlimit(RLIMIT_NOFILE, most_files, most_files)?;
    let listener = std::net::TcpListener::bind(VIP.port(V4, PORT))?;
    let mut segments = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?;
    segments.set_read_timeout(Some(DEADLINE))?;
    let mut connect_one = || {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((OWN, 0)).into())?;
        socket.connect(&VIP.port(V4, PORT).into())?;
        let ((accepted, client), mut packet) = (listener.accept()?, [0; 100]);
        loop {
            let length = segments.read(&mut packet)?;
            if let Some(TransportSlice::Tcp(tcp)) =
                SlicedPacket::from_ip(&packet[..length])?.transport
                && tcp.source_port() == client.port()
                && tcp.ack()
            {
                let acknowledgement = tcp.acknowledgment_number();
                return Ok(Connection { client, acknowledgement, _ends: (socket, accepted) });
            }
        }
    };
    (0..CONNECTIONS).map(|_| connect_one()).collect()
}

/// The mean, by the kernel's clock, of all but the slowest hundredth: those were interrupted.
fn take_turn(program: &SchedClassifier, frames: &[[Vec<u8>; 2]], verdict: i32) -> Result<f64> {
    let (mut times, mut out) = (Vec::new(), [0; 256]);
    for _ in 0..PACKETS {
        let [frame, due] = &frames[fastrand::usize(..frames.len())];
        let (data_in, data_out) = (Some(&frame[..]), Some(&mut out[..]));
        let result =
            program.test_run(TestRunOptions { data_in, data_out, ..Default::default() })?;
        let (given, out) = (result.return_value as i32, &out[..result.data_size_out as usize]);
        ensure!(
            given == verdict && out == due,
            "got the verdict {given} and {out:02x?}, where {verdict} and {due:02x?} were due"
        );
        times.push(result.duration.as_nanos() as u64);
    }
    times.sort_unstable();
    times.truncate(PACKETS - PACKETS / 100);
    Ok(times.iter().sum::<u64>() as f64 / times.len() as f64)
}

fn unchanged(frame: Vec<u8>) -> [Vec<u8>; 2] {
    [frame.clone(), frame]
}

fn data(from: SocketAddr, to: SocketAddr, acknowledgement: u32) -> Vec<u8> {
    frame(segment(from, to).ack(acknowledgement), &[0; 28])
}

fn syn_ack(client: SocketAddr, mss: u16) -> Vec<u8> {
    let syn_ack = segment(VIP.port(V4, PORT), client).syn().ack(1);
    frame(syn_ack.options(&[TcpOptionElement::MaximumSegmentSize(mss)]).expect("it fits"), &[])
}

/// The kernel's test run takes a frame as the host's own if it goes to the all-zero address.
fn segment(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<TcpHeader> {
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (from, to) else { panic!("{from} is IPv6") };
    let ip =
        PacketBuilder::ethernet2([0; 6], [0; 6]).ipv4(from.ip().octets(), to.ip().octets(), 64);
    ip.tcp(from.port(), to.port(), 1, 512)
}

fn frame(headers: PacketBuilderStep<TcpHeader>, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    headers.write(&mut frame, payload).expect("a small frame");
    frame
}
