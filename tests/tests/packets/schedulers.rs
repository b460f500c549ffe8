//! How a new flow gets its backend: schedulers, splits, source affinity and QUIC IDs.

use lb_tests::wait_until;

use crate::rig::*;

/// Backends from 1 up, with these weights.
fn weighted(scheduler: &str, weights: &[u32]) -> String {
    let backends = (1..).zip(weights).map(|(number, weight)| {
        format!("{{ address = '{}', weight = {weight} }}", backend(V4, number))
    });
    service(80, "web", "") + &pool_of("web", backends, &format!("scheduler = '{scheduler}'"))
}

fn count(flows: &[(Packet, u8)], backend: u8) -> usize {
    flows.iter().filter(|flow| flow.1 == backend).count()
}

#[test]
fn load_follows_the_weights_and_flows_stay() {
    let mut rig = Rig::new("");
    let schedulers =
        ["maglev", "ring", "least-latency", "random", "round-robin", "least-connections"];
    for (first, scheduler) in (0..).step_by(1000).zip(schedulers) {
        rig.configure(&weighted(scheduler, &[1, 3, 0]));
        rig.sweep();
        let flows = rig.connect(80, first..first + 800);
        assert!((130..270).contains(&count(&flows, 1)), "{scheduler}: {}", count(&flows, 1));
        assert_eq!(count(&flows, 3), 0, "{scheduler}");
        rig.sweep();
        rig.assert_kept(scheduler, &flows[..100]);
    }
}

#[test]
fn round_robin_is_smooth_and_exact() {
    let rig = Rig::new(&weighted("round-robin", &[5, 1, 1]));
    let mut order = String::new();
    for flow in 0..14 {
        let packet = if flow % 3 == 0 { udp(V6, flow, 80) } else { tcp(V4, flow, 80, SYN) };
        let backend = rig.backend_of(&packet);
        // Neither a repeated packet nor a stray one takes a turn.
        assert_eq!(rig.backend_of(&packet), backend);
        rig.backend_of(&tcp(V4, 100 + flow, 80, ACK));
        order.push(char::from(b'a' + backend - 1));
    }
    assert_eq!(order, "aabacaaaabacaa");
}

#[test]
fn least_connections_fills_a_new_backend_first() {
    let mut rig = Rig::new(&weighted("least-connections", &[1]));
    rig.connect(80, 0..200);
    rig.configure(&weighted("least-connections", &[1, 1]));
    assert!(count(&rig.connect(80, 200..300), 2) >= 95);
}

#[test]
fn least_connections_finds_a_new_backend_in_a_large_pool() {
    let mut rig = Rig::new(&weighted("least-connections", &[1; 40]));
    rig.connect(80, 0..800);
    rig.configure(&weighted("least-connections", &[1; 41]));
    assert_eq!(count(&rig.connect(80, 800..815), 41), 15);
}

#[test]
fn least_connections_counts_what_was_open_before_it() {
    let mut rig = Rig::new(&weighted("maglev", &[1]));
    rig.connect(80, 0..50);
    rig.configure(&weighted("least-connections", &[1, 1]));
    rig.sweep();
    assert_eq!(count(&rig.connect(80, 50..100), 2), 50);
}

#[test]
fn least_connections_lets_go_of_closed_and_spoofed_flows() {
    let mut rig = Rig::new(&weighted("least-connections", &[1]));
    let closing = rig.connect(80, 0..40);
    rig.configure(&weighted("least-connections", &[1, 1]));
    assert_eq!(count(&rig.connect(80, 40..60), 2), 20);
    for (ack, _) in &closing {
        for flags in [FIN | ACK, FIN | ACK, ACK, RST] {
            rig.backend_of(&ack.flags(flags));
        }
    }
    assert_eq!(count(&rig.connect(80, 60..80), 1), 20);

    rig.drain("web", 2);
    assert!((100..300).all(|flow| rig.backend_of(&tcp(V4, flow, 80, SYN)) == 1));
    rig.change_pool("web", |pool| pool.enable(endpoint(2)));
    wait_until("the flood counts no more", || rig.sweep().total() == 40);
    assert_eq!(count(&rig.connect(80, 300..320), 1), 10);
}

#[test]
fn backups_serve_only_while_no_primary_can() {
    let backends = ["'10.0.2.1'".into(), "{ address = '10.0.2.9', backup = true }".into()];
    let mut rig = Rig::new(&(service(80, "web", "") + &pool_of("web", backends, "")));
    assert_eq!(count(&rig.connect(80, 0..30), 1), 30);
    rig.drain("web", 1);
    let on_backup = rig.connect(80, 30..60);
    assert_eq!(count(&on_backup, 9), 30);
    rig.change_pool("web", |pool| pool.enable(endpoint(1)));
    assert_eq!(count(&rig.connect(80, 60..90), 1), 30);
    rig.assert_kept("the primary is back", &on_backup);
}

#[test]
fn raising_a_canarys_part_moves_clients_one_way() {
    let config = |canary: u32, settings| {
        let split = format!("{{ stable = {}, canary = {canary} }}", 100 - canary);
        service(80, &split, settings) + &pool("stable", &[1, 2], "") + &pool("canary", &[3, 4], "")
    };
    let mut rig = Rig::new("");
    let mut before = vec![1; 1000];
    for (canary, expected) in [(0, 0..1), (10, 60..140), (50, 440..560), (100, 1000..1001)] {
        rig.configure(&config(canary, "flow_table = false"));
        let now: Vec<_> = (0..1000).map(|flow| rig.backend_of(&udp(V4, flow, 80))).collect();
        let on = |backend| now.iter().filter(|&&it| it == backend).count();
        assert!(expected.contains(&(on(3) + on(4))), "{canary}: {}", on(3) + on(4));
        assert!(on(3).abs_diff(on(4)) <= 120, "the split biases the choice within a pool");
        assert!(before.iter().zip(&now).all(|(before, now)| *before <= 2 || before == now));
        before = now;
    }

    rig.configure(&config(10, ""));
    let flows = rig.connect(80, 0..100);
    for canary in [100, 0] {
        rig.configure(&config(canary, ""));
        rig.sweep();
        rig.assert_kept("another split", &flows);
    }
}

