//! Packets that meet an update see the state before it or after it, never a mixture.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

use lb_tests::wait_until;
use lodestone::plan::{NextHop, Road};

use crate::rig::*;

const BACKENDS: u8 = 8;

/// Its MAC and source change together, so a torn road matches none.
fn hop(backend: IpAddr, variant: u8) -> NextHop {
    let source = match backend {
        IpAddr::V4(_) => [10, 0, 1, 20 + variant].into(),
        IpAddr::V6(_) => [0xfd00 + u16::from(variant), 1, 0, 0, 0, 0, 0, variant.into()].into(),
    };
    NextHop { destination_mac: [2 + 2 * variant; 6], source, ..next_hop(backend) }
}

/// Backends 1 to 4 serve ports 80 and 81, and the others serve the neighbouring ports.
fn random_config(random: &mut fastrand::Rng) -> String {
    let mut config = String::new();
    let names = ["a", "b", "c", "d"];
    let first = random.usize(..names.len());
    let (one, other) = (names[first], names[(first + 1) % names.len()]);
    for name in [one, other] {
        let backends: Vec<_> = (random.u8(1..=2)..=random.u8(2..=4)).collect();
        let size = format!("table_size = {}", random.choice([251, 1021]).unwrap());
        config += &pool_in(random.choice(Family::BOTH).unwrap(), name, &backends, &size);
    }
    for (port, flow_table) in [(80, true), (81, false)] {
        let split = format!("{{ {one} = {}, {other} = 50 }}", random.u8(1..100));
        let forward = random.choice(["gue", "ipip"]).unwrap();
        let settings = format!("flow_table = {flow_table}\nforward = '{forward}'");
        config += &service(port, if random.bool() { one } else { &split }, &settings);
    }
    config += &pool("others", &[random.u8(5..=BACKENDS)], "");
    (82..random.u16(83..120)).fold(config, |config, port| config + &service(port, "others", ""))
}

#[test]
fn no_packet_sees_a_half_written_state() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut rig = Rig::new("");
    let mut change = |rig: &mut Rig| {
        for address in (1..=BACKENDS).flat_map(|it| Family::BOTH.map(|family| backend(family, it)))
        {
            rig.roads.insert(address, Some(Road::Via(hop(address, random.u8(..3)))));
        }
        if random.bool() {
            rig.planner.pools.clear();
        }
        rig.configure(&random_config(&mut random));
        if random.u8(..4) == 0 {
            rig.sweep();
        }
    };
    change(&mut rig);

    let case = |flow: u16| {
        let packet = tcp(Family::BOTH[usize::from(flow / 2 % 2)], flow, 80 + flow % 2, ACK);
        let (inner, mut allowed) = (packet.ip(), HashSet::new());
        for address in (1..=4).flat_map(|it| Family::BOTH.map(|family| backend(family, it))) {
            for (variant, forward) in
                (0..3).flat_map(|it| [(it, Forward::Gue), (it, Forward::Ipip)])
            {
                allowed.insert(wrapped_via(
                    hop(address, variant),
                    forward,
                    address,
                    FIRST_TRY,
                    &inner,
                ));
            }
        }
        (packet.frame(), allowed)
    };
    let cases: Vec<_> = (0..32).map(case).collect();
    let program = rig.dataplane().program_id().unwrap();
    let (wire, unpin) = (Wire::open(program), rig.unpin());
    let (sent, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            unpin();
            for (frame, allowed) in cases.iter().cycle().take_while(|_| !is_done.load(SeqCst)) {
                let (action, frame) = wire.run(frame);
                assert_eq!(action, Action::Transmit);
                assert!(allowed.contains(&without_entropy(&frame)), "{frame:02x?}");
                sent.fetch_add(1, SeqCst);
            }
        });
        let _stop = Stop(&is_done);
        for _ in 0..60 {
            let before = sent.load(SeqCst);
            change(&mut rig);
            wait_until("packets flow", || sent.load(SeqCst) > before || sender.is_finished());
        }
    });
    assert_eq!(rig.dataplane().program_id().unwrap(), program);
}

/// Stops the sender even if an update panics.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
