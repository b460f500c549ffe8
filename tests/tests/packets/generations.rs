//! What outlives a program: restarts, tables that change size, and layouts of other releases.

use std::fs;

use lb_tests::wait_until;
use lodestone::dataplane::{self, Dataplane};

use crate::{nat, rig::*};

fn node(max_flows: u32, max_nat_flows: u32) -> String {
    format!("xdp_mode = 'generic'\nmax_flows = {max_flows}\nmax_nat_flows = {max_nat_flows}")
}

#[test]
fn a_restart_adopts_flows_and_a_newer_layout_is_refused() {
    let api = |backends| service(81, "api", "") + &pool("api", backends, "");
    let mut rig = Rig::alone(&node(10_000, 1), &(web(&[5, 6, 7]) + &api(&[8])));
    rig.attach();
    let (flows, moved) = (rig.connect(80, 0..100), rig.connect(81, 0..20));
    rig.configure(&(web(&[5, 6, 7]) + &service(81, "web", "") + &pool("api", &[8], "")));
    // A fresh start would number these backends differently. Backend 7 is gone.
    rig.planner.pools.remove("web");
    rig.prepare(&(web(&[1, 2, 5, 6]) + &service(81, "web", "") + &pool("api", &[8], "")));
    rig.restart();
    assert_eq!(rig.host().xdp_program("lo"), Some(rig.dataplane().program_id().unwrap().into()));

    let (lost, kept): (Vec<_>, Vec<_>) = flows.into_iter().partition(|flow| flow.1 == 7);
    assert_eq!(rig.sweep().total(), kept.len() as u64 + 20);
    rig.assert_kept("restarted", &kept);
    rig.assert_kept("in a former pool", &moved);
    assert!(lost.iter().all(|(ack, _)| rig.backend_of(ack) != 7));

    let settings = rig.settings();
    let attached = rig.host().xdp_program("lo");
    rig.host().run(|| {
        fs::create_dir(settings.pin_dir.join("balancer/v2")).unwrap();
        let refusals =
            [dataplane::preflight(&settings), Dataplane::open(settings.clone()).map(drop)];
        for refusal in refusals.map(|result| result.unwrap_err().to_string()) {
            assert!(refusal.contains("layout 2") && refusal.contains("detach"), "{refusal}");
        }
    });
    assert_eq!(rig.host().xdp_program("lo"), attached);
    rig.assert_kept("refused", &kept);

    assert!(rig.host().run(|| dataplane::detach(&settings.pin_dir)).unwrap());
    assert_eq!(rig.host().xdp_program("lo"), None);
}

#[test]
fn flows_and_nat_sessions_survive_a_change_of_table_size() {
    let config = |backend| nat::config() + &service(90, "web", "") + &pool("web", &[backend], "");
    let mut rig = Rig::alone(&node(4000, 300), &config(1));
    rig.attach();
    let flows = rig.connect(90, 0..200);
    let sessions: Vec<_> = (0..200).map(|flow| nat::connect(&rig, V4, flow)).collect();
    rig.configure(&config(2));
    let assert_all_kept = |rig: &Rig, case| {
        rig.assert_kept(case, &flows);
        for (outside, inside) in &sessions {
            nat::to_client(rig, outside, inside);
            assert_eq!(nat::to_backend(rig, outside).from, inside.from, "{case}");
        }
    };

    rig.node = node(13_000, 1100);
    rig.reconfigure(&config(2));
    assert_eq!(rig.sweep().total(), 400, "each flow counts once, however many guesses it has");
    assert_all_kept(&rig, "grown");
    rig.sweep();
    assert_eq!(rig.sweep().total(), 400, "no wrong guess is left");

    // Back at the size in which they began, no two sessions collide.
    rig.node = node(3000, 300);
    rig.prepare(&config(2));
    rig.restart_unattached();
    assert_eq!(rig.sweep().total(), 0, "a copy would go stale while the former program runs");
    rig.attach();
    assert_all_kept(&rig, "shrunk");
    assert!(!rig.host().sh("ls -R /sys/fs/bpf").contains("former"));
}

#[test]
fn dropped_packets_are_logged_only_when_asked() {
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).init();
    Rig::new(&web(&[])).ends("unlogged", &tcp(V4, 1, 80, SYN).frame(), Reason::NoBackend);

    let rig = Rig::logging(&web(&[]));
    rig.ends("passed", &tcp(V4, 2, 22, SYN).frame(), Reason::NotForService);
    rig.ends("IPv4", &tcp(V4, 3, 80, SYN).frame(), Reason::NoBackend);
    rig.ends("IPv6", &tcp(V6, 4, 80, SYN).frame()[..70], Reason::Malformed);
    let log = || fs::read_to_string(&file).unwrap();
    wait_until("the last drop is logged", || log().contains("malformed"));
    let log = log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("dropped")).collect();
    let [first, second] = lines[..] else { panic!("{log}") };
    assert!(first.contains("198.18.0.3 -> 203.0.113.10 port 80: no_backend"), "{first}");
    assert!(second.contains("2001:db8:c::1:4 -> 2001:db8::10 port 80: malformed"), "{second}");
}
