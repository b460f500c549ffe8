//! Health checks take the clients' road.

use lb_tests::{Family, Nginx, Site, UdpEcho, VIP};

use crate::serving::{FAST_CHECK, Serving};

const TIMING: &str = "interval = \"200ms\", timeout = \"200ms\", rise = 1, fall = 3";

#[test]
fn a_backend_is_up_only_if_it_answers_on_the_vip_in_every_mode() {
    for forward in ["gue", "ipip", "fou", "gre", "l2"] {
        let site = Site::builder().backends(2).build();
        let (lb, good, unwrapped) = (site.balancer(), &site.backends[0], &site.backends[1]);
        let config = site.config(
            &site.backend_ips(Family::V4),
            &format!("forward = {forward:?}"),
            FAST_CHECK,
        );
        let _agent = good.start_agent(&config);
        let _only_on_the_vips = Family::BOTH.map(|family| {
            lb_tests::wait_for("the agent holds the VIP", || {
                good.run(|| std::net::TcpListener::bind(VIP.port(family, 80))).ok()
            })
        });
        let _on_its_own_address = Nginx::start(unwrapped);
        let _daemon = lb.start_balancer(&config);
        lb.wait_for_state("web", good.ip.v4, "up");
        lb.wait_for_state("web", unwrapped.ip.v4, "down");
    }
}

#[test]
fn a_long_reply_reaches_an_http_check() {
    let site = Site::builder().routed_backends(1).mtu(1280).build();
    let check = format!(
        "check = {{ type = \"http\", path = \"/files/long\", expect = \"end\", {TIMING} }}"
    );
    let config = site.config(&site.backend_ips(Family::V6), "", &check);
    let server = Nginx::start(&site.backends[0]);
    std::fs::write(server.file("long"), "-".repeat(20_000) + "end").unwrap();
    let _running = (site.backends[0].start_agent(&config), site.balancer().start_balancer(&config));
    site.balancer().wait_until_all_up();
}

#[test]
fn checks_wait_for_room_in_a_full_transmit_queue() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), &site.backends[0]);
    // Each is sent once, and differs from the others. A ping that is lost is not sent again.
    let ping = |minutes| format!("{{ type = 'ping', interval = '{minutes}m', timeout = '10m' }},");
    let checks = format!("check = [{}]", (50..58).map(ping).collect::<String>());
    let config = site.config(&[backend.ip.v4.into()], "", &checks);
    let mut agent = backend.start_agent(&config);
    agent.wait_for_log("this host is a backend");
    // Of sixteen pings in an instant, about half find no room.
    lb.sh("tc qdisc add dev eth0 root tbf rate 100kbit burst 500 limit 500");
    let _daemon = lb.start_balancer(&config);
    lb.wait_for_state("web", backend.ip.v4, "up");
}

#[test]
fn a_udp_check_hears_echoes_and_port_unreachable() {
    for family in Family::BOTH {
        let site = Site::builder().backends(1).build();
        let (lb, backend) = (site.balancer(), &site.backends[0]);
        let vip = VIP.port(family, 53);
        let config = format!(
            "{}[service.dns]\nlisten = [\"{vip}/udp\"]\npool = \"dns\"\n\
             [pool.dns]\nbackends = [\"{}\"]\ncheck = [{{ type = \"udp\", {TIMING} }}, {{ type = \"ping\", {TIMING} }}]",
            site.config_head(),
            backend.ip.v4
        );
        let echo = UdpEcho::start(backend, vip);
        let _serving = Serving::start(&site, &config);
        drop(echo);
        lb.wait_for_status("the port is closed", |status| {
            status.0.to_string().contains("port closed")
        });
    }
}
