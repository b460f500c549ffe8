//! Connections that move to a balancer that has never seen them.

use std::{fs, net::TcpStream, thread, time::Duration};

use lb_tests::{Family, Signal, VIP, http::Connection, wait_until};
use socket2::{Domain, SockRef, Socket, Type};

use crate::rig::{self, Held};

#[test]
fn drain_b4_then_move_to_lb2_under_every_scheduler() {
    let site = rig::site(4);
    let [v4, v6] = Family::BOTH.map(|family| site.backend_ips(family));
    let mut config = site.config(&v4, "", "");
    let variants = [
        ("flow_table = false", "maglev"),
        ("", "ring"),
        ("", "round-robin"),
        ("", "random"),
        ("", "least-connections"),
        ("", "least-latency"),
    ];
    for (port, (service, scheduler)) in (81..).zip(variants) {
        let backends = if port % 2 == 0 { &v4 } else { &v6 };
        config += &rig::service(port, backends, service, &format!("scheduler = '{scheduler}'"));
    }
    config += &rig::service(87, &v4[3..], "affinity = 'source'", "");
    let _backends = rig::serve(&site.backends, &config);
    let _daemons = site.balancers.iter().map(|lb| rig::start(lb, &config)).collect::<Vec<_>>();
    let mut held = Held::default();
    (80..=87).for_each(|port| held.open(&site, port, "b4", 3));

    for lb in &site.balancers {
        lb.lodestone(&format!("backend add p87 {}", v4[0]));
        lb.lodestone(&format!("backend drain --all-pools {}", v4[3]));
        lb.lodestone(&format!("backend drain --all-pools {}", v6[3]));
    }
    site.route_vips(&[&site.balancers[1]]);
    held.assert_whole();

    // With no backend taking new connections, no slot has an owner to ask first.
    for backend in &v6[..3] {
        site.balancers[1].lodestone(&format!("backend drain p81 {backend}"));
    }
    held.assert_whole();
}

#[test]
fn a_removed_backend_keeps_connections_that_are_idle_past_every_timeout() {
    let site = rig::site(2);
    let ([lb1, lb2], removed) = ([0, 1].map(|it| &site.balancers[it]), site.backends[1].ip.v4);
    let config = site.config(&site.backend_ips(Family::V4), "", "drain_timeout = '1s'");
    let config = config.replace("[node]", "[node]\ntcp_timeout = '1s'");
    let _backends = rig::serve(&site.backends, &config);
    let mut daemon = rig::start(lb1, &config);
    let mut held = Held::default();
    held.open(&site, 80, "b2", 5);

    rig::wait_for_agent(lb1, removed.into(), "reporting");
    lb1.lodestone(&format!("backend remove web {removed}"));
    lb1.wait_for_status("the deadline has passed, and the flows are forgotten", |status| {
        let backend = status.backend("web", removed).expect("it is still listed");
        backend["state"] == "drained" && backend["flows"] == 0
    });
    daemon.stop(Signal::SIGKILL);
    let _daemon = lb1.start_balancer(&config);
    lb1.lodestone("ready");
    held.assert_whole();

    // A new balancer learns of it from the override that removed it.
    fs::create_dir_all(lb2.state_dir()).unwrap();
    fs::copy(lb1.state_dir().join("state.json"), lb2.state_dir().join("state.json")).unwrap();
    let _newcomer = lb2.start_balancer(&config);
    wait_until("lb2 is ready", || lb2.try_lodestone("ready").succeeded());
    site.route_vips(&[lb2]);
    held.assert_whole();

    drop(held);
    lb2.wait_for_status("it is gone", |status| status.backend("web", removed).is_none());
}

