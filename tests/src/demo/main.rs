//! `cargo xtask demo`: real HTTP clients, served by four backends through the XDP program.
//!
//! Ctrl-C needs no handler: a lab removes itself when its process ends.

mod keep;

use std::{net::SocketAddr, process::ExitCode};

use clap::Parser;
use lb_tests::{Family, Machine, Nginx, Process, Site, VIP, http};

const REQUESTS: usize = 200;
const HELD_CONNECTIONS: usize = 40;
const CHECK: &str =
    r#"check = { type = "http", path = "/health", interval = "500ms", timeout = "400ms" }"#;

#[derive(Parser)]
struct Options {
    /// Leave it running afterwards, to play with
    #[arg(long)]
    keep: bool,
    /// Be the background process of `--keep`
    #[arg(long, hide = true)]
    keeper: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.keep {
        return keep::start_keeper();
    }
    if options.keeper {
        keep::leave_terminal();
    }

    let mut demo = Demo::start();
    demo.show_spread();
    demo.show_drain();
    demo.show_failure();
    if options.keeper {
        demo.restore();
        keep::stay(&demo.site);
    }
    drop(demo);
    println!("\nAll cleaned up. To play with this network, run: cargo xtask demo --keep");
    ExitCode::SUCCESS
}

struct Demo {
    site: Site,
    servers: Vec<Nginx>,
    _daemons: Vec<Process>,
}

impl Demo {
    fn start() -> Self {
        println!(
            "\nLodestone demo. It all happens in network namespaces; your network is not touched.

    client ──▶ router ──▶ lb1: XDP on {vip} ──▶ b1  b2  b3  b4: nginx
                 ▲                                           │
                 └──────── replies skip the balancer ────────┘",
            vip = VIP.v4
        );
        let site = Site::builder().backends(4).build();
        let config = site.config(&site.backend_ips(Family::V4), "", CHECK);
        let servers = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
        let mut daemons: Vec<_> = site.backends.iter().map(|b| b.start_agent(&config)).collect();
        daemons.push(site.balancer().start_balancer(&config));
        site.balancer().wait_until_all_up();
        Self { site, servers, _daemons: daemons }
    }

    fn show_spread(&self) {
        println!("\n1. Connections spread over the backends, which see the client's own address.");
        let command = format!("curl http://{}/", VIP.v4);
        println!("   client$ {command}");
        print!("   {}", self.site.client.sh(&format!("{command} --noproxy '*' --silent --fail")));
        self.chart();
    }

    fn show_drain(&self) {
        let backend = &self.site.backends[1];
        println!("\n2. Drain {}: it gets no new connections, and keeps its own.", backend.name());
        let open = |_| {
            let mut connection = http::Connection::open(&self.site.client, web()).expect("connect");
            (connection.backend().expect("a reply"), connection)
        };
        let mut held: Vec<_> = (0..HELD_CONNECTIONS).map(open).collect();
        self.operate(&format!("backend drain web {}", backend.ip.v4));
        self.chart();
        for (name, connection) in &mut held {
            assert_eq!(&connection.backend().expect("an open connection survives"), name);
        }
        let drained = held.iter().filter(|(name, _)| name == backend.name()).count();
        println!(
            "   All {HELD_CONNECTIONS} connections opened earlier still work, {drained} on {}.",
            backend.name()
        );
    }

    fn show_failure(&mut self) {
        let backend = self.failing_backend().clone();
        println!("\n3. Kill nginx on {}: the health check takes it out.", backend.name());
        self.servers.pop();
        self.site.balancer().wait_for_state("web", backend.ip.v4, "down");
        self.chart();
        self.operate("status");
    }

    fn restore(&mut self) {
        self.servers.push(Nginx::start(self.failing_backend()));
        let drained = self.site.backends[1].ip.v4;
        self.site.balancer().lodestone(&format!("backend enable web {drained}"));
        self.site.balancer().wait_until_all_up();
    }

    fn failing_backend(&self) -> &Machine {
        &self.site.backends[3]
    }

    /// Runs the CLI, which is a gRPC client of the daemon.
    fn operate(&self, arguments: &str) {
        println!("   lb1$ lodestone {arguments}");
        for line in self.site.balancer().lodestone(arguments).lines() {
            println!("{}", format!("   {line}").trim_end());
        }
    }

    fn chart(&self) {
        let counts = http::spread(&self.site.client, web(), REQUESTS);
        println!("   {REQUESTS} new connections, none failed:");
        for backend in &self.site.backends {
            let count = counts.get(backend.name()).copied().unwrap_or_default();
            let bar = "█".repeat(count.div_ceil(3));
            println!("{}", format!("     {} {count:>4} {bar}", backend.name()).trim_end());
        }
    }
}

fn web() -> SocketAddr {
    VIP.port(Family::V4, 80)
}
