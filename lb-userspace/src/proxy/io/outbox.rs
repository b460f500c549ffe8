//! Short writes wait until the worker's other ready tasks have run, and then leave together.
//!
//! Sent one by one between the parsing of other requests, each finds its receiver asleep and the
//! kernel's code out of the cache.

use std::{
    cell::{Cell, RefCell},
    io::{self, IoSlice, Read},
    net::Shutdown,
    sync::{Arc, Mutex},
};

use socket2::SockRef;
use tokio::{
    io::Interest,
    net::{TcpStream, tcp::OwnedWriteHalf},
    task::spawn_local,
};

use super::lock;
use crate::task::Task;

/// For one socket.
const HELD_BYTES: usize = 4 << 10;
/// So many leave at once, whatever else is ready.
const MOST_SOCKETS: usize = 32;

thread_local! {
    static OUTBOX: RefCell<Vec<Arc<Outlet>>> = const { RefCell::new(Vec::new()) };
    static IS_URGENT: Cell<bool> = const { Cell::new(false) };
}

/// Nothing that `write` writes is held, so it learns whether the socket took it.
pub fn at_once<T>(write: impl FnOnce() -> T) -> T {
    IS_URGENT.set(true);
    let outcome = write();
    IS_URGENT.set(false);
    outcome
}

/// A socket, and the bytes that must be sent on it before any others.
pub struct Outlet {
    half: OwnedWriteHalf,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    /// Sends them if the socket was full when their turn came.
    waiter: Option<Task>,
    is_abandoned: bool,
}

impl Outlet {
    pub fn new(half: OwnedWriteHalf) -> Arc<Self> {
        Arc::new(Self { half, held: Mutex::default() })
    }

    pub fn tcp(&self) -> &TcpStream {
        self.half.as_ref()
    }

    /// Takes all of `slices` if they are short, and gives their length.
    pub fn hold(self: &Arc<Self>, slices: &[IoSlice]) -> Option<usize> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        let mut held = lock(&self.held);
        let before = held.bytes.len();
        if before + length > HELD_BYTES || IS_URGENT.get() {
            return None;
        }
        slices.iter().for_each(|slice| held.bytes.extend_from_slice(slice));
        drop(held);
        if before == 0 {
            OUTBOX.with_borrow_mut(|outbox| {
                outbox.push(self.clone());
                match outbox.len() {
                    1 => drop(spawn_local(async { OUTBOX.with_borrow_mut(send_all) })),
                    MOST_SOCKETS => send_all(outbox),
                    _ => {}
                }
            });
        }
        Some(length)
    }

    /// Leaves nothing held, or fails.
    pub fn send_held(&self) -> io::Result<()> {
        let bytes = &mut lock(&self.held).bytes;
        while !bytes.is_empty() {
            let sent = SockRef::from(self.tcp()).send_with_flags(bytes, libc::MSG_NOSIGNAL)?;
            bytes.drain(..sent);
        }
        Ok(())
    }

    /// Lets the socket close without waiting for a peer that does not read.
    pub fn abandon(&self) {
        let mut held = lock(&self.held);
        (held.waiter, held.is_abandoned) = (None, true);
    }

    /// Stops sending, and discards what comes until the peer closes. Closing before then would
    /// reset the connection, and lose the peer its last response (RFC 9112, 9.6).
    pub async fn linger(&self) -> io::Result<()> {
        self.send_held()?;
        SockRef::from(self.tcp()).shutdown(Shutdown::Write)?;
        let discard = || (&*SockRef::from(self.tcp())).read(&mut [0; 16 << 10]);
        while self.tcp().async_io(Interest::READABLE, discard).await? > 0 {}
        Ok(())
    }

    async fn send_when_possible(self: Arc<Self>) {
        if self.tcp().async_io(Interest::WRITABLE, || self.send_held()).await.is_err() {
            // The writer was told that all went well, and may by now only be reading.
            let _ = SockRef::from(self.tcp()).shutdown(Shutdown::Both);
        }
    }
}

fn send_all(outbox: &mut Vec<Arc<Outlet>>) {
    for outlet in outbox.drain(..) {
        if outlet.send_held().is_err() && !lock(&outlet.held).is_abandoned {
            let waiter = Task::spawn(outlet.clone().send_when_possible());
            lock(&outlet.held).waiter = Some(waiter);
        }
    }
}
