//! Traffic follows the kernel's routes and neighbours.

use lb_tests::{Family, Nginx, Signal, Site, VIP, http, wait_until};

use crate::serving::{FAST_CHECK, Serving, assert_all_serve, web_config};

#[test]
fn on_link_and_routed_backends_serve_behind_a_router_that_filters_sources() {
    for family in Family::BOTH {
        let site = Site::builder().backends(1).routed_backends(1).build();
        site.router.sh("nft add table inet filter
             nft add chain inet filter forward '{ type filter hook forward priority 0; }'
             nft add rule inet filter forward oifname far ip saddr != 10.0.1.11 drop
             nft add rule inet filter forward oifname far ip6 saddr != fd00:1::11 drop");
        let config = site.config(&site.backend_ips(family), "announce = \"address\"", FAST_CHECK);
        let _serving = Serving::start(&site, &config);
        assert_all_serve(&site);
    }
}

#[test]
fn a_connection_survives_new_macs_on_its_way() {
    let site = Site::builder().routed_backends(1).build();
    let _serving = Serving::start(&site, &web_config(&site, Family::V4));
    let mut connection = http::Connection::open(&site.client, VIP.port(Family::V4, 80)).unwrap();
    for (machine, interface, mac) in
        [(&site.router, "lan", "02:00:00:00:00:01"), (site.balancer(), "eth0", "02:00:00:00:00:11")]
    {
        machine.sysctl(&format!("net.ipv4.conf.{interface}.arp_notify"), 1);
        // Linux ignores a second MAC for a neighbour within a second of the first.
        site.balancer().sysctl("net.ipv4.neigh.eth0.locktime", 0);
        machine.sh(&format!("ip link set {interface} address {mac}"));
        assert_eq!(connection.backend().unwrap(), "b1");
    }
}

#[test]
fn a_new_gateway_is_used_even_if_its_event_was_lost() {
    let site = Site::builder().routed_backends(1).build();
    let (lb, gateway) = (site.balancer(), site.lab.host("gw"));
    for (interface, bridge, address) in
        [("eth0", "lan", "10.0.1.2/24"), ("eth1", "far", "10.0.2.2/24")]
    {
        gateway.plug(interface, &site.router, bridge, 1500);
        gateway.add_address(interface, address);
    }
    gateway.sysctl("net.ipv4.ip_forward", 1);
    let mut serving = Serving::start(&site, &web_config(&site, Family::V4));

    // More events than the stopped daemon's socket can queue, and then the one that matters.
    serving.daemon.signal(Signal::SIGSTOP);
    let noise =
        (0..30_000).map(|n| format!("route add 100.64.{}.{} via 10.0.1.1\n", n >> 8, n & 255));
    let batch =
        lb.write("routes", noise.collect::<String>() + "route add 10.0.2.0/24 via 10.0.1.2\n");
    lb.sh(&format!("ip -batch {}", batch.display()));
    let drops = lb.sh("awk 'NR > 1 { sum += $9 } END { print sum }' /proc/net/netlink");
    assert_ne!(drops.trim(), "0");
    site.router.sh("ip rule add from 10.0.1.11 to 10.0.2.0/24 blackhole");
    serving.daemon.signal(Signal::SIGCONT);
    assert_all_serve(&site);
}

#[test]
fn service_returns_after_the_link_goes_down_or_is_made_anew() {
    let site = Site::builder().backends(1).routed_backends(1).build();
    let lb = site.balancer();
    let _serving = Serving::start(&site, &web_config(&site, Family::V4));
    let configure = || {
        lb.sh(
            "ip address replace 10.0.1.11/24 dev eth0; ip address add fd00:1::11/64 dev eth0 nodad
               ip route add default via 10.0.1.1; ip route add default via fd00:1::1",
        );
        site.router.sh("ip neighbour flush dev lan");
        lb.wait_until_all_up();
        assert_all_serve(&site);
    };
    let wait_until_unready =
        || wait_until("it is not ready", || !lb.try_lodestone("ready").succeeded());

    lb.sh("ip link set eth0 down");
    wait_until_unready();
    lb.sh("ip link set eth0 up");
    configure();

    lb.sh("ip link delete eth0");
    wait_until_unready();
    lb.plug("eth0", &site.router, "lan", 1500);
    site.backends[0].sh("ip neighbour flush dev eth0");
    configure();
}

#[test]
fn a_backend_is_reached_through_a_second_interface() {
    let site = Site::builder().backends(1).routed_backends(1).build();
    let lb = site.balancer();
    lb.plug("eth1", &site.router, "far", 1500);
    lb.add_address("eth1", "10.0.2.11/24");
    lb.add_address("eth1", "fd00:2::11/64");
    let one =
        web_config(&site, Family::V4).replace("balancers = [", "balancers = [\"10.0.2.11\", ");
    let both = one.replace("[\"eth0\"]", "[\"eth0\", \"eth1\"]");
    let _servers =
        [0, 1].map(|n| (Nginx::start(&site.backends[n]), site.backends[n].start_agent(&one)));
    let _daemon = lb.start_balancer(&one);
    lb.wait_for_status("status names the interface", |status| {
        status.0.to_string().contains("its route leaves by eth1")
    });

    lb.lodestone(&format!("apply {}", lb.write("both.toml", both).display()));
    lb.wait_until_all_up();
    assert_all_serve(&site);
}
