//! Client-side balancing: follows a daemon's `Watch`, and picks backends in this process.
//!
//! ```no_run
//! # async fn example() -> anyhow::Result<()> {
//! let web = lodestone::client::Client::follow("/run/lodestone/lodestone.sock", "web").await?;
//! if let Some(picked) = web.pick(b"user 42") {
//!     println!("connect to {}", picked.endpoint());
//! }
//! # Ok(()) }
//! ```

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tonic::Streaming;
use tracing::warn;

use crate::{
    api::{
        self,
        proto::{PoolView, WatchRequest},
    },
    config::{Endpoint, Server, http::ClientTls},
    pool::{Picked, Picker, Schedule, Tables},
};

pub(crate) const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// One pool, kept up to date until the last clone is dropped.
///
/// While the daemon is away it picks from the last backends that it heard of, and keeps calling.
#[derive(Clone, Debug)]
pub struct Client {
    picker: watch::Receiver<Arc<Picker>>,
}

impl Client {
    /// Returns once the pool's backends are known.
    pub async fn follow(socket: impl AsRef<Path>, pool: &str) -> Result<Self> {
        let socket = socket.as_ref();
        let daemon = api::connect(socket)
            .await
            .with_context(|| format!("cannot reach the daemon at {}", socket.display()))?;
        Self::follow_by(daemon, pool).await
    }

    /// Follows a daemon on another machine, by its `node.api`. A read-only certificate will do.
    pub async fn follow_server(server: &Server, tls: &ClientTls, pool: &str) -> Result<Self> {
        Self::follow_by(api::connect_tcp(server, tls, "server_name").await?, pool).await
    }

    async fn follow_by(daemon: api::Client, pool: &str) -> Result<Self> {
        let mut feed = Feed::new(daemon, pool);
        let mut tables = Tables::default();
        let (pickers, picker) =
            watch::channel(Arc::new(Picker::new(feed.next().await?, &mut tables)));
        tokio::spawn(async move {
            tokio::select! {
                () = pickers.closed() => {}
                () = feed.keep_up(&pickers, tables) => {}
            }
        });
        Ok(Self { picker })
    }

    /// Chooses as the daemon's `Pick` would; `None` if no backend is usable. Hold the result
    /// while the connection lasts, since least connections counts them.
    pub fn pick(&self, key: &[u8]) -> Option<Picked> {
        self.picker.borrow().pick(key)
    }

    /// The backends that take new connections.
    pub fn backends(&self) -> Vec<Endpoint> {
        let picker = self.picker.borrow();
        let entries = picker.schedule().entries();
        picker.schedule().usable().map(|member| entries[usize::from(member)].endpoint).collect()
    }

    /// Waits until the backends, their weights or their shares change.
    pub async fn changed(&mut self) -> Result<()> {
        self.picker.changed().await.context("the runtime has shut down")
    }
}

/// One pool's schedules, as `Watch` gives them.
pub(crate) struct Feed {
    daemon: api::Client,
    pool: String,
    views: Option<Streaming<PoolView>>,
}

impl Feed {
    pub fn new(daemon: api::Client, pool: &str) -> Self {
        Self { daemon, pool: pool.into(), views: None }
    }

    async fn keep_up(mut self, pickers: &watch::Sender<Arc<Picker>>, mut tables: Tables) {
        let mut in_touch = true;
        loop {
            let outcome = self.next().await;
            let was_in_touch = std::mem::replace(&mut in_touch, outcome.is_ok());
            let last = pickers.borrow().clone();
            match outcome {
                Ok(schedule) if schedule == *last.schedule() => {}
                Ok(schedule) => {
                    pickers.send_replace(Arc::new(last.successor(schedule, &mut tables)));
                }
                Err(error) => {
                    if was_in_touch {
                        warn!("pool {}: keeping the last known backends: {error:#}", self.pool);
                    }
                    tokio::time::sleep(RECONNECT_PAUSE).await;
                }
            }
        }
    }

    /// After a failure, the next call opens a new stream.
    pub async fn next(&mut self) -> Result<Schedule> {
        let mut views = match self.views.take() {
            Some(views) => views,
            None => self.daemon.watch(WatchRequest { pool: self.pool.clone() }).await?.into_inner(),
        };
        let schedule = views.message().await?.context("the daemon ended the watch")?.schedule()?;
        self.views = Some(views);
        Ok(schedule)
    }
}
