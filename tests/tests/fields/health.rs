//! Where traffic goes as backends fail and return.

use lb_tests::{Site, http, wait_until};

use crate::{
    client::{echo, hold, reached, udp_socket, udp_socket_on},
    rig::{ALERT, Rig, STEADY, assert_within, b, field, packets, pooled, web},
};

#[test]
fn udp_leaves_a_failed_backend_at_once_and_tcp_stays_while_it_answers() {
    let services = [("gue", "maglev"), ("gue", "round-robin"), ("nat", "maglev")];
    let site = Site::builder().backends(2).build();
    let mut config = site.config_head();
    for ((forward, scheduler), number) in services.into_iter().zip(0..) {
        let (service, pool) =
            (format!("forward = {forward:?}"), format!("scheduler = {scheduler:?}\n{ALERT}"));
        config += &pooled(&format!("p{number}"), web(number), &[b(1), b(2)], [&service, &pool]);
    }
    let rig = Rig::start(site, &config);
    let own =
        rig.site.backends.iter().map(|it| lb_tests::UdpEcho::start(it, (it.ip.v4, 80).into()));
    let _echoes = (rig.echo_at(web(0)), rig.echo_at(web(1)), Vec::from_iter(own));
    let mut flows = [0, 1, 2].map(web).map(|server| {
        (udp_socket_on(rig.client(), server, "b1"), hold(rig.client(), server, "b1"))
    });

    // Nor does the flow move back.
    for (is_healthy, state) in [(false, "down"), (true, "up")] {
        rig.servers[0].set_healthy(is_healthy);
        for ((socket, connection), number) in flows.iter_mut().zip(0..) {
            rig.lb().wait_for_state(&format!("p{number}"), b(1), state);
            assert_eq!(echo(socket, b"the first after"), "b2", "p{number}, {state}");
            assert_eq!(connection.backend().unwrap(), "b1");
        }
    }
}

#[test]
fn backups_serve_only_without_primaries_and_then_the_pool_fails_open_or_drops() {
    let site = Site::builder().backends(3).build();
    let backup = format!("{{ address = \"{}\", backup = true }}", b(3));
    let backends = [b(1).to_string(), b(2).to_string(), backup];
    let config = site.config_head()
        + &pooled("open", web(0), &backends, ["", ALERT])
        + &pooled("shut", web(1), &backends, ["", &format!("all_down = \"drop\"\n{ALERT}")]);
    let rig = Rig::start(site, &config);
    let set_healthy = |number: u8, is_healthy| {
        rig.servers[usize::from(number) - 1].set_healthy(is_healthy);
        for pool in ["open", "shut"] {
            rig.lb().wait_for_state(pool, b(number), if is_healthy { "up" } else { "down" });
        }
    };
    assert_eq!(reached(rig.client(), web(0)), ["b1", "b2"]);
    rig.lb().lodestone(&format!("backend drain --all-pools {}", b(2)));
    assert_eq!(reached(rig.client(), web(0)), ["b1"]);
    set_healthy(1, false);
    assert_eq!(reached(rig.client(), web(0)), ["b3"]);
    let mut on_backup = [0, 1].map(|number| hold(rig.client(), web(number), "b3"));

    set_healthy(3, false);
    // The backup is preferred for as long as a slow machine makes the primary seem silent.
    wait_until("it fails open to the primary", || reached(rig.client(), web(0)) == ["b1"]);
    udp_socket(rig.client(), web(1)).send(b"dropped").unwrap();
    wait_until("the drop is counted", || packets(rig.lb(), "no_backend") == 1);
    on_backup.iter_mut().for_each(|it| assert_eq!(it.backend().unwrap(), "b3"));

    set_healthy(3, true);
    set_healthy(1, true);
    for (connection, number) in on_backup.iter_mut().zip(0..) {
        assert_eq!(reached(rig.client(), web(number)), ["b1"]);
        assert_eq!(connection.backend().unwrap(), "b3");
    }
}

#[test]
fn slow_start_begins_low_and_ends_at_the_full_share() {
    let site = Site::builder().backends(2).build();
    let lines = ["1h", "1s"].map(|time| format!("slow_start = {time:?}\n{STEADY}"));
    let config = site.config_head()
        + &pooled("slow", web(0), &[b(1)], ["", &lines[0]])
        + &pooled("quick", web(1), &[b(1)], ["", &lines[1]]);
    let rig = Rig::start(site, &config);
    for pool in ["slow", "quick"] {
        rig.lb().lodestone(&format!("backend add {pool} {} --wait", b(2)));
    }
    assert_within(http::spread(rig.client(), web(0), 400)["b2"], 1..=50, "a twentieth of b1's");
    rig.lb()
        .wait_for_status("the ramp ends", |status| field(status, "quick", b(2), "share") == 0.5);
    assert_within(http::spread(rig.client(), web(1), 400)["b2"], 150..=250, "half");
}
