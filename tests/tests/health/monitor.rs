//! Which probes are sent, and who hears of them.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr},
    sync::Mutex,
};

use lodestone::{
    config::{CheckKind::*, Endpoint, Forward},
    health::{Passage, Route, Transport, Tunnel},
};
use socket2::Socket;

use crate::*;

#[test]
fn identical_probes_are_sent_once_in_the_name_of_a_pool_that_wants_them() {
    host().block_on(async || {
        let (route, mut monitor) = recorded();
        monitor.set("a", tunnelled("a", &[80]));
        monitor.set("b", tunnelled("b", &[80]));
        assert_eq!(heard(&mut monitor, 2).await, ["a 0", "b 0"]);
        monitor.set("c", tunnelled("c", &[80]));
        assert_eq!(heard(&mut monitor, 1).await, ["c 0"]);
        assert_eq!(route.senders(), "a");

        monitor.set("a", Probes::new());
        monitor.set("c", Probes::new());
        assert_eq!(heard(&mut monitor, 1).await, ["b 0"]);
        assert_eq!(route.senders(), "ab");
    });
}

#[test]
fn a_change_sends_only_what_is_new() {
    host().block_on(async || {
        let (route, mut monitor) = recorded();
        monitor.set("a", tunnelled("a", &[80, 81]));
        assert_eq!(heard(&mut monitor, 2).await, ["a 0", "a 1"]);
        monitor.set("a", tunnelled("a", &[80, 82, 81]));
        assert_eq!(heard(&mut monitor, 2).await, ["a 1", "a 2"]);
        assert_eq!(route.senders(), "aaa");
    });
}

#[test]
fn a_reason_names_its_probe_when_a_member_has_several() {
    host().block_on(async || {
        let (_, mut monitor) = recorded();
        monitor.set("a", tunnelled("a", &[80, 81]));
        let report = next(&mut monitor).await;
        let expected = format!("connection refused (tcp to 203.0.113.10:{})", 80 + report.probe);
        assert_eq!(show(&report.outcome), expected);
    });
}

#[test]
fn a_replaced_probe_stops_and_its_waiting_results_are_dropped() {
    let host = host();
    let _open = host.listen("127.0.0.1:80".parse().unwrap());
    host.block_on(async || {
        let interval = Duration::from_millis(1);
        let closed = Probe { interval, ..probe(Tcp, "127.0.0.1:81") };
        let (route, mut monitor) = recorded();
        monitor.set("a", members([closed.clone()]));
        next(&mut monitor).await;
        monitor.set("web", members([closed]));
        tokio::time::sleep(20 * interval).await;

        monitor.set("a", Probes::new());
        monitor.set("web", members([probe(Tcp, "127.0.0.1:80")]));
        assert_eq!(show(&next(&mut monitor).await.outcome), "pass");
        let sent = route.senders();
        tokio::time::sleep(20 * interval).await;
        assert_eq!((monitor.try_recv(), route.senders()), (None, sent));
    });
}

#[test]
fn running_out_of_ports_is_not_the_backends_fault() {
    let host = host();
    let _open = host.listen("127.0.0.1:80".parse().unwrap());
    host.sysctl("net.ipv4.ip_local_port_range", "40000 40000");
    let only_port = host.listen("0.0.0.0:40000".parse().unwrap());
    host.block_on(async move || {
        let mut monitor = watching([probe(Tcp, "127.0.0.1:80")]);
        let fault = own_fault(&mut monitor, "127.0.0.1").await;
        assert_eq!(fault, "cannot send the check: cannot assign requested address");
        drop(only_port);
        assert_eq!(show(&next(&mut monitor).await.outcome), "pass");
        assert_eq!(monitor.problem("web", "127.0.0.1".parse().unwrap()), None);
    });
}

#[test]
fn ten_thousand_backends_each_get_their_own_result_while_half_time_out() {
    const EACH: u32 = 5000;
    let host = host();
    silence(&host, "127.9.0.0/16");
    host.block_on(async || {
        let addresses = |network: [u8; 4]| {
            (1..=EACH).map(move |host| Ipv4Addr::from(u32::from_be_bytes(network) + host))
        };
        let dead = addresses([127, 9, 0, 0])
            .map(|ip| Probe { timeout: SHORT, ..probe(Tcp, &format!("{ip}:80")) });
        let living = addresses([127, 10, 0, 0]).map(|ip| probe(Ping, &format!("{ip}:0")));
        let mut monitor = watching(dead.chain(living));
        let mut seen = BTreeSet::new();
        for _ in 0..2 * EACH {
            let report = next(&mut monitor).await;
            let is_dead = report.backend.ip < IpAddr::from([127, 10, 0, 0]);
            let expected = if is_dead { "silent: no answer in 200ms" } else { "pass" };
            assert_eq!(show(&report.outcome), expected);
            assert!(seen.insert(report.backend));
        }
    });
}

/// Leads every probe to loopback, and notes the pool in whose name it came.
#[derive(Default)]
struct Recorder(Mutex<String>);

impl Recorder {
    fn senders(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

impl Route for Recorder {
    fn open(&self, target: &Target, _: &Socket, _: Transport) -> io::Result<Passage> {
        self.0.lock().unwrap().push_str(match target {
            Target::Tunnel(tunnel) => &tunnel.pool,
            Target::Direct(_) => "-",
        });
        Ok(Passage { dial: Ipv4Addr::LOCALHOST.into(), guard: Box::new(()) })
    }
}

fn recorded() -> (Arc<Recorder>, Monitor) {
    let route = Arc::new(Recorder::default());
    (route.clone(), Monitor::new(route))
}

fn tunnelled(pool: &str, ports: &[u16]) -> Probes {
    let backend: Endpoint = "10.0.2.1".parse().unwrap();
    let vip = "203.0.113.10".parse().unwrap();
    let target = Target::Tunnel(Tunnel { vip, pool: pool.into(), backend, forward: Forward::Gue });
    let probe = |&port| Probe { target: target.clone(), port, ..probe(Tcp, "127.0.0.1:0") };
    [(backend, ports.iter().map(probe).collect())].into()
}

/// The pools and probe numbers of the next reports, sorted.
async fn heard(monitor: &mut Monitor, count: usize) -> Vec<String> {
    let mut heard = Vec::new();
    for _ in 0..count {
        let report = next(monitor).await;
        heard.push(format!("{} {}", report.pool, report.probe));
    }
    heard.sort();
    heard
}
