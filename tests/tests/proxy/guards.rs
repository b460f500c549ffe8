//! Rate limits, credentials and the hook. openssl signs the tokens.

use lb_tests::{Host, wait_until};

use crate::rig::*;

const BASE64: &str = "b64() { basenc --base64url -w0 | tr -d =; }";
const VALID: &str = r#"{"sub":"ann","iss":"us","aud":"api","exp":9999999999}"#;

/// `sign` is a command from the signed text to the signature.
fn token(host: &Host, algorithm: &str, claims: &str, sign: &str) -> String {
    host.sh(&format!(
        r#"{BASE64}
        text=$(printf '{{"alg":"{algorithm}"}}' | b64).$(printf '{claims}' | b64)
        printf %s $text > text
        printf %s $text.$(cat text | {sign} | b64)"#
    ))
}

fn with_token(rig: &Rig, path: &str, token: &str) -> Reply {
    rig.raw(&format!("GET {path} HTTP/1.0\r\nauthorization: Bearer {token}\r\n\r\n"))
}

#[test]
fn a_rate_limit_holds_for_each_client_over_all_workers_and_reloads() {
    let limit = "rate_limit = { requests = 3, per = \"1h\" }\ntrusted_proxies = [\"127.0.0.3\"]";
    let rig = Rig::web(1, limit, "");
    let statuses = |options: &str| [(); 4].map(|()| rig.curl(&format!("{options} {URL}/")).status);
    assert_eq!(statuses(""), [200, 200, 200, 429]);
    rig.host.lodestone("apply lodestone.toml");
    assert_eq!(statuses("-H 'x-forwarded-for: 1.2.3.4'"), [429; 4]);
    assert_eq!(statuses("--interface 127.0.0.3 -H 'x-forwarded-for: 127.0.0.1'"), [429; 4]);
    assert_eq!(statuses("--interface 127.0.0.2"), [200, 200, 200, 429]);
    let wait: u32 = rig.get("/").header("retry-after").unwrap().parse().unwrap();
    assert!((1..=1200).contains(&wait));
}

#[test]
fn api_keys_name_their_users_and_can_be_revoked_live() {
    let host = host();
    host.write("keys", "ann ann-0123456789abcdef\nbob bob-0123456789abcdef\n");
    let settings = r#"api_keys = { file = "keys" }
        routes = [
            { path = "/open", api_keys = false, pool = "web" },
            { path = "/dear", rate_limit = { requests = 1, per = "1h", by = "user" }, pool = "web" },
            { pool = "web" },
        ]"#;
    let rig = Rig::on(host, 1, &config(settings, &pool("web", &[9001], "")));
    let as_user =
        |user, path| rig.curl(&format!("-H 'x-api-key: {user}-0123456789abcdef' {URL}{path}"));
    let headers = &as_user("ann", "/").seen()["headers"];
    assert_eq!(headers["x-forwarded-user"], "ann");
    assert!(headers["x-api-key"].is_null());
    assert_eq!(
        [as_user("eve", "/").status, rig.get("/").status, rig.get("/open").status],
        [401, 401, 200]
    );
    assert_eq!(rig.get("/open/%2e%2e/").status, 401);
    assert_eq!(["ann", "ann", "bob"].map(|user| as_user(user, "/dear").status), [200, 429, 200]);

    rig.host.write("keys", "bob bob-0123456789abcdef\n");
    wait_until("the key is revoked", || as_user("ann", "/").status == 401);
    assert!(!(rig.host.status().0.to_string() + &rig.proxy.log()).contains("0123456789abcdef"));
}

#[test]
fn an_escape_leads_past_no_guard() {
    let host = host();
    host.write("keys", "ann-0123456789abcdef\n");
    let routes = r#"routes = [
        { path = "/v1/users:delete", api_keys = { file = "keys" }, pool = "web" },
        { path = "/old:name", rewrite = "/new", pool = "web" },
        { pool = "web" },
    ]"#;
    let rig = Rig::on(host, 1, &config(routes, &pool("web", &[9001], "")));
    for path in ["/v1/users:delete", "/v1/users%3Adelete", "/v1/users%3adelete/7"] {
        assert_eq!(rig.get(path).status, 401, "{path}");
    }
    assert_eq!(rig.get("/v1/users%3Alist").seen()["uri"], "/v1/users%3Alist");
    assert_eq!(rig.get("/old%3Aname/a%3Ab").seen()["uri"], "/new/a%3Ab");
}

