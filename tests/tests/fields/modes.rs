//! Every forwarding mode, over IPv4 and IPv6.

use std::collections::BTreeSet;

use lb_tests::{Family, Nginx, Site, http, wait_until};

use crate::{
    client::{echo, family_of, hold, names, payload, reached, round_trip, udp_socket},
    rig::{self, Rig, STEADY, b, field, packets, pooled, web},
    roads::{self, Road, Roads},
};

#[test]
fn every_mode_carries_tcp_and_udp_to_every_backend() {
    let roads = Roads::start(Site::builder().backends(2).build());
    let (client, data) = (roads.rig.client(), payload(100_000));
    for road in &roads.all {
        let seen_as = if road.forward == "nat" { roads.rig.lb() } else { client };
        for backend in ["b1", "b2"] {
            let mut connection = hold(client, road.vip, backend);
            let seen = connection.get("/").unwrap().client;
            assert_eq!(seen, seen_as.ip.of(family_of(road.vip)), "{}", road.name);
            round_trip(&mut connection, &data);
        }
        let mut echoed = BTreeSet::new();
        for socket in client.run(|| [(); 30].map(|()| udp_socket(client, road.vip))) {
            let backend = echo(&socket, b"first");
            assert_eq!(echo(&socket, b"second"), backend, "{}", road.name);
            echoed.insert(backend);
        }
        assert_eq!(echoed, names(&roads.rig.site.backends), "{}", road.name);
    }
    assert_eq!(packets(roads.rig.lb(), "too_big"), 0);
}

