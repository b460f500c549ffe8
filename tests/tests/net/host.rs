//! The host's own addresses and ports.

use std::collections::BTreeSet;

use lb_tests::{Family, Site};
use lodestone::net::NoRoad;

use crate::follower::{Follower, config, ip};

#[test]
fn the_source_is_a_vip_only_if_the_host_has_no_other_address() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), site.backends[0].ip);
    let config = config(&["10.0.1.11:80/tcp", "[fd00:1::11]:80/tcp"], "");
    let mut follower = Follower::start(lb, &config, &backend.both());
    assert_eq!(follower.host.shared_vips, BTreeSet::from(lb.ip.both()));
    for family in Family::BOTH {
        assert_eq!(follower.hop(backend.of(family)).source, lb.ip.of(family));
        assert_eq!(follower.network.handle().source_for(lb.ip.of(family)), None);
    }

    lb.sh("ip address add 10.0.1.12/24 dev eth0; ip address add fd00:1::12/64 dev eth0 nodad preferred_lft 0");
    for (family, own) in [(Family::V4, ip("10.0.1.12")), (Family::V6, ip("fd00:1::12"))] {
        follower.until_hop(backend.of(family), |hop| hop.source == own);
        assert_eq!(follower.network.handle().source_for(lb.ip.of(family)), Some(own));
        assert!(follower.host.addresses.contains(&own));
    }
    assert!(follower.host.shared_vips.is_empty());
}

#[test]
fn a_link_local_address_is_no_source() {
    let site = Site::builder().build();
    site.balancer()
        .sh("ip address delete fd00:1::11/64 dev eth0; ip route add fd00:9::/64 dev eth0");
    let config = config(&["203.0.113.10:80/tcp"], "");
    let mut follower = Follower::start(site.balancer(), &config, &[ip("fd00:9::1")]);
    follower.until_no_road(ip("fd00:9::1"), NoRoad::NoSource("eth0".into()));
}

#[test]
fn nat_gets_the_ports_that_the_host_and_its_services_leave() {
    let site = Site::builder().build();
    let lb = site.balancer();
    let _listener = lb.listen("[::]:2000".parse().unwrap());
    let _udp = lb.udp("10.0.1.11:2001".parse().unwrap());
    let mut config =
        config(&["10.0.1.11:3000-3001/tcp", "203.0.113.10:4000/tcp"], "forward = \"nat\"");
    let mut follower = Follower::start(lb, &config, &[]);
    assert_eq!(follower.host.nat_range, Some(1024..=32767));
    let missing: Vec<u16> =
        (1024..=32767).filter(|port| !follower.host.nat_ports.contains(port)).collect();
    assert_eq!(missing, [2000, 2001, 3000, 3001, 6080]);

    lb.sysctl("net.ipv4.ip_local_port_range", "1024 50000");
    follower.network.set_config(&config);
    follower.until(|it| it.host.nat_range == Some(50001..=65535));

    config.node.nat_ports = Some(1999..=2002);
    follower.network.set_config(&config);
    follower.until(|it| it.host.nat_ports == [1999, 2002].into());
}
