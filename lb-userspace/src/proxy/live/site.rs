//! A site with its files read and its pools found.

use std::sync::Arc;

use arc_swap::ArcSwap;
use hyper::header::{HeaderName, HeaderValue};
use lb_common::hash::{slot, split_hash};
use tokio::sync::watch;

use super::{Pool, Responses, SiteCounters};
use crate::{
    config::http as config,
    pool::SPLIT_SLOTS,
    proxy::guard::{ApiKeys, JwtCheck, Limiter},
};

/// One listening address, which keeps its sockets while its site changes.
pub struct Entrance {
    pub site: ArcSwap<Site>,
    /// It has left the config.
    pub closed: watch::Sender<bool>,
}

pub struct Site {
    pub name: String,
    pub settings: config::Site,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// Changes with the terms on which a client is let in.
    pub admission: u64,
    /// The pool of each rule in `settings.passthrough`.
    pub passthrough: Vec<Arc<Pool>>,
    pub routes: Vec<Route>,
    pub counters: Arc<SiteCounters>,
}

pub struct Route {
    pub settings: config::Route,
    pub destination: Destination,
    pub request_headers: Vec<HeaderChange>,
    pub response_headers: Vec<HeaderChange>,
    pub limiters: Vec<Arc<Limiter>>,
    pub jwt: Option<Arc<JwtCheck>>,
    pub api_keys: Option<Arc<ApiKeys>>,
    pub hook_pool: Option<Arc<Pool>>,
    pub responses: Arc<Responses>,
}

pub enum Destination {
    Pool(Arc<Pool>),
    /// The table gives each slot's position among the pools.
    Split(Arc<Vec<u16>>, Vec<Arc<Pool>>),
}

pub enum HeaderChange {
    Remove(HeaderName),
    Set(HeaderName, HeaderValue),
    Add(HeaderName, HeaderValue),
}

impl Destination {
    pub fn pool(&self, hash: u32) -> &Arc<Pool> {
        match self {
            Self::Pool(pool) => pool,
            Self::Split(table, pools) => {
                &pools[usize::from(table[slot(split_hash(hash), SPLIT_SLOTS) as usize])]
            }
        }
    }
}
