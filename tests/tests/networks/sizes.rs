//! MTUs, and the packets that go through the slow path.

use std::{fs, net::UdpSocket};

use lb_tests::{
    Family, Site, UdpEcho, VIP, http,
    raw::{self, RawSender},
    wait_until,
};

use crate::serving::{FAST_CHECK, Serving, web_config};

const ECHO_PORT: u16 = 7;

/// An echo service on both VIPs, with backends of `family`.
fn start_echo(site: &Site, family: Family) -> (Serving, Vec<UdpEcho>) {
    let config = site.config(&site.backend_ips(family), "", &FAST_CHECK.replace("tcp", "ping"));
    let echoes = site.backends.iter().flat_map(|backend| {
        Family::BOTH.map(|family| UdpEcho::start(backend, VIP.port(family, ECHO_PORT)))
    });
    let echoes = echoes.collect();
    (Serving::start(site, &config.replace(":80/tcp", ":7/udp")), echoes)
}

fn client_socket(site: &Site, family: Family) -> UdpSocket {
    let socket = site.client.udp(site.client.ip.port(family, 0));
    socket.connect(VIP.port(family, ECHO_PORT)).unwrap();
    socket
}

fn payload(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

#[track_caller]
fn assert_echoed(socket: &UdpSocket, payload: &[u8]) {
    let mut reply = vec![0; payload.len() + 100];
    let length = socket.recv(&mut reply).unwrap();
    assert_eq!(&reply["b1 ".len()..length], payload);
}

#[test]
fn full_size_packets_without_df_and_full_size_fragments_arrive_whole() {
    for backend_family in Family::BOTH {
        let site = Site::builder().backends(2).routed_backends(1).build();
        site.client.sysctl("net.ipv4.ip_no_pmtu_disc", 1);
        let _echo = start_echo(&site, backend_family);
        for (family, length) in [
            (Family::V4, 1472),
            (Family::V4, 3000),
            (Family::V6, 3000),
            (Family::V4, 30_000),
            (Family::V6, 30_000),
        ] {
            let socket = client_socket(&site, family);
            socket.send(&payload(length)).unwrap();
            assert_echoed(&socket, &payload(length));
        }
    }
}

fn fragments(socket: &UdpSocket, payload: &[u8]) -> Vec<Vec<u8>> {
    raw::fragments(socket.local_addr().unwrap(), socket.peer_addr().unwrap(), payload)
}

#[test]
fn fragments_arrive_in_any_order() {
    let site = Site::builder().backends(3).build();
    let _echo = start_echo(&site, Family::V6);
    for family in Family::BOTH {
        assert_any_order_is_echoed(&site, family);
    }
}

#[test]
fn fragments_arrive_in_any_order_through_nat() {
    for family in Family::BOTH {
        let site = Site::builder().backends(1).build();
        let backend = &site.backends[0];
        let _echo = UdpEcho::start(backend, backend.ip.port(family, ECHO_PORT));
        let _daemon = site.balancer().start_balancer(&format!(
            "{}[service.echo]\nlisten = [\"{}/udp\"]\npool = \"echo\"\nforward = \"nat\"\n\
             [pool.echo]\nbackends = [\"{}\"]\n",
            site.config_head(),
            VIP.port(family, ECHO_PORT),
            backend.ip.of(family)
        ));
        site.balancer().wait_until_all_up();
        assert_any_order_is_echoed(&site, family);
    }
}

#[test]
fn a_fragment_whose_first_never_comes_is_counted() {
    let site = Site::builder().backends(1).build();
    let _echo = start_echo(&site, Family::V4);
    let fragments = fragments(&client_socket(&site, Family::V4), &payload(3000));
    send_packets(&site, Family::V4, &fragments[1..]);
    site.balancer().wait_for_status("both are given up", |status| {
        status.0["slow_path_drops"]["first_never_came"] == 2
    });
}

fn assert_any_order_is_echoed(site: &Site, family: Family) {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let socket = client_socket(site, family);
        let fragments = fragments(&socket, &payload(3000));
        send_packets(site, family, &order.map(|number| fragments[number].clone()));
        assert_echoed(&socket, &payload(3000));
    }
}

fn send_packets(site: &Site, family: Family, packets: &[Vec<u8>]) {
    let sender = RawSender::new(&site.client, VIP.of(family));
    packets.iter().for_each(|packet| sender.send(packet));
}

/// Sends datagrams of `length`, which may not be split, until the client has learnt `mtu`.
fn wait_for_client_mtu(site: &Site, family: Family, length: usize, mtu: u32) {
    let socket = client_socket(site, family);
    wait_until(&format!("the client learns an MTU of {mtu}"), || {
        // Sending fails once for each error that comes back.
        let _ = socket.send(&payload(length));
        site.client.sh(&format!("ip route get {}", VIP.of(family))).contains(&format!("mtu {mtu}"))
    });
}

#[test]
fn a_narrow_link_behind_the_router_is_learnt_and_told_to_clients() {
    for (backend_family, overhead) in [(Family::V4, 32), (Family::V6, 52)] {
        let site = Site::builder().routed_backends(1).build();
        site.router.sh("ip link set far mtu 1400");
        let _echo = start_echo(&site, backend_family);
        for family in Family::BOTH {
            wait_for_client_mtu(&site, family, 1390, 1400 - overhead);
            let socket = client_socket(&site, family);
            socket.send(&payload(1390)).unwrap();
            assert_echoed(&socket, &payload(1390));
        }
    }
}

#[test]
fn an_upload_survives_a_fall_in_the_path_mtu() {
    let site = Site::builder().backends(1).build();
    let serving = Serving::start(&site, &web_config(&site, Family::V4));
    let mut connection = http::Connection::open(&site.client, VIP.port(Family::V4, 80)).unwrap();
    site.balancer().sh("ip route add 10.0.1.101 dev eth0 mtu 1300");
    site.backends[0].sh("ip link set eth0 mtu 1300");
    connection.put("/files/upload", &payload(1 << 20)).unwrap();
    assert!(fs::read(serving.servers[0].file("upload")).unwrap() == payload(1 << 20));
}

#[test]
fn generic_mode_with_gro_on_takes_a_100_mb_upload_with_no_too_big_error() {
    let site = Site::builder().backends(1).build();
    let config = web_config(&site, Family::V4).replace("[node]", "[node]\nxdp_mode = \"generic\"");
    let serving = Serving::start(&site, &config);
    assert!(site.balancer().sh("ethtool -k eth0").contains("generic-receive-offload: on"));
    let body = payload(1_000_000).repeat(100);
    let mut connection = http::Connection::open(&site.client, VIP.port(Family::V4, 80)).unwrap();
    connection.put("/files/upload", &body).unwrap();
    assert!(fs::read(serving.servers[0].file("upload")).unwrap() == body);

    let status = site.balancer().status().0;
    let reasons = status["packets"].as_array().unwrap();
    let too_big = reasons.iter().find(|count| count["reason"] == "too_big").unwrap();
    assert_eq!(too_big["packets"], 0);
}
