//! A client's connection, from its opening to its end.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::Poll,
    time::Duration,
};

use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{
    alarm::when_woken,
    client::Client,
    exchange,
    opening::{Opened, open},
    tunnel,
};
use crate::proxy::{
    io::{Batched, Observed, Stream, ThisWorker},
    live::{Phase, Rejection},
};

/// For one response, beyond what the kernel holds.
pub(super) const BUFFERED_BYTES: usize = 128 << 10;
const STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 4 << 20;
/// At a stop, a busy client's next request comes within this time, and is told not to send more.
const LAST_CALL: Duration = Duration::from_secs(1);
/// How long a client that was answered early may go on sending its body.
const LINGER: Duration = Duration::from_secs(5);

pub async fn serve(client: Rc<Client>, tcp: TcpStream) {
    let site = client.site();
    let (limits, counters) = (site.settings.limits, site.counters.clone());
    let opening = Box::pin(timeout(limits.header_timeout, open(&client, &site, tcp)));
    let outcome = match opening.await.unwrap_or(Err(Some(Rejection::SlowClient))) {
        Ok(Opened::Http { stream, is_http2, outlet }) => {
            drop(site);
            let fault = speak_http(&client, stream, is_http2).await;
            if fault.is_none() && !is_http2 && client.activity.owes_body() {
                let _ = Box::pin(timeout(LINGER, outlet.linger())).await;
            }
            fault
        }
        Ok(Opened::Passthrough(tcp, rule, hello)) => {
            counters.passed_through.add(1);
            Box::pin(tunnel::pass_through(&client, &site.passthrough[rule], tcp, hello)).await
        }
        Err(fault) => fault,
    };
    outcome.into_iter().for_each(|fault| counters.reject(fault));
}

async fn speak_http(client: &Rc<Client>, stream: Stream, is_http2: bool) -> Option<Rejection> {
    let header_bytes = client.site().settings.limits.header_bytes;
    let activity = client.activity.clone();
    let served = client.clone();
    let service = service_fn(move |request| exchange::answer(served.clone(), request));
    if is_http2 {
        client.activity.begin_http2();
        let batched = Batched::new(stream);
        let connection = http2::Builder::new(ThisWorker)
            .max_concurrent_streams(STREAMS)
            .max_send_buf_size(BUFFERED_BYTES)
            .max_header_list_size(header_bytes as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(TokioIo::new(Observed(batched.clone(), activity)), service);
        drive(client, Box::pin(connection), http2::Connection::graceful_shutdown, Some(batched))
            .await
    } else {
        let connection = http1::Builder::new()
            // Flattening would copy the stand-ins of spliced bytes.
            .writev(true)
            .header_read_timeout(None)
            .max_header_size(header_bytes)
            .max_buf_size(BUFFERED_BYTES.max(header_bytes))
            .serve_connection(TokioIo::new(Observed(stream, activity)), service)
            .with_upgrades();
        drive(client, Box::pin(connection), |it| it.graceful_shutdown(), None).await
    }
}

/// HTTP/2 can say goodbye at any time. HTTP/1.1 can do so only in a response: closing an idle
/// connection would fail a request that is on its way.
async fn drive<C: Future<Output = hyper::Result<()>>>(
    client: &Client,
    mut connection: Pin<Box<C>>,
    say_goodbye: impl Fn(Pin<&mut C>),
    http2: Option<Batched>,
) -> Option<Rejection> {
    let must_close = std::cell::Cell::new(false);
    let limits = client.site().settings.limits;
    let overdue = async {
        if let Some(fault) = client.activity.overdue(&limits).await {
            return Some(fault);
        }
        must_close.set(true);
        client.activity.progress();
        client.activity.overdue(&limits).await
    };
    let dismissal = async {
        let mut phase = client.worker.shared.phase.subscribe();
        let mut closed = client.entrance.closed.subscribe();
        tokio::select! {
            _ = phase.wait_for(|phase| *phase != Phase::Serving) => {}
            _ = closed.wait_for(|closed| *closed) => {}
        }
        client.is_leaving.set(true);
        drop(phase.wait_for(|phase| *phase == Phase::Stopping).await);
        sleep(LAST_CALL).await;
        must_close.set(true);
        std::future::pending().await
    };
    let mut watchers = pin!(when_woken(Box::pin(async {
        tokio::select! {
            fault = overdue => fault,
            never = dismissal => never,
        }
    })));
    let mut has_said_goodbye = false;
    poll_fn(|context| {
        if let Poll::Ready(fault) = watchers.as_mut().poll(context) {
            return Poll::Ready(fault);
        }
        let mut polled = connection.as_mut().poll(context);
        let is_due = must_close.get() || http2.is_some() && client.is_leaving.get();
        if polled.is_pending() && is_due && !std::mem::replace(&mut has_said_goodbye, true) {
            say_goodbye(connection.as_mut());
            polled = connection.as_mut().poll(context);
        }
        if let (Poll::Pending, Some(batched)) = (&polled, &http2)
            && let Poll::Ready(Err(_)) = batched.poll_send(context)
        {
            return Poll::Ready(None);
        }
        polled.map(|outcome| match outcome {
            Err(error) if error.is_parse_too_large() => Some(Rejection::HeadersTooLarge),
            Err(error) if error.is_parse() => Some(Rejection::Malformed),
            _ => None,
        })
    })
    .await
}
