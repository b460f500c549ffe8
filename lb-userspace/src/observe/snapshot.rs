//! Asks the daemon on behalf of all web clients, so that their number does not matter to it.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use tokio::{
    sync::{Mutex, Notify, OnceCell, watch},
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout},
};

use super::{metrics, overview::Overview};
use crate::{
    api::proto::{GetReadinessRequest, Readiness, Status},
    daemon::{Daemon, Handle, Refusal, Tier},
    task::Task,
};

/// A daemon that takes longer to answer counts as stuck. Prometheus waits 10 s by default.
const PATIENCE: Duration = Duration::from_secs(5);
const SHORTEST_LIFE: Duration = Duration::from_millis(500);
/// After a question, the daemon is left alone for this many times as long as it took.
const REST: u32 = 20;

pub struct Asker<T> {
    daemon: Handle<T>,
    latest: watch::Receiver<Option<Arc<Snapshot>>>,
    wanted: Arc<Notify>,
    next_readiness: Mutex<Instant>,
    _refresher: Task,
}

/// The status at one time. Each form of it is made once, and only if it is asked for.
pub struct Snapshot {
    pub status: Status,
    pub ready: bool,
    pub taken: SystemTime,
    /// The time that it cost the daemon's task.
    pub cost: Duration,
    expires: Instant,
    metrics: OnceCell<Bytes>,
    overview: OnceCell<Bytes>,
}

impl<T: Tier> Asker<T> {
    pub fn new(daemon: Handle<T>) -> Self {
        let (sender, latest) = watch::channel(None);
        let wanted = Arc::new(Notify::new());
        let _refresher = Task::spawn(refresh(daemon.clone(), wanted.clone(), sender));
        Self { daemon, latest, wanted, next_readiness: Mutex::new(Instant::now()), _refresher }
    }

    /// A fresh snapshot, or else the last one of a daemon that does not answer.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>, Option<Arc<Snapshot>>> {
        let mut latest = self.latest.clone();
        let last = latest.borrow_and_update().clone();
        if let Some(fresh) = last.clone().filter(|last| last.is_fresh()) {
            return Ok(fresh);
        }
        self.wanted.notify_one();
        match timeout(PATIENCE, latest.changed()).await {
            Ok(Ok(())) => latest.borrow().clone().ok_or(last),
            _ => Err(last),
        }
    }

    /// Never from a snapshot, because routers act on it.
    pub async fn readiness(&self, request: GetReadinessRequest) -> Result<Readiness, Refusal> {
        let ask = async {
            let mut next = self.next_readiness.lock().await;
            sleep_until(*next).await;
            let question = move |daemon: &mut Daemon<T>| {
                let start = Instant::now();
                Ok((daemon.readiness_for(&request), start.elapsed()))
            };
            let (readiness, cost) = self.daemon.ask(question).await?;
            *next = Instant::now() + cost;
            readiness
        };
        let stuck = |_| Refusal::Unavailable("the daemon does not answer".into());
        timeout(PATIENCE, ask).await.map_err(stuck)?
    }
}

impl Snapshot {
    pub fn new(status: Status, ready: bool, cost: Duration) -> Self {
        Self {
            status,
            ready,
            taken: SystemTime::now(),
            cost,
            expires: Instant::now() + (cost * REST).clamp(SHORTEST_LIFE, PATIENCE),
            metrics: OnceCell::new(),
            overview: OnceCell::new(),
        }
    }

    pub async fn metrics(self: &Arc<Self>) -> Bytes {
        self.form(&self.metrics, |snapshot| metrics::of_status(snapshot).into()).await
    }

    pub async fn overview(self: &Arc<Self>) -> Bytes {
        self.form(&self.overview, |snapshot| {
            let overview = Overview::new(&snapshot.status, snapshot.taken);
            serde_json::to_vec(&overview).expect("an overview is plain data").into()
        })
        .await
    }

    async fn form(self: &Arc<Self>, cell: &OnceCell<Bytes>, make: fn(Arc<Self>) -> Bytes) -> Bytes {
        let snapshot = self.clone();
        let made = async || spawn_blocking(move || make(snapshot)).await.unwrap_or_default();
        cell.get_or_init(made).await.clone()
    }

    fn is_fresh(&self) -> bool {
        Instant::now() < self.expires
    }
}

/// Only one question at a time waits for the daemon, however long that is stuck.
async fn refresh<T: Tier>(
    daemon: Handle<T>,
    wanted: Arc<Notify>,
    latest: watch::Sender<Option<Arc<Snapshot>>>,
) {
    let take = |daemon: &mut Daemon<T>| {
        let start = Instant::now();
        Ok(Snapshot::new(daemon.status(None)?, daemon.readiness(None)?.ready, start.elapsed()))
    };
    loop {
        wanted.notified().await;
        if latest.borrow().as_ref().is_some_and(|latest| latest.is_fresh()) {
            continue;
        }
        let Ok(snapshot) = daemon.ask(take).await else { return };
        latest.send_replace(Some(snapshot.into()));
    }
}
