//! Metrics, events, the status page and `top`, on real daemons.

mod browser;
mod events;
mod metrics;
mod page;
mod top;

use std::{
    io::{self, Read, Write},
    net::Ipv4Addr,
};

use lb_tests::{Family::V4, Host, Machine, Nginx, Process, Site, VIP, http, wait_until};

const PORT: u16 = 9464;
const B1: &str = "10.0.1.101";
const B2: &str = "10.0.1.102";
const CHECK: &str =
    r#"check = { type = "http", path = "/health", timeout = "2s", rise = 1, fall = 2 }"#;

/// A balancer with metrics on, and two backends with agents.
struct Rig {
    daemon: Process,
    servers: Vec<Nginx>,
    _agents: Vec<Process>,
    config: String,
    site: Site,
}

struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Rig {
    /// `more` is added to the config, and `directives` to nginx's.
    fn start(more: &str, directives: &str) -> Self {
        let site = Site::builder().backends(2).build();
        let config = site.config(&site.backend_ips(V4), "announce = \"route\"", CHECK);
        let agents = site.backends.iter().map(|backend| backend.start_agent(&config)).collect();
        let servers = site.backends.iter().map(|it| Nginx::start_with(it, directives)).collect();
        let metrics = format!("[node]\nmetrics = \"127.0.0.1:{PORT}\"");
        let config = config.replace("[node]", &metrics) + more;
        let daemon = site.balancer().start_balancer(&config);
        [B1, B2].iter().for_each(|it| site.balancer().wait_for_state("web", it, "up"));
        wait_until("it is ready", || {
            get(site.balancer(), PORT, "/ready/web").is_ok_and(|it| it.status == 200)
        });
        Self { daemon, servers, _agents: agents, config, site }
    }

    fn lb(&self) -> &Machine {
        self.site.balancer()
    }

    fn send_requests(&self) {
        http::spread(&self.site.client, VIP.port(V4, 80), 10);
    }
}

fn get(host: &Host, port: u16, path: &str) -> io::Result<Reply> {
    request(host, port, "GET", path)
}

fn request(host: &Host, port: u16, method: &str, path: &str) -> io::Result<Reply> {
    let mut stream = host.connect((Ipv4Addr::LOCALHOST, port).into())?;
    stream.set_read_timeout(Some(lb_tests::DEADLINE))?;
    write!(stream, "{method} {path} HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n")?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let (head, body) = text.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() })
}
