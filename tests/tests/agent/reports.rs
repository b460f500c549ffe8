//! What a balancer hears from real agents.

use std::{
    collections::BTreeMap,
    io::Read,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Instant,
};

use lb_common::hash::Flow;
use lb_tests::{DEADLINE, Family, Signal, Site, VIP};
use lodestone::agent::reports::{Agents, Heard, Holding, Report, Slots, Subscription};
use tokio::{sync::mpsc::Receiver, time::timeout};

use crate::{
    craft::{ACK, FIN, RST},
    rig::{self, Puppet, Rig},
};

type News = Receiver<(IpAddr, Heard)>;

fn subscription(pools: &[(&str, &[Family], u16)]) -> Subscription {
    let pools = pools.iter().map(|&(name, families, port)| {
        let listen = |&family| format!("{}/tcp", VIP.port(family, port)).parse().unwrap();
        (name.into(), families.iter().map(listen).collect())
    });
    Subscription { pools: pools.collect(), is_draining: true }
}

async fn next(news: &mut News) -> (IpAddr, Heard) {
    timeout(DEADLINE, news.recv()).await.unwrap().unwrap()
}

/// The first report that was taken after this call.
async fn fresh_report(news: &mut News) -> Report {
    let asked = Instant::now();
    loop {
        match next(news).await {
            (_, Heard::Report(report)) if report.taken > asked => return report,
            _ => assert!(asked.elapsed() < DEADLINE),
        }
    }
}

async fn wait_for_holding(
    news: &mut News,
    pool: &str,
    open: u32,
    flows: &[(SocketAddr, SocketAddr)],
) {
    let slots = flows.iter().map(|&(client, vip)| (Flow::new(client, vip, 6).hash() >> 16) as u16);
    let expected = Holding { connections: open, slots: slots.collect::<Slots>() };
    let asked = Instant::now();
    loop {
        let report = fresh_report(news).await;
        if report.holding(pool) == Some(&expected) {
            return;
        }
        assert!(asked.elapsed() < DEADLINE, "expected {expected:?} in {report:?}");
    }
}

fn flow(puppet: &Puppet) -> (SocketAddr, SocketAddr) {
    (puppet.address, puppet.vip)
}

#[test]
fn a_report_follows_each_pools_connections() {
    let rig = Rig::new();
    let listener = rig.backend().listen((Ipv6Addr::UNSPECIFIED, 80).into());
    let [idle, half_open, closing] = [(Family::V4, 4000), (Family::V6, 4001), (Family::V6, 4002)]
        .map(|(f, port)| rig.puppet(f, port));
    idle.connect();
    let _held = listener.accept().unwrap();
    closing.connect();
    drop(listener.accept().unwrap());
    let last = closing.wait_for(FIN);
    half_open.open();
    let _not_by_a_vip = rig.site.client.connect(rig.backend().ip.port(Family::V4, 80)).unwrap();
    let _not_by_a_balancer = rig.backend().connect(VIP.port(Family::V4, 80)).unwrap();

    rig.site.balancer().block_on(async || {
        let (mut agents, mut news) = Agents::start().unwrap();
        let backend = rig.backend().ip.of(Family::V6);
        agents.subscribe(backend, subscription(&[("web", &Family::BOTH, 80)]));
        let all = [&idle, &half_open, &closing].map(flow);
        wait_for_holding(&mut news, "web", 3, &all).await;

        closing.deliver(&closing.segment(ACK, last));
        wait_for_holding(&mut news, "web", 2, &all).await;
        closing.deliver(&closing.segment(FIN | ACK, last));
        wait_for_holding(&mut news, "web", 2, &all[..2]).await;

        agents.subscribe(
            backend,
            subscription(&[("api", &Family::BOTH, 81), ("old", &[Family::V4], 80)]),
        );
        wait_for_holding(&mut news, "old", 1, &all[..1]).await;
        wait_for_holding(&mut news, "api", 0, &[]).await;
    });
}

#[test]
fn a_report_includes_a_containers_connections() {
    let rig = Rig::new();
    let listener = rig::container(rig.backend()).listen((Ipv6Addr::UNSPECIFIED, 80).into());
    let puppets =
        [(Family::V4, 4000), (Family::V6, 4001)].map(|(family, port)| rig.puppet(family, port));
    let _held = puppets.each_ref().map(|puppet| (puppet.connect(), listener.accept().unwrap()));
    rig.site.balancer().block_on(async || {
        let (mut agents, mut news) = Agents::start().unwrap();
        agents.subscribe(
            rig.backend().ip.of(Family::V4),
            subscription(&[("web", &Family::BOTH, 80)]),
        );
        let flows = puppets.each_ref().map(flow);
        wait_for_holding(&mut news, "web", 2, &flows).await;
        puppets[0].deliver(&puppets[0].segment(RST, 0));
        wait_for_holding(&mut news, "web", 1, &flows).await;
        wait_for_holding(&mut news, "web", 1, &flows[1..]).await;
    });
}

