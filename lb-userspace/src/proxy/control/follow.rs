//! Pools whose backends come from another instance's `Watch`.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use crate::{
    api,
    client::{Feed, RECONNECT_PAUSE},
    config::{
        Config, Server,
        http::{Follow, FollowSource},
    },
    daemon::Pools,
    pool::{Member, Pool, Schedule, Settings},
    proxy::live::Shared,
    task::Task,
};

const POLL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Followers(BTreeMap<String, Follower>);

struct Follower {
    settings: Follow,
    heard: watch::Receiver<Heard>,
    _task: Task,
}

#[derive(Default)]
struct Heard {
    /// Stays while the source is away.
    schedule: Option<Schedule>,
    fault: Option<String>,
}

impl Followers {
    pub fn configure(&mut self, config: &Config, shared: &Arc<Shared>) {
        let mut before = std::mem::take(&mut self.0);
        for (name, pool) in &config.pools {
            let Some(settings) = &pool.follow else { continue };
            let kept = before.remove(name).filter(|follower| follower.settings == *settings);
            let mut follower = kept.unwrap_or_else(|| {
                let (tell, heard) = watch::channel(Heard::default());
                let work = listen(name.clone(), settings.clone(), tell, shared.clone());
                Follower { settings: settings.clone(), heard, _task: Task::spawn(work) }
            });
            // A new config puts the pool's own scheduler back.
            follower.heard.mark_changed();
            self.0.insert(name.clone(), follower);
        }
    }

    /// Gives the pools what was heard since the last call.
    pub fn feed(&mut self, pools: &mut Pools) {
        for (name, follower) in &mut self.0 {
            let heard = follower.heard.borrow_and_update();
            if let Some(schedule) = heard.schedule.as_ref().filter(|_| heard.has_changed()) {
                pools.feed(name, |pool| adopt(pool, schedule));
                pools.reroute(name);
            }
        }
    }

    /// Blocks until every source has answered, or `patience` runs out.
    pub fn wait(&self, patience: Duration) {
        let began = Instant::now();
        while self.check_all_heard().is_err() && began.elapsed() < patience {
            std::thread::sleep(POLL);
        }
    }

    pub fn check_all_heard(&self) -> Result<()> {
        match self.0.iter().find(|(_, follower)| follower.heard.borrow().schedule.is_none()) {
            Some((name, _)) => bail!("pool {name}: {}", self.warning(name).unwrap_or_default()),
            None => Ok(()),
        }
    }

    pub fn warning(&self, pool: &str) -> Option<String> {
        let heard = self.0.get(pool)?.heard.borrow();
        Some(match (&heard.fault, &heard.schedule) {
            (None, Some(_)) => return None,
            (None, None) => "waiting for the instance that it follows".into(),
            (Some(fault), None) => format!("cannot follow: {fault}"),
            (Some(fault), Some(_)) => format!("keeping the last known backends: {fault}"),
        })
    }
}

/// Unusable backends stay members, so that tables here and there are the same.
fn adopt(pool: &mut Pool, schedule: &Schedule) {
    let (scheduler, table_size) = (schedule.scheduler(), schedule.table_size());
    pool.configure(Settings { scheduler, table_size, ..pool.settings().clone() });
    let members = schedule.entries().iter().map(|entry| Member {
        endpoint: entry.endpoint,
        weight: entry.weight,
        backup: entry.backup,
        quic_id: None,
    });
    pool.set_members(members, Instant::now()).expect("a schedule is no larger than a pool");
    for entry in schedule.entries() {
        let is_out = entry.share == 0 && entry.weight > 0;
        let reason =
            is_out.then(|| "down or drained at the instance that this pool follows".into());
        pool.set_road(entry.endpoint, reason.map_or(Ok(()), Err));
        pool.cap_share(entry.endpoint, entry.share);
    }
}

async fn listen(name: String, settings: Follow, tell: watch::Sender<Heard>, shared: Arc<Shared>) {
    loop {
        let hearing = async {
            let pool = settings.pool.as_ref().unwrap_or(&name);
            let mut feed = Feed::new(connect(&settings.source).await?, pool);
            loop {
                let heard = Heard { schedule: Some(feed.next().await?), fault: None };
                if tell.send_replace(heard).fault.is_some() {
                    info!(kind = "health", pool = name, "pool {name}: following again");
                }
                shared.news.notify_one();
            }
        };
        let Err::<std::convert::Infallible, anyhow::Error>(error) = hearing.await;
        let status = error.downcast_ref::<tonic::Status>();
        let fault = status.map_or_else(|| format!("{error:#}"), |status| status.message().into());
        tell.send_if_modified(|heard| {
            if heard.fault.replace(fault.clone()).is_none() {
                warn!(pool = name, reason = fault, "pool {name}: cannot follow its source");
            }
            false
        });
        sleep(RECONNECT_PAUSE).await;
    }
}

async fn connect(source: &FollowSource) -> Result<api::Client> {
    match source {
        FollowSource::Server { host, port, tls } => {
            api::connect_tcp(&Server { host: host.clone(), port: *port }, tls, "server_name").await
        }
        FollowSource::Socket(path) => {
            api::connect(path).await.with_context(|| format!("cannot reach {}", path.display()))
        }
    }
}
