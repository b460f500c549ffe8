//! Two balancers, and the routing daemons running exactly what `lodestone print` gives.
//!
//! The timers are slower than the defaults, which a busy machine could miss.

use lb_tests::{
    Family, Machine, ON_LINK_VIP, Signal, Site, VIP,
    fleet::{self, Fleet, Held, Keepalived, Speaker, Stream},
    http, wait_for, wait_until,
};

const SLOW: &str = "--interval 1s";

fn pair() -> Site {
    Site::builder().balancers(2).backends(2).build()
}

#[track_caller]
fn wait_for_hops(site: &Site, hops: &[&str]) {
    wait_until(&format!("the router sends both VIPs to {hops:?}"), || {
        VIP.both().iter().all(|&vip| fleet::next_hops(site, vip) == hops)
    });
}

/// Waits until one balancer holds both VIPs and the other none, and returns its number.
#[track_caller]
fn holder(site: &Site) -> usize {
    wait_for("one balancer holds the VIPs", || {
        let held = [0, 1].map(|at| fleet::addresses_held(&site.balancers[at], ON_LINK_VIP));
        [[2, 0], [0, 2]].iter().position(|one| *one == held)
    })
}

fn packets(balancer: &Machine) -> u64 {
    balancer.status().0["services"][0]["traffic"]["packets"].as_u64().unwrap_or_default()
}

/// Isolated ports of a switch reach the router and the other balancer, but not each other.
fn cut_off_from_backends(site: &Site, balancer: &Machine, on_or_off: &str) {
    for host in site.backends.iter().chain([balancer]) {
        site.router.sh(&format!("bridge link set dev {}-eth0 isolated {on_or_off}", host.name()));
    }
}

fn spreads_and_withdraws(speaker: Speaker, node: &str) {
    let site = pair();
    let [lb1, lb2] = [0, 1].map(|at| &site.balancers[at]);
    let config = fleet::config(&site, VIP, "route").replace("[node]", &format!("[node]\n{node}"));
    let _running = (Fleet::start(&site, &config), fleet::start_router(&site));
    lb1.sh("ip route add 192.0.2.1 dev eth0 table 250; ip route add 192.0.2.2 dev eth0");
    let _speakers = [lb1, lb2].map(|balancer| speaker.start(&site, balancer, SLOW));
    wait_for_hops(&site, &["lb1", "lb2"]);
    assert_eq!(site.router.sh("ip -4 route show proto bird").matches("metric").count(), 1);
    for family in Family::BOTH {
        let before = [lb1, lb2].map(packets);
        wait_until("both balancers carry traffic", || {
            http::spread(&site.client, VIP.port(family, 80), 40);
            packets(lb1) > before[0] + 30 && packets(lb2) > before[1] + 30
        });
    }
    let mut held = Held::open(&site, VIP, 40);

    lb1.lodestone("withdraw");
    wait_for_hops(&site, &["lb2"]);
    held.assert_alive();
    lb1.lodestone("announce");
    wait_for_hops(&site, &["lb1", "lb2"]);

    lb1.write("hasty.toml", config.replace("fall = 60", "fall = 2"));
    lb1.lodestone("apply hasty.toml");
    cut_off_from_backends(&site, lb1, "on");
    wait_for_hops(&site, &["lb2"]);
    held.assert_alive();
    cut_off_from_backends(&site, lb1, "off");
    wait_for_hops(&site, &["lb1", "lb2"]);
    lb1.lodestone("apply lodestone.toml");
    lb1.wait_until_all_up();

    // BGP's own hold time is longer than any wait here, so only BFD can notice this.
    wait_until("BFD is up for every session", || fleet::bfd_is_up(&site));
    fleet::unplug(&site, lb2);
    wait_for_hops(&site, &["lb1"]);
    held.assert_alive();
}

#[test]
fn bird_exports_the_vips_while_they_can_be_served() {
    spreads_and_withdraws(Speaker::Bird, "");
}

#[test]
fn frr_exports_the_vips_while_they_can_be_served() {
    spreads_and_withdraws(Speaker::Frr, "route_table = 254");
}

#[test]
fn frr_imports_ipv4_vips_from_their_own_table() {
    let site = Site::builder().backends(1).build();
    let lb = site.balancer();
    let ipv6 = format!(", \"[{0}]:80/tcp\", \"[{0}]:9000/udp\"", VIP.v6);
    let config = fleet::config(&site, VIP, "route").replace(&ipv6, "");
    let _running = (Fleet::start(&site, &config), fleet::start_router(&site));
    let _frr = Speaker::Frr.start(&site, lb, &format!("{SLOW} --router-id 10.9.9.9"));
    let is_routed = || !fleet::next_hops(&site, VIP.v4.into()).is_empty();
    wait_until("the VIP is routed", is_routed);
    http::get(&site.client, VIP.port(Family::V4, 80)).unwrap();
    lb.lodestone("withdraw");
    wait_until("the VIP is withdrawn", || !is_routed());
    lb.lodestone("announce");
    wait_until("the VIP is routed again", is_routed);

    lb.write("moved.toml", config.replace("[node]", "[node]\nroute_table = 9"));
    lb.lodestone("apply moved.toml");
    wait_until("the route is in the new table alone", || {
        let routes = lb.sh("ip route show table all proto 76 dev eth0");
        routes.lines().count() == 1 && routes.contains("table 9 ")
    });
    lb.lodestone("detach");
    assert_eq!(lb.sh("ip route show table all proto 76"), "");
}

