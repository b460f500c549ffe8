//! Each call, as a request to the daemon's task.

use std::time::{Duration, Instant};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};
use tracing::error;

use super::{
    access::signed,
    proto::{self, balancer_server::Balancer, *},
    requests::{self, optional, selection},
};
use crate::{
    capture,
    config::{BackendAddress, Change, Source, limits},
    daemon::{
        Caller, Daemon, Editing, Exit, Handle, Idleness, Installed, Order, Refusal, Selection, Tier,
    },
    observe::events,
};

const IDLE_POLL: Duration = Duration::from_millis(100);

type Reply<T> = Result<Response<T>, Status>;
type Updates<T> = BoxStream<'static, Result<T, Status>>;

pub struct Service<T> {
    pub daemon: Handle<T>,
    pub installed: Installed,
}

#[tonic::async_trait]
impl<T: Tier> Balancer for Service<T> {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<proto::Status> {
        let pool = request.into_inner().pool;
        self.ask(move |daemon| daemon.status(optional(&pool))).await
    }

    async fn get_readiness(&self, request: Request<GetReadinessRequest>) -> Reply<Readiness> {
        let request = request.into_inner();
        self.ask(move |daemon| daemon.readiness_for(&request)).await
    }

    type EventsStream = Updates<Event>;

    async fn events(&self, request: Request<EventsRequest>) -> Reply<Self::EventsStream> {
        let (daemon, follow) = (self.daemon.clone(), request.get_ref().follow);
        let events =
            events::journal().stream(request.get_ref(), async move { daemon.stopped().await });
        let end = stream::iter(follow.then(|| Err(Status::unavailable("the daemon is stopping"))));
        Ok(Response::new(events.map(Ok).chain(end).boxed()))
    }

    async fn add_backend(&self, request: Request<AddBackendRequest>) -> Reply<Changes> {
        self.edit(request, |AddBackendRequest { pool, address, weight, backup, quic_id }| {
            let selection = selection(pool, &address, false)?;
            let address = selection.address.clone();
            let quic_id = requests::quic_id(quic_id.as_deref())?;
            Ok(Editing::Backend(selection, Change::Add { address, weight, backup, quic_id }))
        })
        .await
    }

    async fn remove_backend(&self, request: Request<RemoveBackendRequest>) -> Reply<Changes> {
        self.edit(request, |RemoveBackendRequest { pool, address, all_pools, force }| {
            Ok(Editing::Remove { selection: selection(pool, &address, all_pools)?, force })
        })
        .await
    }

    async fn drain_backend(&self, request: Request<BackendRequest>) -> Reply<Changes> {
        self.edit(request, |request| selected(request).map(Editing::Drain)).await
    }

    async fn enable_backend(&self, request: Request<BackendRequest>) -> Reply<Changes> {
        self.edit(request, |request| Ok(about(selected(request)?, Change::Enable))).await
    }

    async fn set_weight(&self, request: Request<SetWeightRequest>) -> Reply<Changes> {
        self.edit(request, |SetWeightRequest { pool, address, weight, all_pools }| {
            let selection = selection(pool, &address, all_pools)?;
            let missing = "weight: missing; give one, or 0 for no new connections";
            let weight = weight.ok_or_else(|| Status::invalid_argument(missing))?;
            Ok(about(selection, |address| Change::Weight { address, weight }))
        })
        .await
    }

    async fn reset_backend(&self, request: Request<BackendRequest>) -> Reply<Changes> {
        self.edit(request, |request| Ok(about(selected(request)?, Change::Reset))).await
    }

    async fn set_backends(&self, request: Request<SetBackendsRequest>) -> Reply<Changes> {
        self.edit(request, |request| {
            let backends = requests::backends(&request)?;
            Ok(Editing::SetBackends { pool: requests::pool(request.pool)?, backends })
        })
        .await
    }

    type WaitIdleStream = Updates<IdleProgress>;

