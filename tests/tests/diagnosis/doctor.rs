//! `lodestone doctor`, on a site that is broken in one way after another.

use std::collections::BTreeSet;

use lb_tests::{Family, Host, ON_LINK_VIP, Signal, Site, VIP, wait_for};
use serde_json::Value;

use crate::Rig;

const UDP: &str = r#"
[service.time]
listen = ["203.0.113.10:123/udp"]
pool = "time"
forward = "ipip"
[pool.time]
backends = ["10.0.2.102"]
"#;

struct Report(Vec<Value>);

impl Report {
    #[track_caller]
    fn of(host: &Host, arguments: &str) -> Self {
        let output = host.try_lodestone(&format!("doctor --json {arguments}"));
        let json: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
        let report = Self(json["findings"].as_array().unwrap().clone());
        assert_eq!(output.code, Some((!report.faults().is_empty()).into()), "{output:#?}");
        report
    }

    /// Waits until exactly these checks find a fault, and each says how to mend it.
    #[track_caller]
    fn with_faults(host: &Host, arguments: &str, checks: &[&str]) -> Self {
        let mut last = String::new();
        wait_for(&format!("{} has the faults {checks:?}", host.name()), || {
            let report = Self::of(host, arguments);
            let faults: Vec<_> = report.0.iter().filter(|it| it["outcome"] == "fault").collect();
            assert!(faults.iter().all(|it| it["seen"] != "" && it["fix"] != ""), "{faults:?}");
            let text = format!("{faults:?}");
            if std::mem::replace(&mut last, text) != last {
                println!("{}: {last}", host.name());
            }
            (report.faults() == checks.iter().copied().collect()).then_some(report)
        })
    }

    fn faults(&self) -> BTreeSet<&str> {
        let faults = self.0.iter().filter(|finding| finding["outcome"] == "fault");
        faults.filter_map(|finding| finding["check"].as_str()).collect()
    }

    /// The fix of a finding whose subject and value hold `text`.
    #[track_caller]
    fn expect(&self, outcome: &str, check: &str, text: &str) -> &str {
        let found = self.0.iter().find(|it| {
            let [subject, seen] = ["subject", "seen"].map(|key| it[key].as_str().unwrap());
            it["outcome"] == outcome
                && it["check"] == check
                && format!("{subject}: {seen}").contains(text)
        });
        let found =
            found.unwrap_or_else(|| panic!("no {outcome} {check} {text:?} in {:#?}", self.0));
        found["fix"].as_str().unwrap()
    }
}

fn command_in(fix: &str) -> &str {
    fix.split('`').nth(1).expect(fix)
}

/// Breaks the host, and has the doctor's own command mend it.
#[track_caller]
fn mend(host: &Host, arguments: &str, damage: &str, check: &str, seen: &str) {
    host.sh(damage);
    let report = Report::with_faults(host, arguments, &[check]);
    host.sh(command_in(report.expect("fault", check, seen)));
    Report::with_faults(host, arguments, &[]);
}

