//! Each scheduler, affinity and splits, with real connections.

use std::net::{Ipv4Addr, SocketAddr};

use lb_tests::{Family, Site, http, wait_until};
use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};

use crate::{
    client::{Spoofer, backend_from, count_on, open_many},
    rig::{Rig, STEADY, assert_within, b, field, head_with, pool, pooled, service, web},
};

fn weighted(weights: &[u16]) -> Vec<String> {
    let backend =
        |(weight, number)| format!("{{ address = \"{}\", weight = {weight} }}", b(number));
    weights.iter().zip(1..).map(backend).collect()
}

fn scheduler(name: &str) -> String {
    format!("scheduler = {name:?}\n{STEADY}")
}

#[test]
fn connections_follow_weights_and_stay_put_under_every_scheduler() {
    let schedulers = ["maglev", "ring", "random", "round-robin", "least-connections"];
    let site = Site::builder().backends(3).build();
    let mut config = site.config_head();
    for (name, number) in schedulers.into_iter().zip(0..) {
        config += &pooled(name, web(number), &weighted(&[3, 1, 0]), ["", &scheduler(name)]);
    }
    let rig = Rig::start(site, &config);
    for (name, number) in schedulers.into_iter().zip(0..) {
        let mut held = open_many(rig.client(), web(number), 400);
        let is_exact = matches!(name, "round-robin" | "least-connections");
        assert_within(count_on(&held, "b2"), if is_exact { 90..=110 } else { 50..=150 }, name);
        assert_eq!(count_on(&held, "b3"), 0, "{name}");
        rig.lb().lodestone(&format!("backend weight {name} {} 20", b(3)));
        for (backend, connection) in &mut held {
            assert_eq!(connection.backend().unwrap(), *backend, "{name}");
        }
    }
}

#[test]
fn round_robin_is_smooth_and_exact_on_one_cpu() {
    let site = Site::builder().backends(3).build();
    let pool = "scheduler = \"round-robin\"\ncheck = \"none\"";
    // With no agents and no checks, no other packet can draw a SYN to another CPU.
    let config = site.config_head()
        + &pooled("web", web(0), &weighted(&[5, 1, 1]), ["forward = \"nat\"", pool]);
    let rig = Rig::bare(site, &config);
    let held = rig.client().run(|| {
        let mut this_cpu = CpuSet::new();
        this_cpu.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &this_cpu).unwrap();
        open_many(rig.client(), web(0), 21)
    });
    let order: Vec<_> = held.iter().map(|(backend, _)| backend).collect();
    assert_eq!(order, ["b1", "b1", "b2", "b1", "b3", "b1", "b1"].repeat(3));
}

#[test]
fn least_connections_fills_an_empty_backend_first() {
    let site = Site::builder().backends(2).build();
    let config =
        site.config_head() + &pooled("web", web(0), &[b(1)], ["", &scheduler("least-connections")]);
    let rig = Rig::start(site, &config);
    let _first = open_many(rig.client(), web(0), 200);
    rig.lb().lodestone(&format!("backend add web {} --wait", b(2)));
    assert_within(count_on(&open_many(rig.client(), web(0), 100), "b2"), 95..=100, "the new one");
}

