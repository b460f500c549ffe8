//! Real connections over veth, through the real daemon, agents and nginx.

mod demo;

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, SocketAddr},
};

use lb_tests::{
    Family::{self, V4, V6},
    Host, Nginx, ON_LINK_VIP, Process, Signal, Site, UdpEcho, VIP,
    http::{self, Connection},
    wait_until,
};

const CHECK: &str = r#"check = { type = "http", path = "/health", interval = "500ms", timeout = "450ms", fall = 4 }"#;

/// A site whose backends all run nginx and the agent, behind a balancer that has them up.
struct Running {
    site: Site,
    servers: Vec<Nginx>,
    agents: Vec<Process>,
    daemon: Process,
}

impl Running {
    fn start(site: Site, config: &str) -> Self {
        let servers = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
        let agents = site.backends.iter().map(|backend| backend.start_agent(config)).collect();
        let daemon = site.balancer().start_balancer(config);
        site.balancer().wait_until_all_up();
        Self { site, servers, agents, daemon }
    }

    /// `backends` hosts, of which the first `members` are in the pool.
    fn with_members(members: usize, backends: u8) -> Self {
        let site = Site::builder().backends(backends).build();
        let config = site.config(&site.backend_ips(V4)[..members], "", CHECK);
        Self::start(site, &config)
    }

    /// Who answers enough new connections that a member is all but sure to get one.
    fn answering(&self) -> Vec<String> {
        http::spread(&self.site.client, web(V4), 100).into_keys().collect()
    }

    fn hold_connections(&self) -> Vec<(String, Connection)> {
        let open = |family| {
            let mut connection = Connection::open(&self.site.client, web(family)).unwrap();
            (connection.backend().unwrap(), connection)
        };
        Family::BOTH.into_iter().cycle().take(100).map(open).collect()
    }
}

fn web(family: Family) -> SocketAddr {
    VIP.port(family, 80)
}

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Uploads `data`, and downloads it again from the same backend.
fn round_trip(connection: &mut Connection, data: &[u8]) {
    assert!(matches!(connection.put("/files/data", data).unwrap().status, 201 | 204));
    // Not assert_eq, which would print them.
    assert!(connection.get("/files/data").unwrap().body == data, "the data changed on its way");
}

fn serves_every_family(forward: &str, backend_family: Family) {
    let site = Site::builder().backends(1).routed_backends(1).build();
    let service = format!("forward = {forward:?}");
    let config = site.config(&site.backend_ips(backend_family), &service, CHECK);
    let running = Running::start(site, &config);
    let (client, data) = (&running.site.client, random_bytes(200_000));
    for family in Family::BOTH {
        let mut reached = BTreeSet::new();
        for _ in 0..40 {
            let mut connection = Connection::open(client, web(family)).unwrap();
            let reply = connection.get("/").unwrap();
            assert_eq!(reply.client, client.ip.of(family));
            if reached.insert(reply.backend) {
                round_trip(&mut connection, &data);
            }
        }
        assert_eq!(Vec::from_iter(reached), ["b1", "b2"], "{family:?}");
    }
}

#[test]
fn gue_carries_both_families_to_ipv4_backends() {
    serves_every_family("gue", V4);
}

#[test]
fn gue_carries_both_families_to_ipv6_backends() {
    serves_every_family("gue", V6);
}

#[test]
fn ipip_carries_both_families_to_ipv4_backends() {
    serves_every_family("ipip", V4);
}

#[test]
fn ipip_carries_both_families_to_ipv6_backends() {
    serves_every_family("ipip", V6);
}

#[test]
fn a_hundred_megabytes_arrive_intact_and_replies_bypass_the_balancer() {
    const SIZE: u64 = 100_000_000;
    let running = Running::with_members(1, 1);
    let (site, data) = (&running.site, random_bytes(SIZE as usize));
    let sent_to_balancer = || site.router.statistic("lb1-eth0", "tx_bytes");
    for family in Family::BOTH {
        let mut connection = Connection::open(&site.client, web(family)).unwrap();
        let before = sent_to_balancer();
        connection.put("/files/big", &data).unwrap();
        let uploaded = sent_to_balancer();
        assert!(uploaded - before > SIZE, "the upload goes through the balancer");
        assert!(fs::read(running.servers[0].file("big")).unwrap() == data);

        assert!(connection.get("/files/big").unwrap().body == data);
        assert!(sent_to_balancer() - uploaded < SIZE / 10, "only acknowledgements go through it");
        fs::remove_file(running.servers[0].file("big")).unwrap();
    }
}

