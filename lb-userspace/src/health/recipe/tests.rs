use super::*;
use crate::config::{Fleet, HttpCheck, Node, Pool};

const GUE: Forward = Forward::Gue;
const NAT: Forward = Forward::Nat;

#[test]
fn each_family_and_forward_mode_is_probed_once() {
    let v4 = ["192.0.2.10:443/tcp", "192.0.2.10:80/tcp", "192.0.2.11:80/tcp"];
    let services: [(_, &[_]); 3] =
        [(GUE, &v4), (GUE, &["[2001:db8::10]:53/udp"]), (Forward::Ipip, &["192.0.2.12:81/tcp"])];
    let expected = ["tcp Gue 192.0.2.10 80", "tcp Ipip 192.0.2.12 81", "udp Gue 2001:db8::10 53"];
    assert_eq!(probes(&services, None, "10.0.2.1:9"), expected);
}

#[test]
fn a_check_picks_the_listen_of_its_protocol_and_port() {
    let listens = ["192.0.2.10:22/tcp", "192.0.2.11:80/tcp", "192.0.2.12:5353/udp"];
    let services: [(_, &[_]); 2] = [(GUE, &listens), (GUE, &["[2001:db8::10]:7/udp"])];
    let dns = Check::new(CheckKind::Dns { query: "example.com".into(), expect: None });
    let on_port = Check { port: Some(8080), ..http() };
    assert_eq!(
        probes(&services, Some(vec![http(), dns, on_port]), "10.0.2.1"),
        [
            "http Gue 192.0.2.11 80",
            "dns Gue 192.0.2.12 5353",
            "dns Gue 2001:db8::10 7",
            "http Gue 192.0.2.10 8080",
            "http Gue 2001:db8::10 8080",
        ]
    );
}

#[test]
fn nat_is_probed_directly_on_the_port_of_the_check_the_backend_or_the_listen() {
    let services: [(_, &[_]); 1] = [(NAT, &["192.0.2.10:80/tcp"])];
    let on_port = Some(vec![Check { port: Some(9), ..http() }]);
    assert_eq!(probes(&services, on_port, "10.0.2.1:8080"), ["http direct 10.0.2.1 9"]);
    assert_eq!(probes(&services, None, "10.0.2.1:8080"), ["tcp direct 10.0.2.1 8080"]);
    assert_eq!(probes(&services, None, "10.0.2.1"), ["tcp direct 10.0.2.1 80"]);
}

#[test]
fn ranges_are_pinged_unless_something_suggests_a_port() {
    let tcp = || Some(vec![Check::new(CheckKind::Tcp)]);
    let (range, any) = ("192.0.2.10:8000-8099/tcp", "192.0.2.10:*/tcp");
    for (listen, forward, checks, expected) in [
        (range, GUE, None, "ping Gue 192.0.2.10 0"),
        (any, GUE, None, "ping Gue 192.0.2.10 0"),
        (range, GUE, tcp(), "tcp Gue 192.0.2.10 8000"),
        (any, GUE, tcp(), "ping Gue 192.0.2.10 0"),
        (any, GUE, Some(vec![http()]), "http Gue 192.0.2.10 80"),
        (any, NAT, None, "tcp direct 10.0.2.1 9"),
    ] {
        assert_eq!(probes(&[(forward, &[listen])], checks, "10.0.2.1:9"), [expected]);
    }
}

#[test]
fn a_pool_without_a_service_is_probed_directly() {
    assert_eq!(probes(&[], None, "10.0.2.1:8080"), ["tcp direct 10.0.2.1 8080"]);
    assert_eq!(probes(&[], None, "10.0.2.1"), ["ping direct 10.0.2.1 0"]);
    assert_eq!(probes(&[], Some(vec![http()]), "10.0.2.1"), ["http direct 10.0.2.1 80"]);
    assert!(probes(&[], Some(vec![]), "10.0.2.1").is_empty());
}

#[test]
fn a_backend_on_this_host_is_dialled_at_the_vip() {
    let recipe = Recipe::new(&config(&[(GUE, &["192.0.2.10:80/tcp"])], None), "web", |_| true);
    assert_eq!(show(&recipe, "10.0.2.1:9", true), ["tcp direct 192.0.2.10 80"]);
}

#[test]
fn a_family_that_is_ruled_out_never_leaves_a_pool_unchecked() {
    let (v4, v6) = ("192.0.2.10:80/tcp", "[2001:db8::10]:81/tcp");
    for (listens, expected) in
        [(&[v4, v6][..], "tcp Gue 192.0.2.10 80"), (&[v6], "tcp direct 10.0.2.1 81")]
    {
        let recipe = Recipe::new(&config(&[(GUE, listens)], None), "web", |vip| vip.is_ipv4());
        assert_eq!(show(&recipe, "10.0.2.1", false), [expected]);
    }
}

fn http() -> Check {
    Check::new(CheckKind::Http(HttpCheck::default()))
}

fn config(services: &[(Forward, &[&str])], checks: Option<Vec<Check>>) -> Config {
    let services = services.iter().enumerate().map(|(number, &(forward, listens))| {
        let listens = listens.iter().map(|listen| listen.parse().unwrap()).collect();
        (number.to_string(), Service { forward, ..Service::new(listens, "web") })
    });
    Config {
        node: Node::default(),
        fleet: Fleet::default(),
        services: services.collect(),
        pools: [("web".into(), Pool { checks, ..Pool::default() })].into(),
        ..Config::default()
    }
}

fn probes(
    services: &[(Forward, &[&str])],
    checks: Option<Vec<Check>>,
    backend: &str,
) -> Vec<String> {
    show(&Recipe::new(&config(services, checks), "web", |_| true), backend, false)
}

fn show(recipe: &Recipe, backend: &str, local: bool) -> Vec<String> {
    let backend = backend.parse().unwrap();
    let probes = &recipe.probes([backend], |_| local)[&backend];
    assert_eq!(probes.len(), recipe.checks().len());
    let show = |probe: &Probe| {
        let road = match &probe.target {
            Target::Direct(_) => "direct".into(),
            Target::Tunnel(tunnel) => format!("{:?}", tunnel.forward),
        };
        format!("{} {road} {} {}", probe.kind.name(), probe.target.address(), probe.port)
    };
    probes.iter().map(show).collect()
}