#[test]
fn each_fault_of_a_running_site_is_found() {
    let mut rig = Rig::start(UDP);
    let [lb, near, far] = [rig.site.balancer(), &rig.site.backends[0], &rig.site.backends[1]]
        .map(|machine| machine.clone());
    let _time = lb_tests::UdpEcho::start(&far, VIP.port(Family::V4, 123));

    let report = wait_for("every road is checked", || {
        let report = Report::with_faults(&lb, "", &[]);
        let mut sizes = report.0.iter().filter(|it| it["check"] == "full size");
        sizes.all(|it| it["outcome"] == "ok").then_some(report)
    });
    assert!(far.lodestone("doctor").contains("as a backend: 0 faults"));
    for road in ["101 in web, tcp to 203.0.113.10:80", "102 in web, tcp to [2001:db8::10]:80"] {
        report.expect("ok", "handshake", road);
        report.expect("ok", "full size", &format!("{road}: 1468 bytes"));
    }
    report.expect("ok", "full size", "udp to 203.0.113.10:123: 1480 bytes");
    report.expect("warning", "service", "web: ready, but it has forwarded no packet");
    // This one is in no pool of the UDP service, and so need not listen for it.
    Report::with_faults(&near, "", &[]).expect("ok", "tunnel", "filters are in place");

    // A link drops large packets silently, and the health checks do not notice.
    near.sh("ip link set dev eth0 mtu 1400");
    let report = Report::with_faults(&lb, "--pool web", &["full size"]);
    report.expect("fault", "full size", "10.0.1.101 in web, tcp to 203.0.113.10:80: small packets");
    near.sh("ip link set dev eth0 mtu 1500");

    // An agent that has been told of another balancer.
    rig.agents[1].stop(Signal::SIGTERM);
    let config = rig.site.config(&rig.site.backend_ips(Family::V4), "", "");
    let _misled = far.start_agent(&config.replace("10.0.1.11", "10.0.1.12"));
    Report::with_faults(&far, "", &["sources"]).expect("fault", "sources", "from 10.0.1.11");
    lb.wait_for_state("web", far.ip.v4, "down");
    let report = Report::with_faults(&lb, "--pool web", &["handshake", "health"]);
    report.expect("fault", "handshake", "10.0.2.102 in web, tcp to 203.0.113.10:80: no answer");
    report.expect("not_checked", "full size", "10.0.2.102");

    // A running agent would repair most of what follows.
    rig.agents[0].stop(Signal::SIGTERM);
    Report::with_faults(&near, "", &[]).expect("warning", "agent", "stopped");
    break_a_backend(&near);
    rig.servers.clear();
    near.sh("tc filter del dev eth0 ingress; ip address del 203.0.113.10/32 dev lo");
    let _elsewhere = near.listen(near.ip.port(Family::V4, 80));
    let report = Report::with_faults(&near, "", &["listener", "tunnel", "vip"]);
    report.expect("fault", "listener", "open only on 10.0.1.101:80");
    report.expect("fault", "tunnel", "incoming filter is gone");

    rig.daemon.stop(Signal::SIGTERM);
    let report = Report::with_faults(&lb, "--config lodestone.toml", &["daemon"]);
    report.expect("fault", "daemon", "forwarding goes on");
    let elsewhere = "--pin-dir /sys/fs/bpf/other --config lodestone.toml";
    Report::with_faults(&lb, elsewhere, &["daemon", "program"]);
}

fn break_a_backend(host: &Host) {
    let mend = |damage: &str, check, seen| mend(host, "", damage, check, seen);
    mend("ip address del 203.0.113.10/32 dev lo", "vip", "does not hold it");
    mend("ip address del 2001:db8::10/128 dev lo", "vip", "does not hold it");
    mend("ip link set dev eth0 mtu 1300", "mtu", "1300, and IPv6 clients need 1312");

    host.sh("ip link add eth1 up type veth peer name eth2; ip link set eth2 up
         ip address add 10.9.0.2/24 dev eth1; ip route replace default via 10.9.0.1");
    let strict = "sysctl -w net.ipv4.conf.eth0.rp_filter=0 net.ipv4.conf.all.rp_filter=1";
    mend(strict, "rp_filter", "all = 1 and eth0 = 0; the larger applies");
    host.sh("ip link del eth1");
    Report::of(host, "").expect("warning", "route", "IPv4: no default route");
    host.sh("ip route add default via 10.0.1.1");

    let firewall = |policy: &str, rules: &str| {
        let rules = format!(
            "flush ruleset\ntable inet wall {{
                 set ports {{ type inet_service; flags interval; elements = {{ 22, 70-90 }}; }}
                 chain web {{\n tcp dport @ports counter drop\n }}
                 chain input {{
                     type filter hook input priority 0; policy {policy};
                     ct state established,related accept
                     iifname \"lo\" accept
                     meta l4proto {{ icmp, ipv6-icmp }} accept
                     {rules}
                 }}
             }}\n"
        );
        format!("nft -f {}", host.write("rules.nft", rules).display())
    };
    mend(&firewall("accept", "jump web"), "firewall", "of inet wall web drops it");
    mend(&firewall("drop", "tcp dport 80 accept"), "firewall", "reports on eth0: the policy");
    host.sh(&firewall("accept", "ip saddr 192.0.2.0/24 drop"));
    Report::with_faults(host, "", &[]).expect("not_checked", "firewall", "may drop it");
    host.sh("nft flush ruleset");
}

