//! TLS in its three ways, and mutual TLS.

use lb_tests::{Host, Nginx, wait_until};

use crate::rig::*;

const ONE_CERTIFICATE: &str = "cert = \"a.pem\", key = \"a.key\"";

fn with_certificates() -> Host {
    let host = host();
    certificate(&host, "a", "DNS:a.test,IP:127.0.0.1");
    certificate(&host, "b", "DNS:*.b.test,URI:spiffe://test/b");
    host
}

/// Serves `b.pem` on port 443 to clients that have a certificate, and tells what it was sent.
fn nginx_with_tls(host: &Host, more: &str) -> Nginx {
    let dir = host.dir().display();
    let directives = format!(
        "listen 443 ssl http2; ssl_certificate {dir}/b.pem; ssl_certificate_key {dir}/b.key;
         ssl_client_certificate {dir}/ca.pem; ssl_verify_client optional; {more}
         location /tell {{ return 200 \"$ssl_server_name $ssl_client_s_dn $host $request\"; }}"
    );
    Nginx::start_with(host, &directives)
}

fn to(name: &str) -> String {
    format!("--cacert ca.pem --resolve {name}:8080:127.0.0.1 https://{name}:8080")
}

/// What openssl says about one connection, on which it makes a request.
fn s_client(rig: &Rig, options: &str) -> String {
    let client = format!("openssl s_client -connect 127.0.0.1:8080 -ign_eof {options} 2>&1");
    rig.host.try_sh(&format!("printf 'GET / HTTP/1.0\\r\\n\\r\\n' | {client}")).stdout
}

fn terminating(tls: &str) -> String {
    config(&format!("{TO_WEB}\ntls = {{ {ONE_CERTIFICATE}{tls} }}"), &pool("web", &[9001], ""))
}

#[test]
fn the_certificate_follows_the_name_and_sessions_are_reused() {
    let second = ", certificates = [{ cert = \"b.pem\", key = \"b.key\" }]";
    let rig = Rig::on(with_certificates(), 1, &terminating(second));
    for (name, version, line) in
        [("a.test", "--http1.1", "HTTP/1.1"), ("x.b.test", "--http2", "HTTP/2")]
    {
        let reply = rig.curl(&format!("{version} {}/", to(name)));
        assert_eq!(reply.seen()["headers"]["x-forwarded-proto"], "https");
        assert!(reply.head.starts_with(line));
    }
    assert!(s_client(&rig, "-noservername").contains("subject=CN = a"));
    for version in ["-tls1_2", "-tls1_3"] {
        assert!(s_client(&rig, &format!("{version} -sess_out session")).contains("New, TLS"));
        rig.host.lodestone("apply lodestone.toml");
        assert!(s_client(&rig, &format!("{version} -sess_in session")).contains("Reused, TLS"));
    }
    assert!(!s_client(&rig, "-tls1_1 -cipher DEFAULT:@SECLEVEL=0").contains("200 OK"));

    rig.host.write("strict.toml", terminating(", min_version = \"1.3\""));
    rig.host.lodestone("apply strict.toml");
    assert!(!s_client(&rig, "-tls1_2").contains("200 OK"));
    assert!(s_client(&rig, "-tls1_3").contains("200 OK"));
}

#[test]
fn a_new_certificate_is_served_once_its_key_is_there_too() {
    let rig = Rig::on(with_certificates(), 1, &terminating(""));
    rig.host.sh("cp b.pem a.pem");
    wait_until("the mismatch shows", || rig.host.lodestone("status").contains("is not the key of"));
    assert!(s_client(&rig, "").contains("subject=CN = a"));
    rig.host.sh("cp b.key a.key");
    wait_until("the new one is served", || s_client(&rig, "").contains("subject=CN = b"));
    assert!(!rig.host.lodestone("status").contains("warning"));
}

#[test]
fn mutual_tls_lets_in_only_known_clients_and_names_them() {
    let rig = Rig::on(with_certificates(), 1, &terminating(""));
    assert!(s_client(&rig, "-sess_out session").contains("200 OK"));
    rig.host.write("mutual.toml", terminating(", client_ca = \"ca.pem\""));
    rig.host.lodestone("apply mutual.toml");

    rig.host.sh("openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -keyout x.key -out x.pem");
    for stranger in ["", "-sess_in session", "-cert x.pem -key x.key"] {
        assert!(!s_client(&rig, stranger).contains("200 OK"), "{stranger}");
    }
    let seen = rig.curl(&format!("--cert b.pem --key b.key {}/", to("a.test"))).seen();
    let hash = rig.host.sh("openssl x509 -in b.pem -outform DER | sha256sum | head -c 64");
    let identity = format!("Hash={hash};URI=spiffe://test/b;DNS=*.b.test");
    assert_eq!(seen["headers"]["x-forwarded-client-cert"], identity);
}

#[test]
fn backends_are_verified_and_shown_a_certificate() {
    let host = with_certificates();
    let _nginx = nginx_with_tls(&host, "");
    let known = "ca = \"ca.pem\", server_name = \"x.b.test\"";
    let pools = [
        ("one", format!("http.tls = {{ {known}, {ONE_CERTIFICATE} }}")),
        ("two", format!("http = {{ protocol = \"http2\", tls = {{ {known} }} }}")),
        ("misnamed", "http.tls = { ca = \"ca.pem\" }".into()),
        ("unsigned", "http.tls = { ca = \"a.pem\", server_name = \"x.b.test\" }".into()),
    ];
    let routes =
        pools.iter().map(|(name, _)| format!("{{ path = \"/tell/{name}\", pool = \"{name}\" }},"));
    let sections = pools
        .iter()
        .map(|(name, http)| format!("[pool.{name}]\nbackends = [\"127.0.0.1\"]\n{http}\n"));
    let routes = format!("routes = [{}]", routes.collect::<String>());
    let rig = Rig::on(host, 0, &config(&routes, &sections.collect::<String>()));
    assert_eq!(rig.get("/tell/one").body, "x.b.test CN=a a.test GET /tell/one HTTP/1.1");
    assert_eq!(rig.get("/tell/two").body, "x.b.test  a.test GET /tell/two HTTP/2.0");
    assert_eq!([rig.get("/tell/misnamed").status, rig.get("/tell/unsigned").status], [502; 2]);
    let shown = rig.host.lodestone("status");
    assert!(shown.contains("set `server_name`") && shown.contains("unknown issuer"), "{shown}");
}

#[test]
fn a_backend_may_be_a_url() {
    let host = host();
    certificate(&host, "b", "DNS:localhost");
    let _nginx = nginx_with_tls(&host, "listen [::]:443 ssl;");
    let function = "[node]\nresolvers = [\"127.0.0.1\"]\n\
        [pool.web]\nbackends = [\"https://localhost/tell/fn\"]\nhttp.tls.ca = \"ca.pem\"";
    let rig = Rig::on(host, 0, &config(TO_WEB, function));
    assert_eq!(rig.get("/?a").body, "localhost  localhost GET /tell/fn?a HTTP/1.1");
    assert_eq!(rig.get("/x").body, "localhost  localhost GET /tell/fn/x HTTP/1.1");
}

#[test]
fn one_port_passes_some_names_through_and_terminates_the_rest() {
    let host = with_certificates();
    let _nginx = nginx_with_tls(&host, "");
    let site = format!(
        "{TO_WEB}\ntls = {{ {ONE_CERTIFICATE} }}\npassthrough = [{{ host = \"*.b.test\", pool = \"own\" }}]"
    );
    let pools = pool("web", &[9001], "")
        + &pool("own", &[442, 443], "check = \"none\"\nscheduler = \"round-robin\"");
    let rig = Rig::on(host, 1, &config(&site, &pools));
    for _ in 0..2 {
        let reply = rig.curl(&format!("--cert a.pem --key a.key {}/tell", to("x.b.test")));
        assert_eq!(reply.body, "x.b.test CN=a x.b.test GET /tell HTTP/2.0");
    }
    assert_eq!(rig.curl(&format!("{}/", to("a.test"))).port(), 9001);
    assert_eq!(rig.host.status().0["proxy"]["sites"][0]["passed_through"], 2);
}

#[test]
fn a_pool_is_followed_over_mutual_tls() {
    let source = Rig::on(with_certificates(), 1, &config(TO_WEB, &pool("web", &[9001], "")));
    let host = &source.host;
    let api = format!(
        "location /lodestone.v1 {{ if ($ssl_client_verify != SUCCESS) {{ return 403; }} grpc_pass unix:{}; }}",
        host.socket().display()
    );
    let _nginx = nginx_with_tls(host, &api);
    let follow = format!(
        "[pool.far]\nfollow = {{ server = \"127.0.0.1:443\", pool = \"web\", ca = \"ca.pem\", \
         server_name = \"x.b.test\", {ONE_CERTIFICATE} }}"
    );
    host.write(
        "sidecar.toml",
        config("routes = [{ pool = \"far\" }]", &follow).replace("8080", "8081"),
    );
    let mut sidecar =
        host.spawn_lodestone("proxy --config sidecar.toml --socket s.sock --state-dir s");
    sidecar.wait_for_log("9001 is up");
    wait_until("the sidecar serves", || host.try_sh("curl -sf http://127.0.0.1:8081/").succeeded());
}
