//! The proxies, set up to do the same work, and the backend behind them.
//!
//! Each has one thread, keeps its connections to the backend, streams bodies, logs nothing, and
//! adds forwarded-for, the protocol and a request id. The peers' buffers are raised from their
//! defaults, and HAProxy splices, as an operator who wants speed would have it.

use std::{fs, net::Ipv4Addr, path::Path, time::Duration};

use lb_tests::{Host, Process, wait_until};
use nix::{sched::sched_getaffinity, unistd::Pid};

pub struct Contender {
    pub name: &'static str,
    /// Plain HTTP/1.1; the next port has TLS.
    pub port: u16,
    process: Process,
}

const BACKEND_PORT: u16 = 9000;

/// The proxy's core, and the one for the client and the backend.
pub fn cores() -> (usize, usize) {
    let allowed = sched_getaffinity(Pid::from_raw(0)).expect("this process's cores");
    let mut cores = (0..1024).filter(|core| allowed.is_set(*core) == Ok(true));
    cores.next().zip(cores.next_back()).expect("the benchmark needs two cores")
}

pub fn backend(host: &Host) -> Process {
    host.write("64k", vec![b'x'; 64 << 10]);
    host.write("1m", vec![b'x'; 1 << 20]);
    let server = format!(
        "sendfile on; open_file_cache max=10;
         server {{ listen 127.0.0.1:{BACKEND_PORT} backlog=4096; root .;
             location = /small {{ return 200 \"{}\"; }} }}",
        "x".repeat(100)
    );
    start(host, "backend", cores().1, BACKEND_PORT, &nginx(host, "backend", &server))
}

impl Contender {
    pub fn start_all(host: &Host, binary: &Path) -> [Self; 3] {
        host.sh(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench \
                     -keyout site.key -out site.pem
                 cat site.pem site.key > both.pem",
        );
        host.write("lodestone.toml", LODESTONE);
        host.write("haproxy.cfg", HAPROXY);
        [
            ("Lodestone", 8000, format!("{} proxy --config lodestone.toml", binary.display())),
            ("nginx", 8010, nginx(host, "proxy", NGINX)),
            ("HAProxy", 8020, "haproxy -db -f haproxy.cfg".into()),
        ]
        .map(|(name, port, command)| Self {
            name,
            port,
            process: start(host, name, cores().0, port, &command),
        })
    }

    /// Of all its threads, in user space and in the kernel.
    pub fn cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.id())).expect("it runs");
        let nanos = threads.filter_map(|thread| {
            let counts = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            counts.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanos.sum())
    }

    pub fn peak_memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()));
        let status = status.expect("it runs");
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("a peak");
        line.trim_end_matches("kB").trim().parse::<u64>().expect("a number") << 10
    }
}

fn start(host: &Host, name: &str, core: usize, port: u16, command: &str) -> Process {
    let mut process = host.spawn_sh(name, &format!("taskset -c {core} {command}"));
    wait_until(&format!("{name} listens"), || {
        process.assert_running();
        host.connect((Ipv4Addr::LOCALHOST, port).into()).is_ok()
    });
    process
}

/// Writes a config with these `http` directives, and returns the command that runs it.
fn nginx(host: &Host, name: &str, directives: &str) -> String {
    let temporary = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"];
    let temporary = temporary.map(|module| format!("{module}_temp_path temp;")).concat();
    let config = format!(
        "daemon off; master_process off; user root; pid {name}.pid;
         events {{ worker_connections 4096; }}
         http {{ access_log off; keepalive_requests 1000000000; {temporary} {directives} }}"
    );
    host.write(&format!("{name}.conf"), config);
    format!("nginx -e stderr -c {name}.conf -p {}", host.dir().display())
}

const LODESTONE: &str = r#"
[proxy]
workers = 1
[http.plain]
listen = ["127.0.0.1:8000"]
routes = [{ pool = "web" }]
[http.tls]
listen = ["127.0.0.1:8001"]
tls = { cert = "site.pem", key = "site.key" }
routes = [{ pool = "web" }]
[pool.web]
backends = ["127.0.0.1:9000"]
"#;

const NGINX: &str = r#"
upstream web { server 127.0.0.1:9000; keepalive 1024; keepalive_requests 1000000000; }
server {
    listen 127.0.0.1:8010 backlog=4096;
    listen 127.0.0.1:8011 backlog=4096 ssl http2;
    ssl_certificate site.pem; ssl_certificate_key site.key; ssl_protocols TLSv1.3;
    http2_chunk_size 16k;
    location / {
        proxy_pass http://web;
        proxy_http_version 1.1;
        proxy_buffering off; proxy_buffer_size 128k; proxy_buffers 4 128k;
        proxy_set_header Connection "";
        proxy_set_header Host $http_host;
        proxy_set_header X-Forwarded-For $remote_addr;
        proxy_set_header X-Forwarded-Proto $scheme;
        proxy_set_header X-Request-Id $pid-$connection-$connection_requests;
        add_header X-Request-Id $pid-$connection-$connection_requests;
    }
}
"#;

const HAPROXY: &str = r#"
global
    nbthread 1
    maxconn 2000
    tune.bufsize 65536
    tune.pipesize 524288
defaults
    mode http
    timeout client 60s
    timeout server 60s
    timeout connect 3s
    option splice-auto
    http-reuse always
frontend site
    bind 127.0.0.1:8020
    bind 127.0.0.1:8021 ssl crt both.pem alpn h2,http/1.1
    unique-id-format %pid-%rt
    http-request set-header X-Forwarded-For %[src]
    http-request set-header X-Forwarded-Proto %[ssl_fc,iif(https,http)]
    http-request set-header X-Request-Id %[unique-id]
    http-response set-header X-Request-Id %[unique-id]
    default_backend web
backend web
    server one 127.0.0.1:9000
"#;
