//! Packets that are too big for somebody, in every mode.

use lb_tests::{
    Family, Site, VIP, http,
    raw::{self, RawSender},
    wait_until,
};

use crate::{
    client::{await_echo, echo, hold, learnt_mtu, payload, round_trip, udp_socket},
    rig::{Rig, STEADY, packets},
    roads::Roads,
};

#[test]
fn the_largest_packet_that_fits_is_forwarded_and_one_byte_more_draws_the_true_mtu() {
    let roads = Roads::start(Site::builder().backends(1).build());
    let client = roads.rig.client();
    for road in roads.all.iter().filter(|road| road.overhead > 0) {
        let (socket, mtu) = (udp_socket(client, road.vip), 1500 - road.overhead);
        let fitting = (mtu - road.udp_headers()) as usize;
        echo(&socket, &payload(fitting));
        assert_eq!(learnt_mtu(client, road.vip.ip()), None, "{}", road.name);

        socket.send(&payload(fitting + 1)).unwrap();
        let error = socket.recv(&mut [0]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE), "{}", road.name);
        assert_eq!(learnt_mtu(client, road.vip.ip()), Some(mtu), "{}", road.name);
        echo(&socket, &payload(fitting + 1));
    }
}

#[test]
fn a_clients_path_mtu_discovery_carries_uploads_over_a_narrow_path() {
    let site = Site::builder().backends(1).build();
    for backend in site.backends[0].ip.both() {
        site.balancer().sh(&format!("ip route add {backend} dev eth0 mtu 1400"));
    }
    let roads = Roads::start(site);
    let client = roads.rig.client();
    for road in &roads.all {
        round_trip(&mut hold(client, road.vip, "b1"), &payload(50_000));
        assert_eq!(learnt_mtu(client, road.vip.ip()), Some(1400 - road.overhead), "{}", road.name);
    }
}

#[test]
fn uploads_without_df_are_split_to_fit_an_mtu_that_has_just_fallen() {
    let site = Site::builder().backends(1).build();
    site.client.sysctl("net.ipv4.ip_no_pmtu_disc", 1);
    let roads = Roads::start(site);
    let client = roads.rig.client();
    let ipv4 = roads.all.iter().filter(|road| road.vip.is_ipv4());
    let mut held: Vec<_> = ipv4.map(|road| hold(client, road.vip, "b1")).collect();
    for backend in roads.rig.site.backends[0].ip.both() {
        roads.rig.lb().sh(&format!("ip route add {backend} dev eth0 mtu 1300"));
    }
    wait_until("packets are split", || {
        round_trip(&mut held[0], &payload(5000));
        packets(roads.rig.lb(), "oversize") > 0
    });
    held.iter_mut().for_each(|connection| round_trip(connection, &payload(100_000)));
    assert_eq!(packets(roads.rig.lb(), "too_big"), 0);
}

#[test]
fn fragments_in_either_order_and_full_size_packets_without_df_arrive_whole() {
    let site = Site::builder().backends(2).build();
    site.client.sysctl("net.ipv4.ip_no_pmtu_disc", 1);
    let roads = Roads::start(site);
    let (client, data) = (roads.rig.client(), payload(3000));
    for road in &roads.all {
        let sender = RawSender::new(client, road.vip.ip());
        for _ in 0..3 {
            let socket = udp_socket(client, road.vip);
            let backend = echo(&socket, &data);
            if road.vip.is_ipv4() {
                assert_eq!(echo(&socket, &data[..1472]), backend, "{}", road.name);
            }
            let fragments = raw::fragments(socket.local_addr().unwrap(), road.vip, &data);
            fragments.iter().rev().for_each(|fragment| sender.send(fragment));
            assert_eq!(await_echo(&socket, &data), backend, "{}", road.name);
        }
    }
}

#[test]
fn jumbo_frames_are_forwarded_whole() {
    let roads = Roads::start(Site::builder().backends(1).mtu(9000).build());
    let client = roads.rig.client();
    for road in &roads.all {
        echo(&udp_socket(client, road.vip), &payload((8000 - road.udp_headers()) as usize));
        round_trip(&mut hold(client, road.vip, "b1"), &payload(200_000));
    }
    for reason in ["too_big", "oversize"] {
        assert_eq!(packets(roads.rig.lb(), reason), 0, "{reason}");
    }
    for road in roads.all.iter().filter(|road| road.overhead > 0) {
        let socket = udp_socket(client, road.vip);
        echo(&socket, &payload(20_000));
        socket.send(&payload((9000 - road.udp_headers()) as usize)).unwrap();
        socket.recv(&mut [0]).unwrap_err();
        assert_eq!(learnt_mtu(client, road.vip.ip()), Some(9000 - road.overhead), "{}", road.name);
    }
}

#[test]
fn a_routers_error_about_a_reply_reaches_the_backend_through_another_balancer() {
    let site = Site::builder().balancers(2).backends(3).build();
    let config = site.config(&site.backend_ips(Family::V4), "", STEADY);
    let rig = Rig::start(site, &config);
    let (router, other) = (&rig.site.router, &rig.site.balancers[1]);
    let _second = other.start_balancer(&config);
    other.wait_until_all_up();
    for server in &rig.servers {
        std::fs::write(server.file("data"), payload(100_000)).unwrap();
    }

    for (family, flag) in [(Family::V4, "-4"), (Family::V6, "-6")] {
        let client = rig.client().ip.of(family);
        router.sh(&format!(
            "ip route add {client} dev outside mtu lock 1300
             ip route add {} via {} table 7
             ip {flag} rule add iif lo table 7",
            VIP.of(family),
            other.ip.of(family)
        ));
        let errors = packets(other, "icmp_error");
        let mut connection = http::Connection::open(rig.client(), VIP.port(family, 80)).unwrap();
        let reply = connection.get("/files/data").unwrap();
        assert!(reply.body == payload(100_000));
        wait_until("the error is counted", || packets(other, "icmp_error") > errors);
        for backend in &rig.site.backends {
            let expected = (backend.name() == reply.backend).then_some(1300);
            assert_eq!(learnt_mtu(backend, client), expected, "{}", backend.name());
        }
    }
    assert_eq!(packets(rig.lb(), "icmp_error"), 0);
}
