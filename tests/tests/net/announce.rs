//! Holding VIPs, and routes for a routing daemon.

use std::collections::BTreeMap;

use lb_tests::{DualStack, Family, Host, ON_LINK_VIP, Site, VIP, wait_until};
use lodestone::{
    config::Announce,
    net::announce::{is_free_on_link, undo},
};

use crate::follower::{Follower, usual_config};

const ROUTE_TABLE: u8 = 250;

fn announce(host: &Host, vips: &[(DualStack, Announce)]) -> Follower {
    let mut follower = Follower::start(host, &usual_config(), &[]);
    let vips = vips.iter().flat_map(|(vip, how)| vip.both().map(|ip| (ip, *how)));
    follower.network.announce(vips.collect());
    follower.settle();
    follower
}

fn held(host: &Host) -> usize {
    let addresses = host.sh("ip address show dev eth0");
    ON_LINK_VIP.both().iter().filter(|vip| addresses.contains(&format!(" {vip}/"))).count()
}

fn routes(host: &Host) -> String {
    // Listing a table that never existed is an error.
    host.try_sh(&format!(
        "ip -4 route show table {ROUTE_TABLE} || true; ip -6 route show table {ROUTE_TABLE}"
    ))
    .stdout
}

fn routed(host: &Host) -> usize {
    let routes = routes(host);
    VIP.both().iter().filter(|vip| routes.contains(&format!("{vip} dev eth0 proto 76"))).count()
}

const BOTH_WAYS: [(DualStack, Announce); 2] =
    [(ON_LINK_VIP, Announce::Address), (VIP, Announce::Route)];

#[test]
fn a_held_vip_is_advertised_and_is_never_a_source() {
    let site = Site::builder().build();
    let lb = site.balancer();
    for vip in ON_LINK_VIP.both() {
        site.router
            .sh(&format!("ip neighbour add {vip} lladdr 02:00:00:00:00:01 dev lan nud stale"));
    }
    let _follower = announce(lb, &[(ON_LINK_VIP, Announce::Address)]);
    let mac = lb.mac("eth0").map(|byte| format!("{byte:02x}")).join(":");
    let _server = lb.listen("[::]:80".parse().unwrap());
    for family in Family::BOTH {
        let show = format!("ip neighbour show {}", ON_LINK_VIP.of(family));
        wait_until("the router has the new MAC", || site.router.sh(&show).contains(&mac));
        site.router.sh("ip neighbour flush dev lan to 10.0.1.250");
        site.client.connect(ON_LINK_VIP.port(family, 80)).unwrap();
    }
    // The nearest neighbours of the VIPs, for which the kernel would like them best.
    assert!(lb.sh("ip route get fd00:1::251").contains("src fd00:1::11"));
    assert!(lb.sh("ip route get 10.0.1.251").contains("src 10.0.1.11"));
    assert!(lb.sh("ip route get 198.51.100.2").contains("src 10.0.1.11"));
}

#[test]
fn announcements_outlive_a_daemon_and_the_next_one_adopts_them() {
    let site = Site::builder().build();
    let lb = site.balancer();
    drop(announce(lb, &BOTH_WAYS));
    let mut next = Follower::start(lb, &usual_config(), &[]);
    assert_eq!((held(lb), routed(lb)), (2, 2));

    let (address, route) = (ON_LINK_VIP.of(Family::V6), VIP.of(Family::V4));
    next.network.announce([(address, Announce::Address), (route, Announce::Route)].into());
    next.settle();
    assert_eq!((held(lb), routed(lb)), (1, 1));
    next.network.announce(BTreeMap::new());
    next.settle();
    assert_eq!((held(lb), routed(lb)), (0, 0));
    assert!(!lb.run(|| undo(&lb.state_dir())).unwrap());
}

#[test]
fn announcements_return_after_a_link_flap_or_a_flush() {
    let site = Site::builder().build();
    let lb = site.balancer();
    let _follower = announce(lb, &BOTH_WAYS);
    for harm in [
        "ip link set eth0 down; ip link set eth0 up".to_owned(),
        format!("ip route flush table {ROUTE_TABLE}"),
        "ip address delete 10.0.1.250/32 dev eth0".to_owned(),
    ] {
        lb.sh(&harm);
        wait_until(&harm, || (held(lb), routed(lb)) == (2, 2));
    }
    site.router.sh("ip link set lb1-eth0 down");
    wait_until("the routes go with the carrier", || routed(lb) == 0);
}

#[test]
fn undo_removes_only_what_this_instance_added() {
    let site = Site::builder().build();
    let lb = site.balancer();
    lb.add_address("eth0", "10.0.1.250/24");
    lb.sh(&format!("ip route add 192.0.2.1 dev eth0 table {ROUTE_TABLE}"));
    drop(announce(lb, &BOTH_WAYS));

    assert!(!lb.run(|| undo(&lb.dir().join("another"))).unwrap());
    assert_eq!((held(lb), routed(lb)), (2, 2));
    assert!(lb.run(|| undo(&lb.state_dir())).unwrap());
    assert_eq!((held(lb), routed(lb)), (1, 0));
    assert!(lb.sh("ip address").contains("10.0.1.250/24") && routes(lb).contains("192.0.2.1"));
}

#[test]
fn a_vip_is_free_if_it_is_on_link_and_nobody_answers() {
    let site = Site::builder().backends(1).build();
    let lb = site.balancer();
    let are_free =
        |vip: DualStack| vip.both().map(|ip| lb.run(|| is_free_on_link("eth0", ip)).unwrap());
    assert_eq!(are_free(ON_LINK_VIP), [true; 2]);
    for taken_or_far in [site.backends[0].ip, lb.ip, VIP] {
        assert_eq!(are_free(taken_or_far), [false; 2], "{taken_or_far:?}");
    }
    drop(announce(lb, &[(ON_LINK_VIP, Announce::Address)]));
    assert_eq!(are_free(ON_LINK_VIP), [true; 2], "an earlier daemon's is ours");
}
