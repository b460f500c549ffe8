use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

const UNSEEN: Flows = Flows { tcp: 0, udp: 0 };
const RECORDED: Flows = Flows { tcp: 3, udp: 0 };

impl Rig {
    fn set_agent(&mut self, number: usize, agent: Agent) {
        self.input(|pool, _| pool.set_agent(endpoint(number), agent));
    }

    /// A second later.
    fn report(&mut self, connections: u64, coverage: Coverage) {
        self.now += SECOND;
        self.set_agent(0, reporting(self.now, connections, 0.0, coverage));
    }

    fn silence(&mut self) {
        self.set_agent(0, Agent { state: AgentState::Silent, ..self.backend(0).agent().clone() });
    }
}

fn reporting(taken: Instant, connections: u64, load: f64, coverage: Coverage) -> Agent {
    let report = Some(AgentReport { taken, connections, load, slots: None });
    Agent { state: AgentState::Reporting, report, coverage }
}

#[test]
fn only_a_report_from_after_the_drain_ends_it() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.report(0, Coverage::Exact);
    rig.drain(0, 60);
    rig.sweep(RECORDED);
    assert!(!rig.backend(0).is_idle());
    rig.report(2, Coverage::Exact);
    assert_eq!(rig.backend(0).reason(), "finishing, flows left: 2");
    rig.report(0, Coverage::Exact);
    assert!(rig.backend(0).is_idle());
}

#[test]
fn the_flow_table_counts_where_the_agent_cannot() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.drain(0, 60);
    rig.sweep(RECORDED);
    rig.report(0, Coverage::Partial);
    assert_eq!(rig.backend(0).kept_flows(), 3);
    rig.report(50, Coverage::Shared);
    rig.sweep(UNSEEN);
    assert!(rig.backend(0).is_idle());
}

#[test]
fn a_removed_backend_holds_its_last_report_until_it_has_been_silent_for_the_drain_timeout() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.set_members([member(1)]);
    rig.wait(1000 * SECOND);
    rig.report(2, Coverage::Exact);
    rig.silence();
    rig.sweep(UNSEEN);
    rig.wait(290 * SECOND);
    assert_eq!((rig.backend(0).kept_flows(), rig.backend(0).is_gone()), (2, false));
    rig.wait(10 * SECOND);
    rig.sweep(UNSEEN);
    assert!(rig.pool.backend(endpoint(0)).is_none());
}

#[test]
fn a_backend_that_is_gone_is_watched_for_connections_from_other_balancers() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.report(0, Coverage::Exact);
    rig.set_members([member(1)]);
    rig.sweep(UNSEEN);
    for (connections, is_gone) in [(0, true), (1, false), (0, true)] {
        rig.report(connections, Coverage::Exact);
        assert_eq!(rig.backend(0).is_gone(), is_gone);
    }
    rig.silence();
    assert!(rig.backend(0).is_gone());
    let switched_off = rig.probe(0, &timeout(), 3);
    assert!(switched_off.events.contains(&Event::Gone(endpoint(0))));
}

#[test]
fn an_agent_that_was_written_off_counts_from_its_first_report() {
    let mut rig = Rig::up(checked(), (0..2).map(member));
    rig.report(0, Coverage::Exact);
    rig.drain(0, 3600);
    rig.silence();
    rig.wait(1000 * SECOND);
    rig.sweep(UNSEEN);
    assert!(rig.backend(0).is_idle());
    rig.report(2, Coverage::Exact);
    assert!(!rig.backend(0).is_idle());
}

#[test]
fn a_watch_is_drawn_out_by_connections_that_last_and_not_by_glimpses_of_checks() {
    for (reports_in_a_row, is_still_watched) in [(1, false), (2, true)] {
        let mut rig = Rig::up(checked(), (0..2).map(member));
        rig.report(0, Coverage::Exact);
        rig.set_members([member(1)]);
        rig.sweep(UNSEEN);
        for second in 0..400 {
            rig.report((second % 100 < reports_in_a_row).into(), Coverage::Exact);
        }
        assert_eq!(rig.pool.backend(endpoint(0)).is_some(), is_still_watched);
    }
}

#[test]
fn least_latency_follows_the_load_that_agents_report() {
    let settings = Settings { scheduler: Scheduler::LeastLatency, ..checked() };
    let mut rig = Rig::up(settings, (0..3).map(member));
    for _ in 0..30 {
        for (number, load) in [1.0, 0.0, 0.0].into_iter().enumerate() {
            rig.set_agent(number, reporting(rig.now, 0, load, Coverage::Exact));
            rig.probe(number, &pass(), 1);
        }
        rig.wait(SECOND);
    }
    assert!(rig.backend(0).share() < FULL_SHARE * 3 / 4);
    assert_eq!(rig.backend(1).share(), FULL_SHARE);
}

proptest! {
    #![proptest_config(crate::fuzz::seeded(200))]

    /// Each step is a report with its count, age and load, and then something else.
    #[test]
    fn fuzz_no_report_ends_a_drain_early_or_starves_a_backend(steps in vec(
        (select(&[0, 1, u32::MAX][..]), select(&[0, 900, u32::MAX][..]), 0.0..=1.0, 0..7),
        1..30,
    )) {
        let settings = Settings { scheduler: Scheduler::LeastLatency, ..checked() };
        let mut rig = Rig::up(settings, (0..2).map(member));
        for (connections, age_ms, load, then) in steps {
            let taken = rig.now - Duration::from_millis(age_ms.into());
            for number in 0..2 {
                rig.set_agent(number, reporting(taken, connections.into(), load, Coverage::Exact));
                rig.probe(number, &pass(), 1);
            }
            prop_assert!(rig.backend(1).share() > 0);
            let Some(backend) = rig.pool.backend(endpoint(0)) else { break };
            prop_assert!(connections == 0 || !backend.is_idle());
            match then {
                0 => drop(rig.drain(0, 60)),
                1 => drop(rig.set_members([member(1)])),
                2 => drop(rig.set_members((0..2).map(member))),
                3 => rig.silence(),
                4 => drop(rig.wait(200 * SECOND)),
                _ => drop(rig.sweep(UNSEEN)),
            }
        }
    }
}
