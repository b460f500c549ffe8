//! How other tasks ask something of the daemon.

use tokio::sync::{mpsc, oneshot};

use super::{Caller, Daemon, Order, Outcome, Tier};
use crate::fleet::Job;

/// Callers wait their turn beyond this many.
const QUEUE: usize = 64;

pub(super) type Request<T> = Box<dyn FnOnce(&mut Daemon<T>) + Send>;

pub struct Handle<T>(mpsc::Sender<Request<T>>);

/// Why a request changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// It can never be right.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// It cannot be done as things stand.
    #[error("{0}")]
    NotNow(String),
    #[error("{0}")]
    Unavailable(String),
    /// The disk or the kernel failed.
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

impl<T: 'static> Handle<T> {
    pub(super) fn new() -> (Self, mpsc::Receiver<Request<T>>) {
        let (sender, receiver) = mpsc::channel(QUEUE);
        (Self(sender), receiver)
    }

    /// Runs `request` on the daemon's task. Once queued it runs whole, even if the caller leaves.
    pub async fn ask<R: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Daemon<T>) -> Result<R, Refusal> + Send + 'static,
    ) -> Result<R, Refusal> {
        let stopping = || Refusal::Unavailable("the daemon is stopping".into());
        let (reply, replied) = oneshot::channel();
        let request = Box::new(move |daemon: &mut Daemon<T>| drop(reply.send(request(daemon))));
        self.0.send(request).await.map_err(|_| stopping())?;
        replied.await.map_err(|_| stopping())?
    }

    /// Waits until the daemon has finished stopping.
    pub async fn stopped(&self) {
        self.0.closed().await;
    }
}

impl<T: Tier> Handle<T> {
    /// Returns once the change is stored and forwarding, with a line for each thing that changed.
    pub async fn order(&self, order: Order, caller: Caller) -> Outcome {
        let (reply, replied) = oneshot::channel();
        let route = move |daemon: &mut Daemon<T>| match &daemon.seat.link {
            Some(link) => Ok(Some((link.jobs.clone(), Job { order, caller, reply }))),
            None => {
                let _ = reply.send(daemon.carry_out(order, &caller));
                Ok(None)
            }
        };
        if let Some((link, job)) = self.ask(route).await? {
            // A job that is not taken drops its `reply`.
            let _ = link.send(job).await;
        }
        let unknown = "the daemon left etcd before the change was confirmed; it is safe to repeat";
        replied.await.map_err(|_| Refusal::Unavailable(unknown.into()))?
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
