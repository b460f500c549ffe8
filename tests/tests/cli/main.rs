//! The `lodestone` command, as an operator uses it.
//!
//! Most services here use NAT, whose backends need no agent.

mod running;
mod starting;

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use lb_tests::{
    Family::V4, Host, Lab, Nginx, ON_LINK_VIP, Output, Process, Signal, Site, VIP, assert_fails,
    http, lodestone_binary, wait_until,
};
use serde_json::{Value, json};

const NAT: &str = "forward = \"nat\"";
const CHECK: &str = r#"check = { type = "http", path = "/health", interval = "300ms", timeout = "300ms", fall = 5 }"#;
const B1: &str = "10.0.1.101";
const B2: &str = "10.0.1.102";
const B3: &str = "10.0.1.103";

fn config(site: &Site, backends: &[&str], pool: &str) -> String {
    let backends: Vec<_> = backends.iter().map(|backend| backend.parse().unwrap()).collect();
    let both_families = site.config(&backends, NAT, &format!("{CHECK}\n{pool}"));
    both_families.replace(&format!(", \"{}/tcp\"", VIP.port(lb_tests::Family::V6, 80)), "")
}

fn serving(backends: u8) -> (Site, Vec<Nginx>, Process) {
    let site = Site::builder().backends(backends).build();
    let servers = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let daemon =
        site.balancer().start_balancer(&config(&site, &[B1, B2, B3][..backends.into()], ""));
    site.balancer().wait_until_all_up();
    (site, servers, daemon)
}

/// The backends that new connections reach.
fn reached(site: &Site) -> Vec<String> {
    http::spread(&site.client, VIP.port(V4, 80), 80).into_keys().collect()
}

fn hold(site: &Site, backend: &str) -> http::Connection {
    lb_tests::wait_for("a connection reaches that backend", || {
        let mut connection = http::Connection::open(&site.client, VIP.port(V4, 80)).unwrap();
        (connection.backend().unwrap() == backend).then_some(connection)
    })
}

/// Opens connections while `change` runs. TCP would hide a lost packet, so none may be sent twice.
fn under_load<T>(site: &Site, change: impl FnOnce() -> T) -> T {
    let repeated_syns = || {
        let counters = site.client.sh("nstat -asz TcpExtTCPSynRetrans");
        counters.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()
    };
    let (before, done) = (repeated_syns(), AtomicBool::new(false));
    let outcome = thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..5000).take_while(|_| !done.load(Relaxed)) {
                http::get(&site.client, VIP.port(V4, 80)).unwrap();
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let outcome = change();
        done.store(true, Relaxed);
        outcome
    });
    assert_eq!(repeated_syns(), before);
    outcome
}

fn unprivileged(host: &Host, arguments: &str) -> Output {
    host.try_sh(&format!("setpriv --bounding-set=-all --inh-caps=-all lodestone {arguments}"))
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}
