//! etcd on the router, and configs that name it.

use std::{collections::BTreeSet, os::unix::net::UnixStream};

use lb_tests::{Family::V4, Host, Machine, Process, Site, Status, VIP, http, wait_until};
use serde_json::Value;

pub const B1: &str = "10.0.1.101";
pub const B2: &str = "10.0.1.102";
pub const ETCD: &str = "http://10.0.1.1:2379";
pub const CONFIG_KEY: &str = "/lodestone/balancer/shared/config";
pub const CHECKED: &str =
    "check = { type = \"http\", path = \"/health\", interval = \"1s\", rise = 1, fall = 3 }";
pub const UNCHECKED: &str = "check = \"none\"";

/// Keeps its data in the router's folder `data`.
pub fn start_etcd(site: &Site, data: &str) -> Process {
    let mut etcd = site.router.spawn_sh(
        "etcd",
        &format!(
            "etcd --data-dir {} --unsafe-no-fsync --max-request-bytes 20000 \
             --listen-client-urls {ETCD} --advertise-client-urls {ETCD}",
            site.router.dir().join(data).display()
        ),
    );
    wait_until("etcd answers", || {
        etcd.assert_running();
        site.router.try_sh(&format!("etcdctl --endpoints {ETCD} get nothing")).succeeded()
    });
    etcd
}

pub fn etcdctl(site: &Site, arguments: &str) -> String {
    site.router.sh(&format!(
        "etcdctl --command-timeout 60s --dial-timeout 60s --endpoints {ETCD} {arguments}"
    ))
}

/// NAT needs no agent on the backends.
pub fn config(backends: &[&str], pool: &str) -> String {
    format!(
        "[node]\ninterfaces = [\"eth0\"]\nmax_flows = 10000\n\
         [fleet]\netcd = {{ endpoints = [{ETCD:?}] }}\n\
         [service.web]\nlisten = \"{}:80/tcp\"\npool = \"web\"\nforward = \"nat\"\n\
         [pool.web]\nbackends = {backends:?}\n{pool}\n",
        VIP.v4
    )
}

pub fn start_proxy(host: &Host, config: &str) -> Process {
    host.write("lodestone.toml", config);
    let mut proxy = host.spawn_lodestone("proxy --config lodestone.toml");
    wait_until("the proxy listens", || {
        proxy.assert_running();
        UnixStream::connect(host.socket()).is_ok()
    });
    proxy
}

/// The backends that new connections reach through `balancer`.
pub fn reached(site: &Site, balancer: &Machine) -> Vec<String> {
    site.route_vips(&[balancer]);
    let spread = http::spread(&site.client, VIP.port(V4, 80), 30);
    spread.into_keys().collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn weight(status: &Status, address: &str) -> Option<u64> {
    status.backend("web", address)?["weight"].as_u64()
}

pub fn fleet(status: &Status) -> &Value {
    &status.0["fleet"]
}

#[track_caller]
pub fn wait_for_etcd(host: &Host) {
    host.wait_for_status("it follows etcd", |status| {
        fleet(status)["endpoint"] != "" && !status.0["warnings"].to_string().contains("etcd")
    });
}

#[track_caller]
pub fn wait_for_warning(host: &Host, text: &str) {
    host.wait_for_status(text, |status| status.0["warnings"].to_string().contains(text));
}

#[track_caller]
pub fn wait_for_weight(host: &Host, address: &str, wanted: u64) {
    let what = format!("{address} has weight {wanted}");
    host.wait_for_status(&what, |status| weight(status, address) == Some(wanted));
}

/// Waits until there is one other member, and it differs in this. "" is nothing.
#[track_caller]
pub fn wait_for_difference(host: &Host, difference: &str) {
    host.wait_for_status(&format!("the other differs in {difference:?}"), |status| {
        fleet(status)["others"][0]["differs_in"] == difference
            && fleet(status)["others"][1].is_null()
            && fleet(status)["agree"] == difference.is_empty()
    });
}

#[track_caller]
pub fn assert_refused(host: &Host, arguments: &str, says: &str) {
    let output = host.try_lodestone(arguments);
    assert!(!output.succeeded() && output.stderr.contains(says), "{output:#?}");
}
