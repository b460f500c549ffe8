//! Checks that speak a protocol, sent through the tunnel.

use lb_tests::{Family, Nginx, Site, VIP};
use tokio::runtime::Runtime;
use tonic::transport::{Server, server::TcpIncoming};
use tonic_health::{ServingStatus, server::health_reporter};

use crate::{
    name_server::NameServer,
    rig::{b, field, pool, service, start_agents},
};

#[test]
fn https_grpc_and_dns_checks_must_all_pass_at_the_vip_and_status_names_what_fails() {
    let site = Site::builder().backends(1).build();
    let (lb, backend) = (site.balancer(), &site.backends[0]);
    let made = rcgen::generate_simple_self_signed(["web.test".into()]).unwrap();
    let ca = lb.write("ca.pem", made.cert.pem());
    let key = backend.write("key.pem", made.cert.pem() + &made.signing_key.serialize_pem());
    let timing = r#"interval = "500ms", timeout = "500ms", rise = 1, fall = 2"#;
    let checks = format!(
        r#"check = [
            {{ type = "https", host = "web.test", ca = {ca:?}, path = "/ready", {timing} }},
            {{ type = "grpc", port = 9000, {timing} }},
            {{ type = "dns", port = 53, query = "web.test", expect = "10.9.9.9", {timing} }},
        ]"#
    );
    let config = site.config_head()
        + &service("web", &Family::BOTH.map(|family| VIP.port(family, 443)), "pool = \"web\"")
        + &pool("web", &[b(1)], &checks);
    let _agent = start_agents(&site.backends, &config);
    let nginx = Nginx::start_with(
        backend,
        &format!(
            r#"listen {}:443 ssl; listen [{}]:443 ssl;
            ssl_certificate {key:?}; ssl_certificate_key {key:?};
            location = /ready {{
                if (-f $document_root/sick) {{ return 503 '{{"db": "down", "cache": "up"}}'; }}
                return 200;
            }}"#,
            VIP.v4, VIP.v6
        ),
    );
    let runtime = backend.run(|| Runtime::new().unwrap());
    let (reporter, health) = health_reporter();
    let names = Family::BOTH.map(|family| {
        let start = async {
            let incoming = TcpIncoming::bind(VIP.port(family, 9000)).unwrap();
            tokio::spawn(Server::builder().serve_with_incoming(health.clone(), incoming));
            NameServer::start_at(VIP.port(family, 53)).await
        };
        backend.run(|| runtime.block_on(start))
    });
    names.iter().for_each(|server| server.serve(&["web.test A 10.9.9.9"]));
    let _daemon = lb.start_balancer(&config);
    lb.wait_until_all_up();

    let wait_for_reason = |words: &str| {
        lb.wait_for_status(&format!("the reason has {words:?}"), |status| {
            status.state("web", b(1)) == Some("down")
                && field(status, "web", b(1), "reason").to_string().contains(words)
        });
    };
    nginx.set_healthy(false);
    wait_for_reason("HTTP 503: db is down");
    nginx.set_healthy(true);
    runtime.block_on(reporter.set_service_status("", ServingStatus::NotServing));
    wait_for_reason("NOT_SERVING");
    runtime.block_on(reporter.set_service_status("", ServingStatus::Serving));
    names[1].serve(&["web.test A 10.9.9.8"]);
    wait_for_reason(&format!("dns to {}", VIP.port(Family::V6, 53)));
    names[1].serve(&["web.test A 10.9.9.9"]);
    lb.wait_until_all_up();
}
