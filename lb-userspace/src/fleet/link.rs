//! The task that keeps a daemon in step with etcd, and takes its changes there one at a time.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    Found, Member, compare,
    etcd::{Changes, Rejected},
    session::{Reading, Session},
};
use crate::{
    api::proto::FleetStatus,
    config::{Etcd, Role},
    daemon::{Caller, Daemon, Handle, Order, Outcome, Refusal, Tier},
    task::Task,
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// How often a value that could not be applied or stored is tried again.
const RETRY: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// How long a start waits for etcd, before it makes do with the stored copy.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// How long a change keeps trying while others get there first.
const CONTENTION: Duration = Duration::from_secs(30);
const QUEUE: usize = 64;

/// Ends its task when dropped.
pub struct Link {
    pub settings: Etcd,
    pub jobs: mpsc::Sender<Job>,
    view: watch::Receiver<View>,
    _task: Task,
}

pub struct Job {
    pub order: Order,
    pub caller: Caller,
    pub reply: oneshot::Sender<Outcome>,
}

#[derive(Default)]
struct View {
    status: FleetStatus,
    outage: Option<String>,
}

struct Worker<T> {
    settings: Etcd,
    instance: String,
    daemon: Handle<T>,
    view: watch::Sender<View>,
}

/// What etcd holds, if it says so at once.
pub async fn peek(settings: &Etcd, role: Role) -> Option<Arc<Found>> {
    let (_, reading) = timeout(START_PATIENCE, Session::open(settings, role)).await.ok()?.ok()?;
    Some(reading.found)
}

impl Link {
    pub fn start<T: Tier>(settings: Etcd, instance: String, daemon: Handle<T>) -> Self {
        let (jobs, queue) = mpsc::channel(QUEUE);
        let (tell, view) = watch::channel(View::default());
        let worker = Worker { settings: settings.clone(), instance, daemon, view: tell };
        Self { settings, jobs, view, _task: Task::spawn(worker.run(queue)) }
    }

    /// As of the last heartbeat, with a warning if etcd is out of reach.
    pub fn status(&self) -> (FleetStatus, Option<String>) {
        let view = self.view.borrow();
        (view.status.clone(), view.outage.clone())
    }
}

impl<T: Tier> Worker<T> {
    async fn run(self, mut jobs: mpsc::Receiver<Job>) {
        // It met a dead connection before it wrote, and gets one more try.
        let mut stranded = None;
        loop {
            let opened = tokio::select! {
                opened = async { self.pause_in_outage().await; self.open().await } => opened,
                () = self.refuse_in_outage(&mut jobs) => return,
            };
            match opened {
                Ok((mut session, changes)) => {
                    let Err(error) =
                        self.serve(&mut session, changes, &mut jobs, &mut stranded).await;
                    info!(reason = format!("{error:#}"), "lost etcd at {}", session.endpoint);
                    self.view.send_replace(View::default());
                    sleep(RECONNECT_PAUSE).await;
                }
                Err(error) => {
                    let outage = format!("etcd is unavailable ({error:#})");
                    stranded.take().into_iter().for_each(|job| refuse(job, &outage));
                    let view = View { outage: Some(outage.clone()), ..View::default() };
                    if self.view.send_replace(view).outage.is_none() {
                        warn!(
                            reason = outage,
                            "forwarding goes on without etcd, and changes are refused"
                        );
                    }
                }
            }
        }
    }

    async fn pause_in_outage(&self) {
        if self.view.borrow().outage.is_some() {
            sleep(HEARTBEAT).await;
        }
    }

    /// Leaves the jobs waiting unless etcd is known to be away. Ends when no more can come.
    async fn refuse_in_outage(&self, jobs: &mut mpsc::Receiver<Job>) {
        let outage = self.view.borrow().outage.clone();
        let Some(outage) = outage else { return std::future::pending().await };
        while let Some(job) = jobs.recv().await {
            refuse(job, &outage);
        }
    }

    /// Reads afresh and watches from there, so it does not matter what etcd has compacted.
    async fn open(&self) -> Result<(Session, Changes)> {
        let (mut session, reading) = Session::open(&self.settings, T::ROLE).await?;
        let reading = self.catch_up(&session, reading).await?;
        let changes = session.watch(&reading).await?;
        self.heartbeat(&mut session).await?;
        info!(kind = "daemon", "following etcd at {}", session.endpoint);
        Ok((session, changes))
    }

    async fn serve(
        &self,
        session: &mut Session,
        mut changes: Changes,
        jobs: &mut mpsc::Receiver<Job>,
        stranded: &mut Option<Job>,
    ) -> Result<Infallible> {
        if let Some(job) = stranded.take()
            && let Err(error) = self.work(session, job, stranded).await
        {
            let outage = format!("etcd is unavailable ({error:#})");
            stranded.take().into_iter().for_each(|job| refuse(job, &outage));
            return Err(error);
        }
        let (mut heartbeat, mut retry) = (interval(HEARTBEAT), interval(RETRY));
        for timer in [&mut heartbeat, &mut retry] {
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            timer.reset();
        }
        loop {
            let must_read = tokio::select! {
                Some(job) = jobs.recv() => self.work(session, job, stranded).await.map(|()| false)?,
                changed = changes.next() => changed.map(|()| true)?,
                _ = heartbeat.tick() => self.heartbeat(session).await.map(|()| false)?,
                _ = retry.tick() => self.ask(|daemon| Ok(daemon.owes_fleet())).await?,
            };
            if must_read {
                self.catch_up(session, session.read().await?).await?;
            }
        }
    }

    /// Has the daemon follow etcd, or gives etcd the daemon's copy if it has none or an older one.
    async fn catch_up(&self, session: &Session, mut reading: Reading) -> Result<Reading> {
        loop {
            let found = reading.found.clone();
            let Some(mut copy) = self.ask(move |daemon| Ok(daemon.meet(&found))).await? else {
                return Ok(reading);
            };
            copy.head.by = format!("the copy on {}", session.name);
            if session.swap(&reading, &copy).await? {
                match copy.head.stamp {
                    0 => info!(kind = "config", "etcd was empty, and now holds this config"),
                    _ => warn!("etcd had lost changes, so this member's copy was put back"),
                }
            }
            reading = session.read().await?;
        }
    }

    /// Fails if the connection does. A job that has written nothing by then goes to `stranded`.
    async fn work(&self, session: &Session, job: Job, stranded: &mut Option<Job>) -> Result<()> {
        let began = Instant::now();
        let mut failure = Ok(());
        let outcome = loop {
            let reading = match async { self.catch_up(session, session.read().await?).await }.await
            {
                Ok(reading) => reading,
                Err(error) => {
                    *stranded = Some(job);
                    return Err(error);
                }
            };
            let (order, found) = (job.order.clone(), reading.found.clone());
            let (mut shared, changes) =
                match self.ask(move |daemon| daemon.propose(order, &found)).await {
                    Ok((Some(shared), changes)) => (shared, changes),
                    settled => break settled.map(|(_, changes)| changes),
                };
            shared.head.by = format!("{} on {}", job.caller, session.name);
            match session.swap(&reading, &shared).await {
                Ok(true) => {
                    let caller = job.caller.clone();
                    break self.ask(move |daemon| daemon.confirm(&shared, changes, &caller)).await;
                }
                Ok(false) if began.elapsed() < CONTENTION => {
                    sleep(Duration::from_millis(fastrand::u64(..20))).await;
                }
                Ok(false) => {
                    let message =
                        "nothing changed: other members kept changing etcd first; try again";
                    break Err(Refusal::Unavailable(message.into()));
                }
                Err(error) if error.is::<Rejected>() => {
                    break Err(Refusal::NotNow(format!(
                        "nothing changed: etcd refused it: {error}"
                    )));
                }
                Err(error) => {
                    let message = format!(
                        "etcd did not confirm the change ({error:#}), so it may or may not take \
                         effect; it is safe to repeat"
                    );
                    failure = Err(error);
                    break Err(Refusal::Unavailable(message));
                }
            }
        };
        // The caller may have left.
        let _ = job.reply.send(outcome);
        failure
    }

    async fn heartbeat(&self, session: &mut Session) -> Result<()> {
        let own = self.ask(|daemon| Ok(daemon.as_member())).await?;
        let own = Member { name: session.name.clone(), ..own };
        let others = session.meet_members(&self.instance, &own).await?;
        let others: Vec<_> = others.iter().map(|other| compare(&own, other)).collect();
        let status = FleetStatus {
            endpoint: session.endpoint.to_string(),
            name: own.name,
            agree: others.iter().all(|other| other.differs_in.is_empty()),
            others,
            ..FleetStatus::default()
        };
        self.view.send_replace(View { status, outage: None });
        Ok(())
    }

    /// A request may still be queued when a reload gives the daemon another etcd.
    async fn ask<R: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Daemon<T>) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Refusal> {
        let settings = self.settings.clone();
        let guarded = move |daemon: &mut Daemon<T>| match daemon.etcd() == Some(&settings) {
            true => request(daemon),
            false => Err(Refusal::Unavailable("fleet.etcd has changed".into())),
        };
        self.daemon.ask(guarded).await
    }
}

fn refuse(job: Job, outage: &str) {
    let message =
        format!("nothing changed: {outage}. Forwarding goes on; try again when it is back");
    let _ = job.reply.send(Err(Refusal::Unavailable(message)));
}
