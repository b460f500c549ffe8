//! What the requests of one connection share.

use std::{
    cell::{Cell, OnceCell, RefCell},
    net::IpAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use hyper::header::HeaderValue;

use super::{Worker, activity::Activity};
use crate::proxy::{
    io::Pipes,
    live::{Entrance, Rejection, Site},
};

/// The `Rc` spares requests a count that all the workers share.
type HeldSite = Rc<Arc<Site>>;

/// Counts as one connection until the last task that serves it has ended.
pub struct Client {
    pub worker: Rc<Worker>,
    pub entrance: Arc<Entrance>,
    pub peer: IpAddr,
    pub peer_text: HeaderValue,
    pub activity: Arc<Activity>,
    /// Who the client's certificate says that it is.
    pub identity: OnceCell<HeaderValue>,
    /// Only in HTTP/1.1 without TLS, where a body goes out as it came in.
    pub pipes: OnceCell<Arc<Pipes>>,
    /// It is to be closed, once that fails no request.
    pub is_leaving: Cell<bool>,
    site: RefCell<HeldSite>,
}

impl Client {
    pub fn admit(worker: Rc<Worker>, entrance: Arc<Entrance>, peer: IpAddr) -> Option<Rc<Self>> {
        let (site, shared) = (entrance.site.load_full(), &worker.shared);
        if shared.connections.raise() > shared.max_connections.load(Relaxed) as u64 {
            shared.connections.lower();
            site.counters.reject(Rejection::TooManyConnections);
            return None;
        }
        site.counters.accepted.add(1);
        Some(Rc::new(Self {
            worker,
            entrance,
            peer,
            peer_text: peer.to_string().try_into().expect("an address is plain text"),
            activity: Activity::new(),
            identity: OnceCell::new(),
            pipes: OnceCell::new(),
            is_leaving: Cell::new(false),
            site: RefCell::new(Rc::new(site)),
        }))
    }

    /// The site as it was at the last request.
    pub fn site(&self) -> HeldSite {
        self.site.borrow().clone()
    }

    /// The site as it is now. A client that was let in on other terms keeps the old one, and leaves.
    pub fn current_site(&self) -> HeldSite {
        let (latest, mut own) = (self.entrance.site.load(), self.site.borrow_mut());
        if latest.admission != own.admission || self.worker.shared.withdrawn.load(Relaxed) {
            self.is_leaving.set(true);
        }
        if !Arc::ptr_eq(&latest, &own) && latest.admission == own.admission {
            *own = Rc::new(Arc::clone(&latest));
        }
        own.clone()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.worker.shared.connections.lower();
    }
}
