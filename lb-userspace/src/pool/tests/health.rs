use super::*;
use crate::config::AllDown;

#[test]
fn a_new_backend_waits_for_its_first_pass() {
    let mut rig = Rig::new(checked(), [member(0)]);
    assert_eq!(rig.backend(0).state(), State::Unknown);
    assert_eq!(rig.backend(0).reason(), "waiting for its first check");
    assert!(rig.pool.schedule().is_empty() && !rig.pool.is_ready());

    let reason = "checks pass".into();
    let events = vec![
        Event::State { endpoint: endpoint(0), from: State::Unknown, to: State::Up, reason },
        Event::Serving { from: Serving::Nobody, to: Serving::Primaries },
    ];
    assert_eq!(rig.probe(0, &pass(), 1), Changes { forwarding: true, events });

    rig.set_members([member(0), member(1)]);
    rig.probe(1, &error_500(), 1);
    assert_eq!((rig.backend(1).state(), rig.usable()), (State::Down, vec![0]));
    rig.probe(1, &pass(), 1);
    assert_eq!(rig.usable(), [0, 1]);
}

#[test]
fn no_checks_means_up() {
    let rig = Rig::new(unchecked(), [member(0)]);
    assert_eq!((rig.backend(0).state(), &*rig.backend(0).reason()), (State::Up, "not checked"));
    assert!(rig.pool.is_ready());
}

#[test]
fn rise_and_fall_count_results_in_a_row() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    for result in [error_500(), pass(), error_500(), pass(), error_500(), timeout()] {
        assert_eq!(rig.probe(0, &result, 1), Changes::default());
    }
    assert!(rig.probe(0, &error_500(), 1).forwarding);
    assert_eq!((rig.backend(0).state(), &*rig.backend(0).reason()), (State::Down, "HTTP 500"));
    for result in [pass(), error_500(), pass()] {
        assert_eq!(rig.probe(0, &result, 1), Changes::default());
    }
    rig.probe(0, &pass(), 1);
    assert_eq!(rig.backend(0).state(), State::Up);
}

#[test]
fn all_checks_must_pass() {
    let probes = vec![check(), Check { fall: 1, ..check() }];
    let mut rig = Rig::up(Settings { probes, ..checked() }, [member(0)]);
    assert_eq!(rig.backend(0).state(), State::Unknown);
    for (result, state) in [(pass(), State::Up), (timeout(), State::Down)] {
        rig.input(|pool, now| pool.record(endpoint(0), 1, &result, now));
        assert_eq!(rig.backend(0).state(), state);
    }
}

#[test]
fn late_results_are_ignored() {
    let mut rig = Rig::up(checked(), [member(0)]);
    assert_eq!(rig.probe(9, &timeout(), 5), Changes::default());
    let changes = rig.input(|pool, now| pool.record(endpoint(0), 1, &timeout(), now));
    assert_eq!(changes, Changes::default());
}

#[test]
fn tcp_stays_while_a_backend_answers_and_udp_leaves_at_once() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.probe(0, &error_500(), 3);
    assert_eq!(rig.treatment(0), (false, true, false));
    rig.probe(0, &timeout(), 2);
    assert_eq!(rig.treatment(0), (false, true, false));
    assert!(rig.probe(0, &timeout(), 1).forwarding);
    assert_eq!(rig.treatment(0), (false, false, false));
}

#[test]
fn a_backend_with_no_road_is_down_even_when_failing_open() {
    let mut rig = Rig::up(checked(), [member(0)]);
    rig.input(|pool, _| pool.set_road(endpoint(0), Err("no route".into())));
    assert_eq!((rig.backend(0).state(), &*rig.backend(0).reason()), (State::Down, "no route"));
    assert_eq!(rig.treatment(0), (false, true, false));
    assert!(!rig.pool.is_ready());
    rig.input(|pool, _| pool.set_road(endpoint(0), Ok(())));
    assert_eq!(rig.usable(), [0]);
}

#[test]
fn failing_open_leaves_out_the_drained_the_weightless_and_the_silent() {
    let mut rig =
        Rig::up(checked(), (0..5).map(|n| Member { weight: (n != 3).into(), ..member(n) }));
    rig.input(|pool, now| pool.drain(endpoint(2), now + SECOND, now));
    (0..4).for_each(|number| drop(rig.probe(number, &error_500(), 3)));
    rig.probe(4, &timeout(), 3);
    assert_eq!((rig.pool.serving(), rig.usable()), (Serving::FailOpen, vec![0, 1]));
    assert_eq!(rig.backend(0).reason(), "HTTP 500; in use, as no backend is up");
    assert_eq!(rig.treatment(0), (true, true, true));
    assert!(rig.pool.is_ready());

    // The balancer is cut off: it keeps trying, and tells the routers to go elsewhere.
    (0..4).for_each(|number| drop(rig.probe(number, &timeout(), 3)));
    assert_eq!(rig.usable(), [0, 1, 4]);
    assert!(!rig.pool.is_ready());

    rig.probe(1, &pass(), 2);
    assert_eq!((rig.pool.serving(), rig.usable()), (Serving::Primaries, vec![1]));
    assert!(rig.pool.is_ready());
}