#[test]
fn keepalived_moves_the_vips_from_a_balancer_that_is_unready_or_dead() {
    let site = pair();
    let _fleet = Fleet::start(&site, &fleet::config(&site, ON_LINK_VIP, "none"));
    let flags = "--interval 500ms --grace 2s";
    let _pair: Vec<_> = site.balancers.iter().map(|lb| Keepalived::start(lb, flags)).collect();
    let first = holder(&site);
    let (old, new) = (&site.balancers[first], &site.balancers[1 - first]);
    let mut held = Held::open(&site, ON_LINK_VIP, 40);

    old.lodestone("withdraw");
    wait_until("the VIPs move", || holder(&site) != first);
    held.assert_alive();
    old.lodestone("announce");

    fleet::unplug(&site, new);
    wait_until("the VIPs move back", || fleet::addresses_held(old, ON_LINK_VIP) == 2);
    held.assert_alive();
    // The VIP must not become the source of the host's own traffic.
    for (vip, router) in ON_LINK_VIP.both().into_iter().zip(site.router.ip.both()) {
        assert!(!old.sh(&format!("ip route get {router}")).contains(&vip.to_string()));
    }
}

#[test]
fn a_restart_or_one_dead_service_causes_no_vrrp_failover() {
    let site = pair();
    let config = fleet::config(&site, ON_LINK_VIP, "none");
    let mut fleet = Fleet::start(&site, &config);
    let config =
        config + "[service.dead]\nlisten = \"10.0.1.251:80/tcp\"\npool = \"empty\"\n[pool.empty]\n";
    let pair = [0, 1].map(|at| {
        let (balancer, other) = (&site.balancers[at], &site.balancers[1 - at]);
        balancer.write("lodestone.toml", &config);
        balancer.lodestone("apply lodestone.toml");
        assert!(!balancer.try_lodestone("ready").succeeded());
        let flags = format!("--interval 2s --grace 3m --peer {} --priority 25{at}", other.ip.v4);
        Keepalived::start(balancer, &flags)
    });
    let first = holder(&site);
    let moves = || pair.each_ref().map(|it| it.process.log().matches("Entering MASTER").count());
    wait_until("keepalived logs its election", || moves()[first] > 0);
    let (mut held, stream) =
        (Held::open(&site, ON_LINK_VIP, 10), Stream::careful(&site, ON_LINK_VIP));
    let before = moves();

    fleet.daemons[first].stop(Signal::SIGKILL);
    wait_until("keepalived misses the daemon twice", || {
        pair[first].answers().ends_with(&[false; 2])
    });
    let _daemon = site.balancers[first].start_balancer(&config);
    wait_until("keepalived finds it again", || pair[first].answers().ends_with(&[true]));

    assert_eq!((holder(&site), moves()), (first, before));
    stream.assert_none_lost("a restart");
    held.assert_alive();
}

#[test]
fn a_held_address_moves_without_the_router_asking() {
    let site = pair();
    let [lb1, lb2] = [0, 1].map(|at| &site.balancers[at]);
    // The router now changes an entry only when it is told to.
    for family in ["ipv4", "ipv6"] {
        site.router.sysctl(&format!("net.{family}.neigh.lan.delay_first_probe_time"), 3600);
    }
    let _fleet = Fleet::start(&site, &fleet::config(&site, ON_LINK_VIP, "none"));
    lb2.lodestone("withdraw");
    for balancer in [lb1, lb2] {
        balancer.write("held.toml", fleet::config(&site, ON_LINK_VIP, "address"));
        balancer.lodestone("apply held.toml");
    }
    assert_eq!(holder(&site), 0);
    let mut held = Held::open(&site, ON_LINK_VIP, 20);

    lb1.lodestone("withdraw");
    fleet::unplug(&site, lb1);
    lb2.lodestone("announce");
    let mac = lb2.mac("eth0").map(|byte| format!("{byte:02x}")).join(":");
    wait_until("the router has the new MAC for both VIPs", || {
        let entry = |vip| site.router.sh(&format!("ip neighbour show {vip}"));
        ON_LINK_VIP.both().into_iter().all(|vip| entry(vip).contains(&mac))
    });
    held.assert_alive();
}
