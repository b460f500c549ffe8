//! The agent on a host whose kernel merges GUE packets, as it does once `fou` has the port.

use lb_tests::{Family, Machine, Nginx, Site, VIP, http};
use lodestone::agent::{self, Settings};

use crate::rig::{self, Service};

#[test]
fn merged_gue_segments_are_handed_back_and_unwrapped() {
    let site = Site::builder().backends(2).build();
    let [holder, owner] = &site.backends[..] else { unreachable!() };
    let services = [(Family::V4, 80), (Family::V6, 81)]
        .map(|(outer, port)| Service { port, ..Service::web(site.backend_ips(outer)) });
    // Without a flow table, every segment of a moved connection is handed back.
    let config = rig::config(&site, &["eth0"], &services);
    let config = config.replace("forward =", "flow_table = false\nforward =");
    let _running = [holder, owner].map(|backend| {
        backend.sh(AS_DOCUMENTED);
        (
            Nginx::start_with(backend, "listen 81; listen [::]:81;"),
            rig::start_agent(backend, &config),
        )
    });
    let balancer = site.balancer();
    let _daemon = balancer.start_balancer(&config);
    balancer.wait_until_all_up();
    for backend in [holder, owner] {
        // Lets segments wait for one another, as a card's interrupt delay does.
        backend.sh("echo 10000000 > /sys/class/net/eth0/gro_flush_timeout");
    }

    for Service { port, backends, .. } in services {
        let command = |verb, ip| balancer.lodestone(&format!("backend {verb} gue-{port} {ip}"));
        command("drain", backends[1]);
        let listen = VIP.port(Family::V4, port);
        let mut connection = http::Connection::open(&site.client, listen).unwrap();
        assert_eq!(connection.backend().unwrap(), holder.name());
        command("enable", backends[1]);
        command("drain", backends[0]);

        let count = || [(owner, "handed_back"), (holder, "unwrapped")].map(frames_and_buffers);
        let before = count();
        assert_eq!(rig::upload(&mut connection, "merged").backend, holder.name());
        for (before, after) in before.into_iter().zip(count()) {
            let [frames, buffers] = [0, 1].map(|it| after[it] - before[it]);
            assert!(buffers > 0 && frames > buffers + 30, "{port}: {frames} in {buffers} buffers");
        }
    }
}

const AS_DOCUMENTED: &str = "modprobe -a fou fou6
    nft 'add table inet gue
        add chain inet gue in { type filter hook input priority 0; }
        add rule inet gue in udp dport 6080 drop'
    ip fou add port 6080 gue
    ip fou add port 6080 gue -6";

/// What has reached a backend's interface, and what its agent has counted under `reason`.
fn frames_and_buffers((backend, reason): (&Machine, &str)) -> [u64; 2] {
    let settings = Settings { state_dir: backend.state_dir(), pin_dir: backend.pin_dir() };
    let counters = backend.run(|| agent::counters(&settings)).unwrap().expect("an agent");
    let (_, buffers) = counters.into_iter().find(|(name, _)| *name == reason).unwrap();
    [backend.statistic("eth0", "rx_packets"), buffers]
}
