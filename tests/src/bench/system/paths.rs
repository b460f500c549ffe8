//! Whole paths over veth, each beside what people use today.

use std::{
    io::{self, Read, Write},
    thread,
    time::Instant,
};

use anyhow::{Context, Result};
use lb_tests::{Family::V4, Nginx, Site, VIP, median, wait_until};

const ROUNDS: usize = 5;
const UPLOAD: u64 = 500 << 20;

pub fn run() -> Result<()> {
    println!("\n{:40}{:>12}{:>12}{:>8}", "", "Lodestone", "other", "ratio");
    connections_and_upload()
}

/// Takes turns, and prints the medians.
fn compare(name: &str, mut measure: impl FnMut(usize) -> Result<f64>) -> Result<()> {
    let mut turns = [Vec::new(), Vec::new()];
    for turn in 0..2 * ROUNDS {
        turns[turn % 2].push(measure(turn % 2)?);
    }
    let [ours, theirs] = turns.map(median);
    println!("{name:40}{ours:12.0}{theirs:12.0}{:7.2}x", ours / theirs);
    Ok(())
}

/// The client, the balancer and the backend share the machine's cores.
fn connections_and_upload() -> Result<()> {
    let site = Site::builder().balancers(2).backends(1).build();
    let (backend, other) = (&site.backends[0], &site.balancers[1]);
    let sink = backend.listen("0.0.0.0:9".parse()?);
    let config = site.config(&site.backend_ips(V4), "", "")
        + &format!("[service.sink]\nlisten = ['{}/tcp']\npool = 'web'\n", VIP.port(V4, 9));
    let _running = (
        Nginx::start(backend),
        backend.start_agent(&config),
        site.balancer().start_balancer(&config),
    );
    site.balancer().wait_until_all_up();
    other.write(
        "haproxy.cfg",
        format!(
            "defaults\nmode tcp\ntimeout connect 5s\ntimeout client 30s\ntimeout server 30s\n\
             listen web\nbind :80\nserver one {}:80\n",
            backend.ip.v4
        ),
    );
    let _haproxy = other.spawn_sh("haproxy", "haproxy -db -f haproxy.cfg");
    wait_until("HAProxy listens", || site.client.connect(other.ip.port(V4, 80)).is_ok());

    compare("Connections a second; HAProxy", |side| {
        let address = [VIP, other.ip][side].v4;
        let report = site
            .client
            .sh(&format!("wrk -t 1 -c 32 -d 2 -H 'Connection: close' http://{address}/"));
        let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
        Ok(rate.context("wrk gave no rate")?.trim().parse()?)
    })?;
    compare("Upload, MiB a second; no tunnel", |side| {
        let address = [VIP, backend.ip][side].port(V4, 9);
        let (mut stream, began) = (site.client.connect(address)?, Instant::now());
        thread::scope(|scope| {
            // Probes connect too, and send nothing.
            let receive = |stream: io::Result<std::net::TcpStream>| {
                io::copy(
                    &mut io::BufReader::with_capacity(1 << 20, Read::take(stream.ok()?, UPLOAD)),
                    &mut io::sink(),
                )
                .ok()
            };
            let sink = &sink;
            scope.spawn(move || sink.incoming().filter_map(receive).find(|&bytes| bytes > 0));
            let block = vec![0; 1 << 20];
            (0..UPLOAD >> 20).try_for_each(|_| stream.write_all(&block))
        })?;
        Ok((UPLOAD >> 20) as f64 / began.elapsed().as_secs_f64())
    })
}
