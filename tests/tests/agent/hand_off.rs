//! Which segments the agent keeps, against real sockets in every state.

use std::{
    io::Read,
    net::{Ipv6Addr, TcpListener},
};

use lb_tests::{Family, Host, Signal, VIP, wait_until};

use crate::{
    craft::{self, ACK, FIN, FIRST_TRY, LAST_TRY, RST, SYN, Wrap, frame},
    rig::{self, Fate, Puppet, Rig},
};

fn listen(host: &Host, port: u16) -> TcpListener {
    host.listen((Ipv6Addr::UNSPECIFIED, port).into())
}

#[track_caller]
fn is_kept(rig: &Rig, inner: &[u8]) -> bool {
    match rig.run(&rig.wrapped(Wrap::Gue(FIRST_TRY), Family::V4, inner)) {
        Fate::Passed(out) if out == frame(inner) => true,
        Fate::Sent(_) => false,
        other => panic!("{other:?}"),
    }
}

fn error_about(rig: &Rig, puppet: &Puppet, family: Family) -> Vec<u8> {
    let reply = craft::tcp(puppet.vip, puppet.address, ACK, 1, 1);
    // RFC 792 promises only eight bytes of TCP.
    craft::icmp(rig.site.router.ip.of(family), VIP.of(family), [3, 2], &reply[..reply.len() - 12])
}

fn wait_for_socket(host: &Host, state: &str, puppet: &Puppet) {
    let command = format!("ss -Htn state {state} dport = {}", puppet.address.port());
    wait_until(state, || !host.sh(&command).is_empty());
}

#[test]
fn an_unknown_segment_goes_back_exactly_with_its_try() {
    let rig = Rig::new();
    let _listener = listen(rig.backend(), 80);
    for (outer, family) in
        [Family::V4, Family::V6].into_iter().flat_map(|a| Family::BOTH.map(|b| (a, b)))
    {
        let inner = craft::tcp(rig.site.client.ip.port(family, 9), VIP.port(family, 80), ACK, 1, 1);
        for (port, back) in [(FIRST_TRY, 0x4000), (0x8001, 0x4001), (0x9234, 0x5234)] {
            let mut packet = rig.wrapped(Wrap::Gue(port), outer, &inner);
            packet[if outer == Family::V4 { 8 } else { 7 }] = 1;
            let (from, to) = (rig.backend().ip.of(outer), rig.site.balancer().ip.of(outer));
            let mut expected = frame(&Wrap::Gue(back).around(&inner, from, to));
            expected[..12].rotate_left(6);
            assert_eq!(rig.run(&craft::seal(packet)), Fate::Sent(expected));
        }
        for wrap in [Wrap::Gue(LAST_TRY), Wrap::Fou, Wrap::Ipip, Wrap::Gre] {
            assert_eq!(rig.run(&rig.wrapped(wrap, outer, &inner)), Fate::Passed(frame(&inner)));
        }
        // Two agents must never pass a packet to and fro.
        assert_eq!(rig.run(&rig.wrapped(Wrap::Gue(0x4001), outer, &inner)), Fate::Dropped);
    }
}

#[test]
fn a_hand_back_reaches_the_balancer_and_a_last_try_draws_a_reset() {
    let rig = Rig::new();
    let balancer = rig.site.balancer().udp(rig.site.balancer().ip.port(Family::V4, 6080));
    let puppet = rig.puppet(Family::V6, 4000);
    let segment = puppet.segment(ACK, 77);
    rig.send(Wrap::Gue(0x8002), Family::V4, &segment);
    let mut buffer = [0; 200];
    let (length, sender) = balancer.recv_from(&mut buffer).unwrap();
    assert_eq!(
        (sender, &buffer[4..length]),
        (rig.backend().ip.port(Family::V4, 0x4002), &segment[..])
    );
    puppet.deliver(&segment);
    assert_eq!(puppet.wait_for(RST), 78);
}

#[test]
fn a_connection_is_kept_from_its_syn_to_its_last_fin() {
    let rig = Rig::new();
    let listener = listen(rig.backend(), 80);
    for (family, port) in [(Family::V4, 4000), (Family::V6, 4001)] {
        let puppet = rig.puppet(family, port);
        assert!(is_kept(&rig, &puppet.segment(SYN, 0)));
        for flags in [ACK, SYN | ACK, RST, FIN | ACK] {
            assert!(!is_kept(&rig, &puppet.segment(flags, 1)), "a listener took {flags:#x}");
        }
        assert!(!is_kept(&rig, &error_about(&rig, &puppet, family)));

        let ack = puppet.open();
        assert!(is_kept(&rig, &puppet.segment(ACK, ack)));
        assert!(is_kept(&rig, &puppet.segment(RST, 0)));
        assert!(!is_kept(&rig, &puppet.segment(ACK, ack ^ 1)), "it answers another backend");

        puppet.deliver(&puppet.segment(ACK, ack));
        let (connection, _) = listener.accept().unwrap();
        assert!(is_kept(&rig, &puppet.segment(ACK, ack ^ 1)));
        assert!(is_kept(&rig, &error_about(&rig, &puppet, family)));

        drop(connection);
        let ack = puppet.wait_for(FIN);
        puppet.deliver(&puppet.segment(ACK, ack));
        wait_for_socket(rig.backend(), "fin-wait-2", &puppet);
        assert!(is_kept(&rig, &puppet.segment(FIN | ACK, ack)));

        puppet.deliver(&puppet.segment(FIN | ACK, ack));
        wait_for_socket(rig.backend(), "time-wait", &puppet);
        assert!(is_kept(&rig, &puppet.segment(FIN | ACK, ack)));
        for flags in [ACK, FIN | ACK] {
            assert!(
                !is_kept(&rig, &puppet.segment(flags, ack ^ 0x100)),
                "the ports are in new use"
            );
        }
    }
}

