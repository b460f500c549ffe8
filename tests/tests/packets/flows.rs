//! The flow table's rules, and the sweeps that count, expire and settle.

use std::time::{Duration, Instant};

use lb_tests::{wait_for, wait_until};
use lodestone::{
    config::{Check, CheckKind},
    dataplane::Flows,
    pool::{ProbeResult, Settings},
};

use crate::rig::*;

fn is_recorded(rig: &Rig, packet: &Packet) -> bool {
    rig.dataplane().replay().explain(&packet.frame()).unwrap().is_recorded
}

/// Opens and confirms UDP flows.
fn talk(rig: &Rig, flows: std::ops::Range<u16>) -> Vec<(Packet, u8)> {
    let talk = |flow| {
        let packet = udp(V4, flow, 80);
        rig.backend_of(&packet);
        let backend = rig.backend_of(&packet);
        (packet, backend)
    };
    flows.map(talk).collect()
}

fn on(flows: &[(Packet, u8)], backend: u8) -> Vec<(Packet, u8)> {
    let found: Vec<_> = flows.iter().filter(|flow| flow.1 == backend).cloned().collect();
    assert!(!found.is_empty(), "no flow went to backend {backend}");
    found
}

#[test]
fn flows_survive_every_change_of_their_pool() {
    let mut rig = Rig::new(&web(&[1, 2]));
    let mut flows = rig.connect(80, 0..100);
    flows.extend(talk(&rig, 0..100));
    for packet in (0..100).map(|flow| tcp(V6, flow, 80, ACK)) {
        flows.push((packet.clone(), rig.backend_of(&packet.flags(SYN))));
    }
    for (case, backends, settings) in [
        ("more backends", &[1, 2, 3, 4][..], ""),
        ("another table size", &[1, 2, 3, 4], "table_size = 251"),
        ("another scheduler", &[1, 2, 3, 4], "scheduler = 'round-robin'"),
        ("a ring", &[1, 2, 3, 4], "scheduler = 'ring'"),
        ("their backends are removed", &[3, 4], ""),
    ] {
        rig.sweep();
        rig.configure(&(service(80, "web", "") + &pool("web", backends, settings)));
        rig.assert_kept(case, &flows);
        rig.sweep();
        rig.assert_kept(case, &flows);
    }
}

#[test]
fn without_the_flow_table_nothing_is_kept() {
    let config = |backend| service(80, "web", "flow_table = false") + &pool("web", &[backend], "");
    let mut rig = Rig::new(&config(1));
    let flows = rig.connect(80, 0..20);
    assert_eq!(rig.sweep().total(), 0);
    rig.configure(&config(2));
    assert!(flows.iter().all(|(ack, _)| rig.backend_of(ack) == 2));
}

#[test]
fn a_draining_backend_keeps_its_flows_and_takes_no_more() {
    let mut rig = Rig::new(&web(&[1, 2]));
    let (connections, datagrams) = (rig.connect(80, 0..40), talk(&rig, 0..40));
    rig.drain("web", 1);
    rig.assert_kept("draining", &connections);
    rig.assert_kept("draining", &datagrams);
    assert!(rig.connect(80, 40..80).iter().all(|flow| flow.1 == 2));

    let now = Instant::now();
    rig.change_pool("web", |pool| pool.drain(endpoint(1), now, now));
    rig.assert_kept("past the deadline", &connections);
    assert!(datagrams.iter().all(|(packet, _)| rig.backend_of(packet) == 2));

    rig.drain("web", 2);
    rig.assert_kept("nobody takes new flows", &connections);
    rig.ends("a new flow", &tcp(V4, 99, 80, SYN).frame(), Reason::NoBackend);
}

