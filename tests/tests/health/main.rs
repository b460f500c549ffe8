//! Health checks and DNS discovery, against real servers on the loopback of a lab host.

mod checks;
mod daemon;
mod discovery;
mod monitor;
mod name_server;
mod web;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use lb_tests::{DEADLINE, Host, Lab};
use lodestone::{
    config::CheckKind,
    health::{Direct, Monitor, Probe, Probes, Report, Target},
    pool::ProbeResult,
};

/// So long an interval that a test sees only a probe's first result.
const ONCE: Duration = Duration::from_secs(1_000_000_000);
const SHORT: Duration = Duration::from_millis(200);

fn host() -> Host {
    Lab::new().host("host")
}

/// Drops what `host` gets for `addresses`, as a dead machine would.
fn silence(host: &Host, addresses: &str) {
    host.sh(&format!(
        "nft 'add table ip silence
              add chain ip silence input {{ type filter hook input priority 0; }}
              add rule ip silence input ip daddr {addresses} drop'"
    ));
}

fn probe(kind: CheckKind, address: &str) -> Probe {
    let address: SocketAddr = address.parse().unwrap();
    let (target, port) = (Target::Direct(address.ip()), address.port());
    Probe { target, port, kind: kind.into(), interval: ONCE, timeout: DEADLINE / 2 }
}

/// One member for each probe, named by the probe's address.
fn members(probes: impl IntoIterator<Item = Probe>) -> Probes {
    probes.into_iter().map(|probe| (probe.target.address().into(), vec![probe])).collect()
}

fn watching(probes: impl IntoIterator<Item = Probe>) -> Monitor {
    let mut monitor = Monitor::new(Arc::new(Direct));
    monitor.set("web", members(probes));
    monitor
}

async fn next(monitor: &mut Monitor) -> Report {
    tokio::time::timeout(DEADLINE, monitor.recv()).await.expect("a report")
}

/// The first result of `probe`, as "pass", "pass, load 3", "REASON" or "silent: REASON".
async fn verdict(probe: Probe) -> String {
    show(&next(&mut watching([probe])).await.outcome)
}

fn show(result: &ProbeResult) -> String {
    match result {
        ProbeResult::Pass { load: None, .. } => "pass".into(),
        ProbeResult::Pass { load: Some(load), .. } => format!("pass, load {load}"),
        ProbeResult::Fail { reason, answered: true } => reason.clone(),
        ProbeResult::Fail { reason, answered: false } => format!("silent: {reason}"),
    }
}

/// Waits for a fault of the monitor's own host, and fails on any report.
async fn own_fault(monitor: &mut Monitor, backend: &str) -> String {
    let wait = async {
        loop {
            assert_eq!(monitor.try_recv(), None);
            if let Some(problem) = monitor.problem("web", backend.parse().unwrap()) {
                return problem.to_owned();
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(DEADLINE, wait).await.expect("a problem")
}
