//! `cargo xtask failover`: how long traffic stops when a balancer dies. docs/deployment.md
//! explains the method.

use std::{thread, time::Duration};

use clap::Parser;
use lb_tests::{
    DualStack, Machine, ON_LINK_VIP, Site, VIP,
    fleet::{self, Fleet, Keepalived, Speaker, Stream},
    wait_for,
};

/// Longer than BFD takes to reach its pace, and keepalived to send its last gratuitous ARP.
const SETTLE: Duration = Duration::from_secs(6);

/// Times a failover under BIRD, FRR and keepalived, with the printed config's own timers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask failover")]
struct Options {
    /// Deaths under each daemon
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
}

fn main() {
    let Options { rounds } = Options::parse();
    println!("| Daemon | Least | Median | Most |\n|---|---|---|---|");
    // Each mostly waits, so they run side by side.
    let rows = thread::scope(|scope| {
        [
            ("BIRD", scope.spawn(|| under_bgp(Speaker::Bird, rounds))),
            ("FRR", scope.spawn(|| under_bgp(Speaker::Frr, rounds))),
            ("keepalived", scope.spawn(|| under_vrrp(rounds))),
        ]
        .map(|(name, row)| (name, row.join().expect("a measurement")))
    });
    for (name, mut outages) in rows {
        outages.sort();
        let last = outages.len() - 1;
        let cells =
            [0, outages.len() / 2, last].map(|at| format!("{} ms", outages[at].as_millis()));
        println!("| {name} | {} |", cells.join(" | "));
    }
}

fn under_bgp(speaker: Speaker, rounds: u32) -> Vec<Duration> {
    let site = Site::builder().balancers(2).backends(2).build();
    let config = fleet::config(&site, VIP, "route").replace("[node]", "[node]\nroute_table = 254");
    let _running = (Fleet::start(&site, &config), fleet::start_router(&site));
    let _speakers: Vec<_> = site.balancers.iter().map(|lb| speaker.start(&site, lb, "")).collect();
    time_deaths(&site, VIP, rounds, || {
        let spread = VIP.both().iter().all(|&vip| fleet::next_hops(&site, vip).len() == 2);
        (spread && fleet::bfd_is_up(&site)).then(|| site.balancer())
    })
}

fn under_vrrp(rounds: u32) -> Vec<Duration> {
    let site = Site::builder().balancers(2).backends(2).build();
    let _fleet = Fleet::start(&site, &fleet::config(&site, ON_LINK_VIP, "none"));
    let _pair: Vec<_> = site.balancers.iter().map(|lb| Keepalived::start(lb, "")).collect();
    time_deaths(&site, ON_LINK_VIP, rounds, || {
        let mut holders =
            site.balancers.iter().filter(|lb| fleet::addresses_held(lb, ON_LINK_VIP) > 0);
        let ready = site.balancers.iter().all(|lb| lb.try_lodestone("ready").succeeded());
        holders.next().filter(|_| ready && holders.next().is_none())
    })
}

/// `victim` names a balancer that carries traffic, once the other could take it over.
fn time_deaths<'a>(
    site: &Site,
    vip: DualStack,
    rounds: u32,
    victim: impl Fn() -> Option<&'a Machine>,
) -> Vec<Duration> {
    let time_one = |_| {
        wait_for("both balancers are in service", &victim);
        // The death falls anywhere between two hellos.
        thread::sleep(SETTLE + Duration::from_millis(fastrand::u64(..1000)));
        let victim = wait_for("both balancers are in service", &victim);
        let stream = Stream::steady(site, vip);
        fleet::unplug(site, victim);
        let outage = stream.outage();
        fleet::plug_in(site, victim);
        outage
    };
    (0..rounds).map(time_one).collect()
}
