//! NAT, whose backends need no set-up.

use std::{
    collections::BTreeSet,
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use lb_tests::{Family, Nginx, Site, UdpEcho, VIP, http, wait_for, wait_until};

use crate::{
    client::{echo, hold, learnt_mtu, payload, round_trip, udp_socket},
    rig::{Rig, STEADY, b, head_with, packets, pooled, web},
};

const NAT: &str = "forward = \"nat\"";

/// Port 8080 of both VIPs, mapped to port 80 of every backend.
fn mapped_config(site: &Site) -> String {
    let mut config = site.config_head();
    for family in Family::BOTH {
        let backends: Vec<_> = site.backends.iter().map(|it| it.ip.port(family, 80)).collect();
        config += &pooled(&format!("{family:?}"), VIP.port(family, 8080), &backends, [NAT, STEADY]);
    }
    config
}

fn start_mapped(site: Site) -> Rig {
    let config = mapped_config(&site);
    Rig::bare(site, &config)
}

#[test]
fn bare_backends_serve_a_mapped_port_and_their_errors_reach_the_client() {
    let rig = start_mapped(Site::builder().backends(1).routed_backends(1).build());
    for family in Family::BOTH {
        let vip = VIP.port(family, 8080);
        for backend in ["b1", "b2"] {
            round_trip(&mut hold(rig.client(), vip, backend), &payload(1_000_000));
        }
        let socket = udp_socket(rig.client(), vip);
        socket.send(b"nobody listens").unwrap();
        assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);

        let backends = rig.site.backends.iter();
        let _echoes: Vec<_> =
            backends.map(|it| UdpEcho::start(it, it.ip.port(family, 80))).collect();
        for length in [0, 100, 3000, 60_000] {
            echo(&socket, &payload(length));
        }
    }
}

#[test]
fn too_big_errors_from_routers_are_translated_both_ways() {
    let rig = start_mapped(Site::builder().routed_backends(1).build());
    let backend = &rig.site.backends[0];
    for family in Family::BOTH {
        rig.site.router.sh(&format!(
            "ip route add {} dev far mtu lock 1400
             ip route add {} dev outside mtu lock 1300",
            backend.ip.of(family),
            rig.client().ip.of(family)
        ));
        round_trip(&mut hold(rig.client(), VIP.port(family, 8080), "b1"), &payload(100_000));
        assert_eq!(learnt_mtu(rig.client(), VIP.of(family)), Some(1400));
        assert_eq!(learnt_mtu(backend, rig.lb().ip.of(family)), Some(1300));
    }
}

#[test]
fn replies_cross_from_the_backends_interface_to_the_clients() {
    let site = Site::builder().routed_backends(1).build();
    let lb = site.balancer();
    lb.plug("eth1", &site.router, "far", 1500);
    lb.add_address("eth1", "10.0.2.11/24");
    lb.add_address("eth1", "fd00:2::11/64");
    let config = mapped_config(&site).replace("\"eth0\"", "\"eth0\", \"eth1\"");
    let rig = Rig::bare(site, &config);
    let backend = &rig.site.backends[0];
    for (family, source) in [(Family::V4, "10.0.2.11"), (Family::V6, "fd00:2::11")] {
        let mut connection = hold(rig.client(), VIP.port(family, 8080), "b1");
        assert_eq!(connection.get("/").unwrap().client.to_string(), source);
        round_trip(&mut connection, &payload(200_000));
        let _echo = UdpEcho::start(backend, backend.ip.port(family, 80));
        echo(&udp_socket(rig.client(), VIP.port(family, 8080)), &payload(3000));
    }
}

#[test]
fn ports_avoid_the_hosts_and_running_out_is_counted_and_harms_no_open_connection() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), &site.backends[0]);
    let hosts_own = lb.ip.port(Family::V4, 2002);
    let (_own, server) = (lb.listen(hosts_own), backend.listen((b(1), 80).into()));
    let config = head_with(&site, "nat_ports = \"2000-2003\"")
        + &pooled("web", web(0), &[b(1)], [NAT, "check = \"none\""]);
    let _daemon = lb.start_balancer(&config);
    lb.wait_until_all_up();

    let open = || {
        let client = site.client.connect(web(0)).unwrap();
        let (server, source) = server.accept().unwrap();
        (client, server, source.port())
    };
    let mut held = Vec::from([open(), open(), open()]);
    assert_eq!(BTreeSet::from_iter(held.iter().map(|it| it.2)), [2000, 2001, 2003].into());
    let attempt = || TcpStream::connect_timeout(&web(0), Duration::from_millis(100));
    site.client.run(attempt).unwrap_err();
    wait_until("it is counted", || packets(lb, "nat_exhausted") > 0);
    backend.connect(hosts_own).unwrap();
    for (client, server, _) in &mut held {
        std::io::Write::write_all(client, b"x").unwrap();
        assert_eq!(server.peek(&mut [0]).unwrap(), 1);
    }

    let (.., freed) = held.pop().unwrap();
    let _next = wait_for("the port is free again", || site.client.run(attempt).ok());
    assert_eq!(server.accept().unwrap().1.port(), freed);
}

#[test]
fn one_host_is_several_backends_on_different_ports() {
    let site = Site::builder().backends(1).build();
    let (lb, host) = (site.balancer(), &site.backends[0]);
    let _nginx =
        Nginx::start_with(host, "listen 81; location = /port { return 200 $server_port; }");
    let backends = [80, 81, 82].map(|port| SocketAddr::new(b(1), port));
    let config = site.config_head() + &pooled("web", web(0), &backends, [NAT, STEADY]);
    let _daemon = lb.start_balancer(&config);
    for (backend, state) in backends.into_iter().zip(["up", "up", "down"]) {
        lb.wait_for_state("web", backend, state);
    }
    let port = |_| http::Connection::open(&site.client, web(0)).unwrap().get("/port").unwrap().body;
    assert_eq!(BTreeSet::from_iter((0..40).map(port)), [b"80".into(), b"81".into()].into());
}