    async fn wait_idle(&self, request: Request<WaitIdleRequest>) -> Reply<Self::WaitIdleStream> {
        let WaitIdleRequest { pool, address, all_pools, timeout_ms } = request.into_inner();
        let timeout = timeout_ms.map(|ms| Duration::from_millis(ms).min(limits::DURATION));
        let wait = Wait {
            daemon: self.daemon.clone(),
            selection: selection(pool, &address, all_pools)?,
            deadline: timeout.map(|timeout| Instant::now() + timeout),
            last: None,
        };
        Ok(Response::new(stream::try_unfold(wait, Wait::next).boxed()))
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<Changes> {
        let (caller, ApplyRequest { config, path, dry_run, prune }) = signed(request).await?;
        let source = Source { name: optional(&path).unwrap_or("config").into(), text: config };
        self.order(Order::Apply { source, prune, dry_run }, caller).await
    }

    async fn withdraw(&self, request: Request<WithdrawRequest>) -> Reply<Changes> {
        self.set_withdrawn(true, signed(request).await?.0).await
    }

    async fn announce(&self, request: Request<AnnounceRequest>) -> Reply<Changes> {
        self.set_withdrawn(false, signed(request).await?.0).await
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> Reply<Explanation> {
        let ExplainRequest { client, destination } = request.into_inner();
        self.ask(move |daemon| daemon.tier().explain(&client, &destination, daemon.pools())).await
    }

    async fn examine(&self, request: Request<ExamineRequest>) -> Reply<Examination> {
        let pool = request.into_inner().pool;
        let work = self.daemon.ask(move |daemon| daemon.examine(optional(&pool))).await?;
        Ok(Response::new(Examination { findings: work.await.0 }))
    }

    type CaptureStream = Updates<CaptureEvent>;

    async fn capture(
        &self,
        request: Request<tonic::Streaming<CaptureRequest>>,
    ) -> Reply<Self::CaptureStream> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        let order = capture::Order::new(&first, &capture::Reasons::of_balancer())
            .map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
        let tapped = self.daemon.ask(|daemon| Ok((daemon.tier_mut().tap(&order)?, order)));
        let ((source, order), daemon) = (tapped.await?, self.daemon.clone());
        let stop = async move {
            tokio::select! {
                Ok(Some(_)) = requests.message() => {}
                () = daemon.stopped() => {}
            }
        };
        let events = capture::start(source, order, stop);
        Ok(Response::new(tokio_stream::wrappers::ReceiverStream::new(events).map(Ok).boxed()))
    }

    async fn upgrade(&self, request: Request<UpgradeRequest>) -> Reply<UpgradeResponse> {
        let (caller, _) = signed(request).await?;
        if let Err(error) = self.installed.preflight().await {
            let message = format!("not upgraded, and the daemon runs on: {error:#}");
            error!("{message}");
            return Err(Refusal::NotNow(message).into());
        }
        self.stop(Exit::Upgrade, caller).await?;
        Ok(Response::new(UpgradeResponse { path: self.installed.path().display().to_string() }))
    }

    async fn detach(&self, request: Request<DetachRequest>) -> Reply<Changes> {
        self.stop(Exit::Detach, signed(request).await?.0).await?;
        Ok(Response::new(Changes { changes: vec!["stopped the daemon and forwarding".into()] }))
    }

    type WatchStream = Updates<PoolView>;

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let pool = requests::pool(request.into_inner().pool)?;
        let name = pool.clone();
        let schedules = self.daemon.ask(move |daemon| daemon.pools_mut().watch(&name)).await?;
        let views = WatchStream::new(schedules).map(move |schedule| match schedule {
            Some(schedule) => Ok(PoolView::new(&pool, &schedule)),
            None => Err(Status::not_found(format!("the pool {pool} has left the config"))),
        });
        let end = stream::iter([Err(Status::unavailable("the daemon is stopping"))]);
        Ok(Response::new(views.chain(end).boxed()))
    }

    async fn pick(&self, request: Request<PickRequest>) -> Reply<PickResponse> {
        let PickRequest { pool, key } = request.into_inner();
        let pool = requests::pool(pool)?;
        let picked = self.daemon.ask(move |daemon| daemon.pools_mut().pick(&pool, optional(&key)));
        Ok(Response::new(PickResponse { address: picked.await?.to_string() }))
    }
}

impl<T: Tier> Service<T> {
    async fn ask<R: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Daemon<T>) -> Result<R, Refusal> + Send + 'static,
    ) -> Reply<R> {
        Ok(Response::new(self.daemon.ask(request).await?))
    }

    async fn edit<M>(
        &self,
        request: Request<M>,
        read: impl FnOnce(M) -> Result<Editing, Status>,
    ) -> Reply<Changes> {
        let (caller, message) = signed(request).await?;
        self.order(Order::Edit(read(message)?), caller).await
    }

    async fn order(&self, order: Order, caller: Caller) -> Reply<Changes> {
        Ok(Response::new(Changes { changes: self.daemon.order(order, caller).await? }))
    }

    async fn set_withdrawn(&self, withdrawn: bool, caller: Caller) -> Reply<Changes> {
        self.ask(move |daemon| Ok(Changes { changes: daemon.set_withdrawn(withdrawn, &caller)? }))
            .await
    }

    async fn stop(&self, exit: Exit, caller: Caller) -> Result<(), Refusal> {
        let stop = move |daemon: &mut Daemon<T>| {
            daemon.stop(exit, &caller);
            Ok(())
        };
        self.daemon.ask(stop).await?;
        self.daemon.stopped().await;
        Ok(())
    }
}

fn selected(request: BackendRequest) -> Result<Selection, Status> {
    selection(request.pool, &request.address, request.all_pools)
}

fn about(selection: Selection, change: impl FnOnce(BackendAddress) -> Change) -> Editing {
    let change = change(selection.address.clone());
    Editing::Backend(selection, change)
}

/// One `WaitIdle` call.
struct Wait<T> {
    daemon: Handle<T>,
    selection: Selection,
    /// The caller's, in place of the drain's.
    deadline: Option<Instant>,
    last: Option<IdleProgress>,
}

impl<T: Tier> Wait<T> {
    /// Waits for something new to say. No flows is said only once it is certain.
    async fn next(mut self) -> Result<Option<(IdleProgress, Self)>, Status> {
        if self.last.is_some_and(|last| last.flows == 0) {
            return Ok(None);
        }
        loop {
            let selection = self.selection.clone();
            let progress = match self.daemon.ask(move |daemon| daemon.idleness(&selection)).await? {
                Idleness::Idle => Some(IdleProgress::default()),
                Idleness::Busy { flows, deadline } => {
                    let deadline = self.deadline.unwrap_or(deadline);
                    let left = deadline.saturating_duration_since(Instant::now());
                    let seconds_left = left.as_secs_f64().ceil() as u32;
                    (flows > 0).then_some(IdleProgress { flows, seconds_left })
                }
            };
            match progress {
                Some(IdleProgress { flows: flows @ 1.., seconds_left: 0 }) => {
                    return Err(Status::deadline_exceeded(format!(
                        "the deadline has passed, and {} still holds flows: {flows}. They go on; \
                         to cut them, remove it with --force",
                        self.selection.address
                    )));
                }
                Some(progress) if self.last != Some(progress) => {
                    self.last = Some(progress);
                    return Ok(Some((progress, self)));
                }
                _ => tokio::time::sleep(IDLE_POLL).await,
            }
        }
    }
}
