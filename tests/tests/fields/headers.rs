//! Options, extension headers, traffic classes and ping.

use std::{
    ffi::{OsStr, OsString},
    os::{fd::AsFd, unix::ffi::OsStrExt},
};

use lb_tests::{Family, Site, VIP};
use nix::sys::socket::{setsockopt, sockopt::SetOsString};
use socket2::SockRef;

use crate::{
    client::{connect, echo, payload, round_trip, tcp_socket, udp_socket},
    rig::{ALERT, Rig},
    roads::Roads,
};

macro_rules! header_option {
    ($name:ident, $level:expr, $option:path) => {
        #[derive(Clone, Copy)]
        struct $name;
        nix::setsockopt_impl!($name, $level, $option, OsString, SetOsString);
    };
}
header_option!(Ipv4Options, libc::IPPROTO_IP, libc::IP_OPTIONS);
header_option!(HopByHop, libc::IPPROTO_IPV6, libc::IPV6_HOPOPTS);
header_option!(DestinationOptions, libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS);

fn add_headers(socket: &impl AsFd, is_ipv4: bool) {
    let bytes = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
    if is_ipv4 {
        let record_route = [[1, 7, 39, 4].as_slice(), &[0; 36]].concat();
        setsockopt(socket, Ipv4Options, &bytes(&record_route)).unwrap();
    } else {
        // An experimental option, which those who do not know it skip (RFC 4727).
        let header = |length: u8| {
            let head = [0, length / 8 - 1, 0x1e, length - 4];
            bytes(&[head.as_slice(), &vec![7; usize::from(length) - 4]].concat())
        };
        setsockopt(socket, HopByHop, &header(8)).unwrap();
        setsockopt(socket, DestinationOptions, &header(64)).unwrap();
    }
}

#[test]
fn ipv4_options_and_ipv6_extension_headers_are_delivered() {
    let roads = Roads::start(Site::builder().backends(2).build());
    let client = roads.rig.client();
    for road in &roads.all {
        let socket = udp_socket(client, road.vip);
        let backend = echo(&socket, b"plain");
        add_headers(&socket, road.vip.is_ipv4());
        for length in [10, 3000] {
            assert_eq!(echo(&socket, &payload(length)), backend, "{}", road.name);
        }
        let socket = tcp_socket(client, road.vip);
        add_headers(&socket, road.vip.is_ipv4());
        round_trip(&mut connect(socket, road.vip), &payload(50_000));
    }
}

#[test]
fn dscp_and_ecn_reach_the_backend() {
    const EXPEDITED_AND_ECN_CAPABLE: u32 = 0xba;
    let roads = Roads::start(Site::builder().backends(1).build());
    let backend = &roads.rig.site.backends[0];
    backend.sysctl("net.ipv4.icmp_ratelimit", 0);
    backend.sysctl("net.ipv6.icmp.ratelimit", 0);
    backend.sh("nft 'add table inet strict
        add chain inet strict in { type filter hook input priority 0; }
        add rule inet strict in ip dscp ef ip ecn ect0 accept
        add rule inet strict in ip6 dscp ef ip6 ecn ect0 accept
        add rule inet strict in udp dport 80 reject'");
    for road in &roads.all {
        let socket = udp_socket(roads.rig.client(), road.vip);
        socket.send(b"unmarked").unwrap();
        let refusal = socket.recv(&mut [0]).unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::ConnectionRefused, "{}", road.name);
        match road.vip.is_ipv4() {
            true => SockRef::from(&socket).set_tos_v4(EXPEDITED_AND_ECN_CAPABLE).unwrap(),
            false => SockRef::from(&socket).set_tclass_v6(EXPEDITED_AND_ECN_CAPABLE).unwrap(),
        }
        echo(&socket, b"marked");
    }
}

#[test]
fn a_vip_answers_ping_while_it_can_serve() {
    let site = Site::builder().backends(1).build();
    let pool = format!("{ALERT}\nall_down = \"drop\"");
    let config = site.config(&site.backend_ips(Family::V4), "", &pool);
    let rig = Rig::start(site, &config);
    let ping = |options: &str, vip| rig.client().try_sh(&format!("ping -nc1 {options} {vip}"));
    let answers = |options: &str, vip| {
        let output = ping(&format!("-W60 {options}"), vip);
        let complains = ["wrong", "BAD", "DUP"].iter().any(|word| output.stdout.contains(word));
        assert!(output.succeeded() && !complains, "ping {options}: {output:#?}");
    };
    for vip in VIP.both() {
        for options in ["", "-s0", "-s1452", "-s5000"] {
            answers(options, vip);
        }
    }
    answers("-R", VIP.v4.into());

    let backend = rig.site.backends[0].ip.v4;
    rig.servers[0].set_healthy(false);
    rig.lb().wait_for_state("web", backend, "down");
    assert!(VIP.both().into_iter().all(|vip| !ping("-W0.2", vip).succeeded()));
    assert_eq!(crate::rig::packets(rig.lb(), "not_serving"), 2);
    rig.servers[0].set_healthy(true);
    rig.lb().wait_for_state("web", backend, "up");
    VIP.both().into_iter().for_each(|vip| answers("", vip));
}
