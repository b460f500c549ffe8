//! A thread that accepts connections and serves them to their end.

use std::{
    cell::{Cell, RefCell},
    io,
    net::{self, SocketAddr},
    rc::Rc,
    sync::Arc,
    thread,
    time::Duration,
};

use bytes::BytesMut;
use hyper::header::HeaderValue;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::{Builder, LocalOptions},
    sync::mpsc,
    task::spawn_local,
    time::{interval, sleep},
};
use tracing::{error, warn};

use super::{client::Client, connection};
use crate::proxy::{
    io::Pipes,
    live::{Entrance, Phase, Shared},
    upstream::Connections,
};

/// After running out of descriptors, say.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const LOG_LINES_A_SECOND: u32 = 5;
const REQUEST_ID_BYTES: usize = 32;
/// Request ids are cut from one allocation of this many.
const REQUEST_IDS: usize = 128;

pub struct Worker {
    pub number: usize,
    pub shared: Arc<Shared>,
    pub connections: Connections,
    request_ids: RefCell<BytesMut>,
    log_lines: Cell<u32>,
}

/// One of an entrance's sockets.
pub struct Door {
    socket: Arc<net::TcpListener>,
    entrance: Arc<Entrance>,
    shared: Arc<Shared>,
}

impl Worker {
    pub fn spawn(number: usize, shared: Arc<Shared>) -> io::Result<mpsc::UnboundedSender<Door>> {
        let (doors, opened) = mpsc::unbounded_channel();
        thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
            let worker = Rc::new(Self {
                number,
                shared,
                connections: Connections::default(),
                request_ids: RefCell::default(),
                log_lines: Cell::default(),
            });
            let runtime =
                Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
            match runtime {
                Ok(runtime) => runtime.block_on(worker.run(opened)),
                Err(error) => error!("worker {number} cannot start: {error}"),
            }
        })?;
        Ok(doors)
    }

    /// 128 random bits in hex. It tells requests apart, and is no secret.
    pub fn request_id(&self) -> HeaderValue {
        let mut ids = self.request_ids.borrow_mut();
        if ids.is_empty() {
            *ids = BytesMut::zeroed(REQUEST_IDS * REQUEST_ID_BYTES);
            fastrand::fill(&mut ids);
            for byte in ids.iter_mut() {
                let digit = *byte & 15;
                *byte = digit + if digit < 10 { b'0' } else { b'a' - 10 };
            }
        }
        HeaderValue::from_maybe_shared(ids.split_to(REQUEST_ID_BYTES).freeze()).expect("hex digits")
    }

    /// Keeps what requests cause from flooding the log.
    pub fn may_log(&self) -> bool {
        self.log_lines.replace(self.log_lines.get().saturating_add(1)) < LOG_LINES_A_SECOND
    }

    async fn run(self: Rc<Self>, mut opened: mpsc::UnboundedReceiver<Door>) {
        let mut seconds = interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(door) = opened.recv() => drop(spawn_local(self.clone().attend(door))),
                _ = seconds.tick() => {
                    self.connections.sweep();
                    self.log_lines.set(0);
                    if *self.shared.phase.borrow() != Phase::Serving {
                        Pipes::close_spares();
                    }
                }
            }
        }
    }

    async fn attend(self: Rc<Self>, door: Door) {
        let listener = match door.socket.try_clone().and_then(TcpListener::from_std) {
            Ok(listener) => listener,
            Err(error) => return error!("worker {} cannot listen: {error}", self.number),
        };
        let accepting = async {
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) => self.admit(&door, stream, peer),
                    Err(error) => {
                        if self.may_log() {
                            warn!("cannot accept a connection: {error}");
                        }
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        };
        let (mut phase, mut closed) =
            (self.shared.phase.subscribe(), door.entrance.closed.subscribe());
        tokio::select! {
            () = accepting => {}
            _ = phase.wait_for(|phase| *phase != Phase::Serving) => {}
            _ = closed.wait_for(|closed| *closed) => {}
        }
        // Closing a socket resets the connections that wait in it, unless a successor has it too.
        while *self.shared.phase.borrow() != Phase::Retiring
            && let Ok((stream, peer)) = door.socket.accept()
        {
            if let Ok(stream) = stream.set_nonblocking(true).and(TcpStream::from_std(stream)) {
                self.admit(&door, stream, peer);
            }
        }
    }

    fn admit(self: &Rc<Self>, door: &Door, stream: TcpStream, peer: SocketAddr) {
        if let Some(client) = Client::admit(self.clone(), door.entrance.clone(), peer.ip()) {
            spawn_local(connection::serve(client, stream));
        }
    }
}

impl Door {
    pub fn new(
        socket: Arc<net::TcpListener>,
        entrance: Arc<Entrance>,
        shared: Arc<Shared>,
    ) -> Self {
        shared.doors.raise();
        Self { socket, entrance, shared }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.shared.doors.lower();
    }
}
