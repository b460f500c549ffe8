//! What `lodestone print` refuses, and that the daemons accept its rarer forms.

use lb_tests::{Host, Lab};

use crate::assert_fails;

const BGP: &str = "--as 65001 --peer-as 65001";
const PEERS: &str = "--peer 10.0.1.1,10.0.1.2,fd00:1::1";

fn host_with_configs() -> Host {
    let host = Lab::new().host("a");
    for (name, interface, announce) in [
        ("route", "lo", "route"),
        ("none", "lo", "none"),
        ("address", "lo", "address"),
        ("odd", "a#{b", "none"),
    ] {
        let config = format!(
            "[node]\ninterfaces = ['{interface}']\n[pool.web]\n[service.web]\npool = 'web'\n\
             listen = ['203.0.113.10:80/tcp', '[2001:db8::10]:80/tcp']\nannounce = '{announce}'"
        );
        host.write(name, config);
    }
    host
}

#[test]
fn what_cannot_work_is_refused_with_the_fix() {
    let host = host_with_configs();
    let vrrp = "keepalived --vrid 1 --config";
    for (arguments, code, words) in [
        (format!("bird --config route {PEERS}"), 2, "--as"),
        (format!("bird --config route {BGP}"), 2, "--peer"),
        (format!("bird --config route {PEERS} --as 0 --peer-as 1"), 2, "--as"),
        (format!("bird --config route {BGP} --peer 10.0.1.1;"), 2, "--peer"),
        (format!("bird --config route {BGP} --peer fe80::1"), 2, "link-local"),
        (format!("bird --config route {BGP} {PEERS} --interval 15ms"), 2, "multiple of 10ms"),
        (format!("bird --config route {BGP} --peer 10.0.1.1"), 1, "IPv6 address as --peer"),
        (format!("bird --config none {BGP} {PEERS}"), 1, "announce = \"route\""),
        (format!("bird --config absent {BGP} {PEERS}"), 1, "absent"),
        (format!("frr --config route {BGP} {PEERS}"), 1, "route_table = 254"),
        ("keepalived --config none".into(), 2, "--vrid"),
        (format!("{vrrp} none --priority 255"), 2, "--priority"),
        (format!("{vrrp} address"), 1, "both balancers would hold"),
        (format!("{vrrp} route"), 1, "remove `announce`"),
        (format!("{vrrp} none {PEERS}"), 1, "one address family"),
        (format!("{vrrp} none --interface eth7"), 1, "node.interfaces"),
        (format!("{vrrp} odd"), 1, "syntax"),
        (format!("{vrrp} none --program /bin/sh --socket /run/a\"b"), 1, "--socket"),
        (format!("{vrrp} none --program /bin/$x"), 1, "--program"),
    ] {
        let output = host.try_lodestone(&format!("print {arguments}"));
        assert_fails(&output, code, words);
        assert_eq!(output.stdout, "");
    }
}

#[test]
fn the_daemons_accept_internal_bgp_several_peers_and_vrrp_over_ipv6() {
    let host = host_with_configs();
    let bgp = format!("--config route {BGP} {PEERS} --router-id 10.9.9.9");
    host.sh(&format!("lodestone print bird {bgp} >bird.conf; bird -p -c bird.conf"));
    host.sh(&format!(
        "sed -i '1a route_table = 254' route; lodestone print frr {bgp} >frr.conf
         vtysh --dryrun -f frr.conf"
    ));
    let vrrp = "--config none --vrid 255 --peer fd00:1::12 --program /usr/bin/true";
    let printed = host.lodestone(&format!("print keepalived {vrrp}"));
    assert!(printed.contains("virtual_ipaddress {\n        2001:db8::10/128"), "{printed}");
}
