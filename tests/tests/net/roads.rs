//! The road to each backend, as routes, neighbours and links change.

use std::net::IpAddr;

use lb_tests::{Family, Host, Site};
use lodestone::{
    net::NoRoad,
    plan::{NextHop, Road},
};

use crate::follower::{Follower, ip, usual_config};

fn follow(site: &Site, backends: &[IpAddr]) -> Follower {
    Follower::start(site.balancer(), &usual_config(), backends)
}

fn hasten_neighbour_timers(host: &Host) {
    for family in ["ipv4", "ipv6"] {
        for (key, value) in [
            ("base_reachable_time_ms", 200),
            ("delay_first_probe_time", 1),
            ("retrans_time_ms", 100),
        ] {
            host.sysctl(&format!("net.{family}.neigh.eth0.{key}"), value);
        }
    }
}

#[test]
fn on_link_and_routed_backends_get_their_macs_with_none_configured() {
    let site = Site::builder().backends(1).routed_backends(1).build();
    let (lb, near, far) = (site.balancer(), &site.backends[0], &site.backends[1]);
    let mut follower = follow(&site, &[near.ip.both(), far.ip.both(), lb.ip.both()].concat());
    assert_eq!(follower.roads.len(), 6, "the first answer is complete");
    for family in Family::BOTH {
        let on_link = NextHop {
            device: lb.index("eth0"),
            vlan: None,
            source_mac: lb.mac("eth0"),
            destination_mac: near.mac("eth0"),
            source: lb.ip.of(family),
            mtu: 1500,
            on_link: true,
        };
        let routed = NextHop { destination_mac: site.router.mac("lan"), on_link: false, ..on_link };
        assert_eq!(follower.hop(near.ip.of(family)), on_link);
        assert_eq!(follower.hop(far.ip.of(family)), routed);
        assert_eq!(follower.roads[&lb.ip.of(family)], Ok(Road::Local));
    }
}

#[test]
fn a_backend_without_a_road_has_a_reason() {
    let site = Site::builder().build();
    let lb = site.balancer();
    let side = site.lab.host("side");
    lb.wire("eth1", &side, "eth0", 1500);
    lb.add_address("eth1", "10.0.9.1/24");
    lb.sh("ip route add blackhole 10.0.8.0/24; ip route add prohibit fd00:8::/64");
    hasten_neighbour_timers(lb);
    let cases = [
        (ip("10.0.9.2"), NoRoad::OtherInterface("eth1".into())),
        (ip("10.0.8.1"), NoRoad::NoRoute),
        (ip("fd00:8::1"), NoRoad::NoRoute),
        (ip("10.0.1.77"), NoRoad::Silent(ip("10.0.1.77"), "eth0".into())),
        (ip("fd00:1::77"), NoRoad::Silent(ip("fd00:1::77"), "eth0".into())),
    ];
    let mut follower = follow(&site, &cases.each_ref().map(|(backend, _)| *backend));
    for (backend, reason) in cases {
        follower.until_no_road(backend, reason);
    }

    site.router.add_address("lan", "10.0.1.77/24");
    site.router.add_address("lan", "fd00:1::77/64");
    for latecomer in [ip("10.0.1.77"), ip("fd00:1::77")] {
        assert_eq!(follower.hop(latecomer).destination_mac, site.router.mac("lan"));
    }
}

#[test]
fn a_mac_that_changes_unannounced_is_found_with_no_traffic() {
    let site = Site::builder().backends(1).build();
    let backend = &site.backends[0];
    hasten_neighbour_timers(site.balancer());
    let mut follower = follow(&site, &backend.ip.both());
    for ip in backend.ip.both() {
        follower.hop(ip);
    }

    backend.sh("ip link set eth0 address 02:00:00:00:00:99");
    site.balancer().sh("ip link set eth0 address 02:00:00:00:00:11");
    for ip in backend.ip.both() {
        follower.until_hop(ip, |hop| {
            (hop.source_mac[5], hop.destination_mac) == (0x11, [2, 0, 0, 0, 0, 0x99])
        });
    }
}

#[test]
fn flushing_neighbours_moves_no_road_and_static_entries_stay_static() {
    let site = Site::builder().backends(1).build();
    let (lb, backend, fixed) = (site.balancer(), &site.backends[0], ip("10.0.1.77"));
    lb.sh("ip neighbour add 10.0.1.77 lladdr 02:00:00:00:00:77 dev eth0 nud permanent");
    let mut follower = follow(&site, &[backend.ip.of(Family::V4), fixed]);
    follower.hop(backend.ip.of(Family::V4));
    assert_eq!(follower.hop(fixed).destination_mac, [2, 0, 0, 0, 0, 0x77]);

    lb.sh("ip neighbour flush dev eth0");
    lb_tests::wait_until("the entry is back", || {
        lb.sh("ip neighbour show 10.0.1.101").contains("REACHABLE")
    });
    assert_eq!(follower.settle(), [] as [IpAddr; 0]);
    let table = lb.sh("ip neighbour show");
    assert_eq!(table.matches("PERMANENT").count(), 1, "{table}");
    assert!(!table.contains("managed"), "{table}");
}

