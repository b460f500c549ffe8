//! `doctor` on a backend that uses the kernel's own tunnels.

use lb_tests::{Family, Site};

#[test]
fn doctor_finds_a_strict_filter_and_a_tunnel_that_is_down() {
    let site = Site::builder().balancers(0).backends(1).build();
    let backend = &site.backends[0];
    let config = site.config(&site.backend_ips(Family::V4), "", "");
    backend.write("backend.toml", config.replace("balancers = []", ""));
    backend.sysctl("net.ipv4.conf.all.rp_filter", 1);
    backend.sh(&backend.lodestone("agent --config backend.toml --print"));
    let _server = backend.listen("[::]:80".parse().unwrap());

    let strict = "all = 1 and lb-ipip = 0; the larger applies, and 1 drops";
    for (damage, code, text) in [
        ("true", 0, "as a backend: 0 faults"),
        ("sysctl -w net.ipv4.conf.lb-ipip.rp_filter=0", 1, strict),
        ("ip link set lb-ipip down", 1, "lb-ipip is down"),
    ] {
        backend.sh(damage);
        let output = backend.try_lodestone("doctor --config backend.toml");
        assert!(output.code == Some(code) && output.stdout.contains(text), "{output:#?}");
    }
}
