//! While etcd is there.

use std::{fs, thread};

use lb_tests::{Family::V4, Nginx, Signal, Site, VIP, http, wait_until};

use crate::rig::*;

#[test]
fn a_change_on_any_balancer_reaches_all() {
    let site = Site::builder().balancers(2).backends(2).build();
    let _servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let _etcd = start_etcd(&site, "data");
    let (lb1, lb2) = (&site.balancers[0], &site.balancers[1]);
    let _first = lb1.start_balancer(&config(&[B1, B2], CHECKED));
    wait_for_etcd(lb1);
    let seeded = etcdctl(&site, &format!("get {CONFIG_KEY}"));
    assert!(
        seeded.contains(B2) && !seeded.contains("eth0") && !seeded.contains("2379"),
        "{seeded}"
    );

    // The second has a stale file, and an interface that the first lacks.
    lb2.wire("spare", &site.client, "spare", 1500);
    let stale = config(&[B1], CHECKED).replace("[\"eth0\"]", "[\"eth0\", \"spare\"]");
    let mut second = lb2.start_balancer(&stale);
    wait_for_weight(lb2, B2, 1);
    assert_eq!(fleet(&lb2.status())["file_differs"], true);
    assert_eq!(fleet(&lb1.status())["file_differs"], false);
    lb1.wait_until_all_up();
    lb2.wait_until_all_up();
    wait_for_difference(lb1, "");
    assert!(lb1.lodestone("status").contains("fleet: 2 members by etcd at 10.0.1.1:2379"));

    lb1.lodestone(&format!("backend drain web {B2}"));
    assert_eq!(reached(&site, lb1), ["b1"]);
    let line = second.wait_for_log("has the overrides [drain]");
    assert!(line.contains("user root on") && line.contains("@10.0.1.11"), "{line}");
    assert_eq!(reached(&site, lb2), ["b1"]);

    // `apply` keeps the drain, and leaves each machine its own [node].
    lb2.write(
        "new.toml",
        stale.replace("backends = [", &format!("backends = [{{ address = {B2:?}, weight = 3 }}, ")),
    );
    assert!(lb2.lodestone("apply new.toml --dry-run").contains("weight: 1 -> 3"));
    assert_eq!(etcdctl(&site, &format!("get {CONFIG_KEY}")), seeded);
    lb2.lodestone("apply new.toml");
    assert_eq!(weight(&lb2.status(), B2), Some(3));
    wait_for_weight(lb1, B2, 3);
    assert_eq!(lb1.status().0["interfaces"].to_string(), r#"["eth0"]"#);
    assert_eq!(reached(&site, lb1), ["b1"]);

    // SIGHUP takes [node] from the file, and the stale rest changes nothing.
    lb2.write("lodestone.toml", config(&[B1], CHECKED));
    second.signal(Signal::SIGHUP);
    second.wait_for_log("reloaded");
    assert_eq!(lb2.status().0["interfaces"].to_string(), r#"["eth0"]"#);
    assert_eq!(weight(&lb2.status(), B2), Some(3));

    lb2.lodestone(&format!("backend enable web {B2}"));
    lb1.wait_until_all_up();
    lb2.sh(&format!("ip route add unreachable {B2}"));
    lb2.wait_for_state("web", B2, "down");
    wait_for_difference(lb1, "health");
    assert!(lb1.lodestone("status").contains("@10.0.1.12 has the same config, but"));

    // A removal by force cuts the flows that another balancer holds.
    site.route_vips(&[lb2]);
    let _held = http::Connection::open(&site.client, VIP.port(V4, 80)).unwrap();
    lb2.wait_for_status("the flow counts", |status| {
        status.backend("web", B1).unwrap()["flows"] != 0
    });
    lb1.lodestone(&format!("backend remove web {B1} --force"));
    second.wait_for_log(&format!("cut the flows of {B1}"));
}

#[test]
fn changes_at_once_all_stay_and_bad_values_change_nothing() {
    let site = Site::builder().balancers(2).build();
    let _etcd = start_etcd(&site, "data");
    let (lb1, lb2) = (&site.balancers[0], &site.balancers[1]);
    let file = config(&[B1], UNCHECKED);
    let _daemons = [lb1, lb2].map(|lb| lb.start_balancer(&file));
    [lb1, lb2].into_iter().for_each(|lb| wait_for_etcd(lb));

    let added = |number| format!("10.0.1.{}", 150 + number);
    thread::scope(|scope| {
        for (number, lb) in (0..16).zip(site.balancers.iter().cycle()) {
            scope.spawn(move || {
                lb.lodestone(&format!("backend add web {} --weight 2", added(number)))
            });
        }
    });
    for lb in [lb1, lb2] {
        lb.wait_for_status("no change is lost", |status| {
            (0..16).all(|number| weight(status, &added(number)) == Some(2))
        });
    }
    lb1.write(
        "large.toml",
        file.clone()
            + &(0..900).map(|n| format!("[pool.spare-{n}]\n{UNCHECKED}\n")).collect::<String>(),
    );
    assert_refused(lb1, "apply large.toml", "--max-request-bytes");

    // A copy that cannot be stored does not hold a change up.
    let copy = lb2.state_dir().join("state.json");
    fs::remove_file(&copy).unwrap();
    fs::create_dir(&copy).unwrap();
    lb2.lodestone(&format!("backend weight web {B1} 2"));
    wait_for_warning(lb2, "older copy");
    fs::remove_dir(&copy).unwrap();
    wait_for_etcd(lb2);
    assert!(copy.is_file());

    let drain = format!("backend drain web {B1}");
    let put = |value: &str| etcdctl(&site, &format!("put {CONFIG_KEY} '{value}'"));
    for (value, says) in [
        (r#"{"version":1,"content":"[pool.web]\nnew_key = 1"}"#, "new_key"),
        ("junk", "is damaged"),
        (r#"{"version":2}"#, "has format 2"),
    ] {
        put(value);
        wait_for_warning(lb1, says);
        assert_refused(lb1, &drain, says);
        assert_eq!(weight(&lb1.status(), &added(0)), Some(2));
    }
    assert_refused(lb1, "apply lodestone.toml --prune", "has format 2");
    etcdctl(&site, "del --prefix /lodestone/balancer/shared/");
    wait_until("a copy is put back", || {
        etcdctl(&site, "get --prefix /lodestone/balancer/shared/").contains(&added(15))
    });

    put("junk");
    wait_for_warning(lb2, "is damaged");
    lb1.lodestone("apply lodestone.toml --prune");
    wait_for_etcd(lb2);
    lb2.wait_for_status("the overrides are gone", |status| weight(status, &added(0)).is_none());

    // A config that suits one balancer and not the other.
    let _taken = lb2.listen(lb2.ip.port(V4, 8080));
    let more = "[service.more]\nlisten = \"10.0.1.12:8080/tcp\"\npool = \"web\"\nforward = \"nat\"";
    lb1.write("more.toml", file.clone() + more);
    lb1.lodestone("apply more.toml");
    wait_for_warning(lb2, "10.0.1.12:8080");
    assert!(lb2.status().0["services"][1].is_null());
    wait_for_difference(lb1, "config");
    lb1.wait_for_status("it says why", |status| {
        fleet(status)["others"][0]["fault"].to_string().contains("8080")
    });
    lb2.lodestone("apply lodestone.toml");
    wait_for_difference(lb1, "");
}