#[test]
fn gateways_are_followed_through_routes_rules_and_next_hop_objects() {
    let site = Site::builder().backends(2).build();
    let (lb, far, bystander) = (site.balancer(), ip("10.0.2.1"), ip("10.0.3.1"));
    let [one, two] = [0, 1].map(|n| site.backends[n].mac("eth0"));
    let mut follower = follow(&site, &[far, bystander]);
    follower.hop(far);

    lb.sh("ip route add 10.0.2.0/24 via 10.0.1.101");
    assert_eq!(follower.settle(), [far], "only what changed is reported");
    for (change, mac) in [
        ("ip route replace 10.0.2.0/24 via inet6 fd00:1::102", two),
        ("ip nexthop add id 1 via 10.0.1.101 dev eth0; ip route replace 10.0.2.0/24 nhid 1", one),
        (
            "sysctl -w net.ipv4.nexthop_compat_mode=0; ip nexthop replace id 1 via 10.0.1.102 dev eth0",
            two,
        ),
        ("ip route add default via 10.0.1.101 table 7; ip rule add to 10.0.2.0/24 table 7", one),
    ] {
        lb.sh(change);
        let hop = follower.until_hop(far, |hop| hop.destination_mac == mac);
        assert_eq!((hop.source, hop.on_link), (lb.ip.of(Family::V4), false), "{change}");
    }
}

#[test]
fn a_multipath_route_spreads_backends_and_avoids_a_dead_gateway() {
    let site = Site::builder().backends(2).build();
    let lb = site.balancer();
    hasten_neighbour_timers(lb);
    lb.sh("ip route add 10.0.2.0/24 nexthop via 10.0.1.101 nexthop via 10.0.1.102
           ip route add fd00:2::/64 nexthop via fd00:1::101 nexthop via fd00:1::102");
    let far = |prefix| (1..=40).map(move |n| ip(&format!("{prefix}{n}")));
    let all: Vec<IpAddr> = far("10.0.2.").chain(far("fd00:2::")).collect();
    let mut follower = follow(&site, &all);
    let macs = [0, 1].map(|n| site.backends[n].mac("eth0"));
    for (prefix, mac) in
        ["10.0.2.", "fd00:2::"].into_iter().flat_map(|it| macs.map(|mac| (it, mac)))
    {
        follower.until(|it| {
            far(prefix)
                .any(|ip| matches!(it.roads[&ip], Ok(Road::Via(hop)) if hop.destination_mac == mac))
        });
    }

    site.backends[0].sh("ip link set eth0 down");
    for backend in all {
        follower.until_hop(backend, |hop| hop.destination_mac == macs[1]);
    }
}

#[test]
fn the_mtu_is_the_least_of_link_route_and_a_routers_report() {
    let site = Site::builder().routed_backends(1).mtu(9000).build();
    let lb = site.balancer();
    let far = site.backends[0].ip;
    let mut follower = follow(&site, &far.both());
    let expect = |follower: &mut Follower, mtu| {
        far.both().map(|ip| follower.until_hop(ip, |hop| hop.mtu == mtu))
    };
    expect(&mut follower, 9000);

    lb.sh("ip link set eth0 mtu 4000");
    expect(&mut follower, 4000);
    lb.sh("ip route add 10.0.2.0/24 via 10.0.1.1 mtu 2000; ip route add fd00:2::/64 via fd00:1::1 mtu 2000");
    expect(&mut follower, 2000);
    for family in Family::BOTH {
        follower.network.handle().lower_mtu(lb.ip.of(family), far.of(family), 1400);
    }
    expect(&mut follower, 1400);
}

#[test]
fn an_interface_is_followed_down_up_away_and_back() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), site.backends[0].ip.of(Family::V4));
    let mut follower = follow(&site, &[backend]);
    let first = follower.hop(backend);

    site.router.sh("ip link set lb1-eth0 down");
    follower.until_no_road(backend, NoRoad::InterfaceDown("eth0".into()));
    site.router.sh("ip link set lb1-eth0 up");
    assert_eq!(follower.hop(backend), first);

    lb.sh("ip link set eth0 down");
    follower.until_no_road(backend, NoRoad::NoRoute);
    assert_eq!(follower.host.interfaces.len(), 1, "the program stays attached");
    lb.sh("ip link set eth0 up");
    assert_eq!(follower.hop(backend), first);

    lb.sh("ip link delete eth0");
    follower.until(|it| it.host.interfaces.is_empty() && it.roads[&backend].is_err());
    lb.plug("eth0", &site.router, "lan", 1500);
    lb.add_address("eth0", "10.0.1.11/24");
    assert_eq!(follower.hop(backend).device, lb.index("eth0"));
    assert_eq!(follower.host.interfaces[0].device.index, lb.index("eth0"));
}

#[test]
fn among_32_000_backends_a_route_change_reports_only_its_own() {
    let site = Site::builder().backends(1).build();
    let all: Vec<IpAddr> =
        (0..32_000_u16).map(|n| [100, 64, (n >> 8) as u8, n as u8].into()).collect();
    let mut follower = follow(&site, &all);
    follower.until(|it| it.roads.values().filter(|road| road.is_ok()).count() == all.len());

    site.balancer().sh("ip route add 100.64.1.0/24 via 10.0.1.101");
    assert_eq!(follower.settle(), all[256..512]);
}
