//! Starting, reloading, killing and detaching.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use lb_tests::{Family, Host, Nginx, ON_LINK_VIP, Signal, Site, VIP, http, wait_until};

use crate::{
    craft::{self, SYN, Wrap, frame},
    rig::{self, Fate, READY, Rig},
};

/// All that an agent may change.
fn snapshot(host: &Host) -> String {
    host.sh("ip -brief address; ip route show table all; tc qdisc show; ls /sys/fs/bpf
        tc filter show dev eth0 ingress; tc filter show dev eth0 egress
        grep -r . /proc/sys/net/ipv4/conf; test ! -e state/agent.json")
        .lines()
        // Link-local addresses come in their own time.
        .map(|line| line.split("fe80").next().unwrap().trim_end().to_owned() + "\n")
        .filter(|line| !["local\n", "anycast\n"].contains(&line.as_str()))
        .collect()
}

fn site_with_snapshot() -> (Site, String) {
    let site = Site::builder().backends(1).build();
    let backend = &site.backends[0];
    backend.sysctl("net.ipv4.conf.all.arp_announce", 1);
    backend.sysctl("net.ipv4.conf.all.rp_filter", 1);
    backend.plug("eth1", &site.router, "far", 1500);
    backend.add_address("eth1", "10.0.2.101/24");
    let before = snapshot(backend);
    (site, before)
}

fn unwraps(rig: &Rig, port: u16) -> bool {
    let syn =
        craft::tcp(rig.site.client.ip.port(Family::V4, 9), VIP.port(Family::V4, port), SYN, 1, 0);
    rig.run(&rig.wrapped(Wrap::Ipip, Family::V4, &syn)) == Fate::Passed(frame(&syn))
}

#[test]
fn ctrl_c_and_detach_undo_everything() {
    let (site, before) = site_with_snapshot();
    let backend = &site.backends[0];
    for ending in [Some(Signal::SIGINT), Some(Signal::SIGTERM), Some(Signal::SIGKILL), None] {
        let mut agent = rig::start(backend, &rig::config(&site));
        assert_eq!(backend.sh("sysctl -n net.ipv4.conf.eth0.rp_filter"), "2\n");
        if let Some(signal) = ending {
            assert_eq!(agent.stop(signal).success(), signal != Signal::SIGKILL);
        }
        if ending != Some(Signal::SIGINT) {
            assert!(rig::program_id(backend, "eth0", "ingress").is_some());
            backend.lodestone("detach");
        }
        agent.wait();
        assert_eq!(snapshot(backend), before, "after {ending:?}");
    }
    backend.lodestone("detach");
}

#[test]
fn a_kill_at_any_instant_is_adopted_or_undone() {
    let (site, before) = site_with_snapshot();
    let (backend, config) = (site.backends[0].clone(), rig::config(&site));
    let began = Instant::now();
    let mut rig = Rig::with(site, &config);
    let start_takes = began.elapsed();
    rig.agent.stop(Signal::SIGKILL);
    let mut random = fastrand::Rng::with_seed(1);
    let mut start_and_kill = || {
        let mut agent = backend.start_agent(&config);
        // The changes come at the end of a start.
        thread::sleep(start_takes.mul_f32(0.4 + 0.7 * random.f32()));
        agent.stop(Signal::SIGKILL);
    };
    for _ in 0..8 {
        start_and_kill();
        assert!(unwraps(&rig, 80));
    }
    assert_eq!(rig.counters()["unwrapped"], 8);
    for _ in 0..8 {
        backend.lodestone("detach");
        assert_eq!(snapshot(&backend), before);
        start_and_kill();
    }
    rig::start(&backend, &config).stop(Signal::SIGINT);
    assert_eq!(snapshot(&backend), before);
}

#[test]
fn what_others_set_up_stays() {
    let site = Site::builder().backends(1).build();
    let backend = &site.backends[0];
    backend.add_address("lo", &format!("{}/32", VIP.v4));
    backend.sh("tc qdisc add dev eth0 clsact");
    let before = snapshot(backend);
    rig::start(backend, &rig::config(&site)).stop(Signal::SIGINT);
    assert_eq!(snapshot(backend), before);

    backend.sh("tc qdisc del dev eth0 clsact");
    let mut agent = rig::start(backend, &rig::config(&site));
    backend.sysctl("net.ipv4.conf.all.arp_ignore", 2);
    backend.sh("tc filter add dev eth0 egress bpf bytecode '1,6 0 0 0'");
    agent.stop(Signal::SIGINT);
    assert_eq!(backend.sh("sysctl -n net.ipv4.conf.all.arp_ignore"), "2\n");
    let filters = backend.sh("tc filter show dev eth0 egress");
    assert!(filters.contains("bytecode") && !filters.contains("lodestone"), "{filters}");
}

#[test]
fn a_reload_applies_a_good_file_and_ignores_a_bad_one() {
    let mut rig = Rig::new();
    let config = rig::config(&rig.site);
    for (bad, cause) in
        [("[nodes]\n".into(), "nodes"), (config.replace("eth0", "eth7"), "no interface")]
    {
        rig.backend().write("agent.toml", bad);
        rig.agent.signal(Signal::SIGHUP);
        rig.agent.wait_for_log(cause);
        assert!(unwraps(&rig, 80));
    }
    rig.backend().write("agent.toml", config.replace(":80/", ":88/").replace("db8::10", "db8::11"));
    rig.agent.signal(Signal::SIGHUP);
    rig.agent.wait_for_log("reloaded the config");
    assert!(unwraps(&rig, 88) && !unwraps(&rig, 80));
    let held = rig.backend().sh("ip -brief address show dev lo");
    assert!(held.contains("db8::11/") && !held.contains("db8::10/"), "{held}");
}

#[test]
fn a_lost_vip_or_a_replaced_interface_is_repaired() {
    let rig = Rig::new();
    let backend = rig.backend();
    backend.sh(&format!("ip address del {}/32 dev lo; ip link del eth0", VIP.v4));
    backend.plug("eth0", &rig.site.router, "lan", 1500);
    wait_until("the filter is back", || rig::program_id(backend, "eth0", "ingress").is_some());
    assert!(!unwraps(&rig, 80), "the tunnel is addressed to another host");
    backend.add_address("eth0", &format!("{}/24", backend.ip.v4));
    wait_until("the new address is taken up", || {
        let id = rig::program_id(backend, "eth0", "ingress");
        thread::sleep(Duration::from_millis(100));
        id == rig::program_id(backend, "eth0", "ingress") && unwraps(&rig, 80)
    });
    assert!(backend.sh("ip address show dev lo").contains(&VIP.v4.to_string()));
}

#[test]
fn a_start_that_cannot_work_says_why_and_changes_nothing() {
    let (site, _) = site_with_snapshot();
    let backend = &site.backends[0];
    let config = rig::config(&site);
    let refused = |prefix: &str, config: &str, cause: &str| {
        let before = snapshot(backend);
        backend.write("agent.toml", config);
        let output = backend.try_sh(&format!("{prefix} lodestone agent --config agent.toml"));
        assert!(output.code == Some(1) && output.stderr.contains(cause), "{output:#?}");
        assert_eq!(snapshot(backend), before);
    };
    refused("", &config.replace("eth0", "eth7"), "name one of: eth0, eth1");
    refused("", &config.replace("eth0", "lo"), "lo is not Ethernet");
    refused("setpriv --bounding-set -bpf,-sys_admin", &config, "CAP_BPF");
    let squatter = backend.listen(backend.ip.port(Family::V4, 6080));
    refused("", &config, "TCP port 6080");
    drop(squatter);
    backend.sysctl("net.ipv6.conf.lo.disable_ipv6", 1);
    refused("", &config, "disable_ipv6=0");
    backend.sh("tc qdisc add dev eth0 ingress");
    refused("", &config, "tc qdisc add dev eth0 clsact");
}

#[test]
fn a_second_agent_or_an_unreadable_record_leaves_unwrapping_as_it_is() {
    let mut rig = Rig::new();
    let backend = rig.backend().clone();
    let refused = |host: &Host, arguments: &str, cause: &str| {
        let output = host.try_lodestone(arguments);
        assert!(output.code == Some(1) && output.stderr.contains(cause), "{output:#?}");
    };
    refused(&backend, "agent --config agent.toml", "an agent already runs");
    rig.agent.stop(Signal::SIGTERM);
    let elsewhere = format!("detach --state-dir {}", backend.state_dir().display());
    refused(&rig.site.client, &elsewhere, "another network namespace");
    for (record, cause) in [(r#"{"version":9,"layout":1}"#, "another release"), ("{", "is damaged")]
    {
        fs::write(backend.state_dir().join("agent.json"), record).unwrap();
        refused(&backend, "agent --config agent.toml", cause);
        refused(&backend, "detach", cause);
        assert!(unwraps(&rig, 80));
    }
}

#[test]
fn a_vip_is_never_answered_for_or_used_as_a_source() {
    let site = Site::builder().backends(1).build();
    let (backend, router) = (&site.backends[0], &site.router);
    let listen =
        Family::BOTH.map(|family| format!("--listen {}/udp", ON_LINK_VIP.port(family, 53)));
    let mut agent =
        backend.spawn_lodestone(&format!("agent --interface eth0 {}", listen.join(" ")));
    agent.wait_for_log(READY);
    let _nginx = Nginx::start(router);
    for (family, table) in [(Family::V4, "ipv4"), (Family::V6, "ipv6")] {
        let (vip, server) = (ON_LINK_VIP.of(family), router.ip.port(family, 53));
        router.sysctl(&format!("net.{table}.neigh.lan.retrans_time_ms"), 100);
        router.sh("ip neighbour flush all");
        backend.sh("ip neighbour flush all");
        // The reply makes the backend ask for the router, and the answer asks for the VIP.
        let socket = router.udp(server);
        backend.udp((vip, 53).into()).send_to(b"x", server).unwrap();
        let (_, sender) = socket.recv_from(&mut [0]).unwrap();
        socket.send_to(b"x", sender).unwrap();
        let entry = || router.sh(&format!("ip neighbour show {vip}"));
        wait_until("the router gives up", || {
            entry().contains("FAILED") || entry().contains("lladdr")
        });
        assert!(entry().contains("FAILED"), "{}", entry());
        let seen = http::get(backend, router.ip.port(family, 80)).unwrap().client;
        assert_eq!(seen, backend.ip.of(family));
    }
}