#[test]
fn a_handshake_that_only_a_syn_cookie_remembers_ends_on_its_backend() {
    let site = rig::site(2);
    let ([lb1, lb2], ips) = ([0, 1].map(|it| &site.balancers[it]), site.backend_ips(Family::V4));
    let config = site.config(&ips, "", "passive = false");
    site.backends[0].sysctl("net.ipv4.tcp_syncookies", 2);
    let _backends = rig::serve(&site.backends, &config);
    let _daemon = rig::start(lb1, &config);
    lb1.lodestone(&format!("backend drain web {}", ips[1]));

    site.client.sh("nft 'add table inet hold
        add chain inet hold out { type filter hook output priority 0; }
        add rule inet hold out tcp dport 80 tcp flags & syn == 0 drop'");
    let open = |family| Connection::open(&site.client, VIP.port(family, 80)).unwrap();
    let mut held = Held(Family::BOTH.map(|family| (open(family), "b1".into())).into());
    assert!(
        !site.backends[0].sh("ss -Htn state connected").contains(&site.client.ip.v4.to_string())
    );

    // This balancer never sees b1 own a slot.
    let weightless = format!("{{ address = '{}', weight = 0 }}", ips[0]);
    let _newcomer = rig::start(lb2, &config.replace(&format!("\"{}\"", ips[0]), &weightless));
    rig::wait_for_agent(lb2, ips[0], "reporting");
    site.route_vips(&[lb2]);
    site.client.sh("nft delete table inet hold");
    held.assert_whole();
}

#[test]
fn a_socket_that_a_vanished_client_left_does_not_swallow_its_next_connection() {
    let site = rig::site(2);
    let ([lb1, lb2], ips) = ([0, 1].map(|it| &site.balancers[it]), site.backend_ips(Family::V4));
    let config = site.config(&ips, "", "");
    let _backends = rig::serve(&site.backends, &config);
    let _daemons = [lb1, lb2].map(|lb| rig::start(lb, &config));
    lb1.lodestone(&format!("backend drain web {}", ips[0]));
    lb2.lodestone(&format!("backend drain web {}", ips[1]));
    let connect = || {
        let socket = site.client.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.bind(&site.client.ip.port(Family::V4, 4000).into()).unwrap();
        socket.connect_timeout(&VIP.port(Family::V4, 80).into(), lb_tests::DEADLINE).unwrap();
        socket.set_read_timeout(Some(lb_tests::DEADLINE)).unwrap();
        Connection::from(TcpStream::from(socket))
    };

    site.route_vips(&[lb2]);
    let mut vanishing = connect();
    assert_eq!(vanishing.backend().unwrap(), "b1");
    site.client.sh("nft 'add table inet vanish
        add chain inet vanish out { type filter hook output priority 0; }
        add rule inet vanish out tcp flags & rst != 0 drop'");
    SockRef::from(vanishing.stream()).set_linger(Some(Duration::ZERO)).unwrap();
    drop(vanishing);
    // The lab's hosts share one kernel, so only its clock sets their sequence numbers apart.
    thread::sleep(Duration::from_millis(200));

    site.route_vips(&[lb1]);
    let mut held = Held(vec![(connect(), "b2".into())]);
    held.assert_whole();
    site.route_vips(&[lb2]);
    held.assert_whole();
    assert!(site.backends[0].sh("ss -Htn state established").contains(":4000"));
}

#[test]
fn full_size_and_fragmented_segments_are_handed_on() {
    let site = rig::site(2);
    // The holder is behind the longer header.
    let ips = [site.backends[0].ip.v4.into(), site.backends[1].ip.v6.into()];
    let config = site.config(&ips, "", "") + &rig::service(81, &ips, "flow_table = false", "");
    let _backends = rig::serve(&site.backends, &config);
    let _daemons = site.balancers.iter().map(|lb| rig::start(lb, &config)).collect::<Vec<_>>();
    site.client.sysctl("net.ipv4.ip_no_pmtu_disc", 1);
    let [mut whole, mut fragmented] = [(); 2].map(|()| {
        let mut held = Held::default();
        [80, 81].into_iter().for_each(|port| held.open(&site, port, "b2", 1));
        held.0.retain(|(_, backend)| backend == "b2");
        held
    });
    let body: Vec<u8> = (0..200_000).map(|_| fastrand::u8(..)).collect();
    let upload = |held: &mut Held| {
        for (connection, _) in &mut held.0 {
            assert_eq!(connection.put("/files/up", &body).unwrap().status / 100, 2);
            assert!(connection.get("/files/up").unwrap().body == body);
        }
    };

    let lb2 = &site.balancers[1];
    lb2.lodestone(&format!("backend drain --all-pools {}", ips[1]));
    site.route_vips(&[lb2]);
    upload(&mut whole);
    site.router.sh(&format!("ip route add {} via {} mtu lock 700", VIP.v4, lb2.ip.v4));
    upload(&mut fragmented);
    let reassembled = site.backends[1].sh("nstat -asz IpReasmOKs");
    assert_ne!(reassembled.split_whitespace().nth(2), Some("0"), "{reassembled}");
}
