//! Which pool a request goes to, and what the backend and the client are told.

use crate::rig::*;

fn two_pools() -> String {
    pool("web", &[9001], "") + &pool("api", &[9002], "")
}

#[test]
fn the_first_route_that_matches_wins() {
    let routes = r#"routes = [
        { host = ["API.test", "*.api.test"], pool = "api" },
        { path = "/api/", method = ["get", "PUT"], pool = "api" },
        { headers = { x-beta = "yes", x-old = false }, pool = "api" },
        { query = { "the version" = "2" }, pool = "api" },
        { host = "127.0.0.1", pool = "web" },
    ]"#;
    let rig = Rig::start(2, &config(routes, &two_pools()));
    for (options, path, port) in [
        ("", "/", 9001),
        ("-H 'host: Api.Test.:8080'", "/", 9002),
        ("-H 'host: a.b.api.test'", "/", 9002),
        ("", "/api", 9002),
        ("-X PUT", "/api/x", 9002),
        ("-X POST", "/api/x", 9001),
        ("", "/apiary", 9001),
        ("", "/x/../%61pi//y", 9002),
        ("", "/api;v=1/y", 9002),
        ("-H 'X-Beta: yes'", "/", 9002),
        ("-H 'x-beta: yes' -H 'x-old: 1'", "/", 9001),
        ("", "/?a=1&the+version=%32", 9002),
        ("", "/?the+version=3", 9001),
    ] {
        assert_eq!(rig.curl(&format!("{options} '{URL}{path}'")).port(), port, "{options} {path}");
    }
    assert_eq!(rig.curl(&format!("-H 'host: notapi.test' {URL}/")).status, 404);

    let status = rig.host.status().0;
    assert_eq!(status["proxy"]["sites"][0]["routes"][0]["responses"]["2xx"], 2);
    assert_eq!(status["pools"][0]["backends"][0]["requests"]["responses"]["2xx"], 8);
    let shown = rig.host.lodestone("status");
    assert!(shown.contains("GET|PUT /api") && shown.contains("no-route"), "{shown}");
}

#[test]
fn the_backend_gets_the_path_that_was_routed() {
    let routes = r#"routes = [
        { path = "/old", rewrite = "/new/v2", pool = "web" },
        { path = "/strip", rewrite = "/", pool = "web" },
        { pool = "web" },
    ]"#;
    let rig = Rig::start(1, &config(routes, &pool("web", &[9001], "")));
    for (sent, seen) in [
        ("/a/./b/..//%63?d=/../%2f", "/a/c?d=/../%2f"),
        ("http://a.test/x?y", "/x?y"),
        ("http://a.test?y", "/?y"),
        ("/old/x?y", "/new/v2/x?y"),
        ("/old", "/new/v2"),
        ("/strip?y", "/?y"),
        ("/strip/x", "/x"),
    ] {
        assert_eq!(rig.get(sent).seen()["uri"], seen);
    }
}

#[test]
fn headers_are_added_set_and_removed() {
    let settings = r#"
        request_headers = { set = { x-site = "1", authorization = { file = "token" } } }
        response_headers = { remove = "x-internal" }
        [[http.site.routes]]
        pool = "web"
        request_headers = { add = { x-list = "ours" }, remove = ["x-debug"] }
        response_headers = { set = { cache-control = "no-store" } }"#;
    let host = host();
    host.write("token", "Bearer from-a-file\r\n");
    let rig = Rig::on(host, 1, &config(settings, &pool("web", &[9001], "")));
    let sent = "-H 'x-site: 9' -H 'x_site: 9' -H 'x-list: theirs' -H 'x-debug: 1'";
    let reply = rig.curl(&format!("{sent} {URL}/"));
    let headers = &reply.seen()["headers"];
    assert_eq!((&headers["x-site"], &headers["x-list"]), (&"1".into(), &"theirs|ours".into()));
    assert_eq!(headers["authorization"], "Bearer from-a-file");
    assert!(headers["x-debug"].is_null() && headers["x_site"].is_null());
    assert_eq!(
        (reply.header("cache-control"), reply.header("x-internal")),
        (Some("no-store"), None)
    );
}

const FORGED: &str = "-H 'X-Forwarded-For: 6.6.6.6, 1.2.3.4' -H 'x_forwarded_for: 6.6.6.6' \
    -H 'x-forwarded-proto: https' -H 'forwarded: for=6.6.6.6' -H 'x-real-ip: 6.6.6.6' \
    -H 'x-forwarded-user: root' -H 'x-forwarded-client-cert: root' -H 'x-request-id: mine'";

#[test]
fn a_client_can_neither_forge_nor_strip_what_the_proxy_says() {
    let rig = Rig::web(1, "", "");
    let hop = "-H 'connection: x-forwarded-for, x-hop' -H 'x-hop: 1' -H 'proxy-authorization: x'";
    let reply = rig.curl(&format!("{FORGED} {hop} -H 'user-agent:' -H 'accept:' {URL}/"));
    let id = reply.header("x-request-id").unwrap();
    let expected = serde_json::json!({
        "host": "127.0.0.1:8080", "x-forwarded-for": "127.0.0.1", "x-forwarded-proto": "http",
        "x-request-id": id,
    });
    assert_eq!(reply.seen()["headers"], expected);
    assert_eq!((id.len(), reply.header("keep-alive")), (32, None));
    assert_ne!(rig.get("/").header("x-request-id"), Some(id));
}

#[test]
fn a_trusted_proxy_may_say_where_from_but_not_who() {
    let rig = Rig::web(1, "trusted_proxies = [\"127.0.0.2\"]", "");
    let headers = &rig.curl(&format!("--interface 127.0.0.2 {FORGED} {URL}/")).seen()["headers"];
    assert_eq!(headers["x-forwarded-for"], "6.6.6.6, 1.2.3.4, 127.0.0.2");
    assert_eq!(
        (&headers["x-forwarded-proto"], &headers["x-request-id"]),
        (&"https".into(), &"mine".into())
    );
    assert!(!headers.to_string().contains("root"), "{headers}");
    assert_eq!(
        rig.curl(&format!("{FORGED} {URL}/")).seen()["headers"]["x-forwarded-for"],
        "127.0.0.1"
    );
}

#[test]
fn raising_a_canary_moves_clients_one_way() {
    let split = |part| {
        let route =
            format!("{{ pool = {{ web = 90, api = {part} }}, hash = {{ query = \"u\" }} }}");
        config(&format!("routes = [{route}]"), &two_pools())
    };
    let rig = Rig::start(2, &split(10));
    let canaries = || -> Vec<_> {
        (0..200).filter(|it| rig.get(&format!("/?u={it}")).port() == 9002).collect()
    };
    let few = canaries();
    rig.host.write("next.toml", split(90));
    rig.host.lodestone("apply next.toml");
    let many = canaries();
    assert!((8..36).contains(&few.len()) && (75..125).contains(&many.len()), "{few:?} {many:?}");
    assert!(few.iter().all(|user| many.contains(user)));
}
