//! The http, https and grpc checks.

use std::{io::Write, path::PathBuf, thread};

use lb_tests::Nginx;
use lodestone::config::{HttpCheck, Tls};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use tonic::transport::{Server, server::TcpIncoming};
use tonic_health::{ServingStatus, server::health_reporter};

use crate::*;

const NAME: &str = "web.example";

#[test]
fn http_judges_the_status_and_the_body() {
    let host = host();
    let nginx = Nginx::start_with(
        &host,
        r#"location /echo { return 200 "$request_method $request_uri $http_host;"; }
           location /load { return 200 '{"load": 3, "queue": {"depth": 7.5}}'; }
           location /sick { return 503 '{"status":"DOWN","components":{"db":{"status":"DOWN"}}}'; }
           location /evil { return 503 '{"a\\u001b[2J\\nb": "down"}'; }
           location /hang-up { return 444; }"#,
    );
    std::fs::write(nginx.file("big"), "x".repeat(4 << 20) + "late").unwrap();
    let expecting = |path, text: &str| HttpCheck { expect: Some(text.into()), ..get(path) };
    let post = HttpCheck { method: "POST".into(), host: Some(NAME.into()), ..get("/echo?a=b") };
    host.block_on(async || {
        for (check, expected) in [
            (get("/health"), "pass"),
            (HttpCheck { method: "HEAD".into(), ..get("/health") }, "pass"),
            (get("/files/none"), "HTTP 404"),
            (HttpCheck { status: vec![404..=404], ..get("/files/none") }, "pass"),
            (expecting("/echo", "GET /echo 127.0.0.1;"), "pass"),
            (HttpCheck { expect: Some("POST /echo?a=b web.example;".into()), ..post }, "pass"),
            (expecting("/health", "ready"), "the body lacks \"ready\""),
            (get("/files/big"), "pass"),
            (expecting("/files/big", "late"), "the body lacks \"late\""),
            (get("/load"), "pass, load 3"),
            (HttpCheck { load_field: "queue.depth".into(), ..get("/load") }, "pass, load 7.5"),
            (get("/sick"), "HTTP 503: db is down"),
            (get("/evil"), "HTTP 503: a[2J b is down"),
            (get("/hang-up"), "connection closed early"),
        ] {
            assert_eq!(verdict(http(check.clone(), "127.0.0.1:80")).await, expected, "{check:?}");
        }
        assert_eq!(verdict(http(expecting("/echo", " [::1];"), "[::1]:80")).await, "pass");
    });
}

#[test]
fn a_server_that_hangs_or_speaks_another_protocol_has_answered() {
    let host = host();
    let _hanging = host.listen("127.0.0.1:80".parse().unwrap());
    let ssh = host.listen("127.0.0.1:22".parse().unwrap());
    let ssh = thread::spawn(move || {
        let (mut stream, _) = ssh.accept().unwrap();
        stream.peek(&mut [0]).unwrap();
        stream.write_all(b"SSH-2.0-OpenSSH\r\n").unwrap();
        stream
    });
    host.block_on(async || {
        for probe in [http(get("/"), "127.0.0.1:80"), grpc("", None, "127.0.0.1:80")] {
            let verdict = verdict(Probe { timeout: SHORT, ..probe }).await;
            assert_eq!(verdict, "connected, but no reply in 200ms");
        }
        assert_eq!(verdict(http(get("/"), "127.0.0.1:22")).await, "the reply is not HTTP");
    });
    ssh.join().unwrap();
    assert_eq!(host.sh("ss -Htn state established dport 80"), "", "a probe outlived its timeout");
}

#[test]
fn https_verifies_the_certificate() {
    let host = host();
    let (ca, valid) = certify(&host, "valid", 4000);
    let _nginx = Nginx::start_with(&host, &format!("listen 443 ssl; {valid}"));
    let (old_ca, expired) = certify(&host, "expired", 2001);
    host.block_on(async || {
        for (ca, name, port, expected) in [
            (&ca, Some(NAME), 443, "pass"),
            (&ca, Some("web.example:443"), 443, "pass"),
            (&ca, None, 443, "certificate is not for 127.0.0.1; set `host`"),
            (&old_ca, Some(NAME), 443, "certificate from an unknown issuer; set `ca`"),
            (&ca, Some(NAME), 80, "the reply is not TLS"),
        ] {
            assert_eq!(verdict(https(Some(ca), name, port)).await, expected);
        }
        let by_system_roots = verdict(https(None, Some(NAME), 443)).await;
        assert_eq!(by_system_roots, "certificate from an unknown issuer; set `ca`");

        let mut monitor = watching([https(Some(&host.dir().join("missing")), None, 443)]);
        let fault = own_fault(&mut monitor, "127.0.0.1").await;
        assert!(fault.contains("cannot read") && fault.contains("missing"), "{fault}");
    });

    let other = host.lab().host("other");
    let _nginx = Nginx::start_with(&other, &format!("listen 443 ssl; {expired}"));
    let verdict = other.block_on(async || verdict(https(Some(&old_ca), Some(NAME), 443)).await);
    assert_eq!(verdict, "certificate expired");
}

