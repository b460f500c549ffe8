//! Balancers and backends on bonds of two.

use lb_tests::{Family, Host, Nginx, Site, VIP, http::Connection, wait_until};

use crate::rig::{self, Service};

const MEMBERS: [&str; 2] = ["eth0", "eth1"];

#[test]
fn a_flow_reaches_one_backend_through_either_member_and_survives_the_loss_of_one() {
    let mut site = Site::builder().balancers(0).backends(2).build();
    let host = site.lab.host("lb1");
    // The switch listens on both ports and sends on the one that it is told to.
    let switch = "mode active-backup all_slaves_active 1";
    add_bond(&host, "mode balance-xor xmit_hash_policy layer3+4", &site.router, switch);
    site.router.sh("ip link set lb1-bond master lan");
    let balancer = rig::join_lan(&site, host, "bond0", 11);
    site.route_vips(&[&balancer]);
    site.balancers.push(balancer.clone());

    let services = [Service::web(site.backend_ips(Family::V4))];
    let config = rig::config(&site, &["eth0"], &services);
    let start = |backend| (Nginx::start(backend), rig::start_agent(backend, &config));
    let _running: Vec<_> = site.backends.iter().map(|backend| start(&backend.host)).collect();
    let _daemon = balancer.start_balancer(&rig::config(&site, &["bond0"], &services));
    balancer.wait_until_all_up();

    let mut flows = Flows::open(&site, 8);
    for member in MEMBERS {
        site.router.sh(&format!("ip link set lb1-bond type bond active_slave lb1-{member}"));
        let before = site.router.statistic(&format!("lb1-{member}"), "tx_bytes");
        flows.assert_unmoved();
        let sent = site.router.statistic(&format!("lb1-{member}"), "tx_bytes") - before;
        assert!(sent > 200_000, "{member} carried {sent} bytes of the uploads");
    }
    lose_each_member(&site, &[&balancer], &mut flows);
}

#[test]
fn a_balancer_and_an_agent_work_on_a_vlan_of_an_lacp_bond() {
    const LACP: &str = "mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4";
    let mut site = Site::builder().balancers(0).build();
    let [balancer, backend] = [("lb1", 11), ("b1", 101)].map(|(name, number)| {
        let host = site.lab.host(name);
        add_bond(&host, LACP, &site.router, LACP);
        rig::add_vlan(&host, "bond0", 3);
        rig::add_vlan(&site.router, &format!("{name}-bond"), 3);
        site.router.sh(&format!("ip link set {name}-bond.3 master lan"));
        rig::join_lan(&site, host, "bond0.3", number)
    });
    site.route_vips(&[&balancer]);
    site.balancers.push(balancer.clone());

    let services = [Service::web(vec![backend.ip.v6.into()])];
    let config = rig::config(&site, &["bond0.3"], &services);
    let _running = (Nginx::start(&backend), rig::start_agent(&backend, &config));
    let _daemon = balancer.start_balancer(&config);
    balancer.wait_until_all_up();
    assert_eq!(services[0].transfer(&site.client), ["b1", "b1"]);
    lose_each_member(&site, &[&balancer, &backend], &mut Flows::open(&site, 4));
}

/// Open connections of both families, each with the name of its backend.
struct Flows(Vec<(Connection, String)>);

impl Flows {
    fn open(site: &Site, count: usize) -> Self {
        let open = |family| {
            let mut connection = Connection::open(&site.client, VIP.port(family, 80)).unwrap();
            let backend = connection.backend().unwrap();
            (connection, backend)
        };
        Self(Family::BOTH.into_iter().cycle().take(count).map(open).collect())
    }

    #[track_caller]
    fn assert_unmoved(&mut self) {
        for (connection, backend) in &mut self.0 {
            assert_eq!(connection.backend().unwrap(), *backend);
        }
        for (connection, backend) in &mut self.0[..2] {
            assert_eq!(rig::upload(connection, "a bond").backend, *backend);
        }
    }
}

/// `bond0` on the host faces `HOST-bond` on the switch.
fn add_bond(host: &Host, options: &str, switch: &Host, switch_options: &str) {
    let ports = MEMBERS.map(|member| format!("{}-{member}", host.name()));
    for (member, port) in MEMBERS.iter().zip(&ports) {
        host.wire(member, switch, port, 1500);
    }
    let enslave = |host: &Host, bond: &str, options: &str, [one, other]: [&str; 2]| {
        host.sh(&format!(
            "ip link add name {bond} up type bond miimon 100 {options}
             ip link set {one} down; ip link set {one} master {bond}
             ip link set {other} down; ip link set {other} master {bond}"
        ));
    };
    enslave(host, "bond0", options, MEMBERS);
    enslave(switch, &format!("{}-bond", host.name()), switch_options, [&ports[0], &ports[1]]);
}

/// Pulls one cable of each host and puts it back, then the other.
fn lose_each_member(site: &Site, hosts: &[&Host], flows: &mut Flows) {
    let set = |member: &str, state: &str| {
        for host in hosts {
            site.router.sh(&format!("ip link set {}-{member} {state}", host.name()));
            let path = format!("/sys/class/net/{member}/bonding_slave/mii_status");
            wait_until(&format!("the bond sees {member} {state}"), || {
                host.run(|| std::fs::read_to_string(&path)).unwrap().trim() == state
            });
        }
    };
    for member in MEMBERS {
        set(member, "down");
        flows.assert_unmoved();
        set(member, "up");
    }
}
