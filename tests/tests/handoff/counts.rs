//! What the agents' counts are used for.

use lb_tests::{Family, VIP, http::Connection, wait_until};

use crate::rig::{self, Held};

#[test]
fn a_balancer_counts_connections_that_it_has_never_seen() {
    let site = rig::site(2);
    let ([lb1, lb2], ips) = ([0, 1].map(|it| &site.balancers[it]), site.backend_ips(Family::V4));
    let config = site.config(&ips, "", "scheduler = 'least-connections'");
    let _backends = rig::serve(&site.backends, &config);
    let _daemon = rig::start(lb1, &config);
    lb1.lodestone(&format!("backend drain web {}", ips[1]));
    let mut held = Held::default();
    held.open(&site, 80, "b1", 20);
    assert_eq!(held.on("b1"), 40);

    // The first status comes only after the first reports.
    let _newcomer = lb2.start_balancer(&config);
    assert_ne!(lb2.status().backend("web", ips[0]).unwrap()["agent"]["state"], "awaited");
    lb2.wait_for_status("b1 reports 40 connections", |status| {
        let backend = status.backend("web", ips[0]).unwrap();
        backend["agent"]["connections"] == 40 && backend["flows"] == 0
    });

    lb2.wait_until_all_up();
    site.route_vips(&[lb2]);
    wait_until("least-connections fills the empty backend", || {
        let open = |_| Connection::open(&site.client, VIP.port(Family::V4, 80)).unwrap();
        let mut connections: Vec<_> = (0..10).map(open).collect();
        connections.iter_mut().all(|connection| connection.backend().unwrap() == "b2")
    });

    site.route_vips(&[lb1]);
    let mut drain = lb2.spawn_lodestone(&format!("backend drain web {} --wait", ips[0]));
    drain.wait_for_log("40 flows left");
    held.0.truncate(1);
    drain.wait_for_log("1 flow left");
    held.assert_whole();
    drain.assert_running();
    drop(held);
    assert!(drain.wait().success());
}
