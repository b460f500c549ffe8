//! Backends that are not the plain case.

use std::slice;

use lb_tests::{Family, Machine, Signal};

use crate::rig::{self, Held};

/// Port 80 still has its listener, as with Docker's proxy.
fn redirect_port_80(host: &Machine) {
    host.sh("nft 'add table inet redirection
        add chain inet redirection in { type nat hook prerouting priority dstnat; }
        add rule inet redirection in tcp dport 80 dnat ip to 203.0.113.10:89
        add rule inet redirection in tcp dport 80 dnat ip6 to [2001:db8::10]:89'");
}

#[test]
fn backends_behind_dnat_and_on_the_balancer_itself_take_part() {
    let site = rig::site(1);
    let (lb1, lb2, b1) = (&site.balancers[0], &site.balancers[1], &site.backends[0]);
    let ips = [b1.ip.v4.into(), lb2.ip.v4.into()];
    let config = site.config(&ips, "", "") + &rig::service(81, &ips, "flow_table = false", "");
    [b1, lb2].into_iter().for_each(redirect_port_80);
    let mut backends = rig::serve(&[b1.clone(), lb2.clone()], &config);
    backends.1[1].wait_for_log("this host is a backend");
    let _daemons = [lb1, lb2].map(|lb| rig::start(lb, &config));
    let mut held = Held::default();
    for (port, backend) in [(80, "b1"), (80, "lb2"), (81, "b1"), (81, "lb2")] {
        held.open(&site, port, backend, 3);
    }

    // First this host owns every slot and must pass others' packets on; then it owns none.
    lb2.lodestone(&format!("backend drain --all-pools {}", ips[0]));
    site.route_vips(&[lb2]);
    held.assert_whole();
    [80, 81].into_iter().for_each(|port| held.open(&site, port, "lb2", 3));
    lb2.lodestone(&format!("backend enable --all-pools {}", ips[0]));
    lb2.lodestone(&format!("backend drain --all-pools {}", ips[1]));
    held.assert_whole();
    site.route_vips(&[lb1]);
    held.assert_whole();
}

#[test]
fn backends_that_do_not_report_stay_right() {
    let site = rig::site(4);
    let ([lb1, lb2], ips) = ([0, 1].map(|it| &site.balancers[it]), site.backend_ips(Family::V4));
    let config = site.config(&ips, "", "");
    // What b1 is left with acts like a stock tunnel: it unwraps, and resets what it does not know.
    let mut stock =
        rig::serve(slice::from_ref(&site.backends[0]), &site.config(&ips, "hand_off = false", ""));
    stock.1[0].wait_for_log("this host is a backend");
    stock.1[0].stop(Signal::SIGTERM);
    site.backends[1].sh("nft 'add table inet wall
        add chain inet wall in { type filter hook input priority 0; }
        add rule inet wall in tcp dport 6080 drop'");
    let (_servers, mut agents) = rig::serve(&site.backends[1..], &config);
    let _daemons = [lb1, lb2].map(|lb| lb.start_balancer(&config));
    for lb in [lb1, lb2] {
        lb.wait_until_all_up();
        rig::wait_for_agent(lb, ips[2], "reporting");
    }
    agents[1].stop(Signal::SIGKILL);
    for (&ip, state) in ips.iter().zip(["none", "silent", "stopped", "reporting"]) {
        rig::wait_for_agent(lb2, ip, state);
    }
    assert!(lb2.lodestone("status").contains("a firewall may block it"));

    let mut held = Held::default();
    ["b1", "b2", "b3"].into_iter().for_each(|backend| held.open(&site, 80, backend, 3));
    for ip in &ips[..3] {
        for lb in [lb1, lb2] {
            lb.lodestone(&format!("backend remove web {ip}"));
        }
        held.assert_whole();
    }
    // lb2 has seen none of them. It tries the one that would reset last.
    site.route_vips(&[lb2]);
    held.assert_whole();

    agents[1] = site.backends[2].start_agent(&config);
    rig::wait_for_agent(lb2, ips[2], "reporting");
    held.assert_whole();
}