#[test]
fn least_connections_does_not_drift_after_vanished_clients_or_spoofed_syns() {
    let site = Site::builder().backends(2).build();
    let config = head_with(&site, "tcp_timeout = \"3s\"")
        + &pooled("web", web(0), &[b(1)], ["", &scheduler("least-connections")]);
    let rig = Rig::start(site, &config);
    let vanishing = open_many(rig.client(), web(0), 100);
    rig.client().sh("nft 'add table ip gone
        add chain ip gone out { type filter hook output priority 0; policy drop; }'");
    for (_, connection) in vanishing {
        socket2::SockRef::from(connection.stream()).set_linger(Some(<_>::default())).unwrap();
    }
    rig.client().sh("nft delete table ip gone");
    Spoofer::new(&rig.site, web(0)).send(500, u16::MAX);
    let flows = |status: &_| field(status, "web", b(1), "flows").as_u64().unwrap();
    rig.lb().wait_for_status("they are counted", |status| flows(status) > 0);

    rig.lb().lodestone(&format!("backend add web {} --wait", b(2)));
    rig.lb().wait_for_status("they are forgotten", |status| flows(status) == 0);
    assert_within(count_on(&open_many(rig.client(), web(0), 60), "b1"), 25..=35, "its part");
}

#[test]
fn least_latency_follows_the_load_that_backends_report() {
    let site = Site::builder().backends(2).build();
    let pool = "scheduler = \"least-latency\"\ncheck = { type = \"http\", path = \"/files/load\", \
                load_field = \"queue.depth\", interval = \"500ms\", timeout = \"500ms\", rise = 1, fall = 100 }";
    let config = site.config_head() + &pooled("web", web(0), &[b(1), b(2)], ["", pool]);
    let rig = Rig::launch(site, &config);
    for (server, depth) in rig.servers.iter().zip([0, 500]) {
        std::fs::write(server.file("load"), format!("{{\"queue\": {{\"depth\": {depth}}}}}"))
            .unwrap();
    }
    rig.lb().wait_until_all_up();
    rig.lb().wait_for_status("the busy backend's share falls", |status| {
        field(status, "web", b(2), "share").as_f64() < Some(0.25)
    });
    assert_within(http::spread(rig.client(), web(0), 400)["b2"], 1..=140, "the busy backend");
}

#[test]
fn a_client_address_keeps_its_backend_across_pool_changes_for_the_set_time() {
    let site = Site::builder().backends(3).build();
    site.client.sh("ip route add local 198.51.100.128/25 dev lo");
    site.router.sh("ip route add 198.51.100.128/25 via 198.51.100.2");
    let services = [("hashed", "10m"), ("hashed", "1s"), ("turns", "10m")];
    let mut config = site.config_head()
        + &pool("hashed", &[b(1), b(2)], STEADY)
        + &pool("turns", &[b(1), b(2)], &scheduler("round-robin"));
    for ((pool, time), number) in services.into_iter().zip(0..) {
        let more = format!("pool = {pool:?}\naffinity = \"source\"\naffinity_timeout = {time:?}");
        config += &service(&format!("s{number}"), &[web(number)], &more);
    }
    let rig = Rig::start(site, &config);
    let homes = |number| -> Vec<_> {
        let sources = (128..168).map(|last| (Ipv4Addr::new(198, 51, 100, last), 0).into());
        rig.client().run(|| sources.map(|it| backend_from(rig.client(), it, web(number))).collect())
    };
    let before = [0, 1, 2].map(homes);
    for pool in ["hashed", "turns"] {
        rig.lb().lodestone(&format!("backend add {pool} {} --weight 5 --wait", b(3)));
    }
    wait_until("the short affinity lapses", || {
        // Asking by a connection would renew it.
        let sources = (128..138).map(|last| format!("198.51.100.{last}"));
        let mut answers =
            sources.map(|it| rig.lb().lodestone(&format!("explain --json {it} {}/tcp", web(1))));
        answers.any(|answer| {
            serde_json::from_str::<serde_json::Value>(&answer).unwrap()["backend"]
                == b(3).to_string()
        })
    });
    assert!(homes(1).contains(&"b3".into()));
    for number in [0, 2] {
        assert_eq!(homes(number), before[usize::from(number)]);
    }

    rig.lb().lodestone(&format!("backend drain --all-pools {}", b(1)));
    for number in [0, 2] {
        let (before, after) = (&before[usize::from(number)], homes(number));
        assert!(before.contains(&"b1".into()) && before.contains(&"b2".into()));
        for (before, after) in before.iter().zip(&after) {
            assert!(after != "b1" && (before == "b1" || after == before), "{before} to {after}");
        }
        assert_eq!(homes(number), after);
    }
}

#[test]
fn raising_a_canarys_part_moves_clients_one_way_and_no_open_connection() {
    let site = Site::builder().backends(3).build();
    let head = site.config_head() + &pool("stable", &[b(1), b(2)], STEADY);
    let config = |canary: u32| {
        let split = format!("pool = {{ stable = {}, canary = {canary} }}", 100 - canary);
        head.clone() + &pool("canary", &[b(3)], STEADY) + &service("web", &[web(0)], &split)
    };
    let rig = Rig::start(site, &config(10));
    let homes = || -> Vec<_> {
        let source = |port| -> SocketAddr { rig.client().ip.port(Family::V4, port) };
        let home = |port| backend_from(rig.client(), source(port), web(0));
        rig.client().run(|| (2000..2300).map(home).collect())
    };
    let on_canary = |homes: &[String]| homes.iter().filter(|home| *home == "b3").count();
    let (mut before, mut held) = (homes(), open_many(rig.client(), web(0), 50));
    assert_within(on_canary(&before), 15..=45, "a tenth");
    for (part, expected) in [(50, 120..=180), (100, 300..=300)] {
        rig.apply(&config(part));
        let after = homes();
        assert_within(on_canary(&after), expected, "the canary's part");
        assert!(before.iter().zip(&after).all(|(before, after)| after == before || after == "b3"));
        for (backend, connection) in &mut held {
            assert_eq!(connection.backend().unwrap(), *backend);
        }
        before = after;
    }
}
