//! What happens in a run. It follows from the seed alone.

use std::{fmt, net::IpAddr, time::Duration};

use fastrand::Rng;

use super::flood::Flood;

/// The balancers that carry traffic at first. The third stands by, with nothing running.
pub const FIRST_ROUTED: [usize; 2] = [0, 1];
const FEWEST_SERVING: usize = 3;

pub enum Action {
    Change {
        kind: &'static str,
        command: String,
        on: [usize; 2],
    },
    KillDaemon {
        balancer: usize,
        pause: Duration,
    },
    KillAgent {
        backend: usize,
        pause: Duration,
    },
    Upgrade {
        balancer: usize,
    },
    /// `to` starts with an empty flow table and `peer`'s overrides, and takes the place of `from`.
    Failover {
        from: usize,
        to: usize,
        peer: usize,
    },
    /// The router sends every flow to the other balancer.
    Rehash,
    Flood(Flood),
}

pub struct Script {
    random: Rng,
    backends: Vec<(IpAddr, Role)>,
    routed: [usize; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Serving,
    Drained,
    Removed,
}

type Step = fn(&mut Script) -> Option<Action>;

const ROUND: [Step; 15] = [
    Script::drain,
    Script::drain,
    Script::enable,
    Script::enable,
    Script::remove,
    Script::add,
    Script::reweight,
    Script::reweight,
    |script| Some(Action::KillDaemon { balancer: script.balancer(), pause: script.pause() }),
    |script| {
        let backend = script.random.usize(..script.backends.len());
        Some(Action::KillAgent { backend, pause: script.pause() * 2 })
    },
    |script| Some(Action::Upgrade { balancer: script.balancer() }),
    Script::fail_over,
    |_| Some(Action::Rehash),
    |_| Some(Action::Flood(Flood::Syn)),
    |_| Some(Action::Flood(Flood::Ack)),
];

impl Script {
    pub fn new(seed: u64, backends: Vec<IpAddr>) -> Self {
        let backends = backends.into_iter().map(|address| (address, Role::Serving)).collect();
        Self { random: Rng::with_seed(seed), backends, routed: FIRST_ROUTED }
    }

    /// The first steps leave something to enable and to add.
    pub fn rounds(mut self, rounds: u32) -> Vec<Action> {
        let mut steps: Vec<Step> = vec![Self::drain, Self::remove];
        for _ in 0..rounds {
            let mut round = ROUND;
            self.random.shuffle(&mut round);
            steps.extend(round);
        }
        steps.into_iter().filter_map(|step| step(&mut self)).collect()
    }

    fn drain(&mut self) -> Option<Action> {
        self.change("drain", Role::Serving, Role::Drained)
    }

    fn enable(&mut self) -> Option<Action> {
        self.change("enable", Role::Drained, Role::Serving)
    }

    fn remove(&mut self) -> Option<Action> {
        self.change("remove", Role::Serving, Role::Removed)
    }

    fn add(&mut self) -> Option<Action> {
        self.change("add", Role::Removed, Role::Serving)
    }

    fn reweight(&mut self) -> Option<Action> {
        let mut action = self.change("weight", Role::Serving, Role::Serving)?;
        if let Action::Change { command, .. } = &mut action {
            *command += &format!(" {}", self.random.u8(1..=5));
        }
        Some(action)
    }

    fn fail_over(&mut self) -> Option<Action> {
        self.random.shuffle(&mut self.routed);
        let [from, peer] = self.routed;
        let to = (0..).find(|number| !self.routed.contains(number))?;
        self.routed = [to, peer];
        Some(Action::Failover { from, to, peer })
    }

    fn change(&mut self, kind: &'static str, from: Role, to: Role) -> Option<Action> {
        let serving = self.backends.iter().filter(|(_, role)| *role == Role::Serving).count();
        if to != Role::Serving && serving <= FEWEST_SERVING {
            return None;
        }
        let fitting: Vec<_> = self.backends.iter_mut().filter(|(_, role)| *role == from).collect();
        let (address, role) = self.random.choice(fitting)?;
        *role = to;
        Some(Action::Change {
            kind,
            command: format!("backend {kind} web {address}"),
            on: self.routed,
        })
    }

    fn balancer(&mut self) -> usize {
        self.routed[self.random.usize(..2)]
    }

    fn pause(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(..1500))
    }
}

impl Action {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Change { kind, .. } => kind,
            Self::KillDaemon { .. } => "kill daemon",
            Self::KillAgent { .. } => "kill agent",
            Self::Upgrade { .. } => "upgrade",
            Self::Failover { .. } => "failover",
            Self::Rehash => "rehash",
            Self::Flood(Flood::Syn) => "SYN flood",
            Self::Flood(Flood::Ack) => "ACK flood",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = self.kind();
        match self {
            Self::Change { command, .. } => f.write_str(command),
            Self::KillDaemon { balancer, .. } | Self::Upgrade { balancer } => {
                write!(f, "{kind} lb{}", balancer + 1)
            }
            Self::KillAgent { backend, .. } => write!(f, "{kind} b{}", backend + 1),
            Self::Failover { from, to, .. } => {
                write!(f, "{kind} from lb{} to lb{}", from + 1, to + 1)
            }
            Self::Rehash | Self::Flood(_) => f.write_str(kind),
        }
    }
}
