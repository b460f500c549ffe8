//! The tcp, udp, ping and dns checks.

use std::{env, process::Command, time::Duration};

use hickory_proto::op::ResponseCode;
use lb_tests::UdpEcho;
use lodestone::{
    config::CheckKind::{self, Ping, Tcp, Udp},
    health::Probe,
};

use crate::{name_server::NameServer, *};

#[test]
fn tcp_tells_an_open_port_from_a_closed_one() {
    let host = host();
    for address in ["127.0.0.1:80", "[::1]:80"] {
        let listener = host.listen(address.parse().unwrap());
        assert_eq!(host.block_on(async || verdict(probe(Tcp, address)).await), "pass");
        drop(listener);
        let closed = address.replace(":80", ":81");
        assert_eq!(
            host.block_on(async || verdict(probe(Tcp, &closed)).await),
            "connection refused"
        );
    }
}

#[test]
fn a_silent_or_unreachable_host_fails_every_check() {
    let host = host();
    silence(&host, "127.0.0.9");
    host.sh("ip route add unreachable 127.0.0.8 table local");
    host.block_on(async || {
        for kind in [Tcp, Udp, Ping, dns("a.example", None)] {
            let silent = Probe { timeout: SHORT, ..probe(kind.clone(), "127.0.0.9:80") };
            assert_eq!(verdict(silent).await, "silent: no answer in 200ms");
            assert_eq!(verdict(probe(kind, "127.0.0.8:80")).await, "silent: no route to host");
        }
    });
}

#[test]
fn udp_passes_a_talking_or_quiet_application_but_not_a_closed_port() {
    let host = host();
    for ip in ["127.0.0.1", "[::1]"] {
        let [talking, quiet, closed] = [7, 9, 11].map(|port| format!("{ip}:{port}"));
        let _servers =
            (UdpEcho::start(&host, talking.parse().unwrap()), host.udp(quiet.parse().unwrap()));
        host.block_on(async || {
            assert_eq!(verdict(probe(Udp, &talking)).await, "pass");
            assert_eq!(verdict(probe(Udp, &quiet)).await, "pass");
            assert_eq!(verdict(probe(Udp, &closed)).await, "port closed");
        });
    }
}

#[test]
fn a_closed_udp_port_stays_closed_while_its_host_rations_icmp_errors() {
    let host = host();
    host.sh("nft 'add table ip ration
                  add chain ip ration output { type filter hook output priority 0; }
                  add rule ip ration output icmp type destination-unreachable \
                      numgen inc mod 2 == 1 drop'");
    host.block_on(async || {
        let interval = Duration::from_millis(1);
        let mut monitor = watching([Probe { interval, ..probe(Udp, "127.0.0.1:9") }]);
        for _ in 0..6 {
            assert_eq!(show(&next(&mut monitor).await.outcome), "port closed");
        }
    });
}

#[test]
fn ping_works_in_both_families() {
    host().block_on(async || {
        assert_eq!(verdict(probe(Ping, "127.0.0.1:0")).await, "pass");
        assert_eq!(verdict(probe(Ping, "[::1]:0")).await, "pass");
    });
}

#[test]
fn ping_needs_no_privilege_where_the_host_allows_it() {
    // Capabilities cannot be dropped in safe code, so the test runs again as a child without one.
    const IN_CHILD: &str = "LAB_WITHOUT_NET_RAW";
    if env::var_os(IN_CHILD).is_none() {
        let mut child = Command::new("setpriv");
        child.args(["--bounding-set=-net_raw", "--inh-caps=-net_raw"]);
        child.arg(env::current_exe().unwrap()).arg("ping_needs_no_privilege").env(IN_CHILD, "1");
        let output = child.output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        return;
    }
    let host = host();
    let ping = |address| probe(Ping, address);
    let fault =
        host.block_on(async || own_fault(&mut watching([ping("127.0.0.1:0")]), "127.0.0.1").await);
    assert!(fault.contains("ping needs CAP_NET_RAW"), "{fault}");
    host.sysctl("net.ipv4.ping_group_range", "0 0");
    for address in ["127.0.0.1:0", "[::1]:0"] {
        assert_eq!(host.block_on(async || verdict(ping(address)).await), "pass");
    }
}

#[test]
fn dns_judges_the_response_code_and_the_answer() {
    host().block_on(async || {
        let server = NameServer::start().await;
        server.serve(&["a.example A 10.0.0.12"]);
        let ask = async |name, expect| {
            verdict(probe(dns(name, expect), &server.address.to_string())).await
        };
        assert_eq!(ask("a.example", None).await, "pass");
        assert_eq!(ask("a.example", Some("10.0.0.12")).await, "pass");
        assert_eq!(ask("a.example", Some("10.0.")).await, "pass");
        assert_eq!(ask("a.example", Some("10.0.0.1")).await, "the answer lacks \"10.0.0.1\"");
        assert_eq!(ask("b.example", None).await, "DNS: non-existent domain");
        server.fail(|_| Some(ResponseCode::ServFail));
        assert_eq!(ask("a.example", None).await, "DNS: server failure");
    });
}

fn dns(query: &str, expect: Option<&str>) -> CheckKind {
    CheckKind::Dns { query: query.into(), expect: expect.map(Into::into) }
}
