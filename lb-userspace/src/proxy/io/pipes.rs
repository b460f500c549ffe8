//! Moves a body from a backend's socket to a client's without copying it.
//!
//! hyper must see a body to frame it. So for the bytes that wait in a pipe it gets a *stand-in*:
//! a slice of the same length, which the client's [`Socket`](super::Socket) knows by its address.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Mutex,
};

use bytes::Bytes;
use nix::{
    fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice},
    unistd::pipe2,
};
use tokio::{
    io::Interest,
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
};

use super::lock;

const PIPE_BYTES: usize = 256 << 10;
/// Together they take half of what `fs.pipe-user-pages-soft` usually allows a user.
const MOST_PIPES: usize = 128;
/// One to fill while the other drains.
const CLIENT_PIPES: usize = 2;
/// Less is quicker to copy.
const FEWEST_BYTES: u64 = 32 << 10;

static STAND_IN: [u8; PIPE_BYTES] = [0; PIPE_BYTES];
static PLACES: Semaphore = Semaphore::const_new(MOST_PIPES);
static EMPTY: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

/// What waits for one client, oldest first, with the bytes in each pipe.
#[derive(Default)]
pub struct Pipes(Mutex<VecDeque<(Pipe, usize)>>);

struct Pipe {
    exit: OwnedFd,
    entry: OwnedFd,
    _place: SemaphorePermit<'static>,
}

pub fn is_stand_in(bytes: &[u8]) -> bool {
    STAND_IN.as_ptr_range().contains(&bytes.as_ptr())
}

impl Pipes {
    /// Takes up to `most` bytes, and gives their stand-in. After `None` the caller reads as usual,
    /// and so learns whether the socket is empty or closed.
    pub fn fill(&self, from: &TcpStream, most: u64) -> Option<Bytes> {
        let mut filled = lock(&self.0);
        if most < FEWEST_BYTES || filled.len() == CLIENT_PIPES {
            return None;
        }
        // Most calls find nothing to read, and need no pipe.
        from.try_io(Interest::READABLE, || Ok(())).ok()?;
        let pipe = Pipe::take()?;
        let most = most.min(PIPE_BYTES as u64) as usize;
        // The pipe is empty, so only the socket can make this wait.
        let moved = from.try_io(Interest::READABLE, || pass(from, &pipe.entry, most));
        let Ok(length @ 1..) = moved else {
            lock(&EMPTY).push(pipe);
            return None;
        };
        filled.push_back((pipe, length));
        Some(Bytes::from_static(&STAND_IN[..length]))
    }

    /// The kernel limits all of a user's pipes together, and a successor needs them.
    pub fn close_spares() {
        lock(&EMPTY).clear();
    }

    /// Sends what a stand-in of this `length` stands for, or the start of it.
    pub(super) fn drain(&self, to: &TcpStream, length: usize) -> io::Result<usize> {
        let mut filled = lock(&self.0);
        let (pipe, left) = filled.front_mut().expect("each stand-in has its pipe");
        let sent = pass(&pipe.exit, to, length.min(*left))?;
        *left -= sent;
        // One that is not empty is closed with its client, so no other client gets its bytes.
        if let Some((pipe, _)) = filled.pop_front_if(|(_, left)| *left == 0) {
            lock(&EMPTY).push(pipe);
        }
        Ok(sent)
    }
}

impl Pipe {
    fn take() -> Option<Self> {
        let kept = lock(&EMPTY).pop();
        kept.or_else(|| {
            let _place = PLACES.try_acquire().ok()?;
            let (exit, entry) = pipe2(OFlag::O_CLOEXEC).ok()?;
            fcntl(&entry, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32)).ok()?;
            Some(Self { exit, entry, _place })
        })
    }
}

fn pass(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, most, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}
