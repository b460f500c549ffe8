//! Spares a busy task the polling of futures that seldom have news.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

struct Alarm {
    has_rung: AtomicBool,
    task: Waker,
}

/// Polls `future` only after its own wake-ups. It must stay on the task that first polls it.
pub async fn when_woken<F: Future + Unpin>(mut future: F) -> F::Output {
    let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let alarm = Arc::new(Alarm { has_rung: AtomicBool::new(true), task });
    poll_fn(|_| {
        if !alarm.has_rung.load(SeqCst) {
            return Poll::Pending;
        }
        alarm.has_rung.store(false, SeqCst);
        Pin::new(&mut future).poll(&mut Context::from_waker(&alarm.clone().into()))
    })
    .await
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}
