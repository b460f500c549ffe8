//! Numbered datagrams from the client to the backends. Unlike TCP, they hide no loss.

use std::{
    net::{Ipv6Addr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex, MutexGuard, Weak},
    thread,
    time::{Duration, Instant},
};

use crate::{DualStack, Family, Site, wait_for};

pub(super) const PORT: u16 = 9000;
const FLOWS: usize = 32;
const PAUSE: Duration = Duration::from_millis(1);
const MOST_DATAGRAMS: usize = 600_000;
/// Fewer than any queue on the way holds, so that a busy machine loses none.
const WINDOW: usize = 32;

/// Sends one datagram each millisecond, by turns on flows of both families, until it is dropped.
pub struct Stream(Arc<Mutex<Vec<Datagram>>>);

struct Datagram {
    sent: Instant,
    arrived: bool,
}

struct Ends {
    senders: Vec<(UdpSocket, SocketAddr)>,
    sinks: Vec<UdpSocket>,
    window: usize,
}

impl Stream {
    /// For [`Self::assert_none_lost`]. It holds back while too many are under way.
    pub fn careful(site: &Site, vip: DualStack) -> Self {
        Self::start(site, vip, WINDOW)
    }

    /// For [`Self::outage`]. It keeps its pace whatever is lost.
    pub fn steady(site: &Site, vip: DualStack) -> Self {
        Self::start(site, vip, usize::MAX)
    }

    /// Waits until all that were sent so far, and one more on each flow, have arrived.
    #[track_caller]
    pub fn assert_none_lost(&self, during: &str) {
        let end = self.datagrams().len() + FLOWS;
        wait_for(&format!("every datagram sent during {during} has arrived"), || {
            self.datagrams().get(..end)?.iter().all(|it| it.arrived).then_some(())
        });
    }

    /// Waits for a loss and for its end, and returns the time from the first lost datagram
    /// until every flow got through again.
    #[track_caller]
    pub fn outage(&self) -> Duration {
        const CALM: usize = 16 * FLOWS;
        wait_for("traffic stops, and flows again", || {
            let datagrams = self.datagrams();
            let settled = &datagrams[..datagrams.len().saturating_sub(FLOWS)];
            let first = settled.iter().position(|it| !it.arrived)?;
            let after = &settled[settled.iter().rposition(|it| !it.arrived)? + 1..];
            (after.len() >= CALM).then(|| after[0].sent - settled[first].sent)
        })
    }

    fn start(site: &Site, vip: DualStack, window: usize) -> Self {
        let sender =
            |family| (site.client.udp(site.client.ip.port(family, 0)), vip.port(family, PORT));
        let sinks = site.backends.iter().map(|it| it.udp((Ipv6Addr::UNSPECIFIED, PORT).into()));
        let ends = Ends {
            senders: Family::BOTH.into_iter().cycle().take(FLOWS).map(sender).collect(),
            sinks: sinks.inspect(|sink| sink.set_nonblocking(true).expect("a socket")).collect(),
            window,
        };
        let stream = Self(Arc::default());
        let datagrams = Arc::downgrade(&stream.0);
        thread::spawn(move || ends.run(&datagrams));
        stream.assert_none_lost("the start");
        stream
    }

    fn datagrams(&self) -> MutexGuard<'_, Vec<Datagram>> {
        self.0.lock().expect("the sender does not panic")
    }
}

impl Ends {
    fn run(&self, shared: &Weak<Mutex<Vec<Datagram>>>) {
        let (mut number, mut arrivals) = ([0; size_of::<usize>()], 0);
        while let Some(datagrams) = shared.upgrade() {
            let Ok(mut datagrams) = datagrams.lock() else { return };
            for sink in &self.sinks {
                while sink.recv(&mut number).is_ok() {
                    if let Some(datagram) = datagrams.get_mut(usize::from_be_bytes(number)) {
                        arrivals += usize::from(!std::mem::replace(&mut datagram.arrived, true));
                    }
                }
            }
            let next = datagrams.len();
            if next - arrivals < self.window && next < MOST_DATAGRAMS {
                let (socket, vip) = &self.senders[next % FLOWS];
                datagrams.push(Datagram { sent: Instant::now(), arrived: false });
                // One that cannot be sent counts as lost.
                let _ = socket.send_to(&next.to_be_bytes(), vip);
            }
            drop(datagrams);
            thread::sleep(PAUSE);
        }
    }
}
