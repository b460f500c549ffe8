//! VIPs that the balancer's own host holds.

use std::io::{Read, Write};

use lb_tests::{Family, Host, Nginx, ON_LINK_VIP, Signal, Site, http, wait_until};

use crate::serving::{FAST_CHECK, Serving, assert_all_serve_at, web_config};

fn config_on(site: &Site, [v4, v6]: [&str; 2], service: &str) -> String {
    let config = site.config(&site.backend_ips(Family::V4), service, FAST_CHECK);
    config.replace("203.0.113.10:", &format!("{v4}:")).replace("[2001:db8::10]", &format!("[{v6}]"))
}

fn holds_vip(host: &Host) -> bool {
    host.sh("ip address show dev eth0").contains("10.0.1.250")
}

#[test]
fn probes_tell_the_truth_while_the_balancer_holds_the_vip_under_strict_filtering() {
    let site = Site::builder().backends(1).routed_backends(1).build();
    let lb = site.balancer();
    for scope in ["all", "default", "eth0"] {
        lb.sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), 1);
    }
    // It would answer any probe that never left the host.
    let _decoy = Nginx::start(lb);
    let config = config_on(&site, ["10.0.1.250", "fd00:1::250"], "announce = \"address\"");
    let mut serving = Serving::start(&site, &config);
    wait_until("the VIP is held", || holds_vip(lb));
    for family in Family::BOTH {
        assert_all_serve_at(&site, ON_LINK_VIP.port(family, 80));
    }

    serving.servers.pop();
    lb.wait_for_state("web", "10.0.2.102", "down");
    serving.servers.push(Nginx::start(&site.backends[1]));
    lb.wait_until_all_up();

    serving.daemon.stop(Signal::SIGKILL);
    assert!(holds_vip(lb));
    lb.lodestone("detach");
    assert!(!holds_vip(lb));
    assert!(!lb.sh("ip link; ip route show table all").contains("lodestone"));
}

#[test]
fn the_hosts_only_address_is_a_vip_and_still_serves_the_host() {
    let site = Site::builder().routed_backends(2).build();
    let lb = site.balancer();
    let ssh = lb.listen("[::]:22".parse().unwrap());
    let outside = site.client.listen("[::]:443".parse().unwrap());
    // A backend that holds the VIP could not answer the balancer, whose address it is.
    let config = config_on(&site, ["10.0.1.11", "fd00:1::11"], "forward = \"nat\"");
    let _servers = [0, 1].map(|n| Nginx::start(&site.backends[n]));
    let config = config.replace(", \"[fd00:1::11]:80/tcp\"", "");
    let _daemon = lb.start_balancer(&config);
    lb.wait_until_all_up();
    assert_all_serve_at(&site, lb.ip.port(Family::V4, 80));

    for (mut caller, listener) in [
        (site.client.connect(lb.ip.port(Family::V4, 22)).unwrap(), &ssh),
        (lb.connect(site.client.ip.port(Family::V4, 443)).unwrap(), &outside),
    ] {
        listener.accept().unwrap().0.write_all(b"hello").unwrap();
        let mut greeting = String::new();
        caller.read_to_string(&mut greeting).unwrap();
        assert_eq!(greeting, "hello");
    }

    let greedy = lb.write("greedy.toml", config.replace(":80/", ":*/").replace(FAST_CHECK, ""));
    let refusal = lb.try_lodestone(&format!("apply {}", greedy.display()));
    assert!(!refusal.succeeded() && refusal.stderr.contains("except_ports"), "{refusal:#?}");
}

#[test]
fn the_hosts_only_address_is_a_vip_with_direct_return() {
    let site = Site::builder().routed_backends(2).build();
    let lb = site.balancer();
    let config = config_on(&site, ["10.0.1.11", "fd00:1::11"], "");
    let config = config.replace(FAST_CHECK, "check = { type = \"none\" }");
    let mut serving = Serving::start(&site, &config);
    serving.daemon.wait_for_log("10.0.1.11 is both a VIP and this host's only address");
    for family in Family::BOTH {
        assert_all_serve_at(&site, lb.ip.port(family, 80));
    }
}

#[test]
fn a_vip_is_served_by_a_balancer_with_no_address_of_its_family() {
    let site = Site::builder().backends(1).build();
    let lb = site.balancer();
    lb.sh("ip address delete fd00:1::11/64 dev eth0");
    let mac = lb.mac("eth0").map(|byte| format!("{byte:02x}")).join(":");
    site.router.sh(&format!("ip neighbour replace fd00:1::11 lladdr {mac} dev lan"));
    let _serving = Serving::start(&site, &web_config(&site, Family::V4));
    let server = lb_tests::VIP.port(Family::V6, 80);
    wait_until("the IPv6 VIP answers", || http::get(&site.client, server).is_ok());
}
