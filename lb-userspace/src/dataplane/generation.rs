//! Loads the balancer's programs, with maps big enough for a plan.

use std::{
    fs,
    os::fd::AsFd,
    sync::{Arc, Weak},
    thread,
};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData},
    programs::{ProgramError, Xdp},
};
use lb_common::{
    flows::{Bucket, Register, buckets_for},
    maps::*,
    nat::Session,
    shared::Shared,
};
use nix::time::{ClockId, clock_getres};

use super::{
    Settings,
    grace::Grace,
    local_agent::LocalAgent,
    mapped::Mapped,
    numbering::Numbering,
    packet_log,
    pinned::{self, Pinned},
    replay::Runner,
    tap::{Filter, Tap},
    write,
};
use crate::{
    config::{Forward, Node},
    plan::{Holdings, Plan, PoolPlan},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/balancer"));
const WIRE_PROGRAM: &str = "lodestone";
const TAPPED_PROGRAM: &str = "lodestone_tapped";
const REPLAY_PROGRAM: &str = "lodestone_replay";

pub struct Generation {
    pub maps: Arc<Maps>,
    pub program_id: u32,
    /// Set while the wire is to meet the tapped program. It dies with the capture.
    pub capture: Option<Weak<()>>,
    /// Lets a capture see that this generation has gone.
    pub life: Arc<()>,
    ebpf: Ebpf,
    local_agent: LocalAgent,
    is_full: bool,
}

pub struct Maps {
    pub constants: Constants,
    pub capacity: Capacity,
    pub cpus: Mapped<Cpu>,
    pub counters: Mapped<Counter>,
    pub flows: Mapped<Bucket>,
    pub sessions: Mapped<Session>,
    /// A word for each chunk of the arena.
    pub slot_cache: Mapped<Shared<u64>>,
    pub grace: Grace,
    control: Mapped<Control>,
    register: Mapped<Register>,
    arena: Mapped<Chunk>,
}

/// The sizes that are fixed for the life of a generation.
#[derive(Clone, Copy)]
pub struct Capacity {
    cells: u32,
    pub backends: u32,
    pub services: u32,
    flow_buckets: u32,
    /// `None` if no service uses NAT.
    sessions: Option<u32>,
}

impl Capacity {
    pub const SMALLEST: Self =
        Self { cells: 64, backends: 1, services: 1, flow_buckets: 1, sessions: None };

    /// With room to grow, so that few changes need a new generation.
    pub fn for_plan(plan: &Plan, node: &Node, numbering: &Numbering, adopted: usize) -> Self {
        const SPARE_CELLS: usize = 4 << 20;
        // For the lists of holders: a busy pool's, and the most that all reports can come to.
        const LIST_CELLS: usize = 1 << 18;
        const ALL_LISTS_CELLS: usize = 8 << 20;
        let cells = write::cells_needed(plan);
        let awaits_reports = |pool: &&Arc<PoolPlan>| {
            pool.backends.iter().any(|backend| backend.holdings == Holdings::Unheard)
        };
        let unheard = plan.pools.values().filter(awaits_reports).count();
        let growth = (cells / 4).max((unheard * LIST_CELLS).min(ALL_LISTS_CELLS));
        let backends: usize = plan.pools.values().map(|pool| pool.backends.len()).sum();
        let room = |in_use: usize, needed: usize, limit: usize| {
            (in_use + needed).next_power_of_two().clamp(NEAR_COUNTERS, limit) as u32
        };
        Self {
            cells: (cells + growth + SPARE_CELLS).min(u32::MAX as usize) as u32,
            backends: room(
                adopted.max(numbering.backends.end().into()),
                backends,
                BACKEND_CAPACITY,
            ),
            services: room(numbering.services.end().into(), plan.services.len(), SERVICE_CAPACITY),
            flow_buckets: buckets_for(node.max_flows),
            // A flow tries only some places, so the table must not fill up. Each size is a
            // multiple of all smaller ones, so that no two sessions collide when it grows.
            sessions: uses_nat(plan)
                .then(|| node.max_nat_flows.div_ceil(2).next_power_of_two() * 3),
        }
    }
}

impl Generation {
    /// Without `pinned`, it shares nothing with any other generation.
    pub fn load(
        settings: &Settings,
        capacity: Capacity,
        pinned: Option<&mut Pinned>,
    ) -> Result<Self> {
        let cpus = aya::util::nr_cpus().map_err(|(path, error)| anyhow!("{path}: {error}"))? as u32;
        let mut loader = EbpfLoader::new();
        let mut sessions = capacity.sessions.unwrap_or(1);
        let mut secret = 0;
        if let Some(pinned) = pinned {
            pinned.make_way(pinned::FLOWS, Some(capacity.flow_buckets))?;
            sessions = pinned.make_way(pinned::SESSIONS, capacity.sessions)?;
            secret = pinned.secret()?;
            for name in [pinned::FLOWS, pinned::SESSIONS, pinned::REGISTER, pinned::PUNTS] {
                loader.map_pin_path(name, pinned.path(name));
            }
        }
        let constants = Constants {
            secret,
            flow_buckets: capacity.flow_buckets,
            nat_sessions: sessions,
            replay_cpu: cpus,
            jiffies_per_second: jiffies_per_second()?,
            tcp_seconds: settings.node.tcp_timeout.as_secs() as u32,
            udp_seconds: settings.node.udp_timeout.as_secs() as u32,
        };
        let [far_backends, far_services] = [capacity.backends, capacity.services]
            .map(|it| it.saturating_sub(NEAR_COUNTERS as u32));
        let far_counters = far_backends + far_services;
        let chunks = capacity.cells.div_ceil(CELLS_PER_CHUNK as u32);
        let log_level = if settings.log_packets { aya_log::Level::Debug as u8 } else { 0 };
        let mut ebpf = loader
            .btf(None)
            .override_global("CONSTANTS", bytemuck::bytes_of(&constants), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .map_max_entries("CPUS", cpus + 1)
            .map_max_entries("COUNTERS", ((cpus + 1) * far_counters).max(1))
            .map_max_entries("ARENA", chunks)
            .map_max_entries("SLOT_CACHE", chunks)
            .map_max_entries(pinned::FLOWS, constants.flow_buckets)
            .map_max_entries(pinned::SESSIONS, constants.nat_sessions)
            .load(OBJECT)
            .context("cannot create the maps; if memory is short, lower node.max_flows")?;
        let maps = Arc::new(Maps::open(&mut ebpf, constants, capacity)?);
        maps.register().secret.set(secret);
        for (number, cpu) in (0..).zip(maps.cpus.iter()) {
            cpu.far_counters[Counted::Backend as usize].set(number * far_counters);
            cpu.far_counters[Counted::Service as usize].set(number * far_counters + far_backends);
        }

        load_side_by_side(&mut ebpf, [WIRE_PROGRAM, REPLAY_PROGRAM])?;
        if settings.log_packets {
            packet_log::start(&mut ebpf, Arc::downgrade(&maps))?;
        }
        let program_id = xdp(&mut ebpf, WIRE_PROGRAM).info()?.id();
        Ok(Self {
            maps,
            program_id,
            capture: None,
            life: Arc::default(),
            ebpf,
            local_agent: LocalAgent::default(),
            is_full: false,
        })
    }

    pub fn program(&mut self) -> &mut Xdp {
        xdp(&mut self.ebpf, if self.capture.is_some() { TAPPED_PROGRAM } else { WIRE_PROGRAM })
    }

    /// Makes [`Self::program`] the tapped one, which is loaded when it is first needed.
    pub fn tap(&mut self, filter: &Filter) -> Result<Tap> {
        let program = xdp(&mut self.ebpf, TAPPED_PROGRAM);
        if program.fd().is_err() {
            program.load().map_err(shorten_verifier_log)?;
        }
        let map = |name: &str| match self.ebpf.map(name) {
            Some(Map::Array(map) | Map::RingBuf(map) | Map::PerCpuArray(map)) => {
                Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
            }
            _ => Err(anyhow!("the eBPF object lacks the map {name}")),
        };
        let claim = Arc::new(());
        let tap = Tap::open(map, filter, claim.clone())?;
        self.capture = Some(Arc::downgrade(&claim));
        Ok(tap)
    }

    pub fn follow_local_agent(&mut self, settings: &Settings) {
        if let Err(error) = self.local_agent.follow(&settings.pin_dir, &mut self.ebpf) {
            tracing::warn!("the backend on this host takes no part in hand-off: {error:#}");
        }
    }

    pub fn runner(&mut self, pinned: &Pinned) -> Result<Runner> {
        // aya opens a second handle only by pin, or by id, which needs CAP_SYS_ADMIN.
        let pin = pinned.path(REPLAY_PROGRAM);
        if pin.exists() {
            fs::remove_file(&pin)?;
        }
        xdp(&mut self.ebpf, REPLAY_PROGRAM).pin(&pin)?;
        let program = Xdp::from_pin(&pin, aya_obj::programs::XdpAttachType::Interface)?;
        fs::remove_file(pin)?;
        Ok(Runner::new(program, self.maps.clone()))
    }

    pub fn can_hold(&self, plan: &Plan) -> bool {
        let lacks_nat =
            self.maps.sessions.len() == 1 && plan.host.nat_range.is_some() && uses_nat(plan);
        !self.is_full && !lacks_nat
    }

    pub fn mark_full(&mut self) {
        self.is_full = true;
    }
}

impl Maps {
    pub fn control(&self) -> &Control {
        &self.control[0]
    }

    pub fn register(&self) -> &Register {
        &self.register[0]
    }

    pub fn arena(&self) -> &[Shared<u16>] {
        self.arena.as_flattened()
    }

    pub fn cells(&self, span: Span) -> &[Shared<u16>] {
        &self.arena()[span.start() as usize..][..span.len() as usize]
    }

    fn open(ebpf: &mut Ebpf, constants: Constants, capacity: Capacity) -> Result<Self> {
        let grace = Grace::new(ebpf.take_map("GRACE").expect("the object declares it"))?;
        let map = |name| ebpf.map(name).expect("the object declares it");
        Ok(Self {
            constants,
            capacity,
            grace,
            cpus: Mapped::new(map("CPUS"))?,
            counters: Mapped::new(map("COUNTERS"))?,
            flows: Mapped::new(map(pinned::FLOWS)).context("the pinned flow table is damaged")?,
            sessions: Mapped::new(map(pinned::SESSIONS))
                .context("the pinned NAT table is damaged")?,
            control: Mapped::new(map("CONTROL"))?,
            register: Mapped::new(map(pinned::REGISTER))?,
            slot_cache: Mapped::new(map("SLOT_CACHE"))?,
            arena: Mapped::new(map("ARENA"))?,
        })
    }
}

fn uses_nat(plan: &Plan) -> bool {
    plan.services.values().any(|service| service.forward == Forward::Nat)
}

fn xdp<'a>(ebpf: &'a mut Ebpf, name: &str) -> &'a mut Xdp {
    let program = ebpf.program_mut(name).expect("the object declares it");
    program.try_into().expect("it is an XDP program")
}

/// The verifier takes most of a start.
fn load_side_by_side(ebpf: &mut Ebpf, names: [&str; 2]) -> Result<()> {
    let programs = ebpf.programs_mut().filter(|(name, _)| names.contains(name));
    let programs = programs.map(|(_, it)| <&mut Xdp>::try_from(it).expect("it is an XDP program"));
    thread::scope(|scope| {
        let loads: Vec<_> = programs.map(|program| scope.spawn(|| program.load())).collect();
        let mut outcomes = loads.into_iter().map(|it| it.join().expect("loading does not panic"));
        outcomes.try_for_each(|outcome| outcome.map_err(shorten_verifier_log))
    })
}

fn jiffies_per_second() -> Result<u32> {
    let jiffy = std::time::Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
    Ok(jiffy.as_secs_f64().recip().round() as u32)
}

/// The verifier's log runs to megabytes, and its last lines give the cause.
fn shorten_verifier_log(error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    let log = verifier_log.to_string();
    let lines: Vec<&str> = log.lines().collect();
    anyhow!(
        "the kernel refused the XDP program ({io_error}). Please report this, with `uname -r` and:\n{}",
        lines[lines.len().saturating_sub(30)..].join("\n")
    )
}