#[test]
fn a_firewall_that_blocks_one_mode_fails_only_that_modes_probes() {
    let blocks = [
        ("gue", "udp dport 6080"),
        ("fou", "udp dport { 6082, 6083 }"),
        ("gre", "meta l4proto 47"),
        ("ipip", "meta l4proto { 4, 41 }"),
        ("nat", "tcp dport 80"),
    ];
    let site = Site::builder().routed_backends(5).build();
    site.router.sh("nft 'add table inet wall
        add chain inet wall through { type filter hook forward priority 0; }'");
    for (backend, (_, packets)) in site.backends.iter().zip(blocks) {
        site.router.sh(&format!(
            "nft 'add rule inet wall through ip daddr {} {packets} drop
                  add rule inet wall through ip6 daddr {} {packets} drop'",
            backend.ip.v4, backend.ip.v6
        ));
    }
    let config = site.config_head() + &roads::sections(&site, STEADY);
    let rig = Rig::launch(site, &config);
    for road in Road::all() {
        let (mut open, mut states) = (Vec::new(), Vec::new());
        for (backend, (blocked, _)) in rig.site.backends.iter().zip(blocks) {
            // No mode but `l2` needs its backends on the balancer's link.
            let is_open = road.forward != blocked && road.forward != "l2";
            open.extend(is_open.then(|| backend.name().to_owned()));
            states.push((backend.ip.of(road.backend_family), if is_open { "up" } else { "down" }));
        }
        rig.lb().wait_for_status(&format!("{} has {states:?}", road.name), |status| {
            states.iter().all(|&(ip, state)| status.state(&road.name, ip) == Some(state))
        });
        if road.forward == "l2" {
            let reason = field(&rig.lb().status(), &road.name, states[0].0, "reason").to_string();
            assert!(reason.contains("l2"), "{reason}");
        } else {
            assert!(http::spread(rig.client(), road.vip, 15).keys().all(|it| open.contains(it)));
        }
    }
}

#[test]
fn a_balancer_that_is_also_a_backend_gets_its_share_from_both_balancers() {
    let site = Site::builder().balancers(2).backends(1).build();
    let (both, other) = (site.balancers[0].clone(), site.balancers[1].clone());
    let backends = [both.ip.of(Family::V4), b(1)];
    let services = [(0, "gue", "maglev"), (1, "l2", "maglev"), (2, "gue", "round-robin")];
    let mut config = site.config_head();
    for (number, forward, scheduler) in services {
        let lines =
            [&format!("forward = {forward:?}"), &format!("scheduler = {scheduler:?}\n{STEADY}")];
        config += &pooled(&format!("web{number}"), web(number), &backends, lines.map(|it| &**it));
    }
    let _backend = (Nginx::start(&both), rig::start_agents(std::slice::from_ref(&both), &config));
    let rig = Rig::start(site, &config);
    let _second = other.start_balancer(&config);
    other.wait_until_all_up();

    for balancer in [&both, &other] {
        rig.site.route_vips(&[balancer]);
        for (number, ..) in services {
            let mut connections = ["b1", "lb1"].map(|name| hold(rig.client(), web(number), name));
            connections.iter_mut().for_each(|it| round_trip(it, &payload(100_000)));
        }
    }
    // What the other balancer sends it is never sent on.
    let sent_on = || field(&both.status(), "web0", b(1), "traffic")["packets"].as_u64().unwrap();
    let before = sent_on();
    assert_eq!(reached(rig.client(), web(0)), ["b1", "lb1"]);
    assert_eq!(sent_on(), before);
}

#[test]
fn a_backend_on_the_balancer_itself_is_down_while_it_cannot_take_the_clients_packets() {
    let site = Site::builder().backends(1).build();
    let (own, nat) = (site.balancer().ip.of(Family::V4), "forward = \"nat\"");
    let (mapped, with_ports) =
        ((web(2).ip(), 8080).into(), [own, b(1)].map(|ip| format!("{ip}:80")));
    let config = site.config_head()
        + &pooled("gue", web(0), &[own, b(1)], ["", STEADY])
        + &pooled("nat", web(1), &[own, b(1)], [nat, STEADY])
        + &pooled("mapped", mapped, &with_ports, [nat, STEADY]);
    let _nginx = Nginx::start(site.balancer());
    let rig = Rig::launch(site, &config);
    let assert_unused = |pool, [own, other]: &[String; 2], server, words| {
        rig.lb().wait_for_status(&format!("{pool} says {words:?}"), |status| {
            status.state(pool, other) == Some("up")
                && status.backend(pool, own).unwrap()["reason"].to_string().contains(words)
        });
        assert_eq!(reached(rig.client(), server), ["b1"]);
    };
    let plain = [own, b(1)].map(|ip| ip.to_string());
    assert_unused("gue", &plain, web(0), "run `lodestone agent` here");
    assert_unused("nat", &plain, web(1), "add that address to lo");

    (0..3).for_each(|number| rig.lb().add_address("lo", &format!("{}/32", web(number).ip())));
    for (pool, server) in [("gue", web(0)), ("nat", web(1))] {
        rig.lb().wait_for_state(pool, own, "up");
        assert_eq!(reached(rig.client(), server), ["b1", "lb1"]);
    }
    assert_unused("mapped", &with_ports, mapped, "cannot map the port");
}

#[test]
fn generic_mode_carries_a_hundred_megabytes_with_no_false_too_big_error() {
    let site = Site::builder().backends(1).build();
    // Makes received segments wait to be merged, as a card's interrupt delay does.
    site.balancer().sh("echo 1000000 > /sys/class/net/eth0/gro_flush_timeout");
    let config = rig::head_with(&site, "xdp_mode = \"generic\"")
        + &pooled("web", web(0), &[b(1)], ["", STEADY])
        + &pooled("nat", web(1), &[b(1)], ["forward = \"nat\"", STEADY]);
    let rig = Rig::start(site, &config);
    assert!(rig.lb().sh("ip link show eth0").contains("xdpgeneric"));

    let data = payload(1_000_000).repeat(100);
    hold(rig.client(), web(0), "b1").put("/files/data", &data).unwrap();
    assert!(std::fs::read(rig.servers[0].file("data")).unwrap() == data);
    round_trip(&mut hold(rig.client(), web(1), "b1"), &data[..5_000_000]);
    wait_until("the upload is counted", || packets(rig.lb(), "forwarded") > 60_000);
    for reason in ["too_big", "too_big_untold", "oversize", "no_room"] {
        assert_eq!(packets(rig.lb(), reason), 0, "{reason}");
    }
}
