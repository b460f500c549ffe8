//! Queries over TCP (RFC 7766).

use std::{
    collections::BTreeMap,
    io,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
    time::{sleep, timeout},
};

use super::Post;
use crate::dns::answer::Arrival;

/// For a client to send a whole query and take the response. A connection also outlives its
/// door by this much, and no more, since its answers no longer follow the config.
const EXCHANGE_TIME: Duration = Duration::from_secs(10);
/// After a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// One server's connections. When there are too many, the one that has been silent for the longest
/// goes, so idle connections cannot keep a client out.
#[derive(Default)]
pub struct Clients(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    /// By the ticket of their last query.
    seated: BTreeMap<u64, Arc<Notify>>,
    tickets: u64,
    evictions: u64,
}

struct Seat {
    clients: Arc<Clients>,
    ticket: u64,
}

impl Clients {
    pub fn count(&self) -> usize {
        self.queue().seated.len()
    }

    pub fn evictions(&self) -> u64 {
        self.queue().evictions
    }

    fn seat(self: &Arc<Self>, most: usize, evicted: Arc<Notify>) -> Seat {
        let mut queue = self.queue();
        while queue.seated.len() >= most
            && let Some((_, quietest)) = queue.seated.pop_first()
        {
            quietest.notify_one();
            queue.evictions += 1;
        }
        Seat { ticket: queue.push(evicted), clients: self.clone() }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().expect("no holder panics")
    }
}

impl Queue {
    fn push(&mut self, evicted: Arc<Notify>) -> u64 {
        self.tickets += 1;
        self.seated.insert(self.tickets, evicted);
        self.tickets
    }
}

impl Seat {
    fn renew(&mut self) {
        let mut queue = self.clients.queue();
        if let Some(evicted) = queue.seated.remove(&self.ticket) {
            self.ticket = queue.push(evicted);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.clients.queue().seated.remove(&self.ticket);
    }
}

pub(super) async fn serve(listener: Arc<TcpListener>, post: Post) {
    let mut closed = pin!(post.closed());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut closed => return,
        };
        let Ok((stream, _)) = accepted else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (desk, evicted, post) = (post.desk.load(), Arc::new(Notify::new()), post.clone());
        let seat = desk.clients.seat(desk.server.settings.max_tcp_clients, evicted.clone());
        tokio::spawn(async move {
            let outlived = async {
                post.closed().await;
                sleep(EXCHANGE_TIME).await;
            };
            tokio::select! {
                _ = converse(stream, seat, &post) => {}
                () = evicted.notified() => {}
                () = outlived => {}
            }
        });
    }
}

async fn converse(stream: TcpStream, mut seat: Seat, post: &Post) -> io::Result<()> {
    let (from, to) = (stream.peer_addr()?.ip(), stream.local_addr()?.ip());
    let arrival = Arrival { from, to, over_tcp: true };
    let mut stream = BufReader::with_capacity(512, stream);
    loop {
        timeout(EXCHANGE_TIME, exchange(&mut stream, arrival, &mut seat, post)).await??;
    }
}

async fn exchange(
    stream: &mut BufReader<TcpStream>,
    arrival: Arrival,
    seat: &mut Seat,
    post: &Post,
) -> io::Result<()> {
    let mut query = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut query).await?;
    seat.renew();
    let response = post.respond_patiently(&query, arrival).await;
    let response = response.ok_or(io::ErrorKind::InvalidData)?;
    stream.write_all(&[&(response.len() as u16).to_be_bytes()[..], &response].concat()).await
}