#[test]
fn udp_leaves_a_backend_that_is_down_and_tcp_only_one_that_is_silent() {
    let mut rig = Rig::new(&(service(80, "web", "") + &pool("web", &[1, 2], "")));
    let check = Check::new(CheckKind::Tcp);
    let report = |rig: &mut Rig, backend, result: &ProbeResult| {
        rig.change_pool("web", |pool| {
            pool.configure(Settings { probes: vec![check.clone()], ..pool.settings().clone() });
            (0..5).for_each(|_| pool.record(endpoint(backend), 0, result, Instant::now()));
        });
    };
    let pass = ProbeResult::Pass { latency: Duration::from_millis(1), load: None };
    let fail = |answered| ProbeResult::Fail { reason: "failed".into(), answered };
    report(&mut rig, 1, &pass);
    report(&mut rig, 2, &pass);
    let (connections, datagrams) = (on(&rig.connect(80, 0..40), 1), on(&talk(&rig, 0..40), 1));
    let all_go_to = |rig: &Rig, flows: &[(Packet, u8)], backend| {
        flows.iter().all(|(packet, _)| rig.backend_of(packet) == backend)
    };

    report(&mut rig, 1, &fail(true));
    assert!(all_go_to(&rig, &connections, 1) && all_go_to(&rig, &datagrams, 2));
    report(&mut rig, 1, &fail(false));
    assert!(all_go_to(&rig, &connections, 2));
    report(&mut rig, 1, &pass);
    assert!(all_go_to(&rig, &connections, 1), "connections return to a backend that is back");
    assert!(all_go_to(&rig, &datagrams, 2), "UDP does not move twice");
}

#[test]
fn a_syn_keeps_its_entry_only_if_that_backend_takes_new_flows() {
    let mut rig = Rig::new(&web(&[1]));
    let (flows, closed) = (rig.connect(80, 0..40), rig.connect(80, 40..80));
    assert!(closed.iter().all(|(ack, _)| rig.backend_of(&ack.flags(FIN | ACK)) == 1));
    rig.configure(&web(&[1, 2]));
    assert!(flows.iter().all(|(ack, _)| rig.backend_of(&ack.flags(SYN)) == 1));
    rig.assert_kept("the last ACK", &closed);
    on(&rig.connect(80, 40..80), 2);

    rig.drain("web", 1);
    assert!(rig.connect(80, 0..40).iter().all(|flow| flow.1 == 2));
}

#[test]
fn a_flow_first_met_in_mid_life_is_adopted_unless_it_is_ending() {
    let mut rig = Rig::new(&web(&[1]));
    let [ack, fin, reset] = [(1, ACK), (2, FIN | ACK), (3, RST)].map(|(n, it)| tcp(V4, n, 80, it));
    assert_eq!([&ack, &fin, &reset].map(|packet| rig.backend_of(packet)), [1; 3]);
    rig.configure(&web(&[2]));
    assert_eq!([&ack, &fin, &reset].map(|packet| rig.backend_of(packet)), [1, 2, 2]);
}

#[test]
fn a_new_flow_evicts_only_provisional_entries() {
    // One bucket, of 16 entries.
    let mut rig = Rig::alone("max_flows = 8", &web(&[1]));
    let mut flows = rig.connect(80, 0..15);
    let flood: Vec<_> = (100..200).map(|flow| tcp(V4, flow, 80, SYN)).collect();
    for packet in flood.iter().flat_map(|syn| [syn.clone(), udp(V6, syn.from.port(), 80)]) {
        assert_eq!(rig.backend_of(&packet), 1);
    }
    flows.extend(rig.connect(80, 15..16));

    let config = service(80, "web", "") + &pool("web", &[2, 3], "scheduler = 'round-robin'");
    rig.configure(&config);
    // With no room, a flow's packets must still agree, so they go by its slot.
    let unrecorded = rig.connect(80, 200..240);
    rig.assert_kept("unrecorded", &unrecorded);
    assert!(unrecorded.iter().all(|(ack, backend)| *backend != 1 && !is_recorded(&rig, ack)));
    rig.assert_kept("confirmed", &flows);

    rig.backend_of(&flows[0].0.flags(RST));
    assert!(is_recorded(&rig, &rig.connect(80, 300..301)[0].0), "a closed flow makes room");
}

#[test]
fn past_the_budget_a_syn_is_not_recorded_and_goes_by_its_slot() {
    let config = service(80, "web", "") + &pool("web", &[1, 2, 3], "scheduler = 'round-robin'");
    let rig = Rig::new(&config);
    let mut flow = 0;
    for _ in 0..12 {
        let (syn, frame) = rig.wire().while_flooded(&[Spending::Open], || {
            flow += 1;
            let syn = tcp(V4, flow, 80, SYN);
            let frame = rig.wire().run(&syn.frame()).1;
            (syn, frame)
        });
        assert!(!is_recorded(&rig, &syn));
        assert_eq!(rig.backend_of(&syn.flags(ACK)), last_byte(outer_addresses(&frame).1.ip()));
    }
}

