//! The connections of a run. None is ever retried.

use std::{
    fmt, io,
    net::SocketAddr,
    sync::mpsc,
    thread::{Scope, ScopedJoinHandle},
    time::{Duration, Instant},
};

use fastrand::Rng;
use socket2::SockRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use super::Chaos;
use crate::{Family, Host, VIP};

/// Between the first or last requests of one connection and the next.
const SPACING: Duration = Duration::from_micros(500);
/// There is one short connection a second for this many long ones.
const LONG_PER_SHORT: u32 = 50;
const FAULTS_SHOWN: usize = 3;

#[derive(Debug, Default)]
pub struct Tally {
    pub connections: usize,
    pub requests: u64,
    /// Reset, closed, or answered by another backend.
    pub resets: Vec<String>,
    /// Left without an answer for as long as the client would wait.
    pub stalls: Vec<String>,
    /// For an answer that came.
    pub longest_wait: Duration,
}

/// Dropping it ends the connections too.
pub struct Clients<'s> {
    running: watch::Sender<()>,
    thread: ScopedJoinHandle<'s, (Tally, Tally)>,
}

/// Returns when half of the long connections are open. The rest open over `length`.
pub fn start<'s>(
    scope: &'s Scope<'s, '_>,
    host: &'s Host,
    chaos: &'s Chaos,
    length: Duration,
    patience: Duration,
) -> Clients<'s> {
    let ((running, end), (opening, opened)) = (watch::channel(()), mpsc::channel::<()>());
    let thread = scope.spawn(move || {
        host.block_on(async move || {
            let (mut random, start) = (Rng::with_seed(chaos.seed), Instant::now());
            let (mut long, mut short) = (JoinSet::new(), JoinSet::new());
            let early = chaos.connections / 2;
            for number in 0..chaos.connections {
                let mut client = Client::new(&mut random, start, patience);
                let opening = (number < early).then(|| opening.clone());
                let (turn, mut end) = (SPACING * number, end.clone());
                let late = SPACING * early + length.mul_f64(random.f64());
                // A tenth are busy, three tenths speak now and then, and the rest only at the end.
                let pause = match random.u8(..10) {
                    0 => Duration::from_secs(2),
                    1..4 => Duration::from_secs(30),
                    _ => Duration::from_secs(1 << 24),
                };
                let mut random = random.fork();
                long.spawn(async move {
                    sleep(if opening.is_some() { turn } else { late }).await;
                    let mut is_whole = client.ask().await;
                    drop(opening);
                    while is_whole
                        && timeout(pause.mul_f64(random.f64()), end.changed()).await.is_err()
                    {
                        is_whole = client.ask().await;
                    }
                    if is_whole {
                        sleep(turn).await;
                        client.ask().await;
                    }
                    client.tally
                });
            }
            drop(opening);
            let mut ticks =
                interval(Duration::from_secs(LONG_PER_SHORT.into()) / chaos.connections);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            while end.has_changed().is_ok() {
                let mut client = Client::new(&mut random, start, patience);
                short.spawn(async move {
                    client.ask().await;
                    client.tally
                });
                ticks.tick().await;
            }
            (Tally::sum(long.join_all().await), Tally::sum(short.join_all().await))
        })
    });
    opened.recv().expect_err("nothing is sent");
    Clients { running, thread }
}

impl Clients<'_> {
    /// Has every long connection make a last request. Gives their tally, then the short ones'.
    pub fn finish(self) -> (Tally, Tally) {
        drop(self.running);
        self.thread.join().expect("clients do not panic")
    }
}

impl Tally {
    pub fn broken(&self) -> usize {
        self.resets.len() + self.stalls.len()
    }

    fn sum(parts: Vec<Self>) -> Self {
        parts.into_iter().fold(Self::default(), |mut sum, part| {
            sum.connections += part.connections;
            sum.requests += part.requests;
            sum.resets.extend(part.resets);
            sum.stalls.extend(part.stalls);
            Self { longest_wait: sum.longest_wait.max(part.longest_wait), ..sum }
        })
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { connections, requests, resets, stalls, longest_wait } = self;
        write!(
            f,
            "{connections}, with {requests} requests answered, the slowest in {longest_wait:.1?}; "
        )?;
        write!(f, "{} reset, {} stalled", resets.len(), stalls.len())?;
        let mut shown = [resets, stalls].into_iter().flat_map(|it| it.iter().take(FAULTS_SHOWN));
        shown.try_for_each(|fault| write!(f, "\n  {fault}"))
    }
}

struct Client {
    server: SocketAddr,
    stream: Option<TcpStream>,
    /// The body of the first reply, which names the backend.
    greeting: Option<String>,
    run_began: Instant,
    patience: Duration,
    tally: Tally,
}

impl Client {
    fn new(random: &mut Rng, run_began: Instant, patience: Duration) -> Self {
        let server = VIP.port(Family::BOTH[random.usize(..2)], 80);
        let tally = Tally { connections: 1, ..Tally::default() };
        Self { server, stream: None, greeting: None, run_began, patience, tally }
    }

    /// Connects first if it must. False if the connection is broken.
    async fn ask(&mut self) -> bool {
        let began = Instant::now();
        let (faults, cause) = match timeout(self.patience, self.exchange()).await {
            Ok(Ok(())) => {
                self.tally.requests += 1;
                self.tally.longest_wait = self.tally.longest_wait.max(began.elapsed());
                return true;
            }
            Ok(Err(error)) => (&mut self.tally.resets, error.to_string()),
            Err(_) => (&mut self.tally.stalls, "no answer".into()),
        };
        let port =
            self.stream.as_ref().and_then(|it| it.local_addr().ok()).map_or(0, |it| it.port());
        faults.push(format!(
            "{}, port {port}: asked at {:.1?}; {cause} after {:.1?}",
            self.greeting.as_deref().unwrap_or("new"),
            began - self.run_began,
            began.elapsed()
        ));
        false
    }

    async fn exchange(&mut self) -> io::Result<()> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(connect(self.server).await?),
        };
        stream.write_all(b"GET / HTTP/1.1\r\nHost: lab\r\n\r\n").await?;
        let mut reply = Vec::with_capacity(512);
        // Of its lines, only the body's ends in a bare line feed.
        while !reply.ends_with(b"\n") || reply.ends_with(b"\r\n") {
            if stream.read_buf(&mut reply).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let reply = String::from_utf8_lossy(&reply);
        let body = reply.lines().next_back().unwrap_or_default();
        if self.greeting.get_or_insert_with(|| body.into()) != body {
            return Err(io::Error::other(format!("answered by {body}")));
        }
        Ok(())
    }
}

/// The lab's hosts share one kernel, so unlike real ones they honour each other's SYN cookies,
/// and two could accept one connection. Ending the handshake with the request leaves no gap for that.
async fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    let socket = if server.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    SockRef::from(&socket).set_tcp_quickack(false)?;
    socket.connect(server).await
}
