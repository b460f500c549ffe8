//! While etcd is away, and when it returns.

use std::fs;

use lb_tests::{Lab, Nginx, Signal, Site, wait_for, wait_until};
use serde_json::Value;

use crate::{certificates::Authority, rig::*};

#[test]
fn balancers_outlast_etcd_and_catch_up() {
    let site = Site::builder().balancers(2).backends(2).build();
    let servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let mut etcd = start_etcd(&site, "data");
    let (lb1, lb2) = (&site.balancers[0], &site.balancers[1]);
    let file = config(&[B1, B2], CHECKED);
    let [mut first, mut second] = [lb1, lb2].map(|lb| lb.start_balancer(&file));
    wait_for_etcd(lb1);
    lb1.lodestone(&format!("backend weight web {B1} 5"));
    wait_for_weight(lb2, B1, 5);
    second.stop(Signal::SIGTERM);

    // A frozen etcd answers nothing, and closes nothing.
    etcd.signal(Signal::SIGSTOP);
    servers[1].set_healthy(false);
    lb1.wait_for_state("web", B2, "down");
    wait_for_warning(lb1, "etcd is unavailable");
    assert_refused(lb1, &format!("backend drain web {B1}"), "nothing changed: etcd is unavailable");
    assert_eq!(fleet(&lb1.status())["agree"], false);
    lb1.wait_for_state("web", B1, "up");
    assert_eq!(reached(&site, lb1), ["b1"]);

    lb2.lodestone("detach");
    lb2.sh("ip route add unreachable 10.0.1.1");
    let mut second = lb2.start_balancer(&config(&["10.0.1.199"], CHECKED));
    assert_eq!(weight(&lb2.status(), B1), Some(5));
    lb2.wait_for_state("web", B1, "up");

    // The second misses changes, and etcd forgets their history.
    etcd.signal(Signal::SIGCONT);
    wait_for_etcd(lb1);
    lb1.wait_for_status("the second is dropped", |status| fleet(status)["others"][0].is_null());
    lb1.lodestone(&format!("backend weight web {B1} 6"));
    lb1.lodestone(&format!("backend weight web {B1} 7"));
    let reply: Value = serde_json::from_str(&etcdctl(&site, "get nothing -w json")).unwrap();
    etcdctl(&site, &format!("compact {}", reply["header"]["revision"]));
    lb2.sh("ip route del unreachable 10.0.1.1");
    wait_for_weight(lb2, B1, 7);

    // etcd loses its data, and a new machine with a stale file is the first to find it empty.
    first.stop(Signal::SIGTERM);
    second.stop(Signal::SIGTERM);
    drop(etcd);
    let _etcd = start_etcd(&site, "empty");
    fs::remove_file(lb2.state_dir().join("state.json")).unwrap();
    let mut second = lb2.start_balancer(&config(&["10.0.1.199"], CHECKED));
    second.wait_for_log("etcd was empty");
    let mut first = lb1.start_balancer(&file);
    first.wait_for_log("copy was put back");
    wait_for_weight(lb2, B1, 7);

    // A copy from another fleet does not count, however new it is.
    let elsewhere = |file: String| file.replace("endpoints", "prefix = \"/other\", endpoints");
    second.stop(Signal::SIGTERM);
    fs::remove_file(lb2.state_dir().join("state.json")).unwrap();
    let mut second = lb2.start_balancer(&elsewhere(config(&[B1], CHECKED)));
    second.wait_for_log("etcd was empty");
    lb1.write("lodestone.toml", elsewhere(file));
    first.signal(Signal::SIGHUP);
    wait_for_weight(lb1, B1, 1);
}

#[test]
fn proxies_share_a_cluster_over_tls_and_outlast_a_member() {
    let lab = Lab::new();
    let (host, other) = (lab.host("a"), lab.host("b"));
    host.wire("eth0", &other, "eth0", 1500);
    host.add_address("eth0", "10.0.0.1/24");
    other.add_address("eth0", "10.0.0.2/24");
    let authority = Authority::new(&host, "ca");
    let [server, client] = ["etcd", "proxy"].map(|name| authority.sign(name, None, &["10.0.0.1"]));
    let ca = &authority.file;

    let cluster = [1, 2, 3].map(|n| format!("m{n}=http://127.0.0.1:238{n}")).join(",");
    let mut members = [1, 2, 3].map(|n| {
        let (clients, peers) = (format!("https://10.0.0.1:237{n}"), format!("http://127.0.0.1:238{n}"));
        let command = format!(
            "etcd --name m{n} --unsafe-no-fsync --initial-cluster {cluster} \
             --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} \
             --listen-client-urls {clients} --advertise-client-urls {clients} \
             --cert-file {server:?} --key-file {server:?} --client-cert-auth --trusted-ca-file {ca:?}"
        );
        Some(host.spawn_sh(&format!("etcd{n}"), &command))
    });
    let endpoints = [1, 2, 3].map(|n| format!("10.0.0.1:237{n}"));
    let file = |ca| {
        format!(
            "[fleet.etcd]\nendpoints = {endpoints:?}\ncert = {client:?}\nkey = {client:?}\nca = {ca:?}\n\
             [proxy]\nworkers = 1\n[http.site]\nlisten = \"127.0.0.1:8080\"\nroutes = [{{ pool = \"web\" }}]\n\
             [pool.web]\nbackends = \"127.0.0.1:9001\"\n{UNCHECKED}\n"
        )
    };
    let _first = start_proxy(&host, &file(ca.clone()));
    wait_for_etcd(&host);
    let mut second = start_proxy(&other, &file(Authority::new(&host, "stranger").file));
    wait_for_warning(&other, "unknown issuer");
    other.write("lodestone.toml", file(ca.clone()));
    second.signal(Signal::SIGHUP);
    wait_for_difference(&other, "");

    let in_use = wait_for("a member is in use", || {
        let status = host.status();
        endpoints.iter().position(|endpoint| fleet(&status)["endpoint"] == *endpoint)
    });
    members[in_use] = None;
    // It may have been the leader, and there are no changes during an election.
    wait_until("a change succeeds", || {
        host.try_lodestone("backend weight web 127.0.0.1:9001 4").succeeded()
    });
    wait_for_weight(&other, "127.0.0.1:9001", 4);

    members[(in_use + 1) % 3] = None;
    wait_for_warning(&host, "etcd is unavailable");
    assert_refused(&host, "backend drain web 127.0.0.1:9001", "nothing changed");
}