#[test]
fn grpc_asks_the_standard_health_service() {
    let host = host();
    let (ca, certificate) = certify(&host, "valid", 4000);
    let directives = format!(
        "listen 443 ssl http2; listen 81 http2; {certificate}
         location /grpc {{ if ($server_port = 81) {{ return 404; }} grpc_pass 127.0.0.1:50051; }}"
    );
    let _nginx = Nginx::start_with(&host, &directives);
    host.block_on(async || {
        const SERVER: &str = "127.0.0.1:50051";
        let (reporter, service) = health_reporter();
        reporter.set_service_status("shop", ServingStatus::NotServing).await;
        let incoming = TcpIncoming::bind(SERVER.parse().unwrap()).unwrap();
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));

        assert_eq!(verdict(grpc("", None, SERVER)).await, "pass");
        assert_eq!(verdict(grpc("", Some(&ca), "127.0.0.1:443")).await, "pass");
        assert_eq!(verdict(grpc("shop", None, SERVER)).await, "gRPC: NOT_SERVING");
        assert_eq!(verdict(grpc("x", None, SERVER)).await, "gRPC: unknown service \"x\"");
        assert_eq!(verdict(grpc("", None, "127.0.0.1:81")).await, "HTTP 404 is not a gRPC reply");
        let not_grpc = verdict(grpc("", None, "127.0.0.1:80")).await;
        assert!(not_grpc.starts_with("gRPC: ") || not_grpc == "connection reset", "{not_grpc}");
    });
}

#[test]
fn probes_leave_no_connection_behind_and_nothing_in_the_error_log() {
    const EACH: usize = 50;
    let host = host();
    let (ca, certificate) = certify(&host, "valid", 4000);
    let log = host.dir().join("error.log");
    let directives = format!("listen 443 ssl; {certificate} error_log {} info;", log.display());
    let _nginx = Nginx::start_with(&host, &directives);
    let tcp = probe(CheckKind::Tcp, "127.0.0.2:80");
    let https = Probe { target: tcp.target.clone(), ..https(Some(&ca), Some(NAME), 443) };
    host.block_on(async || {
        for probe in [tcp, http(get("/"), "127.0.0.2:80"), https] {
            let mut monitor = watching([Probe { interval: Duration::from_millis(5), ..probe }]);
            for _ in 0..EACH {
                assert_eq!(show(&next(&mut monitor).await.outcome), "pass");
            }
        }
    });

    // With -a, this lists connections in TIME_WAIT too.
    assert_eq!(host.sh("ss -Htna src 127.0.0.2 or dst 127.0.0.2"), "");
    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.contains("closed keepalive connection"), "{log}");
    assert!(log.lines().all(|line| line.contains("[info]")), "{log}");
}

fn get(path: &str) -> HttpCheck {
    HttpCheck { path: path.into(), ..HttpCheck::default() }
}

fn http(check: HttpCheck, address: &str) -> Probe {
    probe(CheckKind::Http(check), address)
}

fn https(ca: Option<&PathBuf>, host: Option<&str>, port: u16) -> Probe {
    let (host, tls) = (host.map(Into::into), Some(Tls { ca: ca.cloned() }));
    http(HttpCheck { host, tls, ..get("/") }, &format!("127.0.0.1:{port}"))
}

fn grpc(service: &str, ca: Option<&PathBuf>, address: &str) -> Probe {
    let tls = ca.map(|ca| Tls { ca: Some(ca.clone()) });
    probe(CheckKind::Grpc { service: service.into(), host: Some(NAME.into()), tls }, address)
}

/// Makes an authority and a certificate for `NAME`. Gives the authority's file, and nginx's lines.
fn certify(host: &Host, label: &str, last_year: i32) -> (PathBuf, String) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, label);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let mut leaf = CertificateParams::new([NAME.to_owned()]).unwrap();
    leaf.not_after = date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    let pem = leaf.signed_by(&key, &authority).unwrap().pem() + &key.serialize_pem();
    let path = host.write(&format!("{label}.pem"), pem);
    let directives = format!("ssl_certificate {0}; ssl_certificate_key {0};", path.display());
    (host.write(&format!("{label}-ca.pem"), authority.pem()), directives)
}
