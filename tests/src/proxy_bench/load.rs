//! The rows, and one turn of wrk or h2load against one proxy.

use std::{
    fs,
    time::{Duration, Instant},
};

use lb_tests::{Host, median, quantile};

use crate::contenders::{Contender, cores};

pub struct Row {
    pub name: &'static str,
    protocol: Protocol,
    path: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Plain,
    Tls,
    Http2,
}

#[derive(Clone)]
pub struct Measure {
    /// Requests a second.
    pub rate: f64,
    /// The proxy's microseconds for each request.
    pub cpu: f64,
    /// In milliseconds.
    pub p99: f64,
    /// The percentage of the time in which the client and the backend kept their core busy.
    pub load: f64,
}

struct Report {
    requests: f64,
    seconds: f64,
    /// In microseconds.
    p99: f64,
}

pub const ROWS: [Row; 7] = [
    Row { name: "HTTP/1.1, 100 B", protocol: Protocol::Plain, path: "small" },
    Row { name: "HTTP/1.1, 64 KiB", protocol: Protocol::Plain, path: "64k" },
    Row { name: "HTTP/1.1, 1 MiB", protocol: Protocol::Plain, path: "1m" },
    Row { name: "TLS, 100 B", protocol: Protocol::Tls, path: "small" },
    Row { name: "TLS, 1 MiB", protocol: Protocol::Tls, path: "1m" },
    Row { name: "HTTP/2 in TLS, 100 B", protocol: Protocol::Http2, path: "small" },
    Row { name: "HTTP/2 in TLS, 1 MiB", protocol: Protocol::Http2, path: "1m" },
];

impl Row {
    /// Every row has 64 requests in flight, and none may fail.
    pub fn run(&self, host: &Host, proxy: &Contender, turn: Duration) -> Measure {
        let url = match self.protocol {
            Protocol::Plain => format!("http://127.0.0.1:{}/{}", proxy.port, self.path),
            _ => format!("https://127.0.0.1:{}/{}", proxy.port + 1, self.path),
        };
        let (pinned, before) = (format!("taskset -c {}", cores().1), proxy.cpu_time());
        let (began, idle) = (Instant::now(), idle_time(cores().1));
        let Report { requests, seconds, p99 } = match self.protocol {
            Protocol::Http2 => h2load(host, &pinned, &url, turn),
            _ => wrk(host, &pinned, &url, turn),
        };
        let cpu = (proxy.cpu_time() - before).as_secs_f64() * 1e6 / requests;
        let load = 100.0 * (1.0 - (idle_time(cores().1) - idle).div_duration_f64(began.elapsed()));
        Measure { rate: requests / seconds, cpu, p99: p99 / 1000.0, load }
    }
}

impl Measure {
    pub fn median(turns: &[Self]) -> Self {
        let of = |field: fn(&Self) -> f64| median(turns.iter().map(field).collect());
        Self {
            rate: of(|it| it.rate),
            cpu: of(|it| it.cpu),
            p99: of(|it| it.p99),
            load: of(|it| it.load),
        }
    }
}

/// It may run a tenth of a second longer than it is told to.
fn wrk(host: &Host, pinned: &str, url: &str, turn: Duration) -> Report {
    let script =
        "function done(all, latency) print(all.requests, all.duration, latency:percentile(99)) end";
    host.write("report.lua", script);
    let report =
        host.sh(&format!("{pinned} wrk -t 1 -c 64 -d {} -s report.lua {url}", turn.as_secs()));
    assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
    let mut numbers = report.lines().last().expect("a report").split('\t');
    let mut next = || numbers.next().and_then(|it| it.parse::<f64>().ok()).expect("a number");
    Report { requests: next(), seconds: next() / 1e6, p99: next() }
}

fn h2load(host: &Host, pinned: &str, url: &str, turn: Duration) -> Report {
    let log = host.write("requests.log", "");
    let options = format!("-c 8 -m 8 -D {} --log-file requests.log", turn.as_secs());
    let report = host.sh(&format!("{pinned} h2load {options} {url}"));
    assert!(report.contains("protocol: h2") && report.contains(" 0 failed, 0 errored"), "{report}");
    let log = fs::read_to_string(log).expect("h2load's log");
    let times: Vec<_> =
        log.lines().filter_map(|line| line.rsplit('\t').next()?.parse().ok()).collect();
    Report { requests: times.len() as f64, seconds: turn.as_secs_f64(), p99: quantile(times, 0.99) }
}

fn idle_time(core: usize) -> Duration {
    let counts = fs::read_to_string("/proc/stat").expect("the kernel's counts");
    let line = counts.lines().find_map(|line| line.strip_prefix(&format!("cpu{core} ")));
    let hundredths = line.and_then(|line| line.split(' ').nth(3)?.parse::<u64>().ok());
    Duration::from_millis(10 * hundredths.expect("the core's idle time"))
}
