//! Real TCP from a client, through a balancer, to an agent's host.

use lb_tests::{Family, Host, Nginx, Site, VIP, http};
use socket2::SockRef;

use crate::rig;

/// Uploads and downloads in both families, and returns the MSS of the IPv4 upload.
fn transfer(client: &Host, backend: &str) -> u32 {
    let mut random = fastrand::Rng::with_seed(1);
    let body: Vec<u8> = (0..1 << 18).flat_map(|_| random.u64(..).to_le_bytes()).collect();
    let sizes = Family::BOTH.map(|family| {
        let mut connection = http::Connection::open(client, VIP.port(family, 80)).unwrap();
        assert_eq!(connection.put("/files/a", &body).unwrap().backend, backend);
        assert!(connection.get("/files/a").unwrap().body == body);
        SockRef::from(connection.stream()).tcp_mss().unwrap()
    });
    const TIMESTAMPS: u32 = 12;
    assert_eq!(sizes[0], sizes[1] + 20);
    sizes[0] + TIMESTAMPS
}

/// With no too-big errors to fall back on, an upload works only if the MSS is right.
fn ignore_icmp_errors(client: &Host) {
    client.sh("nft 'add table inet deaf
        add chain inet deaf in { type filter hook input priority 0; }
        add rule inet deaf in icmp type destination-unreachable drop
        add rule inet deaf in icmpv6 type packet-too-big drop'");
}

#[test]
fn every_mode_carries_uploads_under_strict_filtering() {
    for (mode, overhead) in [("gue", 52), ("fou", 48), ("ipip", 40), ("gre", 44), ("l2", 0)] {
        for outer in Family::BOTH {
            let site = Site::builder().backends(1).build();
            let backend = &site.backends[0];
            backend.sysctl("net.ipv4.conf.all.rp_filter", 1);
            ignore_icmp_errors(&site.client);
            let config =
                site.config(&site.backend_ips(outer), &format!("forward = \"{mode}\""), "");
            let _running = (Nginx::start(backend), rig::start(backend, &config));
            let _balancer = site.balancer().start_balancer(&config);
            site.balancer().wait_until_all_up();
            assert_eq!(transfer(&site.client, "b1"), 1460 - overhead, "{mode} over {outer:?}");
            assert_eq!(backend.sh("sysctl -n net.ipv4.conf.eth0.rp_filter"), "0\n");
        }
    }
}

#[test]
fn merged_segments_reach_a_published_container_port() {
    for (mode, outer) in [("gue", Family::V4), ("ipip", Family::V4), ("gre", Family::V6)] {
        let site = Site::builder().backends(1).build();
        let backend = &site.backends[0];
        let container = rig::container(backend);
        // Lets segments wait for one another, as a card's interrupt delay does.
        backend.sh("echo 1000000 > /sys/class/net/eth0/gro_flush_timeout
            ethtool -K docker0 tx on tso on");
        site.router.sh("ethtool -K b1-eth0 tso off");
        let config = site.config(&site.backend_ips(outer), &format!("forward = \"{mode}\""), "");
        let _running = (Nginx::start(&container), rig::start(backend, &config));
        let _balancer = site.balancer().start_balancer(&config);
        site.balancer().wait_until_all_up();
        transfer(&site.client, "container");
        let (buffers, frames) = (rig::counters(backend), backend.statistic("eth0", "rx_packets"));
        let merged = frames.saturating_sub(buffers.values().sum());
        assert!(mode == "gue" || merged > 1000, "{mode}: {frames} frames, {buffers:?}");
    }
}

#[test]
fn replies_may_leave_by_another_interface() {
    let site = Site::builder().backends(1).build();
    let backend = &site.backends[0];
    backend.sysctl("net.ipv4.conf.all.rp_filter", 1);
    backend.plug("eth1", &site.router, "far", 1500);
    backend.add_address("eth1", "10.0.2.101/24");
    backend.add_address("eth1", "fd00:2::101/64");
    backend.sh("ip route replace default via 10.0.2.1; ip route replace default via fd00:2::1");
    ignore_icmp_errors(&site.client);
    let config = site.config(&site.backend_ips(Family::V4), "", "");
    let _running = (Nginx::start(backend), rig::start(backend, &config));
    let _balancer = site.balancer().start_balancer(&config);
    site.balancer().wait_until_all_up();
    assert_eq!(transfer(&site.client, "b1"), 1408);
    assert!(backend.statistic("eth1", "tx_bytes") > 4 << 20);
}

#[test]
fn a_balancer_can_be_a_backend_of_itself_and_of_another() {
    let site = Site::builder().balancers(2).build();
    let both = &site.balancers[0];
    let config = site.config(&[both.ip.of(Family::V4)], "", "");
    let _running = (Nginx::start(both), rig::start(both, &config));
    let _daemons: Vec<_> = site.balancers.iter().map(|host| host.start_balancer(&config)).collect();
    site.balancers.iter().for_each(|host| host.wait_until_all_up());
    let mut held =
        Family::BOTH.map(|it| http::Connection::open(&site.client, VIP.port(it, 80)).unwrap());
    for balancer in &site.balancers {
        site.route_vips(&[balancer]);
        assert_eq!(transfer(&site.client, "lb1"), 1408);
        held.iter_mut().for_each(|connection| assert_eq!(connection.backend().unwrap(), "lb1"));
    }
}
