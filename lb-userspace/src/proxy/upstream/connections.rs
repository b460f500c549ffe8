//! One worker's connections to backends.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    future::poll_fn,
    io, iter,
    rc::Rc,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use hyper::client::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{sync::Mutex, task::spawn_local};

use super::{
    dial::{self, Line},
    http1::Connection,
    upload::Attempt,
};
use crate::proxy::{
    clock,
    io::{Observed, Socket, Stream, ThisWorker},
    live::Target,
};

/// Below the 60 s and more that most servers allow.
const IDLE_TIME: Duration = Duration::from_secs(30);
/// Below the 2 s after which the hastiest servers close an idle connection.
const SAFE_IDLE_TIME: Duration = Duration::from_secs(1);
/// To one backend, from one worker.
const MOST_IDLE: usize = 1024;
pub const RESPONSE_HEAD_BYTES: usize = 64 << 10;
const STREAMS: usize = 100;
const STREAM_WINDOW: u32 = 256 << 10;
/// gRPC servers hang up on a client that pings more often.
const PING_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Connections(RefCell<HashMap<*const Target, Rc<Link>>>);

/// All connections to one target.
pub struct Link {
    pub target: Arc<Target>,
    /// The last used comes last, with the time at which it was.
    idle: RefCell<Vec<(Box<Connection>, Duration)>>,
    shared: RefCell<Vec<Rc<Multiplexed>>>,
    /// Requests wait for one HTTP/2 handshake, instead of making one each.
    dialling: Mutex<()>,
    lines: RefCell<Vec<Weak<Line>>>,
}

/// An HTTP/2 connection. Each clone of its `Rc` beyond the first is one stream.
pub struct Multiplexed {
    pub sender: RefCell<http2::SendRequest<Attempt>>,
    /// The backend has said that it takes no more streams.
    pub is_spent: Cell<bool>,
    most_streams: Rc<Cell<usize>>,
    last_used: Cell<Duration>,
}

impl Connections {
    pub fn link(&self, target: &Arc<Target>) -> Rc<Link> {
        let new = || {
            Rc::new(Link {
                target: target.clone(),
                idle: RefCell::default(),
                shared: RefCell::default(),
                dialling: Mutex::default(),
                lines: RefCell::default(),
            })
        };
        self.0.borrow_mut().entry(Arc::as_ptr(target)).or_insert_with(new).clone()
    }

    /// Closes what is no longer needed. Call it each second.
    pub fn sweep(&self) {
        self.0.borrow_mut().retain(|_, link| {
            link.sweep();
            Rc::strong_count(link) > 1 || !link.lines.borrow().is_empty()
        });
    }
}

impl Link {
    /// A request that cannot be sent twice gets none that the backend may be closing. The one
    /// passed over is closed, as a new one is about to take its place.
    pub fn reuse_http1(&self, is_idempotent: bool) -> Option<Box<Connection>> {
        let mut idle = self.idle.borrow_mut();
        let (connection, used) = iter::from_fn(|| idle.pop())
            .find_map(|(mut it, used)| it.is_quiet().then_some((it, used)))?;
        (is_idempotent || clock::coarse() - used < SAFE_IDLE_TIME).then_some(connection)
    }

    pub async fn connect_http1(&self) -> io::Result<Box<Connection>> {
        self.stream(false).await.map(Connection::new)
    }

    /// An open connection with room for a stream.
    pub fn reuse_http2(&self) -> Option<Rc<Multiplexed>> {
        let mut shared = self.shared.borrow_mut();
        shared.retain(|it| !it.is_spent.get() && !it.sender.borrow().is_closed());
        let free = shared.iter().find(|it| Rc::strong_count(it) <= it.most_streams.get())?;
        free.last_used.set(clock::coarse());
        Some(free.clone())
    }

    pub async fn connect_http2(&self) -> io::Result<Rc<Multiplexed>> {
        let _turn = self.dialling.lock().await;
        if let Some(shared) = self.reuse_http2() {
            return Ok(shared);
        }
        let (sender, connection) = http2::Builder::new(ThisWorker)
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .max_header_list_size(RESPONSE_HEAD_BYTES as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream's window, so that one slow client stalls no other.
            .initial_connection_window_size(STREAM_WINDOW * STREAMS as u32)
            .handshake(TokioIo::new(self.stream(true).await?))
            .await
            .map_err(io::Error::other)?;
        let most_streams = Rc::new(Cell::new(STREAMS));
        let (mut connection, told) = (Box::pin(connection), most_streams.clone());
        spawn_local(poll_fn(move |context| {
            told.set(connection.current_max_send_streams().min(STREAMS));
            connection.as_mut().poll(context)
        }));
        let (is_spent, last_used) = (Cell::new(false), Cell::new(clock::coarse()));
        let shared =
            Rc::new(Multiplexed { sender: sender.into(), is_spent, most_streams, last_used });
        self.shared.borrow_mut().push(shared.clone());
        Ok(shared)
    }

    pub async fn tcp(&self) -> io::Result<Observed<Socket, Line>> {
        let (tcp, line) = (dial::tcp(self.target.address).await?, Arc::default());
        self.lines.borrow_mut().push(Arc::downgrade(&line));
        Ok(Observed(tcp, line))
    }

    pub fn put_back(&self, connection: Box<Connection>) {
        let mut idle = self.idle.borrow_mut();
        if idle.len() < MOST_IDLE {
            idle.push((connection, clock::coarse()));
        }
    }

    async fn stream(&self, http2: bool) -> io::Result<Stream> {
        let tcp = self.tcp().await?;
        match &self.target.tls {
            Some((connector, name)) => connector.connect(name.clone(), http2, tcp).await,
            None => Ok(Box::new(tcp)),
        }
    }

    fn sweep(&self) {
        let backend = &self.target.backend;
        let now = clock::coarse();
        let is_wanted = |used| backend.takes_new.load(Relaxed) && now - used <= IDLE_TIME;
        self.idle.borrow_mut().retain_mut(|(it, used)| is_wanted(*used) && it.is_quiet());
        (self.shared.borrow_mut())
            .retain(|it| Rc::strong_count(it) > 1 || is_wanted(it.last_used.get()));
        let mut lines = self.lines.borrow_mut();
        lines.retain(|line| line.strong_count() > 0);
        if backend.gone.load(Relaxed) {
            lines.iter().filter_map(Weak::upgrade).for_each(|line| line.cut());
        }
    }
}