#[test]
fn a_kept_segment_vouches_for_no_other_flow_nor_for_long() {
    let rig = Rig::new();
    let (listener, program) = (listen(rig.backend(), 80), rig.program("ingress"));
    let (puppet, other) = (rig.puppet(Family::V4, 4000), rig.puppet(Family::V4, 4001));
    let ack = puppet.connect() ^ 1;
    let _connection = listener.accept().unwrap();
    let [own, others, far_off] = [(&puppet, ack), (&other, ack), (&puppet, ack ^ 1 << 30)]
        .map(|(from, ack)| rig.wrapped(Wrap::Gue(FIRST_TRY), Family::V4, &from.segment(ACK, ack)));
    let keeps = |packet| matches!(program.run(&frame(packet)), Fate::Passed(_));
    rig.backend().run(|| {
        for _ in 0..100 {
            assert!(keeps(&own) && keeps(&own) && !keeps(&others) && !keeps(&far_off));
        }
        puppet.deliver(&puppet.segment(RST, 0));
        wait_until("a reset connection's segment is handed back", || !keeps(&own));
    });
}

#[test]
fn a_syn_cookie_is_kept_also_when_its_syn_is_forgotten() {
    let mut rig = Rig::new();
    rig.backend().sysctl("net.ipv4.tcp_syncookies", 2);
    let _listener = listen(rig.backend(), 80);
    let mut segments = Vec::new();
    for (family, port) in [(Family::V4, 4000), (Family::V6, 4001)] {
        let puppet = rig.puppet(family, port);
        let ack = puppet.open();
        segments.push([ack, ack ^ 0x10_0000].map(|ack| puppet.segment(ACK, ack)));
    }
    assert_eq!(rig.backend().sh("ss -Htn state syn-recv"), "");
    rig.agent.stop(Signal::SIGINT);
    rig.agent = rig::start(rig.backend(), &rig::config(&rig.site));
    for [valid, forged] in segments {
        assert!(is_kept(&rig, &valid) && !is_kept(&rig, &forged));
    }
}

#[test]
fn a_published_container_port_is_followed_over_a_restart() {
    let mut rig = Rig::new();
    let container = rig::container(rig.backend());
    // As Docker's proxy does.
    let _decoy = listen(rig.backend(), 80);
    let listener = listen(&container, 80);
    for (family, port) in [(Family::V4, 4000), (Family::V6, 4001)] {
        let puppet = rig.puppet(family, port);
        assert!(!is_kept(&rig, &puppet.segment(ACK, 1)));
        let ack = puppet.open();
        assert!(!is_kept(&rig, &puppet.segment(ACK, ack ^ 1)));
        rig.send(Wrap::Gue(FIRST_TRY), Family::V6, &puppet.segment(ACK, ack));
        let (mut connection, _) = listener.accept().unwrap();

        rig.agent.stop(Signal::SIGKILL);
        rig.agent = rig::start(rig.backend(), &rig::config(&rig.site));
        let puppet = rig.puppet(family, port);
        assert!(is_kept(&rig, &puppet.segment(ACK, ack ^ 1)));
        assert!(is_kept(&rig, &error_about(&rig, &puppet, family)));

        puppet.deliver(&puppet.segment(FIN | ACK, ack));
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
        drop(connection);
        let last = puppet.segment(ACK, puppet.wait_for(FIN));
        assert!(
            is_kept(&rig, &puppet.segment(ACK, ack)),
            "the server's FIN is not yet acknowledged"
        );
        assert!(is_kept(&rig, &last));
        assert!(!is_kept(&rig, &puppet.segment(ACK, ack)), "it has closed");
    }
}

#[test]
fn a_port_redirected_within_the_host_is_followed() {
    let rig = Rig::new();
    rig.backend().sh("nft 'add table inet redirection
        add chain inet redirection in { type nat hook prerouting priority dstnat; }
        add rule inet redirection in tcp dport 80 redirect to 8080'");
    let listener = listen(rig.backend(), 8080);
    for (family, port) in [(Family::V4, 4000), (Family::V6, 4001)] {
        let _decoy = (family == Family::V6).then(|| listen(rig.backend(), 80));
        let puppet = rig.puppet(family, port);
        let ack = puppet.connect();
        let _connection = listener.accept().unwrap();
        assert!(is_kept(&rig, &puppet.segment(ACK, ack ^ 1)));
    }
}
