//! Holds connections open while a seeded script changes and breaks everything around them.

mod balancer;
mod clients;
mod flood;
mod script;

use std::{
    collections::BTreeMap,
    fmt,
    net::IpAddr,
    sync::{Mutex, mpsc},
    thread::{self, Scope},
    time::Duration,
};

pub use clients::Tally;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::{
    balancer::{Balancer, Order, Router},
    script::{Action, Script},
};
use crate::{DEADLINE, Family, Nginx, Process, Signal, Site};

const BACKENDS: u8 = 8;
/// The most orders by which a balancer may fall behind the others.
const LAG: usize = 4;
const STEP: Duration = Duration::from_millis(450);
/// Without hand-off some connections hang for good. A slow machine can look the same, so only
/// the control's resets prove anything.
const CONTROL_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, clap::Args)]
pub struct Chaos {
    /// Chooses the script
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// A round has every kind of change, and takes about 7 s
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub rounds: u32,
    /// Long connections
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=40_000))]
    pub connections: u32,
    /// Packets a second in a flood
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub flood: u32,
    #[arg(long, default_value = "maglev")]
    pub scheduler: String,
    /// Set `flow_table = false`
    #[arg(long)]
    pub no_flow_table: bool,
}

#[derive(Debug)]
pub struct Outcome {
    pub long: Tally,
    pub short: Tally,
    pub actions: BTreeMap<&'static str, u32>,
    /// By the agents' counters.
    pub delivered: u64,
    pub handed_back: u64,
}

impl Chaos {
    /// `tell` hears of each action as it begins.
    pub fn run(&self, hand_off: bool, tell: impl Fn(String)) -> Outcome {
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).expect("a limit");
        let needed = u64::from(self.connections) + 1000;
        assert!(needed <= most_files, "this needs {needed} open files; raise `ulimit -Hn`");
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).expect("the hard limit");

        let site = Site::builder().balancers(3).backends(BACKENDS - 2).routed_backends(2).build();
        let config = self.config(&site, hand_off);
        flood::swallow_replies(&site);
        let servers = site.backends.iter().map(|backend| {
            // So that a flood fills the queue, and real clients get SYN cookies.
            backend.sysctl("net.core.somaxconn", 512);
            Nginx::start(backend)
        });
        let _servers: Vec<_> = servers.collect();
        let agents: Vec<_> = site.backends.iter().map(|it| it.start_agent(&config)).collect();
        let agents = agents.into_iter().map(|mut agent| {
            agent.wait_for_log("this host is a backend");
            agent.into()
        });
        let stage =
            Stage { agents: agents.collect(), router: Router::new(&site), site: &site, config };

        let script: Vec<_> = Script::new(self.seed, addresses(&site)).rounds(self.rounds);
        let (long, short) = thread::scope(|scope| {
            let daemons = thread::scope(|starting| {
                let start = |number| {
                    let mut balancer = Balancer::new(&stage.router, number, &stage.config);
                    starting.spawn(move || {
                        balancer.start_if_routed();
                        balancer
                    })
                };
                [0, 1, 2].map(start).map(|started| started.join().expect("a balancer starts"))
            });
            let patience = if hand_off { DEADLINE } else { CONTROL_PATIENCE };
            let clients =
                clients::start(scope, &site.client, self, STEP * script.len() as u32, patience);
            // The balancers live until the clients have had their last answers.
            let _daemons = stage.play(&script, daemons, self.flood, &tell);
            clients.finish()
        });

        let mut actions = BTreeMap::new();
        script.iter().for_each(|action| *actions.entry(action.kind()).or_default() += 1);
        let statuses: Vec<_> = site.backends.iter().map(|backend| backend.status().0).collect();
        let [delivered, handed_back] = ["unwrapped", "handed_back"].map(|reason| {
            statuses.iter().filter_map(|status| status["agent"]["packets"][reason].as_u64()).sum()
        });
        stage.agents.iter().for_each(|agent| agent.lock().expect("no panic").assert_running());
        Outcome { long, short, actions, delivered, handed_back }
    }

    fn config(&self, site: &Site, hand_off: bool) -> String {
        let service = format!("hand_off = {hand_off}\nflow_table = {}", !self.no_flow_table);
        let pool = format!("scheduler = {:?}\nslow_start = \"2s\"", self.scheduler);
        site.config(&addresses(site), &service, &pool)
    }
}

impl Outcome {
    pub fn broken(&self) -> usize {
        self.long.broken() + self.short.broken()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let actions = self.actions.iter().map(|(kind, count)| format!("{count} {kind}"));
        writeln!(f, "actions: {}", actions.collect::<Vec<_>>().join(", "))?;
        writeln!(f, "packets: {} delivered, {} handed back", self.delivered, self.handed_back)?;
        writeln!(f, "long connections: {}", self.long)?;
        writeln!(f, "short connections: {}", self.short)?;
        write!(f, "broken: {}", self.broken())
    }
}

struct Stage<'a> {
    site: &'a Site,
    config: String,
    agents: Vec<Mutex<Process>>,
    router: Router<'a>,
}

impl<'a> Stage<'a> {
    /// Each balancer follows its orders at its own pace, so they disagree much of the time.
    fn play(
        &'a self,
        script: &[Action],
        balancers: [Balancer<'a>; 3],
        flood_rate: u32,
        tell: &impl Fn(String),
    ) -> [Balancer<'a>; 3] {
        thread::scope(|scope| {
            let mut queues = Vec::new();
            let workers = balancers.map(|mut balancer| {
                let (queue, orders) = mpsc::sync_channel(LAG);
                queues.push(queue);
                scope.spawn(move || {
                    orders.into_iter().for_each(|order| balancer.obey(order));
                    balancer
                })
            });
            let order = |number: usize, order| queues[number].send(order).expect("it obeys");
            for (seed, action) in (0..).zip(script) {
                tell(action.to_string());
                match *action {
                    Action::Change { ref command, on, .. } => {
                        on.into_iter().for_each(|it| order(it, Order::Run(command.clone())));
                    }
                    Action::KillDaemon { balancer, pause } => order(balancer, Order::Crash(pause)),
                    Action::Upgrade { balancer } => order(balancer, Order::Upgrade),
                    Action::Failover { from, to, peer } => {
                        let ((share, state), (done, replaced)) = (mpsc::channel(), mpsc::channel());
                        order(peer, Order::ShareState(share));
                        order(to, Order::Replace { former: from, state, done });
                        order(from, Order::Retire(replaced));
                    }
                    Action::Rehash => self.router.rehash(),
                    Action::KillAgent { backend, pause } => self.crash_agent(scope, backend, pause),
                    Action::Flood(kind) => {
                        scope.spawn(move || flood::send(&self.site.client, kind, flood_rate, seed));
                    }
                }
                thread::sleep(STEP);
            }
            drop(queues);
            workers.map(|worker| worker.join().expect("a balancer follows its orders"))
        })
    }

    fn crash_agent<'s>(&'s self, scope: &'s Scope<'s, '_>, backend: usize, pause: Duration) {
        scope.spawn(move || {
            let mut agent = self.agents[backend].lock().expect("no panic");
            agent.stop(Signal::SIGKILL);
            thread::sleep(pause);
            *agent = self.site.backends[backend].start_agent(&self.config);
        });
    }
}

/// Every other backend is reached over IPv6.
fn addresses(site: &Site) -> Vec<IpAddr> {
    let families = Family::BOTH.into_iter().cycle();
    site.backends.iter().zip(families).map(|(backend, family)| backend.ip.of(family)).collect()
}
