//! Backends that come and go, and configs that change, under traffic.

use std::{
    io::ErrorKind,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use hickory_proto::op::ResponseCode;
use lb_tests::{Signal, Site, http, wait_until};

use crate::{
    client::{during, echo, hold, open_many, reached, udp_socket_on},
    name_server::NameServer,
    rig::{ALERT, Rig, STEADY, b, field, head_with, pooled, web},
};

fn two_backends(pool: &str) -> Rig {
    let site = Site::builder().backends(2).build();
    let pool = format!("{pool}\n{STEADY}");
    let config = site.config_head() + &pooled("web", web(0), &[b(1), b(2)], ["", &pool]);
    Rig::start(site, &config)
}

#[test]
fn a_deploy_at_500_requests_a_second_fails_none() {
    let mut rig = two_backends("");
    let (client, served) = (rig.client().clone(), AtomicU32::new(0));
    let serve_more = || {
        let goal = served.load(Relaxed) + 250;
        wait_until("requests are served", || served.load(Relaxed) > goal);
    };
    let request = || {
        http::get(&client, web(0)).unwrap();
        served.fetch_add(1, Relaxed);
    };
    let mut held = hold(&client, web(0), "b1");
    during(&client, 500, request, || {
        serve_more();
        let mut drain = rig.lb().spawn_lodestone(&format!("backend drain web {} --wait", b(1)));
        drain.wait_for_log("left");
        serve_more();
        assert_eq!(held.backend().unwrap(), "b1");
        drain.assert_running();
        drop(held);
        assert!(drain.wait().success());
        rig.servers[0].process.stop(Signal::SIGKILL);
        serve_more();
    });
}

#[test]
fn at_the_drain_deadline_the_wait_fails_and_udp_moves_but_tcp_goes_on() {
    let rig = two_backends("drain_timeout = \"3s\"");
    let _echoes = rig.echo_at(web(0));
    let socket = udp_socket_on(rig.client(), web(0), "b1");
    let mut held = hold(rig.client(), web(0), "b1");
    let waited = rig.lb().try_lodestone(&format!("backend drain web {} --wait", b(1)));
    assert_eq!(waited.code, Some(1), "{waited:#?}");
    rig.lb().wait_for_state("web", b(1), "drained");
    assert_eq!(echo(&socket, b"after"), "b2");
    assert_eq!(held.backend().unwrap(), "b1");
    assert_eq!(reached(rig.client(), web(0)), ["b2"]);
}

#[test]
fn removal_lets_flows_finish_or_cuts_them_and_touches_no_other_pool_or_newcomer() {
    let site = Site::builder().backends(3).build();
    let config = site.config_head()
        + &pooled("web", web(0), &[b(1), b(2)], ["", STEADY])
        + &pooled("other", web(1), &[b(1), b(2)], ["", STEADY]);
    let rig = Rig::start(site, &config);
    let _echoes = [0, 1].map(|number| rig.echo_at(web(number)));
    let [(socket, mut connection), (other_socket, mut other_connection)] = [0, 1].map(|number| {
        (udp_socket_on(rig.client(), web(number), "b1"), hold(rig.client(), web(number), "b1"))
    });

    rig.lb().lodestone(&format!("backend remove web {}", b(1)));
    assert_eq!(reached(rig.client(), web(0)), ["b2"]);
    assert_eq!([echo(&socket, b"finishing"), connection.backend().unwrap()], ["b1", "b1"]);

    rig.lb().lodestone(&format!("backend remove web {} --force --wait", b(1)));
    // With no weight, it could get a flow only by taking over the other's place.
    rig.lb().lodestone(&format!("backend add web {} --weight 0 --wait", b(3)));
    assert_eq!(echo(&socket, b"moved"), "b2");
    assert_eq!(connection.backend().unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!([echo(&other_socket, b"stays"), other_connection.backend().unwrap()], ["b1", "b1"]);
}

#[test]
fn traffic_follows_srv_records_and_the_last_good_answer() {
    let site = Site::builder().backends(3).build();
    let runtime = site.balancer().run(|| tokio::runtime::Runtime::new().unwrap());
    let names = site.balancer().run(|| runtime.block_on(NameServer::start()));
    let serve = |targets: [&str; 2]| {
        let records = targets.map(|target| format!("_web._tcp.test SRV {target}"));
        let hosts = [1, 2, 3].map(|number| format!("b{number}.test A {}", b(number)));
        names.serve(&Vec::from_iter(records.iter().chain(&hosts).map(String::as_str)));
    };
    serve(["1 1 80 b1.test", "2 1 80 b2.test"]);
    let vip = (web(0).ip(), 8080).into();
    let config = head_with(&site, &format!("resolvers = [\"{}\"]", names.address))
        + &pooled("web", vip, &["_web._tcp.test"], ["forward = \"nat\"", STEADY]);
    let rig = Rig::bare(site, &config);
    let wait_for_state =
        |number, state| rig.lb().wait_for_state("web", format!("{}:80", b(number)), state);
    wait_for_state(1, "up");
    assert_eq!(reached(rig.client(), vip), ["b1"]);
    let mut held = hold(rig.client(), vip, "b1");

    serve(["1 1 80 b2.test", "1 1 80 b3.test"]);
    wait_for_state(3, "up");
    wait_for_state(1, "draining");
    names.fail(|_| Some(ResponseCode::ServFail));
    rig.lb().wait_for_status("it warns", |status| status.0["pools"][0]["warnings"][0].is_string());
    assert_eq!(reached(rig.client(), vip), ["b2", "b3"]);
    assert_eq!(held.backend().unwrap(), "b1");
}

#[test]
fn health_and_flows_survive_apply_and_sighup() {
    let site = Site::builder().backends(4).build();
    let head = site.config_head();
    // A backend whose health was forgotten would be up after one pass.
    let check = ALERT.replace("rise = 1", "rise = 1000");
    let config = |members, scheduler: &str| {
        let (backends, pool) = ([1, 2, 3, 4].map(b), format!("scheduler = {scheduler:?}\n{check}"));
        head.clone() + &pooled("web", web(0), &backends[..members], ["", &pool])
    };
    let mut rig = Rig::start(site, &config(3, "round-robin"));
    let _echoes = rig.echo_at(web(0));
    let mut held = open_many(rig.client(), web(0), 30);
    let sockets = ["b1", "b2"].repeat(5).into_iter();
    let sockets: Vec<_> = sockets.map(|it| (it, udp_socket_on(rig.client(), web(0), it))).collect();
    rig.servers[2].set_healthy(false);
    rig.lb().wait_for_state("web", b(3), "down");
    rig.servers[2].set_healthy(true);
    let mut assert_nothing_is_lost = |rig: &Rig| {
        rig.lb().wait_for_state("web", b(4), "up");
        assert_eq!(reached(rig.client(), web(0)), ["b1", "b2", "b4"]);
        held.iter_mut().for_each(|(backend, it)| assert_eq!(it.backend().unwrap(), *backend));
        sockets.iter().for_each(|(backend, it)| assert_eq!(echo(it, b"still"), *backend));
    };

    rig.apply(&config(4, "maglev"));
    assert_nothing_is_lost(&rig);
    rig.lb().write("lodestone.toml", config(4, "ring").replace("1021", "2039"));
    rig.daemon.signal(Signal::SIGHUP);
    rig.daemon.wait_for_log("reloaded");
    assert_nothing_is_lost(&rig);
}

#[test]
fn weight_zero_by_file_or_api_takes_no_new_connections_also_after_a_restart() {
    let site = Site::builder().backends(3).build();
    let idle = format!("{{ address = \"{}\", weight = 0 }}", b(1));
    let unweighted = format!("{{ address = \"{}\" }}", b(3));
    let config = site.config_head()
        + &pooled("web", web(0), &[idle, b(2).to_string(), unweighted], ["", STEADY]);
    let mut rig = Rig::start(site, &config);
    assert_eq!(reached(rig.client(), web(0)), ["b2", "b3"]);
    let mut held = hold(rig.client(), web(0), "b2");
    rig.lb().lodestone(&format!("backend weight web {} 0", b(2)));
    assert_eq!(reached(rig.client(), web(0)), ["b3"]);

    rig.daemon.stop(Signal::SIGKILL);
    rig.daemon = rig.lb().start_balancer(&config);
    rig.lb().wait_until_all_up();
    assert_eq!(reached(rig.client(), web(0)), ["b3"]);
    assert_eq!(held.backend().unwrap(), "b2");
    let status = rig.lb().status();
    assert_eq!([1, 2, 3].map(|it| field(&status, "web", b(it), "weight").clone()), [0, 0, 1]);
}
