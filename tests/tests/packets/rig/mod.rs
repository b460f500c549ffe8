//! A balancer without a daemon, and the means to send it frames and judge what comes out.

mod frames;
mod network;
mod packet;
mod wire;

use std::{
    collections::HashMap,
    net::IpAddr,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

pub use frames::*;
pub use lb_common::maps::Spending;
pub use lb_tests::Family::{self, V4, V6};
use lb_tests::{Host, Lab, Planner};
pub use lodestone::{
    config::Forward,
    dataplane::{Reason, Verdict},
};
use lodestone::{
    dataplane::{Census, Dataplane, Punt, Settings},
    plan::{Holdings, NextHop, Road},
    pool::Pool,
};
pub use network::*;
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};
pub use packet::*;
pub use wire::{Action, Wire};

/// Keeps its thread on one CPU, because budgets and round robin belong to a CPU.
pub struct Rig {
    pub planner: Planner,
    /// Where a backend's road differs from [`next_hop`].
    pub roads: HashMap<IpAddr, Option<Road>>,
    pub holdings: HashMap<IpAddr, Holdings>,
    /// Lines of the `[node]` section.
    pub node: String,
    log_packets: bool,
    loaded: Option<Loaded>,
    lease: Option<MutexGuard<'static, Option<Loaded>>>,
    all_cpus: CpuSet,
}

/// What became of a frame.
#[derive(Debug)]
pub struct Fate {
    pub reason: Reason,
    pub action: Action,
    pub frame: Vec<u8>,
}

struct Loaded {
    host: Host,
    dataplane: Dataplane,
    wire: Option<(u32, Wire)>,
}

pub const SMALL_NODE: &str = "max_flows = 50000\nmax_nat_flows = 4096";
const THIS_THREAD: Pid = Pid::from_raw(0);

impl Rig {
    /// Borrows the shared program, with an empty flow table.
    pub fn new(config: &str) -> Self {
        static SHARED: Mutex<Option<Loaded>> = Mutex::new(None);
        let mut lease = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rig = Self::unloaded(SMALL_NODE);
        rig.loaded = lease.take();
        rig.lease = Some(lease);
        if rig.loaded.is_none() {
            // The first NAT service would otherwise cost another load.
            rig.configure(&crate::nat::config());
            rig.planner.pools.clear();
        }
        rig.configure("");
        rig.sweep();
        rig.wire().rewind_turns();
        rig.configure(config);
        rig
    }

    /// Loads a program of its own, which takes seconds under emulation.
    pub fn alone(node: &str, config: &str) -> Self {
        let mut rig = Self::unloaded(node);
        rig.configure(config);
        rig
    }

    /// Loads a program that logs the packets that it drops.
    pub fn logging(config: &str) -> Self {
        let mut rig = Self::unloaded(SMALL_NODE);
        rig.log_packets = true;
        rig.configure(config);
        rig
    }

    pub fn configure(&mut self, config: &str) {
        self.prepare(config);
        self.apply();
    }

    /// Changes the config, and leaves the data plane as it is.
    pub fn prepare(&mut self, config: &str) {
        let text = format!("{}\n{config}", self.node);
        self.planner.configure(&text).unwrap_or_else(|error| panic!("{error:#}"));
    }

    pub fn apply(&mut self) {
        self.with_plan(|dataplane, plan| dataplane.apply(plan));
    }

    /// Takes up a change of `node` without a restart.
    pub fn reconfigure(&mut self, config: &str) {
        self.prepare(config);
        let node = self.planner.config.node.clone();
        self.with_plan(|dataplane, plan| dataplane.reconfigure(&node, plan));
    }

    /// To the loopback interface of a namespace that nothing else uses.
    pub fn attach(&mut self) {
        self.with_plan(|dataplane, _| dataplane.attach());
    }

    /// Ends an attached data plane, and starts another from what is pinned.
    pub fn restart(&mut self) {
        self.restart_unattached();
        self.attach();
    }

    /// Leaves the former program on the interface.
    pub fn restart_unattached(&mut self) {
        let Loaded { host, dataplane, .. } = self.loaded.take().unwrap();
        host.run(|| drop(dataplane));
        self.loaded = Some(Loaded::open(host, self.settings()));
        self.apply();
    }

