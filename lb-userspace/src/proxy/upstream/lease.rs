//! Chooses a backend, and counts the request against it for as long as it lasts.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tower::retry::budget::Budget;
use tracing::warn;

use super::connections::Link;
use crate::{
    config::Endpoint,
    pool::Picked,
    proxy::{
        live::{Backend, Pool, Rejection, Streak, Target, View},
        serve::Worker,
    },
};

const WARMING_POLL: Duration = Duration::from_millis(10);

/// What decides among a pool's backends.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub hash: u32,
    /// The backends that a sticky cookie names.
    pub tokens: &'a [u64],
}

pub struct Lease {
    pub link: Rc<Link>,
    /// The pool whose `max_requests` this counts against.
    limited: Option<Arc<Pool>>,
    _picked: Picked,
}

impl Lease {
    /// `view` is renewed while it waits for a backend.
    pub async fn first(
        worker: &Worker,
        pool: &Arc<Pool>,
        view: &mut Arc<View>,
        choice: Choice<'_>,
    ) -> Result<Self, Rejection> {
        let mut deadline = None;
        loop {
            let is_usable = |member: &u16| view.picker.schedule().effective_weight(*member) > 0;
            let named = choice.tokens.iter().filter_map(|token| view.by_token.get(token).copied());
            let picked = named.filter(is_usable).map(|member| view.picker.take(member)).next();
            if let Some(picked) = picked.or_else(|| view.picker.pick_by_hash(choice.hash)) {
                let mut lease = Self::new(worker, view, picked);
                let Some(most) = view.settings.max_requests else { return Ok(lease) };
                lease.limited = Some(pool.clone());
                return (pool.in_flight.raise() <= most)
                    .then_some(lease)
                    .ok_or(Rejection::PoolFull);
            }
            let deadline = *deadline.get_or_insert(Instant::now() + view.settings.connect_timeout);
            if !pool.warming.load(Relaxed) || Instant::now() >= deadline {
                return Err(Rejection::NoBackend);
            }
            Box::pin(sleep(WARMING_POLL)).await;
            *view = pool.view.load_full();
        }
    }

    /// Changes to a backend that was not yet `tried`, if there is one and the budget allows.
    /// It goes past the scheduler, where a retry would take the turn of the next request.
    pub fn move_on(
        &mut self,
        worker: &Worker,
        pool: &Pool,
        hash: u32,
        tried: &mut Vec<Endpoint>,
        retries: u8,
    ) -> bool {
        tried.push(self.backend().endpoint);
        let view = pool.view.load();
        let schedule = view.picker.schedule();
        let is_new = |it: &u16| !tried.contains(&schedule.entries()[usize::from(*it)].endpoint);
        let others: Vec<_> = schedule.usable().filter(is_new).collect();
        if others.is_empty() || tried.len() > retries.into() {
            return false;
        }
        if !view.budget(worker.number).withdraw() {
            pool.retries_denied.add(1);
            return false;
        }
        pool.retries.add(1);
        let mut next =
            Self::new(worker, &view, view.picker.take(others[hash as usize % others.len()]));
        next.limited = self.limited.take();
        *self = next;
        true
    }

    pub fn target(&self) -> &Target {
        &self.link.target
    }

    pub fn backend(&self) -> &Backend {
        &self.link.target.backend
    }

    /// Counts a 5xx towards ejection.
    pub fn fail(&self, worker: &Worker, view: &View) {
        self.extend(&self.backend().heads, worker, view);
    }

    /// No response came.
    pub fn report(&self, worker: &Worker, pool: &Pool, cause: String) {
        self.note(&self.backend().heads, worker, pool, cause);
    }

    /// The response ended too early.
    pub fn report_cut(&self, worker: &Worker, cause: &str) {
        if let Some(pool) = self.target().pool.upgrade() {
            let cause = format!("its response was cut short: {cause}");
            self.note(&self.backend().bodies, worker, &pool, cause);
        }
    }

    fn extend(&self, streak: &Streak, worker: &Worker, view: &View) {
        if streak.fail(view.settings.eject_after) && self.backend().suspect() {
            worker.shared.news.notify_one();
        }
    }

    /// Keeps the cause for `status`, and logs it unless it is the same as the last.
    fn note(&self, streak: &Streak, worker: &Worker, pool: &Pool, cause: String) {
        let backend = self.backend();
        backend.errors.add(1);
        pool.errors.add(1);
        self.extend(streak, worker, &pool.view.load());
        let mut last = backend.last_error.lock().expect("no holder panics");
        if *last != cause && worker.may_log() {
            warn!(backend = %backend.endpoint, reason = cause, "a request to {} failed", backend.endpoint);
        }
        *last = cause;
    }

    fn new(worker: &Worker, view: &View, picked: Picked) -> Self {
        let link = worker.connections.link(&view.targets[usize::from(picked.member())]);
        link.target.backend.in_flight.raise();
        Self { link, limited: None, _picked: picked }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.backend().in_flight.lower();
        if let Some(pool) = &self.limited {
            pool.in_flight.lower();
        }
    }
}