#[test]
fn a_tenfold_flood_of_syns_cuts_their_budget_for_the_next_jiffy() {
    let mut rig = Rig::new(&web(&[1]));
    rig.sweep();
    let (wire, syn) = (rig.wire(), tcp(V4, 1, 80, SYN).frame());
    let budget = &wire.cpu().budgets[Spending::Open as usize];
    let counted = wire.while_flooded(&[Spending::Open], || {
        wire.run(&syn);
        budget.refused.get()
    });
    assert_eq!(counted, 1);

    let spent_after = |refused: u32, jiffies_ago: u32| {
        wait_for("a SYN fits into one jiffy", || {
            let jiffy = wire.jiffy();
            budget.jiffy.set(jiffy - jiffies_ago);
            budget.refused.set(refused);
            wire.run(&syn);
            (wire.jiffy() == jiffy).then(|| budget.spent.get())
        })
    };
    let flood = Spending::Open.per_second();
    assert_eq!((spent_after(1000, 1), spent_after(flood, 2)), (1, 1));
    assert!(spent_after(flood, 1) > flood / 1000 / 2);
}

#[test]
fn a_range_of_ports_is_spared_the_flow_table_only_in_a_settled_slot() {
    let listen = format!("{}-90/tcp", VIP.port(V4, 80));
    let config = |last| {
        format!("[service.s]\nlisten = ['{listen}']\npool = 'web'\n") + &pool("web", &[last], "")
    };
    let mut rig = Rig::new(&config(1));
    let flows = rig.connect(85, 0..10);
    rig.sweep();
    let mut flow = 100;
    let stray = rig.wire().while_flooded(&[Spending::Refresh], || {
        flow += 1;
        let stray = tcp(V4, flow, 85, ACK);
        rig.wire().run(&stray.frame());
        stray
    });
    assert!(!is_recorded(&rig, &stray));
    rig.configure(&config(2));
    rig.sweep();
    assert!(flows.iter().all(|(ack, _)| rig.backend_in_flood(&[Spending::Refresh], ack) == 1));
}

#[test]
fn a_flood_moves_no_flow_and_loses_no_confirmation() {
    let mut rig = Rig::new(&web(&[1]));
    let flows = rig.connect(80, 0..20);
    rig.configure(&web(&[2]));
    rig.sweep();
    let budgets = [Spending::Open, Spending::Close, Spending::Refresh, Spending::Adopt];
    let flooded = |rig: &Rig, packet: &Packet| rig.backend_in_flood(&budgets, packet);
    assert!(flows.iter().all(|(ack, _)| flooded(&rig, ack) == 1));

    for syn in (100..120).map(|flow| tcp(V4, flow, 80, SYN)) {
        assert_eq!((rig.backend_of(&syn), flooded(&rig, &syn.flags(ACK))), (2, 2));
    }
    assert_eq!(rig.sweep().flows("web", endpoint(2)).tcp, 20);
}

#[test]
fn a_new_backend_inherits_no_flows_and_another_pool_keeps_its_own() {
    let config = |backends| web(backends) + &service(81, "api", "") + &pool("api", &[1], "");
    let mut rig = Rig::new(&config(&[1]));
    let (cut, kept) = (rig.connect(80, 0..50), rig.connect(81, 0..50));
    rig.configure(&config(&[2]));
    rig.change_pool("web", |pool| pool.cut(endpoint(1)));
    // Of weight 0, so that only an inherited entry could lead to them.
    let idle = |last: u8| {
        let idle = (5..=last).map(|n| format!("{{ address = '{}', weight = 0 }}", backend(V4, n)));
        let backends = idle.chain([format!("'{}'", backend(V4, 2))]);
        service(80, "web", "")
            + &pool_of("web", backends, "")
            + &service(81, "api", "")
            + &pool("api", &[1], "")
    };
    rig.configure(&idle(5));
    assert!(cut[..25].iter().all(|(ack, _)| rig.backend_of(ack) == 2));
    // This frees the number of the backend that was cut.
    rig.sweep();
    rig.configure(&idle(8));
    assert!(cut[25..].iter().all(|(ack, _)| rig.backend_of(ack) == 2));
    rig.assert_kept("the other pool", &kept);
}