    pub fn settings(&self) -> Settings {
        let pin_dir = PathBuf::from("/sys/fs/bpf/packets");
        Settings { pin_dir, node: self.planner.config.node.clone(), log_packets: self.log_packets }
    }

    pub fn set_hop(&mut self, backend: IpAddr, hop: NextHop) {
        self.roads.insert(backend, Some(Road::Via(hop)));
        self.apply();
    }

    pub fn change_pool(&mut self, name: &str, change: impl FnOnce(&mut Pool)) {
        change(self.planner.pools.get_mut(name).unwrap());
        self.apply();
    }

    pub fn drain(&mut self, pool: &str, backend: u8) {
        let now = Instant::now();
        let deadline = now + Duration::from_secs(3600);
        self.change_pool(pool, |pool| pool.drain(endpoint(backend), deadline, now));
    }

    pub fn sweep(&mut self) -> Census {
        let dataplane = &mut self.loaded.as_mut().unwrap().dataplane;
        let census = dataplane.sweep().run();
        assert!(census.is_complete());
        dataplane.settle(&census);
        census
    }

    /// What the program hands to the daemon while `send` runs.
    pub fn punts_of(&mut self, send: impl FnOnce(&Self)) -> Vec<Punt> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let Loaded { host, dataplane, .. } = self.loaded.as_mut().unwrap();
        let mut punts = host.run(|| runtime.block_on(async { dataplane.punts().unwrap() }));
        send(self);
        std::iter::from_fn(|| punts.try_next()).collect()
    }

    pub fn dataplane(&self) -> &Dataplane {
        &self.loaded.as_ref().unwrap().dataplane
    }

    pub fn host(&self) -> &Host {
        &self.loaded.as_ref().unwrap().host
    }

    pub fn wire(&self) -> &Wire {
        &self.loaded.as_ref().unwrap().wire.as_ref().unwrap().1
    }

    /// Lets a thread that the test started run beside it.
    pub fn unpin(&self) -> impl FnOnce() + Send + use<> {
        let all_cpus = self.all_cpus;
        move || sched_setaffinity(THIS_THREAD, &all_cpus).unwrap()
    }

    /// Checks what holds for every frame: it is counted under one reason, the reason
    /// fits the action, and the host gets its frames unchanged.
    #[track_caller]
    pub fn send(&self, frame: &[u8]) -> Fate {
        let before = self.dataplane().counters();
        let (action, output) = self.wire().run(frame);
        let mut counted = self.dataplane().counters().reasons;
        counted.iter_mut().for_each(|(reason, packets)| *packets -= before.reason(*reason));
        counted.retain(|&(_, packets)| packets != 0);
        let [(reason, 1)] = counted[..] else { panic!("{frame:02x?} counted as {counted:?}") };
        let fits = match (reason.verdict(), action) {
            (Verdict::Forwarded | Verdict::Answered, Action::Transmit | Action::Redirect) => true,
            (Verdict::Passed, Action::Pass) => output == frame || reason == Reason::LocalBackend,
            (Verdict::SlowPath | Verdict::Dropped, Action::Drop) => true,
            (_, Action::Pass) => {
                matches!(reason, Reason::EarlyFragment | Reason::SlowPathFull) && output == frame
            }
            _ => false,
        };
        assert!(fits, "{reason:?}, {action:?}:\n in {frame:02x?}\nout {output:02x?}");
        Fate { reason, action, frame: output }
    }

    /// `frame` is not sent on, for `reason`.
    #[track_caller]
    pub fn ends(&self, case: &str, frame: &[u8], reason: Reason) {
        assert_eq!(self.send(frame).reason, reason, "{case}");
    }

    /// `frame` leaves as `expected`, for `reason`.
    #[track_caller]
    pub fn sends(&self, case: &str, frame: &[u8], reason: Reason, expected: &[u8]) -> Fate {
        let fate = self.send(frame);
        assert_eq!(fate.reason, reason, "{case}");
        assert_same(case, &fate.frame, expected);
        fate
    }

    /// Sends a packet to a GUE service, and returns the number of the backend that it goes to.
    #[track_caller]
    pub fn backend_of(&self, packet: &Packet) -> u8 {
        let inner = packet.ip();
        let (action, frame) = self.wire().run(&arriving(&inner));
        assert_eq!(action, Action::Transmit, "{packet:?}");
        let backend = outer_addresses(&frame).1.ip();
        assert_same("GUE", &frame, &wrapped(Forward::Gue, backend, &inner));
        last_byte(backend)
    }

    /// The backend of a packet that arrives once a flood has used up these budgets.
    pub fn backend_in_flood(&self, spent: &[Spending], packet: &Packet) -> u8 {
        let frame = packet.frame();
        let frame = self.wire().while_flooded(spent, || self.wire().run(&frame).1);
        last_byte(outer_addresses(&frame).1.ip())
    }

    /// Opens and confirms TCP flows over IPv4, and returns each one's ACK and backend.
    #[track_caller]
    pub fn connect(&self, port: u16, flows: std::ops::Range<u16>) -> Vec<(Packet, u8)> {
        let connect = |flow| {
            let ack = tcp(V4, flow, port, ACK);
            let backend = self.backend_of(&ack.flags(SYN));
            assert_eq!(self.backend_of(&ack), backend, "flow {flow} moved in its handshake");
            (ack, backend)
        };
        flows.map(connect).collect()
    }

    #[track_caller]
    pub fn assert_kept(&self, case: &str, flows: &[(Packet, u8)]) {
        for (packet, backend) in flows {
            assert_eq!(self.backend_of(packet), *backend, "{case}: {} moved", packet.from);
        }
    }

    fn unloaded(node: &str) -> Self {
        let all_cpus = sched_getaffinity(THIS_THREAD).unwrap();
        let mut one_cpu = CpuSet::new();
        one_cpu.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(THIS_THREAD, &one_cpu).unwrap();
        Self {
            planner: Planner::new(BALANCER.both()),
            roads: HashMap::new(),
            holdings: HashMap::new(),
            node: node.into(),
            log_packets: false,
            loaded: None,
            lease: None,
            all_cpus,
        }
    }

    fn with_plan(
        &mut self,
        work: impl FnOnce(&mut Dataplane, &lodestone::plan::Plan) -> anyhow::Result<()> + Send,
    ) {
        let (settings, unpin) = (self.settings(), self.unpin());
        let open = || Loaded::open(Lab::new().host("balancer"), settings);
        let Loaded { host, dataplane, wire } = self.loaded.get_or_insert_with(open);
        let plan = self.planner.plan(
            |ip| self.roads.get(&ip).copied().unwrap_or(Some(Road::Via(next_hop(ip)))),
            |ip| self.holdings.get(&ip).cloned().unwrap_or_default(),
        );
        host.run(|| {
            unpin();
            work(dataplane, plan).unwrap_or_else(|error| panic!("{error:#}"));
        });
        let id = dataplane.program_id().unwrap();
        if wire.as_ref().is_none_or(|(known, _)| *known != id) {
            *wire = Some((id, Wire::open(id)));
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.unpin()();
        match (&mut self.lease, self.loaded.take()) {
            (Some(lease), loaded) => **lease = loaded,
            (None, Some(Loaded { host, dataplane, .. })) => host.run(|| drop(dataplane)),
            (None, None) => {}
        }
    }
}

impl Loaded {
    fn open(host: Host, settings: Settings) -> Self {
        let dataplane = host.run(|| Dataplane::open(settings)).unwrap();
        Self { host, dataplane, wire: None }
    }
}

/// Compares two frames, apart from the bits that vary with the flow.
#[track_caller]
pub fn assert_same(case: &str, frame: &[u8], expected: &[u8]) {
    let (frame, expected) = (without_entropy(frame), without_entropy(expected));
    if frame != expected {
        let at = frame.iter().zip(&expected).take_while(|(one, other)| one == other).count();
        let start = |frame: &[u8]| format!("{:02x?}", &frame[..frame.len().min(at + 64)]);
        panic!(
            "{case}: frames of {} and {} bytes differ at {at}:\n     got {}\nexpected {}",
            frame.len(),
            expected.len(),
            start(&frame),
            start(&expected)
        );
    }
}
