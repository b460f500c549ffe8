//! Sends one probe and judges the reply.

mod attempt;
mod dns;
mod failure;
mod grpc;
mod http;
mod ping;
mod readiness;
mod stream;
mod tls;
mod udp;

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use self::{attempt::Attempt, failure::Failure};
use super::{Probe, Route, text::one_line};
use crate::{config::CheckKind, pool::ProbeResult};

pub struct Prober {
    route: Arc<dyn Route>,
    roots: tls::Roots,
}

/// What a probe remembers from one sending to the next.
#[derive(Default)]
pub struct History {
    pub timed_out: bool,
    udp_refused: Option<Instant>,
}

/// Why this host could not send a probe. It says nothing about the backend.
#[derive(Debug)]
pub struct OwnFault(pub String);

struct Pass {
    latency: Duration,
    load: Option<f64>,
}

impl Prober {
    pub fn new(route: Arc<dyn Route>) -> Self {
        Self { route, roots: tls::Roots::default() }
    }

    /// How many sockets a check holds at once.
    pub fn sockets(kind: &CheckKind) -> u32 {
        if *kind == CheckKind::Udp { 2 } else { 1 }
    }

    pub async fn send(
        &self,
        probe: &Probe,
        history: &mut History,
    ) -> Result<ProbeResult, OwnFault> {
        let tls = match &*probe.kind {
            CheckKind::Http(http) => http.tls.as_ref(),
            CheckKind::Grpc { tls, .. } => tls.as_ref(),
            _ => None,
        };
        // Reading the roots is not the backend's time, so it comes before the clock starts.
        let tls = match tls {
            Some(tls) => Some(self.roots.client_config(tls).await.map_err(OwnFault::new)?),
            None => None,
        };

        let attempt = Attempt::new(&*self.route, probe);
        let check = match &*probe.kind {
            CheckKind::Tcp => attempt.handshake().boxed(),
            CheckKind::Udp => udp::check(&attempt, &mut history.udp_refused).boxed(),
            CheckKind::Ping => ping::check(&attempt).boxed(),
            CheckKind::Http(check) => http::check(&attempt, check, tls).boxed(),
            CheckKind::Grpc { service, host, .. } => {
                grpc::check(&attempt, service, host.as_deref(), tls).boxed()
            }
            CheckKind::Dns { query, expect } => {
                dns::check(&attempt, query, expect.as_deref()).boxed()
            }
        };
        let result = timeout_at(attempt.deadline(), check).await;
        history.timed_out = result.is_err();

        let limit = humantime::format_duration(probe.timeout);
        let (reason, answered) = match result {
            Ok(Ok(Pass { latency, load })) => return Ok(ProbeResult::Pass { latency, load }),
            Ok(Err(Failure::Own(cause))) => return Err(OwnFault::new(cause)),
            Ok(Err(Failure::Unreachable(reason))) => (reason, attempt.connected()),
            Ok(Err(Failure::Wrong(reason))) => (reason, true),
            Err(_) if attempt.connected() => (format!("connected, but no reply in {limit}"), true),
            Err(_) => (format!("no answer in {limit}"), false),
        };
        Ok(ProbeResult::Fail { reason: one_line(&reason), answered })
    }
}

impl OwnFault {
    fn new(cause: String) -> Self {
        Self(format!("cannot send the check: {cause}"))
    }
}
