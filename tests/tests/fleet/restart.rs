//! Crashes, full disks and damaged files, with packets flowing throughout.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use lb_tests::{
    Family, Host, Process, Signal, Site, VIP,
    fleet::{self, Fleet, Held, Stream},
    http,
};

use crate::{B1, B2, B3, assert_fails, with_max_flows};

const KILLS: u32 = 3;

/// Spreads instants over a span, one at random in each equal part of it.
fn instants(seed: u64, span: Duration) -> impl Iterator<Item = Duration> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..KILLS).map(move |part| span.mul_f32((part as f32 + random.f32()) / KILLS as f32))
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

fn take_over(balancer: &Host, config: &str) -> Process {
    let mut daemon = balancer.start_balancer(config);
    daemon.wait_for_log("took over");
    daemon
}

fn start_agent(backend: &Host, config: &str) -> Process {
    let mut agent = backend.start_agent(config);
    agent.wait_for_log("this host is a backend");
    agent
}

fn weight(balancer: &Host, backend: &str) -> u64 {
    balancer.status().backend("web", backend).unwrap()["weight"].as_u64().unwrap()
}

#[test]
fn a_daemon_killed_while_it_starts_or_updates_loses_nothing() {
    let site = Site::builder().backends(3).build();
    let lb = site.balancer();
    let config = fleet::config(&site, VIP, "route").replace(&format!(", \"{B3}\""), "");
    let mut fleet = Fleet::start(&site, &config);
    let routes = lb.spawn_sh("routes", "ip monitor route");
    lb.lodestone(&format!("backend add web {B3} --weight 10 --wait"));
    lb.lodestone(&format!("backend weight web {B1} 10"));
    lb.lodestone(&format!("backend weight web {B2} 10"));
    let mut held = Held::open(&site, VIP, 60);
    let stream = Stream::careful(&site, VIP);
    lb.lodestone(&format!("backend drain web {B1}"));

    fleet.daemons.clear();
    let (daemon, start_takes) = timed(|| take_over(lb, &config));
    drop(daemon);
    for (round, instant) in (1..).zip(instants(1, start_takes)) {
        // A table of another size gives the start the most to do.
        lb.write("lodestone.toml", with_max_flows(&config, 30_000 * round));
        let mut daemon = lb.spawn_lodestone("run --config lodestone.toml");
        thread::sleep(instant);
        daemon.stop(Signal::SIGKILL);
        stream.assert_none_lost("a kill in mid-start");
        held.assert_alive();
    }

    let mut daemon = take_over(lb, &config);
    for (round, instant) in (1..).zip(instants(2, start_takes)) {
        lb.write("next.toml", with_max_flows(&config, 40_000 * round));
        let before = weight(lb, B2);
        let acknowledged = thread::scope(|scope| {
            let updates = scope.spawn(|| {
                let set = |weight: &u64| {
                    let next = if weight.is_multiple_of(2) { "next" } else { "lodestone" };
                    let reply = lb.try_lodestone(&format!("backend weight web {B2} {weight}"));
                    lb.try_lodestone(&format!("apply {next}.toml"));
                    reply.succeeded()
                };
                (before + 1..before + 5).take_while(set).last().unwrap_or(before)
            });
            thread::sleep(instant);
            daemon.stop(Signal::SIGKILL);
            updates.join().unwrap()
        });
        stream.assert_none_lost("a kill in mid-update");
        daemon = take_over(lb, &config);
        // A change may be stored, and the kill come before its reply.
        assert!((acknowledged..=acknowledged + 1).contains(&weight(lb, B2)));
        held.assert_alive();
    }

    stream.assert_none_lost("the repairs");
    assert_eq!(lb.status().state("web", B1), Some("draining"));
    for family in Family::BOTH {
        let reached = http::spread(&site.client, VIP.port(family, 80), 80);
        assert!(reached.keys().eq(["b2", "b3"]), "{reached:?}");
    }
    assert_eq!(lb.sh("find /sys/fs/bpf -name '*former*'"), "");
    let withdrawn = |line: &str| line.starts_with("Deleted") && line.contains("table 250");
    assert!(!routes.log().lines().any(withdrawn), "{}", routes.log());
    assert_eq!(lb.sh("ip route show table all proto 76 dev eth0").lines().count(), 2);
}

