//! Configs that are wrong, that are shared with a balancer, or that hold secrets.

use lb_tests::{Family, Site};

use crate::rig::*;

#[test]
fn a_wrong_setting_is_named_with_its_fix() {
    let (host, web) = (host(), pool("web", &[9001], ""));
    let in_site = |setting: &str| config(&format!("{TO_WEB}\n{setting}"), &web);
    let in_route =
        |setting: &str| config(&format!("routes = [{{ {setting}, pool = \"web\" }}]"), &web);
    let in_pool = |settings: &str| config(TO_WEB, &format!("[pool.web]\n{settings}"));
    for (text, words) in [
        (config("routes = [{ pool = \"wbe\" }]", &web), "did you mean `web`"),
        (
            config("routes = [{ pool = \"web\" }, { path = \"/a\", pool = \"web\" }]", &web),
            "without conditions last",
        ),
        (config("", &web), "has no route"),
        (in_route("paht = \"/a\""), "did you mean `path`"),
        (in_route("path = \"/a/*\""), "whole segments"),
        (in_route("rate_limit = { requests = 1, by = \"user\" }"), "add `jwt` or `api_keys`"),
        (in_site("request_headers.set.content-length = \"0\""), "the proxy itself writes"),
        (in_site("request_headers.set.x = \"a\\r\\nb: c\""), "line break"),
        (in_site("trusted_proxies = [\"0.0.0.0/0\"]"), "lets anyone forge"),
        (in_site("tls = { cert = \"a.pem\" }"), "`key` is missing"),
        (in_site("passthrough = [{ pool = \"web\" }]"), "add `tls`"),
        (in_site(&format!("[http.two]\nlisten = \"0.0.0.0:8080\"\n{TO_WEB}")), "overlaps"),
        (in_pool("backends = [\"https://a.test/\", \"10.0.0.1\"]"), "its own pool"),
        (in_pool("backends = [\"10.0.0.1\"]\nfollow = \"x.sock\""), "remove one of the two"),
    ] {
        host.write("wrong.toml", text);
        let error = host.try_lodestone("check wrong.toml").stderr;
        assert!(error.contains(words) && error.contains("wrong.toml:"), "{words}: {error}");
    }
}

#[test]
fn what_cannot_be_carried_out_changes_nothing() {
    let rig = Rig::web(1, "", "");
    let with = |setting: &str| config(&format!("{TO_WEB}\n{setting}"), &pool("web", &[9002], ""));
    rig.host.write("short", "hunter2");
    for (text, words) in [
        (with("tls = { cert = \"absent.pem\", key = \"absent.key\" }"), "cannot read absent.pem"),
        (with("jwt = { secret_file = \"short\" }"), "could be guessed"),
        (with("").replace("8080", "9001"), "cannot listen on 127.0.0.1:9001"),
        (with("").replace("workers = 2", "workers = 1"), "lodestone upgrade"),
    ] {
        rig.host.write("next.toml", text);
        let error = rig.host.try_lodestone("apply next.toml").stderr;
        assert!(error.contains(words) && !error.contains("hunter2"), "{words}: {error}");
        assert_eq!(rig.get("/").port(), 9001);
    }
    let second =
        rig.host.try_lodestone("proxy --config lodestone.toml --socket b.sock --state-dir b");
    assert!(second.stderr.contains("cannot listen on 127.0.0.1:8080"), "{second:?}");
}

#[test]
fn a_difference_names_headers_but_shows_no_value() {
    let rig = Rig::web(1, "", "");
    let routes = r#"routes = [
        { name = "new", headers = { x-token = "hunter2" }, pool = "web" },
        { name = "0", request_headers.set.authorization = "hunter2", pool = "web" },
    ]"#;
    rig.host.write("next.toml", config(routes, &pool("web", &[9001], "")));
    let difference = rig.host.lodestone("apply next.toml");
    assert_eq!(
        difference,
        "+ http.site.routes[new]: / [x-token] to web\n~ http.site.routes[0].request_headers\napplied\n"
    );
    assert!(!(rig.host.status().0.to_string() + &rig.proxy.log()).contains("hunter2"));
}

#[test]
fn a_balancer_and_a_proxy_share_a_host_and_a_file() {
    let site = Site::builder().balancers(1).backends(1).build();
    let host = site.balancer();
    let shared = site.config(&site.backend_ips(Family::V4), "", "")
        + &config("routes = [{ pool = \"apps\" }]", &pool("apps", &[9001], ""));
    host.write("lodestone.toml", shared);
    // The host's mounts are its own, so these hide the machine's folders only in the lab.
    host.sh("mount -t tmpfs run /run; mount -t tmpfs state /var/lib");
    let lodestone = "env -u LODESTONE_SOCKET -u LODESTONE_STATE_DIR lodestone";
    let _daemons = ["run", "proxy"]
        .map(|verb| host.spawn_sh(verb, &format!("{lodestone} {verb} --config lodestone.toml")));
    let status = |flags| {
        lb_tests::wait_for("it answers", || {
            Some(host.try_sh(&format!("{lodestone} status {flags}"))).filter(|it| it.succeeded())
        })
    };
    let (proxy, _) = (status("--tier proxy").stdout, status("--tier balancer"));
    let balancer = status("");
    assert!(proxy.contains("pool apps") && !proxy.contains("pool web"), "{proxy}");
    assert!(balancer.stdout.contains("pool web") && !balancer.stdout.contains("pool apps"));
    assert!(balancer.stderr.contains("--tier proxy"), "{balancer:?}");

    let drain = format!("{lodestone} backend drain apps 127.0.0.1:9001");
    assert!(!host.try_sh(&drain).succeeded());
    host.sh(&format!("{drain} --tier proxy; {lodestone} detach --tier proxy"));
    assert!(host.xdp_program("eth0").is_some(), "stopping the proxy leaves the balancer alone");
}
