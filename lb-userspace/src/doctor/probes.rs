//! Sends each backend a handshake and a full-size packet, by the clients' road.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::Findings;
use crate::{
    config::{CheckKind, Endpoint, Keyword},
    health::{History, Probe, Prober, Target},
    pool::ProbeResult,
    probe_road::ProbeRoad,
};

/// Long enough for a second SYN, which a router's too-big error may have made smaller.
const TIMEOUT: Duration = Duration::from_millis(2500);
const AT_ONCE: usize = 256;
/// No backend is begun after this, so that thousands of dead ones cannot hold up the answer.
const PATIENCE: Duration = Duration::from_secs(20);

/// One backend of one pool, by one road.
pub struct Trial {
    pub pool: String,
    pub backend: Endpoint,
    pub probe: Probe,
}

pub async fn examine(road: ProbeRoad, trials: Vec<Trial>, findings: &mut Findings) {
    let deadline = Instant::now() + PATIENCE;
    let results = stream::iter(trials).map(|trial| trial.run(road.clone(), deadline));
    let results: Vec<Findings> = results.buffer_unordered(AT_ONCE).collect().await;
    let mut found: Vec<_> = results.into_iter().flat_map(|it| it.0).collect();
    found.sort_by(|one, other| one.subject.cmp(&other.subject));
    findings.0.extend(found);
}

impl Trial {
    async fn run(self, road: ProbeRoad, deadline: Instant) -> Findings {
        let Self { pool, backend, probe } = &self;
        let mut findings = Findings::default();
        let subject = format!("{backend} in {pool}, {probe}");
        let about = findings.about("handshake", &subject);
        if Instant::now() > deadline {
            about.not_checked("the time ran out", format!("run `lodestone doctor --pool {pool}`"));
            return findings;
        }
        let by = match &probe.target {
            Target::Tunnel(tunnel) => format!("by {}", tunnel.forward.name()),
            Target::Direct(_) => "directly".into(),
        };
        match send(road.clone(), probe).await {
            Err(own) => about.not_checked(own, ""),
            Ok(ProbeResult::Fail { reason, answered: true }) => about.fault(
                format!("{reason}, {by}"),
                "have the application listen on that address and port; `lodestone doctor` there says more",
            ),
            Ok(ProbeResult::Fail { reason, .. }) => about.fault(
                format!("{reason}, {by}"),
                "run `lodestone doctor` on that backend; if it finds nothing, look for a firewall on the way",
            ),
            Ok(ProbeResult::Pass { latency, .. }) => {
                about.ok(format!("passed in {latency:.1?}, {by}"));
                self.send_full_size(road, &subject, &mut findings).await;
                return findings;
            }
        }
        findings
            .about("full size", subject)
            .not_checked("small packets must get through first", "");
        findings
    }

    async fn send_full_size(&self, road: ProbeRoad, subject: &str, findings: &mut Findings) {
        let (about, ip) = (findings.about("full size", subject), self.backend.ip);
        let by_hand = format!("run `ping -M do -s 1452 {ip}`");
        if let Target::Direct(_) = self.probe.target {
            return about.not_checked("no tunnel leads there", by_hand);
        }
        // An application would be handed a padded datagram, so a ping stands in for it.
        let mut probe = self.probe.clone();
        if *probe.kind == CheckKind::Udp {
            (probe.kind, probe.port) = (Arc::new(CheckKind::Ping), 0);
            if !matches!(send(road.clone(), &probe).await, Ok(ProbeResult::Pass { .. })) {
                return about.not_checked("it answers no ping", "let it answer ping to the VIP");
            }
        }
        let road = road.padding();
        match (send(road.clone(), &probe).await, road.padded_to()) {
            (Err(own), _) => about.not_checked(own, ""),
            (Ok(ProbeResult::Pass { .. }), bytes) => about.ok(format!("{bytes} bytes arrived")),
            (Ok(ProbeResult::Fail { reason, .. }), bytes) => about.fault(
                format!("small packets arrive, but one of {bytes} bytes did not: {reason}"),
                format!(
                    "raise the MTU of the backend and of each link to it, or give the route the true \
                     one, as by `ip route replace {ip} ... mtu 1400`; `tracepath {ip}` may find it"
                ),
            ),
        }
    }
}

async fn send(road: ProbeRoad, probe: &Probe) -> Result<ProbeResult, String> {
    let probe = Probe { timeout: TIMEOUT, ..probe.clone() };
    Prober::new(Arc::new(road)).send(&probe, &mut History::default()).await.map_err(|own| own.0)
}
