//! The rows, and one turn of wrk or h2load against one proxy.

use std::{fs, time::Duration};

use lb_tests::Host;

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
        let (requests, p99) = match self.protocol {
            Protocol::Http2 => h2load(host, &pinned, &url, turn),
            _ => wrk(host, &pinned, &url, turn),
        };
        let cpu = (proxy.cpu_time() - before).as_secs_f64() * 1e6 / requests;
        Measure { rate: requests / turn.as_secs_f64(), cpu, p99: p99 / 1000.0 }
    }
}

impl Measure {
    pub fn median(turns: &[Self]) -> Self {
        let of = |field: fn(&Self) -> f64| quantile(turns.iter().map(field).collect(), 0.5);
        Self { rate: of(|it| it.rate), cpu: of(|it| it.cpu), p99: of(|it| it.p99) }
    }
}

/// The requests made, and their 99th percentile in microseconds.
fn wrk(host: &Host, pinned: &str, url: &str, turn: Duration) -> (f64, f64) {
    let script =
        "function done(all, latency) print(all.requests .. ' ' .. latency:percentile(99)) end";
    host.write("report.lua", script);
    let report =
        host.sh(&format!("{pinned} wrk -t 1 -c 64 -d {} -s report.lua {url}", turn.as_secs()));
    assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
    let (requests, p99) =
        report.lines().last().and_then(|it| it.split_once(' ')).expect("a report");
    (requests.parse().expect("a count"), p99.parse().expect("a time"))
}

fn h2load(host: &Host, pinned: &str, url: &str, turn: Duration) -> (f64, f64) {
    let log = host.write("requests.log", "");
    let options = format!("-c 8 -m 8 -D {} --log-file requests.log", turn.as_secs());
    let report = host.sh(&format!("{pinned} h2load {options} {url}"));
    assert!(report.contains("protocol: h2") && report.contains(" 0 failed, 0 errored"), "{report}");
    let log = fs::read_to_string(log).expect("h2load's log");
    let times: Vec<_> =
        log.lines().filter_map(|line| line.rsplit('\t').next()?.parse().ok()).collect();
    (times.len() as f64, quantile(times, 0.99))
}

fn quantile(mut values: Vec<f64>, part: f64) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() as f64 * part) as usize]
}