#[test]
fn all_down_can_drop() {
    let mut rig = Rig::up(Settings { all_down: AllDown::Drop, ..checked() }, [member(0)]);
    rig.probe(0, &error_500(), 3);
    assert_eq!((rig.pool.serving(), rig.usable()), (Serving::Nobody, vec![]));
}

#[test]
fn backups_serve_only_while_no_primary_can() {
    let mut rig = Rig::up(checked(), [member(0), Member { backup: true, ..member(1) }]);
    assert_eq!(rig.backend(1).reason(), "checks pass; standing by as a backup");
    rig.probe(0, &timeout(), 3);
    assert_eq!((rig.pool.serving(), rig.usable()), (Serving::Backups, vec![1]));
    rig.probe(0, &pass(), 2);
    assert_eq!((rig.usable(), rig.treatment(1)), (vec![0], (false, true, true)));
}

#[test]
fn weight_zero_keeps_its_flows_and_takes_no_more() {
    let rig = Rig::up(checked(), [Member { weight: 0, ..member(0) }]);
    assert_eq!((rig.backend(0).state(), rig.treatment(0)), (State::Up, (false, true, true)));
    assert_eq!(rig.backend(0).reason(), "checks pass; weight 0 takes no new flows");
}

#[test]
fn stored_health_holds_until_probes_overturn_it() {
    let settings = Settings { slow_start: 20 * SECOND, ..checked() };
    let mut old = Rig::up(settings.clone(), (0..2).map(member));
    old.probe(1, &error_500(), 3);

    let mut rig = Rig::new(settings, (0..2).map(member));
    assert_eq!(rig.backend(0).known_health(), None);
    for backend in old.pool.backends() {
        rig.input(|pool, _| pool.restore(backend.endpoint(), &backend.known_health().unwrap()));
    }
    assert_eq!(rig.pool.schedule(), old.pool.schedule());
    assert_eq!(rig.backend(1).reason(), "HTTP 500");
    assert!(rig.pool.is_ready());

    rig.probe(0, &timeout(), 2);
    rig.probe(1, &pass(), 1);
    assert_eq!(rig.usable(), [0]);
    rig.probe(0, &timeout(), 1);
    rig.probe(1, &pass(), 1);
    assert_eq!(rig.usable(), [1]);
}

#[test]
fn health_survives_a_change_of_checks_and_members() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.probe(1, &error_500(), 3);
    assert_eq!(rig.set_members((0..2).rev().map(member)), Changes::default());
    let probes = vec![Check { port: Some(81), ..check() }, check()];
    let changes = rig.input(|pool, _| pool.configure(Settings { probes, ..checked() }));
    assert_eq!(changes, Changes::default());
    assert_eq!(rig.set_members((0..3).map(member)).events, []);
    assert_eq!(rig.usable(), [0]);
}

#[test]
fn too_many_members_change_nothing() {
    let mut rig = Rig::up(checked(), [member(0)]);
    let changes = rig.input(|pool, now| {
        let refusal = pool.set_members((0..4097).map(member), now);
        assert_eq!(refusal, Err(ScheduleError::TooManyMembers(4097)));
    });
    assert_eq!(changes, Changes::default());
}

#[test]
fn slow_start_ramps_newcomers_and_the_recovered_but_not_the_first_members() {
    let mut rig = Rig::up(Settings { slow_start: 20 * SECOND, ..checked() }, [member(0)]);
    assert_eq!((rig.backend(0).share(), rig.pool.next_deadline()), (FULL_SHARE, None));

    rig.set_members((0..2).map(member));
    rig.probe(1, &pass(), 1);
    assert_eq!(rig.backend(1).reason(), "checks pass; slow start at 5%");
    rig.wait(10 * SECOND);
    assert_eq!(rig.backend(1).share(), 500);
    rig.wait(10 * SECOND);
    assert_eq!((rig.backend(1).share(), rig.pool.next_deadline()), (FULL_SHARE, None));

    rig.probe(0, &timeout(), 3);
    rig.probe(0, &pass(), 2);
    assert_eq!(rig.backend(0).share(), 50);
}

#[test]
fn many_ramps_rewrite_the_table_no_more_often_than_one() {
    let mut rig = Rig::new(Settings { slow_start: 20 * SECOND, ..unchecked() }, [member(0)]);
    for count in 2..100 {
        rig.wait(SECOND / 100);
        rig.set_members((0..count).map(member));
    }
    let mut rewrites = 0;
    while let Some(deadline) = rig.pool.next_deadline() {
        assert!(rig.wait(deadline - rig.now).forwarding);
        rewrites += 1;
    }
    assert_eq!(rewrites, 19);
    assert!(rig.pool.backends().iter().all(|backend| backend.share() == FULL_SHARE));
}
