//! A balancer on a trunk.

use lb_tests::{Family, Nginx, Site, VIP, http};

use crate::rig::{self, Service};

/// The trunk carries `lan` as VLAN 3 and `far` as VLAN 5, and a frame with any other tag, or
/// none, reaches neither. So whatever arrives there was tagged rightly.
#[test]
fn the_named_vlans_are_served_and_others_reach_the_host() {
    let mut site = Site::builder().balancers(0).backends(1).routed_backends(1).build();
    let (host, router) = (site.lab.host("lb1"), site.router.clone());
    host.wire("eth0", &router, "trunk", 1500);
    for id in [3, 4, 5] {
        rig::add_vlan(&host, "eth0", id);
        rig::add_vlan(&router, "trunk", id);
    }
    router.sh("ip link set trunk.3 master lan; ip link set trunk.5 master far");
    let balancer = rig::join_lan(&site, host, "eth0.3", 11);
    let on_far = rig::add_addresses(&balancer, "eth0.5", 2, 11);
    site.route_vips(&[&balancer]);
    site.balancers.push(balancer.clone());

    let [near, far] = &site.backends[..] else { unreachable!() };
    let services = [
        Service::web(vec![near.ip.v4.into()]),
        Service { port: 81, ..Service::web(vec![far.ip.v6.into()]) },
    ];
    let config = rig::config(&site, &["eth0"], &services)
        .replace("balancers = [", &format!("balancers = [\"{}\", ", on_far.v6));
    let _running = [near, far].map(|backend| {
        (
            Nginx::start_with(backend, "listen 81; listen [::]:81;"),
            rig::start_agent(backend, &config),
        )
    });
    let _daemon = balancer.start_balancer(&config.replace("\"eth0\"", "\"eth0.3\", \"eth0.5\""));
    balancer.wait_until_all_up();
    assert!(balancer.xdp_program("eth0").is_some());
    assert_eq!(services[0].transfer(&site.client), ["b1", "b1"]);
    assert_eq!(services[1].transfer(&site.client), ["b2", "b2"]);

    // On VLAN 4, and with no tag, the very same VIP and port are the host's own.
    let _own_server = Nginx::start(&balancer);
    balancer.add_address("lo", &format!("{}/32", VIP.v4));
    balancer.add_address("lo", &format!("{}/128", VIP.v6));
    for (tag, network) in [(".4", 4), ("", 9)] {
        let own = rig::add_addresses(&balancer, &format!("eth0{tag}"), network, 11);
        let routers = rig::add_addresses(&router, &format!("trunk{tag}"), network, 1);
        for family in Family::BOTH {
            router.sh(&format!("ip route replace {} via {}", VIP.of(family), own.of(family)));
            let mut connection = http::Connection::open(&router, VIP.port(family, 80)).unwrap();
            let reply = rig::upload(&mut connection, &format!("eth0{tag}"));
            assert_eq!((reply.backend.as_str(), reply.client), ("lb1", routers.of(family)));
        }
    }
}