#[test]
fn udp_flows_spread_and_each_stays_with_its_backend() {
    let site = Site::builder().backends(1).routed_backends(1).build();
    let vips = Family::BOTH.map(|family| VIP.port(family, 7));
    let config = site.config(&site.backend_ips(V4), "", "").replace(":80/tcp", ":7/udp");
    let backends = site.backends.iter();
    let _echoes: Vec<_> = backends.flat_map(|b| vips.map(|vip| UdpEcho::start(b, vip))).collect();
    let running = Running::start(site, &config);

    let client = &running.site.client;
    for (family, vip) in Family::BOTH.into_iter().zip(vips) {
        let mut reached = BTreeSet::new();
        for _ in 0..40 {
            // Connected, so that it takes replies only from the VIP.
            let socket = client.udp(client.ip.port(family, 0));
            socket.connect(vip).unwrap();
            let ask = || {
                let mut reply = [0; 64];
                socket.send(b"hello").unwrap();
                let length = socket.recv(&mut reply).unwrap();
                String::from_utf8_lossy(&reply[..length]).into_owned()
            };
            let first = ask();
            assert_eq!([ask(), ask()], [first.clone(), first.clone()]);
            reached.insert(first);
        }
        assert_eq!(Vec::from_iter(reached), ["b1 hello", "b2 hello"]);
    }
}

#[test]
fn other_traffic_reaches_the_balancer_itself() {
    let running = Running::with_members(1, 1);
    let (client, balancer) = (&running.site.client, running.site.balancer());
    let _server = Nginx::start(balancer);
    for family in Family::BOTH {
        let mut connection = Connection::open(client, balancer.ip.port(family, 80)).unwrap();
        assert_eq!(connection.backend().unwrap(), "lb1");
        round_trip(&mut connection, &random_bytes(200_000));
        assert_eq!(http::get(client, web(family)).unwrap().backend, "b1");
    }
}

#[test]
fn a_backend_added_by_grpcurl_takes_traffic() {
    let running = Running::with_members(1, 2);
    let (balancer, new) = (running.site.balancer(), running.site.backends[1].ip.v4);
    assert_eq!(running.answering(), ["b1"]);

    balancer.sh(&format!(
        r#"grpcurl -plaintext -d '{{"pool": "web", "address": "{new}"}}' \
           unix://{} lodestone.v1.Balancer/AddBackend"#,
        balancer.socket().display()
    ));
    balancer.wait_for_state("web", new, "up");
    assert_eq!(running.answering(), ["b1", "b2"]);
}

