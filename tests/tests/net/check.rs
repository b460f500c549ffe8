//! What is refused before anything is attached, and how a driver's refusal is explained.

use std::io;

use lb_tests::{Host, Site};
use lodestone::{
    config::{Backend, Config, Endpoint},
    net,
};

use crate::follower::{config, ip, usual_config};

#[track_caller]
fn assert_refused(host: &Host, config: &Config, expected: &[&str]) {
    let error = format!("{:#}", host.run(|| net::check(config)).unwrap_err());
    assert!(expected.iter().all(|part| error.contains(part)), "{error}");
}

#[track_caller]
fn assert_accepted(host: &Host, config: &Config) {
    host.run(|| net::check(config)).unwrap();
}

fn with_own_backend(mut config: Config) -> Config {
    let own = Backend::new(Endpoint { ip: ip("10.0.1.11"), port: None });
    config.pools.get_mut("web").unwrap().backends.push(own);
    config
}

#[test]
fn an_interface_must_exist_and_be_ethernet() {
    let site = Site::builder().build();
    let mut config = usual_config();
    assert_accepted(site.balancer(), &config);
    config.node.interfaces = vec!["eth7".into()];
    assert_refused(site.balancer(), &config, &["node.interfaces", "\"eth7\"", "one of: eth0"]);
    config.node.interfaces = vec!["lo".into()];
    assert_refused(site.balancer(), &config, &["lo is not an Ethernet interface"]);
}

#[test]
fn a_service_on_the_hosts_only_address_must_spare_ssh_and_outgoing_connections() {
    let site = Site::builder().build();
    let lb = site.balancer();
    let _ssh = lb.listen("[::]:22".parse().unwrap());
    for address in ["10.0.1.11", "[fd00:1::11]"] {
        let on = |ports: &str, more: &str| config(&[&format!("{address}:{ports}/tcp")], more);
        let socket = format!("{address}:22/tcp");
        assert_accepted(lb, &on("80", ""));
        assert_refused(lb, &on("22", ""), &["service.web", &socket]);
        assert_refused(lb, &on("*", ""), &[&socket, "add 22 to the service's except_ports"]);
        assert_refused(lb, &with_own_backend(on("*", "")), &[&socket]);
        assert_refused(lb, &on("*", "except_ports = [22]"), &["add \"32768-60999\""]);
        assert_accepted(lb, &on("*", "except_ports = [22, \"32768-60999\"]"));
        assert_refused(
            lb,
            &on("50051", ""),
            &["50051 to the sysctl net.ipv4.ip_local_reserved_ports"],
        );
    }
    lb.sysctl("net.ipv4.ip_local_reserved_ports", "50051");
    assert_accepted(lb, &config(&["10.0.1.11:50051/tcp", "10.0.1.11:22/udp"], ""));
}

#[test]
fn a_backend_or_a_floating_address_may_listen_on_the_services_port() {
    let site = Site::builder().build();
    let lb = site.balancer();
    let _servers = ["0.0.0.0:22", "0.0.0.0:80"].map(|address| lb.listen(address.parse().unwrap()));
    let on_own_address = config(&["10.0.1.11:80/tcp"], "");
    assert_refused(lb, &on_own_address, &["list this host as a backend"]);
    assert_accepted(lb, &with_own_backend(on_own_address));

    lb.add_address("eth0", "10.0.1.250/24");
    assert_accepted(lb, &config(&["10.0.1.250:*/tcp"], ""));
    assert_refused(lb, &config(&["10.0.1.11:*/tcp"], ""), &["except_ports"]);
    let _bound = lb.listen("10.0.1.250:8080".parse().unwrap());
    assert_accepted(lb, &config(&["10.0.1.250:8080/tcp"], ""));
    assert_refused(lb, &config(&["10.0.1.250:*/tcp"], ""), &["add 8080"]);
}

#[test]
fn nat_ports_must_not_be_ephemeral() {
    let site = Site::builder().build();
    let lb = site.balancer();
    let mut config = config(&["203.0.113.10:80/tcp"], "forward = \"nat\"");
    assert_accepted(lb, &config);
    lb.sysctl("net.ipv4.ip_local_port_range", "1024 65535");
    assert_refused(lb, &config, &["no port is left for NAT"]);
    config.node.nat_ports = Some(40000..=40999);
    assert_refused(lb, &config, &["node.nat_ports overlaps", "1024-65535"]);
    lb.sysctl("net.ipv4.ip_local_reserved_ports", "80,40000-40999");
    assert_accepted(lb, &config);
}

#[test]
fn a_drivers_refusal_is_explained_with_its_fix() {
    let site = Site::builder().mtu(9000).build();
    let lb = site.balancer();
    lb.add_bridge("br0");
    for (device, code, expected) in [
        ("eth0", libc::ERANGE, "`ip link set dev eth0 mtu 1500`"),
        ("eth0", libc::ENOSPC, "`ethtool -L eth0 rx"),
        ("eth0", libc::EBUSY, "`ip link set dev eth0 xdp off`"),
        ("br0", libc::EOPNOTSUPP, "(bridge) refused native XDP"),
        ("br0", libc::EOPNOTSUPP, "no native XDP support; set xdp_mode = \"generic\""),
    ] {
        let text = lb.run(|| net::explain_xdp_refusal(device, &io::Error::from_raw_os_error(code)));
        assert!(text.contains(expected), "{text}");
    }
}