#[test]
fn only_a_valid_token_passes() {
    let host = host();
    host.sh("openssl genrsa -out rsa.key 2048; openssl rsa -in rsa.key -pubout -out rsa.pem");
    let jwt = r#"jwt = { keys_file = "rsa.pem", issuer = "us", audience = "api" }"#;
    let rig = Rig::on(host, 1, &config(&format!("{jwt}\n{TO_WEB}"), &pool("web", &[9001], "")));
    let (host, rsa) = (&rig.host, "openssl dgst -sha256 -sign rsa.key");
    let valid = token(host, "RS256", VALID, rsa);
    assert_eq!(with_token(&rig, "/", &valid).seen()["headers"]["x-forwarded-user"], "ann");

    let claiming = |from, to| token(host, "RS256", &VALID.replace(from, to), rsa);
    let other = claiming("ann", "root");
    for (why, token) in [
        ("expired", claiming("9999999999", "1000")),
        ("never expires", claiming("exp", "iat")),
        ("not yet valid", claiming(r#""exp""#, r#""nbf":9999999990,"exp""#)),
        ("another issuer", claiming("us", "them")),
        ("another audience", claiming("api", "mail")),
        ("no audience", claiming("aud", "x")),
        (
            "altered",
            format!("{}.{}", other.rsplit_once('.').unwrap().0, valid.rsplit_once('.').unwrap().1),
        ),
        ("unsigned", token(host, "none", VALID, "tail -c0")),
        (
            "keyed by the public key",
            token(host, "HS256", VALID, "openssl dgst -sha256 -binary -hmac \"$(cat rsa.pem)\""),
        ),
        ("beside another", format!("{valid}\r\nauthorization: Bearer x")),
    ] {
        let reply = with_token(&rig, "/", &token);
        assert_eq!(
            (reply.status, reply.header("www-authenticate")),
            (401, Some("Bearer")),
            "{why}"
        );
    }
    assert_eq!(rig.requests(), [1]);
}

#[test]
fn tokens_are_checked_by_a_key_set_or_a_secret() {
    let host = host();
    host.sh(&format!(
        r#"{BASE64}
        openssl rand -hex 32 > secret
        openssl genpkey -algorithm ed25519 -out ed.key
        openssl ecparam -name prime256v1 -genkey -noout -out ec.key
        public() {{ openssl pkey -in $1 -pubout -outform DER | tail -c $2 | head -c 32 | b64; }}
        printf '{{"keys":[{{"kty":"new"}},{{"kty":"OKP","crv":"Ed25519","x":"%s"}},
            {{"kty":"EC","crv":"P-256","alg":"ES256","x":"%s","y":"%s"}}]}}' \
            $(public ed.key 32) $(public ec.key 64) $(public ec.key 32) > jwks.json"#
    ));
    let routes = r#"routes = [
        { path = "/set", jwt = { keys_file = "jwks.json", audience = "api" }, pool = "web" },
        { jwt = { secret_file = "secret", audience = "api" }, pool = "web" },
    ]"#;
    let rig = Rig::on(host, 1, &config(routes, &pool("web", &[9001], "")));
    let ecdsa = "openssl dgst -sha256 -sign ec.key | openssl asn1parse -inform DER \
        | sed -n 's/.*INTEGER *://p' | xargs printf %64s | tr ' ' 0 | basenc -d --base16";
    for (algorithm, sign, statuses) in [
        ("EdDSA", "openssl pkeyutl -sign -inkey ed.key -rawin -in text", [200, 401]),
        ("ES256", ecdsa, [200, 401]),
        ("HS256", "openssl dgst -sha256 -binary -hmac $(cat secret)", [401, 200]),
    ] {
        let token = token(&rig.host, algorithm, VALID, sign);
        assert_eq!(
            ["/set", "/"].map(|path| with_token(&rig, path, &token).status),
            statuses,
            "{algorithm}"
        );
    }
}

#[test]
fn the_hook_decides_before_the_backend_hears() {
    let routes = r#"routes = [
        { path = "/lax", hook = { pool = "waf", path = "/check", fail_open = true, copy_headers = "x-app" }, pool = "web" },
        { hook = { pool = "waf", path = "/check", body_bytes = 100000, copy_headers = "x-app" }, pool = "web" },
    ]"#;
    let rig =
        Rig::start(2, &config(routes, &(pool("web", &[9001], "") + &pool("waf", &[9002], ""))));
    let body = "x".repeat(90_000);
    rig.host.write("body", &body);
    let seen = rig
        .curl(&format!("-H 'x-app: forged' -H 'transfer-encoding: chunked' -d @body {URL}/"))
        .seen();
    assert_eq!((&seen["body"], &seen["headers"]["x-app"]), (&body.into(), &"9002".into()));

    let refusal = rig.curl(&format!("-X PUT '{URL}/a?evil'"));
    assert_eq!(refusal.status, 403);
    assert!(refusal.body.contains(r#""x-forwarded-method":"PUT""#), "{refusal:?}");
    assert_eq!(rig.curl(&format!("-d evil {URL}/")).status, 403);
    assert_eq!(rig.curl(&format!("-d @body -d @body {URL}/")).status, 413);
    assert_eq!(rig.curl(&format!("-d evil {URL}/lax")).seen()["body"], "evil");
    assert_eq!(rig.requests()[0], 2);

    rig.apps[1].status.set(500);
    assert_eq!(rig.get("/").status, 503);
    assert!(
        rig.curl(&format!("-H 'x-app: forged' {URL}/lax")).seen()["headers"]["x-app"].is_null()
    );
}

#[test]
fn a_limit_by_path_counts_every_spelling_of_it() {
    let rig = Rig::web(1, r#"rate_limit = { requests = 1, per = "1h", by = "path" }"#, "");
    let paths = ["/a:b@c", "/a%3Ab@c", "/%61%3ab%40c", "/a%253Ab@c"];
    assert_eq!(paths.map(|path| rig.get(path).status), [200, 429, 429, 200]);
}