/// The window is counted in probes, which a slow machine cannot stretch.
#[test]
fn a_killed_backend_leaves_within_its_check_window_and_comes_back() {
    const FALL: u64 = 4;
    let mut running = Running::with_members(2, 2);
    let (balancer, victim) = (running.site.balancer().clone(), running.site.backends[1].clone());
    // Counts the resets that answer a SYN, for one of the two VIPs that are probed.
    victim.sh("nft 'add table inet probes
        add chain inet probes output { type filter hook output priority 0; }
        add rule inet probes output meta nfproto ipv4 tcp flags rst tcp sequence 0 counter'");
    let refused = || {
        let rules = victim.sh("nft list table inet probes");
        let count = rules.split_whitespace().skip_while(|word| *word != "packets").nth(1);
        count.unwrap().parse::<u64>().unwrap()
    };

    running.servers.pop();
    // One more proves that the daemon has had the last result.
    wait_until("the window's probes are refused", || refused() > FALL);
    assert_eq!(balancer.status().state("web", victim.ip.v4), Some("down"));
    assert_eq!(running.answering(), ["b1"]);

    let _server = Nginx::start(&victim);
    balancer.wait_for_state("web", victim.ip.v4, "up");
    assert_eq!(running.answering(), ["b1", "b2"]);
}

#[test]
fn open_connections_survive_adding_and_draining_backends() {
    let running = Running::with_members(2, 4);
    let (balancer, ips) = (running.site.balancer(), running.site.backend_ips(V4));
    let mut held = running.hold_connections();
    let all_survive = |held: &mut Vec<(String, Connection)>| {
        for (backend, connection) in held {
            assert_eq!(&connection.backend().unwrap(), backend);
        }
    };

    for new in &ips[2..] {
        balancer.lodestone(&format!("backend add web {new}"));
    }
    balancer.wait_until_all_up();
    assert_eq!(running.answering(), ["b1", "b2", "b3", "b4"]);
    all_survive(&mut held);

    held.extend(running.hold_connections());
    for old in [ips[0], ips[2]] {
        balancer.lodestone(&format!("backend drain web {old}"));
    }
    assert_eq!(running.answering(), ["b2", "b4"]);
    all_survive(&mut held);
    assert_eq!(balancer.status().state("web", ips[0]), Some("draining"));

    balancer.lodestone(&format!("backend enable web {}", ips[0]));
    assert_eq!(running.answering(), ["b1", "b2", "b4"]);
    all_survive(&mut held);

    drop(held);
    balancer.wait_for_state("web", ips[2], "drained");
}

#[test]
fn flags_alone_serve_an_on_link_vip_with_the_printed_agent_command() {
    let site = Site::builder().backends(2).build();
    let (balancer, vip) = (site.balancer(), ON_LINK_VIP.port(V4, 80));
    let _servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let flag = |ip: &IpAddr| format!(" --backend {ip}");
    let backends: String = site.backend_ips(V4).iter().map(flag).collect();
    let mut daemon =
        balancer.spawn_lodestone(&format!("run --interface eth0 --listen {vip}/tcp{backends}"));

    let line = daemon.wait_for_log("lodestone agent ");
    let command = &line[line.find("lodestone agent ").unwrap()..];
    let _agents: Vec<_> = site.backends.iter().map(|b| b.spawn_sh("agent", command)).collect();
    wait_until("the daemon is ready", || balancer.try_lodestone("ready").succeeded());
    balancer.wait_until_all_up();

    assert_eq!(Vec::from_iter(http::spread(&site.client, vip, 40).into_keys()), ["b1", "b2"]);
    let neighbour = site.router.sh(&format!("ip neighbour show {}", vip.ip()));
    assert!(neighbour.contains(balancer.sh("cat /sys/class/net/eth0/address").trim()));
}

/// All that `run` or `agent` might change on a host.
fn snapshot(host: &Host) -> String {
    host.sh("ip -brief address; ip link; ip rule; ip -6 rule
        ip route show table all; ip -6 route show table all
        tc qdisc; bpftool net; ethtool -k eth0; find /sys/fs/bpf -type f
        grep -rs . /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf || true")
}

fn everything_is_undone_after(end: impl Fn(&mut Running)) {
    let site = Site::builder().backends(1).build();
    let hosts = [site.balancer().clone(), site.backends[0].clone()];
    let before = hosts.each_ref().map(|host| snapshot(host));
    let config = site.config(&site.backend_ips(V4), r#"announce = "address""#, CHECK);
    let mut running = Running::start(site, &config);
    assert_eq!(running.answering(), ["b1"]);
    for (host, before) in hosts.iter().zip(&before) {
        assert_ne!(&snapshot(host), before);
    }

    end(&mut running);
    for (host, before) in hosts.iter().zip(&before) {
        let after = snapshot(host);
        let [before, after] = [before, &after].map(|text| text.lines().collect::<BTreeSet<_>>());
        let changed: Vec<_> = before.symmetric_difference(&after).collect();
        assert!(changed.is_empty(), "on {}: {changed:#?}", host.name());
    }
}

#[test]
fn forwarding_outlives_a_crash_and_detach_undoes_everything() {
    everything_is_undone_after(|running| {
        running.daemon.stop(Signal::SIGKILL);
        running.agents[0].stop(Signal::SIGKILL);
        assert_eq!(running.answering(), ["b1"]);
        running.site.balancer().lodestone("detach");
        running.site.backends[0].lodestone("detach");
    });
}

#[test]
fn detach_ends_a_running_daemon_and_agent_and_undoes_everything() {
    everything_is_undone_after(|running| {
        running.site.balancer().lodestone("detach");
        running.site.backends[0].lodestone("detach");
        assert!(running.daemon.wait().success() && running.agents[0].wait().success());
    });
}

#[test]
fn ctrl_c_undoes_everything() {
    everything_is_undone_after(|running| {
        assert!(running.daemon.stop(Signal::SIGINT).success());
        assert!(running.agents[0].stop(Signal::SIGINT).success());
    });
}

#[test]
fn the_vip_stays_while_the_last_backend_finishes_and_a_mode_change_is_refused() {
    let site = Site::builder().backends(1).build();
    let config = site.config(&site.backend_ips(V4), "announce = 'address'", "");
    let running = Running::start(site, &config);
    let (site, balancer) = (&running.site, running.site.balancer());
    let mut held = Connection::open(&site.client, web(V4)).unwrap();
    held.backend().unwrap();
    let holds_vip = || balancer.sh("ip address show dev eth0").contains(&VIP.v4.to_string());

    balancer.write("generic.toml", config.replace("[node]", "[node]\nxdp_mode = 'generic'"));
    let (program, refusal) =
        (balancer.xdp_program("eth0"), balancer.try_lodestone("apply generic.toml"));
    assert!(refusal.stderr.contains("lodestone detach"), "{refusal:?}");
    assert_eq!(balancer.xdp_program("eth0"), program);

    balancer.lodestone(&format!("backend remove web {}", site.backends[0].ip.v4));
    balancer.lodestone("ready");
    held.backend().unwrap();
    assert!(holds_vip());
    drop(held);
    wait_until("the VIP is withdrawn", || !holds_vip());
}

#[test]
fn an_upgrade_still_asks_the_agents_of_a_pool_that_its_service_has_left() {
    let site = Site::builder().backends(2).build();
    let ips = site.backend_ips(V4);
    let blue = site.config(&ips[..1], "", "")
        + &format!("[pool.green]\nbackends = ['{}']\ncheck = 'none'\n", ips[1]);
    let running = Running::start(site, &blue);
    let balancer = running.site.balancer();
    let mut held = Connection::open(&running.site.client, web(V4)).unwrap();
    assert_eq!(held.backend().unwrap(), "b1");

    balancer.write("green.toml", blue.replace("pool = \"web\"", "pool = 'green'"));
    balancer.lodestone("apply green.toml");
    balancer.lodestone("upgrade");
    balancer.wait_for_status("the former pool's agent reports", |status| {
        status.backend("web", ips[0]).is_some_and(|backend| backend["agent"]["connections"] == 1)
    });
    assert_eq!(held.backend().unwrap(), "b1");
}
