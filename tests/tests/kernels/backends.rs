//! Every mode, with clients and backends of either family.

use lb_tests::{Family, Machine, Nginx, Site, VIP, http};

use crate::rig::{self, Service};

const MODES: [&str; 5] = ["gue", "fou", "ipip", "gre", "l2"];

/// Each backend is told of its own services alone, so no command for one mode or family can
/// make up for one that another lacks.
#[test]
fn stock_linux_serves_every_mode_after_the_printed_commands() {
    let site = Site::builder().backends(2 * MODES.len() as u8 + 2).build();
    let mut hosts = site.backends.iter();
    let mut ports = 8000..;
    let mut cases = Vec::new();
    let mut add_case = |modes: &[&'static str], vips: &'static [Family], tunnels: &[Family]| {
        let backend = hosts.next().unwrap();
        cases.push((backend, services(backend, modes, vips, tunnels, &mut ports)));
    };
    for mode in MODES {
        add_case(&[mode], &[Family::V4], &[Family::V4]);
        add_case(&[mode], &Family::BOTH, &Family::BOTH);
    }
    add_case(&MODES, &[Family::V6], &Family::BOTH);
    add_case(&MODES, &Family::BOTH, &Family::BOTH);

    let mut config = site.config_head();
    let mut servers = Vec::new();
    for (backend, services) in &cases {
        let own: String = services.iter().map(Service::toml).collect();
        backend.sysctl("net.ipv4.conf.all.rp_filter", 1);
        backend.write("backend.toml", format!("[node]\ninterfaces = [\"eth0\"]\n{own}"));
        let commands = backend.lodestone("agent --config backend.toml --print");
        let output = backend.try_sh(&commands);
        assert!(output.succeeded() && output.stderr.is_empty(), "{commands}\n{output:#?}");
        servers.push(serve(backend, services));
        config += &own;
    }
    let _balancer = site.balancer().start_balancer(&config);
    site.balancer().wait_until_all_up();
    for (backend, services) in &cases {
        assert_served_by(&site, backend, services);
    }
}

#[test]
fn the_agent_serves_every_mode_and_nat_needs_nothing() {
    let site = Site::builder().backends(2).build();
    let [backend, plain] = &site.backends[..] else { unreachable!() };
    backend.sysctl("net.ipv4.conf.all.rp_filter", 1);
    let wrapped = services(backend, &MODES, &Family::BOTH, &Family::BOTH, &mut (8000..));
    let nat = [&[Family::V4], &[Family::V6]].map(|families| Service {
        port: 9000 + families[0] as u16,
        forward: "nat",
        families,
        backends: vec![plain.ip.of(families[0])],
    });
    let config = rig::config(&site, &["eth0"], &wrapped) + &nat[0].toml() + &nat[1].toml();
    let _running = (serve(backend, &wrapped), serve(plain, &nat));
    let _agent = rig::start_agent(backend, &config);

    // With the packet log on, the verifier sees the whole program.
    let balancer = site.balancer();
    let _daemon = balancer.start_balancer_with(&config, "--log-packets");
    balancer.wait_until_all_up();

    assert_served_by(&site, backend, &wrapped);
    for (service, family) in nat.iter().zip(Family::BOTH) {
        let listen = VIP.port(family, service.port);
        let reply = rig::upload(&mut http::Connection::open(&site.client, listen).unwrap(), "nat");
        assert_eq!((reply.backend.as_str(), reply.client), ("b2", balancer.ip.of(family)));
    }
}

/// One for each mode and each family of tunnel.
fn services(
    backend: &Machine,
    modes: &[&'static str],
    vips: &'static [Family],
    tunnels: &[Family],
    ports: &mut impl Iterator<Item = u16>,
) -> Vec<Service> {
    let pairs = modes.iter().flat_map(|mode| tunnels.iter().map(move |tunnel| (*mode, *tunnel)));
    let service = |((forward, tunnel), port)| Service {
        port,
        forward,
        families: vips,
        backends: vec![backend.ip.of(tunnel)],
    };
    pairs.zip(ports).map(service).collect()
}

fn serve(backend: &Machine, services: &[Service]) -> Nginx {
    let listens = services.iter().map(|it| format!("listen {0}; listen [::]:{0};", it.port));
    Nginx::start_with(backend, &listens.collect::<String>())
}

fn assert_served_by(site: &Site, backend: &Machine, services: &[Service]) {
    for service in services {
        assert_eq!(service.transfer(&site.client), vec![backend.name(); service.families.len()]);
    }
}