#[test]
fn an_agent_killed_while_it_starts_or_reloads_loses_nothing() {
    let site = Site::builder().backends(1).build();
    let (backend, config) = (&site.backends[0], fleet::config(&site, VIP, "none"));
    let mut fleet = Fleet::start(&site, &config);
    let (mut held, stream) = (Held::open(&site, VIP, 10), Stream::careful(&site, VIP));
    let with_vip = |last: u32| {
        format!("{config}[service.more]\nlisten = \"203.0.113.{last}:80/tcp\"\npool = \"web\"\n")
    };

    fleet.agents.clear();
    let (agent, start_takes) = timed(|| start_agent(backend, &config));
    drop(agent);
    for (round, instant) in (20..).zip(instants(3, start_takes)) {
        let mut agent = backend.start_agent(&with_vip(round));
        thread::sleep(instant);
        agent.stop(Signal::SIGKILL);
        stream.assert_none_lost("a kill in mid-start");

        let mut agent = start_agent(backend, &config);
        backend.write("agent.toml", with_vip(round));
        agent.signal(Signal::SIGHUP);
        thread::sleep(instant);
        agent.stop(Signal::SIGKILL);
        stream.assert_none_lost("a kill in mid-reload");
        held.assert_alive();
    }

    let _agent = start_agent(backend, &config);
    stream.assert_none_lost("the repair");
    assert_eq!(backend.sh("ip address show dev lo").matches("203.0.113.").count(), 1);
    Held::open(&site, VIP, 2);
}

#[test]
fn a_full_disk_a_damaged_file_and_a_second_daemon_lose_nothing() {
    let site = Site::builder().backends(2).build();
    let (lb, backend) = (site.balancer(), &site.backends[0]);
    for host in [lb, backend] {
        host.sh("mkdir state; mount -t tmpfs -o size=256k tmpfs state");
    }
    let config = fleet::config(&site, VIP, "none");
    let mut fleet = Fleet::start(&site, &config);
    let (mut held, stream) = (Held::open(&site, VIP, 20), Stream::careful(&site, VIP));
    lb.lodestone(&format!("backend weight web {B1} 7"));
    let run = || lb.try_lodestone("run --config lodestone.toml");
    assert_fails(&run(), 1, "another daemon");

    // With no daemon, no write can free a block behind the filler's back.
    fleet.daemons[0].stop(Signal::SIGTERM);
    for host in [lb, backend] {
        assert_fails(&host.try_sh("head -c 1M /dev/zero >state/filler"), 1, "No space");
    }
    let mut daemon = take_over(lb, &config);
    assert_fails(&lb.try_lodestone(&format!("backend weight web {B1} 8")), 1, "free some space");
    assert_eq!(weight(lb, B1), 7);
    lb.lodestone("withdraw");
    lb.lodestone("announce");
    backend.lodestone("upgrade");
    stream.assert_none_lost("restarts on a full disk");
    lb.sh("rm state/filler");
    lb.lodestone(&format!("backend weight web {B1} 9"));

    // One flipped bit, which leaves valid JSON.
    lb.sh(r#"cp state/state.json good; sed 's/"weight":9/"weight":8/' good >bad"#);
    lb.sh("! cmp good bad && cp bad state/state.json");
    assert_fails(&lb.try_lodestone("upgrade"), 1, "state.json is damaged");
    daemon.stop(Signal::SIGKILL);
    let program = lb.xdp_program("eth0");
    assert_fails(&run(), 1, "state.json is damaged");
    lb.sh("cmp bad state/state.json");
    assert_eq!(lb.xdp_program("eth0"), program);

    let good = fs::read_to_string(lb.dir().join("good")).unwrap();
    lb.run(|| fs::write(lb.state_dir().join("state.json"), good)).unwrap();
    let _daemon = take_over(lb, &config);
    assert_eq!(weight(lb, B1), 9);
    stream.assert_none_lost("refused starts");
    held.assert_alive();
}
