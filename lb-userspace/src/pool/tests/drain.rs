use super::*;

const BUSY: Flows = Flows { tcp: 3, udp: 2 };
const IDLE: Flows = Flows { tcp: 0, udp: 0 };

impl Rig {
    pub(super) fn drain(&mut self, number: usize, seconds: u32) -> Changes {
        self.input(|pool, now| pool.drain(endpoint(number), now + seconds * SECOND, now))
    }

    pub(super) fn sweep(&mut self, flows: Flows) -> Changes {
        self.now += SECOND;
        self.input(|pool, now| pool.count_flows(now, |_| flows))
    }
}

#[test]
fn a_drain_ends_when_idle_and_no_probe_cancels_it() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.drain(0, 60);
    rig.probe(0, &error_500(), 3);
    assert_eq!(rig.backend(0).reason(), "counting its flows; HTTP 500");
    rig.probe(0, &pass(), 5);
    rig.sweep(BUSY);
    assert_eq!((rig.backend(0).state(), rig.treatment(0)), (State::Draining, (false, true, true)));
    assert_eq!(rig.backend(0).reason(), "finishing, flows left: 5");
    assert!(rig.pool.wants_flow_counts());

    rig.sweep(IDLE);
    assert_eq!((rig.backend(0).state(), rig.usable()), (State::Drained, vec![1]));
    assert!(rig.backend(0).is_idle() && !rig.pool.wants_flow_counts());

    rig.input(|pool, _| pool.enable(endpoint(0)));
    assert_eq!((rig.backend(0).state(), rig.usable()), (State::Up, vec![0, 1]));
}

#[test]
fn a_count_from_before_the_drain_cannot_end_it() {
    let mut rig = Rig::up(checked(), [member(0)]);
    let began = rig.now;
    rig.wait(SECOND);
    rig.drain(0, 60);
    rig.input(|pool, _| pool.count_flows(began, |_| IDLE));
    assert_eq!(rig.backend(0).state(), State::Draining);
}

#[test]
fn the_deadline_moves_udp_and_leaves_tcp() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.drain(0, 60);
    rig.sweep(BUSY);
    assert_eq!(rig.drain(0, 60), Changes::default());
    assert_eq!(rig.pool.next_deadline(), Some(rig.now + 59 * SECOND));

    assert!(rig.wait(59 * SECOND).forwarding);
    assert_eq!((rig.backend(0).state(), rig.treatment(0)), (State::Drained, (false, true, false)));
    assert_eq!(rig.backend(0).reason(), "past the deadline, flows left: 3");
    assert!(!rig.backend(0).is_idle());
    assert_eq!(rig.pool.next_deadline(), None);
}

#[test]
fn a_dead_backend_is_not_waited_for() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.probe(0, &timeout(), 3);
    rig.drain(0, 60);
    rig.sweep(BUSY);
    assert!(rig.backend(0).is_idle());
}

#[test]
fn a_removed_backend_is_listed_last_until_it_is_idle() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.set_members([member(1)]);
    rig.input(|pool, _| pool.enable(endpoint(0)));
    rig.sweep(BUSY);
    assert!(rig.pool.backends().iter().map(Backend::endpoint).eq([1, 0].map(endpoint)));
    assert_eq!(rig.pool.schedule().entries().len(), 1);
    assert_eq!(rig.backend(0).reason(), "removed; finishing, flows left: 5");

    rig.wait(3600 * SECOND);
    assert_eq!(rig.treatment(0), (false, true, false));
    let gone = Changes { forwarding: true, events: vec![Event::Gone(endpoint(0))] };
    assert_eq!(rig.sweep(IDLE), gone);
    assert!(rig.pool.backend(endpoint(0)).is_none());
}

#[test]
fn force_removes_at_once() {
    let mut rig = Rig::up(checked(), (0..3).map(member));
    rig.sweep(BUSY);
    rig.set_members((1..3).map(member));
    for number in [0, 1] {
        assert!(rig.input(|pool, _| pool.cut(endpoint(number))).forwarding);
    }
    assert_eq!(rig.input(|pool, _| pool.cut(endpoint(1))), Changes::default());
    assert!(rig.pool.backends().iter().map(Backend::endpoint).eq([endpoint(2)]));
}

#[test]
fn one_that_returns_keeps_its_flows_and_is_checked_afresh() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.set_members([member(1)]);
    rig.set_members((0..2).map(member));
    assert_eq!((rig.backend(0).state(), rig.treatment(0)), (State::Unknown, (false, true, true)));
    rig.probe(0, &pass(), 1);
    assert_eq!(rig.usable(), [0, 1]);
}

#[test]
fn a_removal_goes_on_after_a_restart() {
    let mut rig = Rig::up(checked(), [member(1)]);
    rig.pool.restore_removed(member(0), rig.now + 60 * SECOND, rig.now);
    assert!(rig.sweep(BUSY).forwarding);
    assert_eq!(rig.treatment(0), (false, true, true));
    assert_eq!(rig.sweep(IDLE).events, [Event::Gone(endpoint(0))]);
}

/// The data path is rewritten only on `forwarding`, and numbers backends as the schedule does.
#[test]
fn every_change_is_announced_and_the_schedule_agrees_with_the_list() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut rig = Rig::new(Settings { slow_start: 20 * SECOND, ..checked() }, []);
    let plan = |pool: &Pool| {
        let rows = pool.backends().iter().map(|backend| {
            (
                backend.member().clone(),
                backend.takes_new(),
                backend.keeps_tcp(),
                backend.keeps_udp(),
            )
        });
        (pool.schedule().clone(), rows.collect::<Vec<_>>())
    };
    for _ in 0..5000 {
        let before = plan(&rig.pool);
        let number = rng.usize(..6);
        let changes = match rng.u8(..12) {
            0 => rig.set_members((0..8).map(|_| Member {
                weight: rng.u32(..3),
                backup: rng.u8(..4) == 0,
                ..member(rng.usize(..6))
            })),
            1 => rig.drain(number, 5),
            2 | 3 => rig.input(|pool, _| pool.enable(endpoint(number))),
            4 => rig.sweep(if rng.bool() { BUSY } else { IDLE }),
            5 => rig.wait(2 * SECOND),
            6 => rig.input(|pool, _| pool.cut(endpoint(number))),
            7 => {
                let road = if rng.u8(..4) == 0 { Err("no route".into()) } else { Ok(()) };
                rig.input(|pool, _| pool.set_road(endpoint(number), road))
            }
            _ => rig.probe(number, &rng.choice([pass(), error_500(), timeout()]).unwrap(), 2),
        };
        assert!(changes.forwarding || plan(&rig.pool) == before);
        assert!(rig.pool.next_deadline().is_none_or(|deadline| deadline > rig.now));

        let listed = (0..).zip(rig.pool.backends());
        let taking = listed.filter(|(_, backend)| backend.takes_new()).map(|(number, _)| number);
        assert_eq!(taking.collect::<Vec<u16>>(), rig.usable());
        for (entry, backend) in rig.pool.schedule().entries().iter().zip(rig.pool.backends()) {
            assert_eq!(entry.endpoint, backend.endpoint());
        }
    }
}