#[test]
fn a_balancer_tells_no_agent_from_a_silent_one_and_recovers() {
    let site = Site::builder().backends(3).build();
    let config = rig::config(&site);
    let [serving, bare, distrustful] = [0, 1, 2].map(|at| site.backends[at].ip.of(Family::V4));
    let absent: IpAddr = [10, 0, 1, 200].into();
    let mut agent = rig::start(&site.backends[0], &config);
    let mut other = rig::start(&site.backends[2], &config.replace("10.0.1.11", "10.0.1.12"));
    site.balancer().block_on(async || {
        let (mut agents, mut news) = Agents::start().unwrap();
        let wanted =
            Subscription { is_draining: false, ..subscription(&[("web", &Family::BOTH, 80)]) };
        agents.follow([serving, bare, distrustful, absent].map(|ip| (ip, wanted.clone())).into());
        let mut heard = BTreeMap::new();
        while heard.len() < 4 {
            heard.extend([next(&mut news).await]);
        }
        assert!(matches!(&heard[&serving], Heard::Report(it) if it.pools[0].1.slots.is_empty()));
        assert_eq!(heard[&bare], Heard::NoAgent);
        assert!(
            matches!(&heard[&distrustful], Heard::Silent(why) if why.contains("fleet.balancers"))
        );
        assert!(matches!(heard[&absent], Heard::Silent(_)));
        other.wait_for_log("refused to report to 10.0.1.11");

        agents.follow([(serving, wanted)].into());
        agent.signal(Signal::SIGSTOP);
        while !matches!(next(&mut news).await, (from, Heard::Silent(_)) if from == serving) {}
        agent.signal(Signal::SIGCONT);
        fresh_report(&mut news).await;
        agent.stop(Signal::SIGKILL);
        while next(&mut news).await != (serving, Heard::NoAgent) {}
        let _agent = rig::start(&site.backends[0], &config);
        fresh_report(&mut news).await;
    });
}

#[test]
fn a_connection_that_never_answers_is_closed() {
    let site = Site::builder().backends(1).build();
    let address = site.backends[0].ip.port(Family::V4, 6080);
    let mute = site.backends[0].listen(address);
    site.balancer().block_on(async || {
        let (mut agents, mut news) = Agents::start().unwrap();
        agents.subscribe(address.ip(), Subscription::default());
        assert!(matches!(next(&mut news).await, (_, Heard::Silent(_))));
        let (mut first, _) = mute.accept().unwrap();
        first.set_read_timeout(Some(DEADLINE)).unwrap();
        let ended = tokio::task::spawn_blocking(move || first.read_to_end(&mut Vec::new()));
        assert!(ended.await.unwrap().unwrap() > 0);
    });
}

#[test]
fn a_balancer_follows_hundreds_of_backends_and_lets_them_go() {
    let site = Site::builder().backends(1).build();
    let backend = &site.backends[0];
    backend.sh("ip route add local 10.9.0.0/16 dev lo");
    site.balancer().sh(&format!("ip route add 10.9.0.0/16 via {}", backend.ip.v4));
    let rig = Rig { agent: rig::start(backend, &rig::config(&site)), site };
    let streams = || rig.backend().sh("ss -Htn state established sport = 6080").lines().count();
    rig.site.balancer().block_on(async || {
        let (mut agents, mut news) = Agents::start().unwrap();
        let wanted =
            Subscription { is_draining: false, ..subscription(&[("web", &Family::BOTH, 80)]) };
        let ips = (0..400_u16).map(|n| IpAddr::from([10, 9, (n / 200) as u8, (n % 200) as u8]));
        let mut waiting: BTreeMap<_, _> = ips.map(|ip| (ip, wanted.clone())).collect();
        agents.follow(waiting.clone());
        while !waiting.is_empty() {
            if let (from, Heard::Report(_)) = next(&mut news).await {
                waiting.remove(&from);
            }
        }
        assert_eq!(streams(), 400);
        agents.follow(BTreeMap::new());
        let asked = Instant::now();
        while streams() > 0 {
            assert!(asked.elapsed() < DEADLINE);
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    });
}
