//! All the tiers at once, from one config file: a client looks up a name, and reaches two
//! applications through the balancer and two proxies.

use lb_tests::{Host, Nginx, Signal, Site, VIP, wait_until};
use serde_json::Value;

use crate::rig::Rig;

/// The agent on a proxy's host has the usual socket and state.
const PROXY: &str = "--socket proxy.sock --state-dir proxy-state";

#[test]
fn a_proxy_is_drained_under_load_and_no_request_fails() {
    let site = Site::builder().backends(4).build();
    let (proxies, apps) = site.backends.split_at(2);
    let addresses: Vec<_> = site.backends.iter().map(|it| it.ip.v4.to_string()).collect();
    let config = format!(
        r#"{head}
        [dns.public]
        listen = ["0.0.0.0:53"]
        names = [{{ name = "www.example.com", pool = "sites" }}]
        [pool.sites]
        backends = ["{vip}"]
        check = {{ type = "http", path = "/healthz", rise = 1 }}

        [service.edge]
        listen = ["{vip}:80/tcp"]
        pool = "proxies"
        [pool.proxies]
        backends = {:?}
        check = {{ type = "http", path = "/healthz", rise = 1 }}

        [proxy]
        workers = 1
        [http.site]
        listen = ["0.0.0.0:80"]
        health_path = "/healthz"
        routes = [{{ pool = "apps" }}]
        [pool.apps]
        backends = {:?}"#,
        &addresses[..2],
        &addresses[2..],
        head = site.config_head(),
        vip = VIP.v4,
    );
    let _apps = Vec::from_iter(apps.iter().map(|app| Nginx::start(app)));
    let _agents = Vec::from_iter(proxies.iter().map(|host| host.start_agent(&config)));
    let mut processes = Vec::from_iter(proxies.iter().map(|host| {
        host.write("lodestone.toml", &config);
        let proxy = host.spawn_lodestone(&format!("proxy --config lodestone.toml {PROXY}"));
        wait_until("it is ready", || host.try_lodestone(&format!("ready {PROXY}")).succeeded());
        proxy
    }));
    let balancer = site.balancer();
    let _daemon = balancer.start_balancer(&config);
    balancer.wait_until_all_up();
    let names = Rig::on(site.router.host.clone(), &config);
    names.host.wait_until_all_up();

    // The client's mounts are its own, so only it sees this resolver.
    site.client.write("resolv.conf", format!("nameserver {}\n", site.router.ip.v4));
    site.client.sh("mount --bind resolv.conf /etc/resolv.conf");
    site.client.write("paced.lua", "function delay() return 20 end");
    let load = ["-c 16", "-c 2 -H 'Connection: close'"].map(|options| {
        let command = "wrk -t 1 -d 200s --timeout 60s -s paced.lua";
        site.client.spawn_sh("wrk", &format!("{command} {options} http://www.example.com/"))
    });
    proxies.iter().for_each(|proxy| goes_on(proxy));

    balancer.lodestone(&format!("backend drain proxies {}", addresses[0]));
    proxies[0].lodestone(&format!("withdraw {PROXY}"));
    balancer.lodestone(&format!("backend drain proxies {} --wait", addresses[0]));
    assert!(processes[0].stop(Signal::SIGTERM).success());
    goes_on(&proxies[1]);

    for mut wrk in load {
        wrk.stop(Signal::SIGINT);
        let report = wrk.log();
        assert!(report.contains("Requests/sec"), "{report}");
        assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
    }
    assert!(names.host.status().backend("sites", VIP.v4).unwrap()["answers"].as_u64() >= Some(2));
}

/// Waits until this proxy has had more responses from each application.
fn goes_on(proxy: &Host) {
    let responses = || {
        let status = proxy.lodestone(&format!("status --json {PROXY}"));
        let status: Value = serde_json::from_str(&status).unwrap();
        let backends = &status["pools"][0]["backends"];
        [0, 1].map(|app| backends[app]["requests"]["responses"]["2xx"].as_u64().unwrap())
    };
    let before = responses();
    wait_until("requests flow", || {
        responses().iter().zip(before).all(|(now, was)| *now > was + 20)
    });
}