/// A new connection of one client, from a port of its own.
fn connection(family: Family, client: u16, number: u16) -> Packet {
    let syn = tcp(family, client, 80, SYN);
    syn.between((syn.from.ip(), 10_000 + number).into(), syn.to)
}

#[test]
fn a_client_keeps_its_backend_while_that_takes_new_flows() {
    for scheduler in ["maglev", "round-robin", "least-connections"] {
        let config = |backends: &[u8]| {
            service(80, "web", "affinity = 'source'")
                + &pool("web", backends, &format!("scheduler = '{scheduler}'"))
        };
        let mut rig = Rig::new(&config(&[1, 2]));
        let choices = |rig: &Rig, number| -> Vec<u8> {
            let clients = (0..30).flat_map(|client| Family::BOTH.map(|family| (family, client)));
            clients.map(|(family, it)| rig.backend_of(&connection(family, it, number))).collect()
        };
        let first = choices(&rig, 0);
        assert!(first.contains(&1) && first.contains(&2), "{scheduler}");
        assert_eq!(choices(&rig, 1), first, "{scheduler}");
        rig.configure(&config(&[1, 2, 3, 4]));
        rig.sweep();
        assert_eq!(choices(&rig, 2), first, "{scheduler}");

        rig.drain("web", 1);
        let moved = choices(&rig, 3);
        assert!(first.iter().zip(&moved).all(|(&old, &new)| new != 1 && (old == 1 || old == new)));
        rig.change_pool("web", |pool| pool.enable(endpoint(1)));
        assert_eq!(choices(&rig, 4), moved, "{scheduler}");
    }
}

#[test]
fn affinity_lapses_but_open_connections_stay() {
    let config = |backends: &[u8]| {
        service(80, "web", "affinity = 'source'\naffinity_timeout = '1s'")
            + &pool("web", backends, "")
    };
    let mut rig = Rig::new(&config(&[1]));
    let flows = rig.connect(80, 0..20);
    rig.configure(&config(&[1, 2]));
    let replay = rig.dataplane().replay();
    wait_until("some client would get the new backend", || {
        let choose = |client| replay.explain(&connection(V4, client, 1).frame()).unwrap().backend;
        (0..20).any(|client| choose(client) == Some(endpoint(2)))
    });
    rig.assert_kept("open", &flows);
}

/// First bytes of QUIC's two header forms.
const SHORT: u8 = 0x41;
const LONG: u8 = 0xc1;

/// The first byte, then a connection ID of QUIC-LB's first octet, a server ID and a nonce.
fn quic(family: Family, flow: u16, first: u8, config_bits: u8, server: &[u8]) -> Packet {
    let payload = [&[first, config_bits << 5 | 11], server, &[0x5a; 24]].concat();
    Packet { payload, ..udp(family, flow, 443) }
}

#[test]
fn a_quic_server_id_outweighs_the_clients_address() {
    let mut rig = Rig::new("");
    for (length, first_flow) in [(1, 0), (2, 100), (8, 200)] {
        let id = |number: u8| [vec![0xab; length - 1], vec![number]].concat();
        let backends = (1..=4).map(|number| {
            let id = lodestone::config::format_quic_id(&id(number));
            format!("{{ address = '{}', quic_id = '{id}' }}", backend(V4, number))
        });
        rig.configure(&(service(443, "web", "affinity = 'quic'") + &pool_of("web", backends, "")));
        for flow in first_flow..first_flow + 20 {
            for family in Family::BOTH {
                let by_flow = rig.backend_of(&udp(family, flow, 443).sized(60));
                let other = by_flow % 4 + 1;
                let cut_off = Packet { payload: vec![SHORT], ..udp(family, flow, 443) };
                rig.assert_kept(
                    &format!("{length} bytes"),
                    &[
                        (quic(family, flow, SHORT, 0, &id(other)), other),
                        (quic(family, flow, SHORT, 6, &id(other)).with_options(), other),
                        (quic(family, flow, SHORT, 7, &id(other)), by_flow),
                        (quic(family, flow, SHORT, 0, &id(9)), by_flow),
                        (quic(family, flow, LONG, 0, &id(other)), by_flow),
                        (cut_off, by_flow),
                    ],
                );
            }
        }
        let to_first = quic(V4, 999, SHORT, 0, &id(1));
        rig.drain("web", 1);
        assert_eq!(rig.backend_of(&to_first), 1);
        rig.change_pool("web", |pool| pool.set_road(endpoint(1), Err("down".into())));
        assert_ne!(rig.backend_of(&to_first), 1);
        rig.planner.pools.clear();
    }
}

#[test]
fn a_drain_sees_a_connection_that_goes_by_its_quic_id() {
    let backends = [1, 2].map(|it| format!("{{ address = '10.0.2.{it}', quic_id = '0{it}' }}"));
    let mut rig =
        Rig::new(&(service(443, "web", "affinity = 'quic'") + &pool_of("web", backends, "")));
    rig.drain("web", 1);
    let moved: Vec<_> = (0..10).map(|flow| (quic(V6, flow, SHORT, 0, &[1]), 1)).collect();
    rig.assert_kept("from a new address", &moved);
    rig.assert_kept("again", &moved);
    assert_eq!(rig.sweep().flows("web", endpoint(1)).udp, 10);
}