#[test]
fn a_service_that_moves_to_another_pool_keeps_its_flows_until_they_end() {
    let mut rig = Rig::new(&web(&[1, 2]));
    let flows = rig.connect(80, 0..40);
    rig.configure(&(service(80, "next", "") + &pool("next", &[3], "")));
    for _ in 0..2 {
        rig.assert_kept("moved", &flows);
        rig.sweep();
    }
    assert!(rig.connect(80, 40..80).iter().all(|flow| flow.1 == 3));

    assert!(flows.iter().all(|(ack, backend)| rig.backend_of(&ack.flags(RST)) == *backend));
    wait_until("the former pool is idle", || rig.sweep().total() == 40);
    assert!(flows.iter().all(|(ack, _)| rig.backend_of(ack) == 3));
}

#[test]
fn an_entry_never_yields_a_backend_of_another_service() {
    let mut rig = Rig::new(&web(&[1]));
    let flows = rig.connect(80, 0..10);
    let other = service(80, "other", "").replace("s80", "other") + &pool("other", &[2], "");
    rig.configure(&(other + &service(81, "web", "") + &pool("web", &[1], "")));
    assert!(flows.iter().all(|(ack, _)| rig.backend_of(ack) == 2));
}

#[test]
fn a_sweep_counts_live_flows_and_settles_the_table() {
    let mut rig = Rig::new(&web(&[1, 2]));
    let (connections, datagrams) = (rig.connect(80, 0..60), talk(&rig, 0..30));
    assert!(rig.dataplane().wants_sweep());
    let census = rig.sweep();
    assert!(!rig.dataplane().wants_sweep());
    for backend in [1, 2] {
        let [tcp, udp] = [&connections, &datagrams].map(|flows| on(flows, backend).len() as u64);
        assert_eq!(census.flows("web", endpoint(backend)), Flows { tcp, udp });
    }
    rig.drain("web", 1);
    assert!(rig.dataplane().wants_sweep());

    for (ack, _) in &connections {
        rig.backend_of(&ack.flags(FIN | ACK));
    }
    rig.backend_of(&tcp(V4, 999, 80, SYN));
    wait_until("closed and half-open flows count no more", || rig.sweep().total() == 30);
}

#[test]
fn idle_flows_expire_each_by_its_protocols_timeout() {
    let mut rig = Rig::alone("max_flows = 1000\nudp_timeout = '1s'", &web(&[1]));
    let (connections, datagrams) = (rig.connect(80, 0..10), talk(&rig, 0..10));
    rig.configure(&web(&[2]));
    wait_until("UDP expires", || rig.sweep().flows("web", endpoint(1)).udp == 0);
    assert!(datagrams.iter().all(|(packet, _)| rig.backend_of(packet) == 2));
    rig.assert_kept("TCP", &connections);

    rig.node += "\ntcp_timeout = '1s'";
    rig.reconfigure(&web(&[2]));
    rig.assert_kept("a new timeout", &connections);
    let brief = rig.connect(80, 10..20);
    rig.configure(&web(&[3]));
    wait_until("TCP expires", || rig.sweep().flows("web", endpoint(2)).tcp == 0);
    assert!(brief.iter().all(|(ack, _)| rig.backend_of(ack) == 3));
}

#[test]
fn established_flows_take_the_fast_path_under_any_scheduler() {
    let pools = pool("web", &[1, 2], "scheduler = 'round-robin'") + &pool("canary", &[3], "");
    let services = service(80, "web", "")
        + &service(81, "{ web = 1, canary = 1 }", "")
        + &service(82, "canary", "affinity = 'source'");
    let rig = Rig::new(&(services + &pools));
    for port in 80..=82 {
        let flows = rig.connect(port, 0..20);
        // Now and then a packet goes the long way, to prolong its entry.
        wait_until("none leaves it", || rig.wire().stays_fast(|| rig.assert_kept("fast", &flows)));
    }
}