#[test]
fn a_host_on_which_nothing_runs_is_examined_by_its_config() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), &site.backends[0]);
    let state =
        || lb.sh("ip -4 address; ip neighbour show dev eth0 to 10.0.0.0/8; ls -R /sys/fs/bpf .");
    let flags = format!("--interface eth0 --listen {}:80/tcp", ON_LINK_VIP.v4);
    let report = Report::with_faults(lb, &flags, &["daemon"]);
    report.expect("warning", "arp", "on the subnet of eth0, and not held here");
    report.expect("not_checked", "handshake", "only a daemon");

    let backends = ["10.0.1.101", "10.0.1.102", "10.0.1.103", "10.7.0.1", "10.8.0.1"];
    let config = site.config(&backends.map(|it| it.parse().unwrap()), "", "");
    let config = config.replace("[\"eth0\"]", "[\"eth0\", \"br0\", \"eth9\"]");
    lb.write("lodestone.toml", config.replace("\"10.0.1.11\", ", ""));
    lb.sh("ip link add br0 type bridge; ip route add unreachable 10.7.0.0/16
         ip route add 10.8.0.0/16 via 10.0.1.1 mtu 1300
         ip neighbour replace 10.0.1.1 dev eth0 lladdr 02:00:00:00:00:01
         ip neighbour replace 10.0.1.102 dev eth0 nud failed extern_learn");
    let before = state();
    let faults = ["daemon", "driver", "interface", "mtu", "neighbour", "route", "sources"];
    let report = Report::with_faults(lb, "--config lodestone.toml", &faults);
    report.expect("fault", "driver", "br0: bridge, which has no native XDP");
    report.expect("fault", "interface", "br0: down");
    report.expect("fault", "interface", "there is no interface \"eth9\"");
    report.expect("fault", "route", "10.7.0.1: this host has no route");
    report.expect("fault", "neighbour", "10.0.1.102 does not answer ARP");
    report.expect("not_checked", "neighbour", "10.0.1.103");
    report.expect("fault", "mtu", "10.8.0.1: 1300 leaves 1268 under gue");
    report.expect("ok", "queues", "eth0");
    assert_eq!(state(), before);

    lb.write("bad.toml", "[node]\ninterfacs = [\"eth0\"]");
    Report::with_faults(lb, "--config bad.toml", &["config", "daemon"]);
    let unprivileged = lb.try_sh("setpriv --bounding-set -all lodestone doctor").stdout;
    for part in ["lacks CAP_BPF", "not checked  firewall"] {
        assert!(unprivileged.contains(part), "{unprivileged}");
    }

    // A backend without the agent, which holds an on-link VIP and answers for it.
    let _server = backend.listen("0.0.0.0:80".parse().unwrap());
    backend.sh(&format!("ip address add {}/32 dev lo", ON_LINK_VIP.v4));
    let report = Report::with_faults(backend, &flags, &["arp", "tunnel"]);
    report.expect("fault", "tunnel", "nothing unwraps UDP port 6080");
    backend.sh(command_in(report.expect("fault", "arp", "arp_ignore = 0")));
    backend.sh(command_in(report.expect("fault", "arp", "arp_announce = 0")));
    Report::with_faults(backend, &format!("{flags} --forward l2"), &[]);
}

#[test]
fn the_manual_lists_every_reason() {
    let page = include_str!("../../../docs/troubleshooting.md");
    let [balancer, agent] = ["### On a balancer", "### On an agent"].map(|heading| {
        let table =
            page.split_once(heading).unwrap().1.lines().skip_while(|it| !it.starts_with("| `"));
        let rows = table.take_while(|line| line.starts_with("| `"));
        rows.map(|row| row.split('|').skip(1).take(3).collect::<String>()).collect::<Vec<_>>()
    });
    macro_rules! rows {
        ($reasons:expr) => {{
            let rows = $reasons.iter().map(|it| (it.name(), it.verdict().name(), it.meaning()));
            rows.map(|(name, verdict, why)| format!(" `{name}`  {verdict}  {why} "))
                .collect::<Vec<_>>()
        }};
    }
    assert_eq!(balancer, rows!(lb_common::reason::Reason::ALL));
    assert_eq!(agent, rows!(lb_common::agent::Reason::ALL));
}
