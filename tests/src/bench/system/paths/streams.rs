//! Real TCP from a client to one backend. All hosts share the machine's cores.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use lb_tests::{Family::V4, Host, Nginx, Process, Site, VIP, wait_until};

use super::{NAME_WIDTH, in_turns};

const ROUNDS: usize = 5;
const UPLOAD_MIB: u64 = 256;
const SINK_PORT: u16 = 9;
/// A second address of the backend. Like a VIP's, its packets come by way of a balancer's host,
/// and the replies do not.
const ROUTED: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const IPIP_VIP: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 11);
const L2_VIP: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 12);

pub fn compare_connections() -> Result<()> {
    let Stage { site, .. } = &Stage::start();
    let (backend, other) = (&site.backends[0], &site.balancers[1]);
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
    let ways = [
        ("Lodestone", VIP.v4),
        ("HAProxy in TCP mode", other.ip.v4),
        ("Plain routing in the balancer's place", ROUTED),
        ("Straight to the backend", backend.ip.v4),
    ];
    show("New connections a second", &ways, |&address| connect_repeatedly(&site.client, address))
}

pub fn compare_uploads() -> Result<()> {
    let Stage { site, .. } = &Stage::start();
    let backend = &site.backends[0];
    let sink = backend.listen((Ipv4Addr::UNSPECIFIED, SINK_PORT).into());
    let ways = [
        ("Lodestone", VIP.v4),
        ("Lodestone, forward = ipip", IPIP_VIP),
        ("Lodestone, forward = l2", L2_VIP),
        ("Plain routing in the balancer's place", ROUTED),
        ("Straight to the backend", backend.ip.v4),
    ];
    show("One upload, MiB a second", &ways, |&address| {
        upload(&site.client, (address, SINK_PORT).into(), &sink)
    })
}

/// The first balancer runs Lodestone, and the second only routes.
struct Stage {
    _running: (Nginx, Process, Process),
    site: Site,
}

impl Stage {
    fn start() -> Self {
        let site = Site::builder().balancers(2).backends(1).build();
        let (backend, other) = (&site.backends[0], &site.balancers[1]);
        backend.add_address("lo", &format!("{ROUTED}/32"));
        super::route_on_one_link(other);
        other.sh(&format!("ip route add {ROUTED} via {}", backend.ip.v4));
        site.router.sh(&format!("ip route add {ROUTED} via {}", other.ip.v4));

        let mut config =
            site.config(&site.backend_ips(V4), "", "check = { type = 'tcp', port = 80 }");
        for (vip, forward) in [(VIP.v4, "gue"), (IPIP_VIP, "ipip"), (L2_VIP, "l2")] {
            config += &format!(
                "[service.{forward}]\nlisten = ['{vip}:{SINK_PORT}/tcp']\npool = 'web'\n\
                 forward = '{forward}'\n"
            );
        }
        let _running = (
            Nginx::start(backend),
            backend.start_agent(&config),
            site.balancer().start_balancer(&config),
        );
        site.balancer().wait_until_all_up();
        Self { _running, site }
    }
}

fn show<const N: usize>(
    title: &str,
    ways: &[(&str, Ipv4Addr); N],
    measure: impl FnMut(&Ipv4Addr) -> Result<f64>,
) -> Result<()> {
    let rates = in_turns(ROUNDS, ways, measure)?;
    println!("\n{title:NAME_WIDTH$}{:>10}{:>18}", "", "Lodestone over it");
    for ((name, _), rate) in ways.iter().zip(rates) {
        println!("{name:NAME_WIDTH$}{rate:10.0}{:17.2}x", rates[0] / rate);
    }
    Ok(())
}

fn connect_repeatedly(client: &Host, address: Ipv4Addr) -> Result<f64> {
    let report =
        client.sh(&format!("wrk -t 1 -c 32 -d 1 -H 'Connection: close' http://{address}/"));
    ensure!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    Ok(rate.context("wrk gave no rate")?.trim().parse()?)
}

fn upload(client: &Host, address: SocketAddr, sink: &TcpListener) -> Result<f64> {
    let (mut stream, (accepted, _)) = (client.connect(address)?, sink.accept()?);
    accepted.set_read_timeout(Some(lb_tests::DEADLINE))?;
    let mut accepted = io::BufReader::with_capacity(1 << 20, accepted.take(UPLOAD_MIB << 20));
    let (block, began) = (vec![0; 1 << 20], Instant::now());
    let received = thread::scope(|scope| {
        let receiver = scope.spawn(|| io::copy(&mut accepted, &mut io::sink()));
        (0..UPLOAD_MIB).try_for_each(|_| stream.write_all(&block))?;
        receiver.join().expect("the receiver does not panic")
    })?;
    ensure!(received == UPLOAD_MIB << 20, "only {received} bytes arrived");
    Ok(UPLOAD_MIB as f64 / began.elapsed().as_secs_f64())
}
