//! BIRD and FRR on the balancers, with the config that Lodestone prints, and a router for them.

use std::net::IpAddr;

use super::make_private_folders;
use crate::{Family, Host, Machine, Process, Site, wait_until};

const ROUTER_AS: u32 = 65000;
const BALANCER_AS: u32 = 4_200_000_001;

#[derive(Clone, Copy, Debug)]
pub enum Speaker {
    Bird,
    Frr,
}

impl Speaker {
    /// Exports the VIPs of the balancer's `lodestone.toml`. `flags` go to `lodestone print`.
    pub fn start(self, site: &Site, balancer: &Host, flags: &str) -> Vec<Process> {
        let (name, router) = (format!("{self:?}").to_lowercase(), site.router.ip);
        let config = balancer.lodestone(&format!(
            "print {name} --config lodestone.toml --as {BALANCER_AS} --peer-as {ROUTER_AS} \
             --peer {} --peer {} {flags}",
            router.v4, router.v6
        ));
        match self {
            Self::Bird => vec![start_bird(balancer, &config)],
            Self::Frr => start_frr(balancer, &config),
        }
    }
}

/// Makes the router learn the VIPs from the balancers alone, and spread them by ECMP.
pub fn start_router(site: &Site) -> Process {
    site.router.sh("ip route delete 203.0.113.0/24; ip route delete 2001:db8::/64");
    // The slower side sets BFD's pace, so the printed timers apply.
    let mut config = String::from(
        "log stderr all;\ndebug protocols { states };\nprotocol device {}\n\
         protocol bfd { debug { events }; interface \"*\" { interval 10 ms; multiplier 3; }; }\n",
    );
    for (family, channel) in [(Family::V4, "ipv4"), (Family::V6, "ipv6")] {
        config += &format!("protocol kernel {{ merge paths on; {channel} {{ export all; }}; }}\n");
        for balancer in &site.balancers {
            config += &format!(
                "protocol bgp {{ local as {ROUTER_AS}; neighbor {} as {BALANCER_AS}; bfd on;\n\
                 passive; error wait time 1, 1; {channel} {{ import all; export none; }}; }}\n",
                balancer.ip.of(family)
            );
        }
    }
    start_bird(&site.router, &config)
}

/// The balancers to which the router sends `vip`.
pub fn next_hops(site: &Site, vip: IpAddr) -> Vec<&str> {
    let (family, version) = if vip.is_ipv4() { (Family::V4, 4) } else { (Family::V6, 6) };
    let route = site.router.sh(&format!("ip -{version} route show {vip}"));
    let is_hop = |balancer: &&Machine| route.contains(&format!("via {} ", balancer.ip.of(family)));
    site.balancers.iter().filter(is_hop).map(|balancer| balancer.name()).collect()
}

/// Whether the router would notice the death of any balancer.
pub fn bfd_is_up(site: &Site) -> bool {
    let sessions = site.router.sh("birdc -s /run/bird.ctl show bfd sessions");
    sessions.matches(" Up ").count() == site.balancers.len() * Family::BOTH.len()
}

fn start_bird(host: &Host, config: &str) -> Process {
    make_private_folders(host);
    host.write("bird.conf", config);
    let mut bird = host.spawn_sh("bird", "bird -f -c bird.conf -s /run/bird.ctl");
    wait_for_socket(host, &mut bird, "/run/bird.ctl");
    bird
}

fn start_frr(host: &Host, config: &str) -> Vec<Process> {
    make_private_folders(host);
    host.sh("install -d -o frr -g frr /run/frr");
    let start = |name| {
        let options = "--vty_port 0 --limit-fds 1024 --log stdout";
        let mut daemon = host.spawn_sh(name, &format!("/usr/lib/frr/{name} {options}"));
        wait_for_socket(host, &mut daemon, &format!("/run/frr/{name}.vty"));
        daemon
    };
    let daemons = ["zebra", "bfdd", "bgpd"].map(start).into();
    host.write("frr.conf", config);
    host.sh("vtysh -f frr.conf");
    daemons
}

fn wait_for_socket(host: &Host, daemon: &mut Process, path: &str) {
    wait_until(&format!("{path} answers"), || {
        daemon.assert_running();
        host.run(|| std::os::unix::net::UnixStream::connect(path).is_ok())
    });
}
