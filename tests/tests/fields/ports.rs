//! Port ranges, `*` and `except_ports`.

use lb_tests::{Family, Nginx, Site, UdpEcho, VIP, http};

use crate::{
    client::{echo, udp_socket},
    rig::{b, pool, start_agents},
};

#[test]
fn the_most_specific_listen_wins_and_an_excepted_port_goes_to_a_wider_one_or_the_host() {
    let expected = [
        (1, "b1"),
        (22, "lb1"),
        (7999, "b1"),
        (8000, "b2"),
        (8049, "b2"),
        (8050, "b3"),
        (8060, "b1"),
        (8099, "b2"),
        (8100, "b1"),
        (65535, "b1"),
    ];
    let site = Site::builder().backends(3).build();
    let lb = site.balancer();
    let mut config = site.config_head();
    for (number, ports, more) in [
        (1, "*", "except_ports = [22, \"32768-60999\"]"),
        (2, "8000-8099", "except_ports = [8060]\nforward = \"ipip\""),
        (3, "8050", "forward = \"l2\""),
    ] {
        let listen = ["tcp", "udp"].map(|protocol| {
            [format!("{}:{ports}/{protocol}", VIP.v4), format!("[{}]:{ports}/{protocol}", VIP.v6)]
        });
        let listen = listen.as_flattened();
        config +=
            &format!("[service.s{number}]\nlisten = {listen:?}\npool = \"p{number}\"\n{more}\n");
        config += &pool(&format!("p{number}"), &[b(number)], "");
    }
    let _agents = start_agents(&site.backends, &config);
    lb.add_address("lo", &format!("{}/32", VIP.v4));
    lb.add_address("lo", &format!("{}/128", VIP.v6));
    let mut servers = Vec::new();
    for host in site.backends.iter().chain([lb]) {
        // Every backend could answer on every port, so only the balancer decides.
        let ports = expected.iter().map(|(port, _)| *port);
        let ports: Vec<_> = ports.filter(|&port| host.name() != "lb1" || port == 22).collect();
        let listens = ports.iter().map(|port| format!("listen {port}; listen [::]:{port};"));
        let addresses = ports.iter().flat_map(|&port| Family::BOTH.map(|it| VIP.port(it, port)));
        let echoes: Vec<_> = addresses.map(|address| UdpEcho::start(host, address)).collect();
        servers.push((Nginx::start_with(host, &listens.collect::<String>()), echoes));
    }
    let _daemon = lb.start_balancer(&config);
    lb.wait_until_all_up();

    for (port, host) in expected {
        for server in Family::BOTH.map(|family| VIP.port(family, port)) {
            assert_eq!(http::get(&site.client, server).unwrap().backend, host, "{server}");
            assert_eq!(echo(&udp_socket(&site.client, server), b"hello"), host, "{server}");
        }
    }
}
