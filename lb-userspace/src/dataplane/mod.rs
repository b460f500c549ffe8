//! Carries out a [`Plan`] in the kernel. No other module of the balancer touches aya.
//!
//! A *generation* is one loaded program with maps of its own, filled from the plan. Start,
//! repair, upgrade and growth all load a new one and swap it in; only the maps in
//! `pinned` pass from one to the next.

mod capture;
mod counters;
mod directory;
mod generation;
mod grace;
mod kernel;
mod links;
mod local_agent;
mod mapped;
mod numbering;
mod packet_log;
mod pinned;
mod punts;
mod replay;
mod sweep;
pub mod tap;
mod write;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, RwLock},
};

use anyhow::{Context, Result};
pub use capture::Names;
pub use counters::{BackendCounters, Counters, Traffic};
pub use kernel::check_host;
pub(crate) use kernel::{check_version, missing_capabilities, mount_bpf_file_system};
pub use lb_common::{
    packet::PuntKind,
    reason::{Reason, Verdict},
};
pub use mapped::Mapped;
pub use punts::{Punt, Punts};
pub use replay::{Choice, Entry, Outcome, PortClaim, Replay};
pub use sweep::{Census, Flows, Sweep};

use self::{
    generation::{Capacity, Generation},
    links::Links,
    numbering::Numbering,
    pinned::Pinned,
    write::{OutOfRoom, Writer},
};
use crate::{config::Node, plan::Plan};

#[derive(Clone, Debug)]
pub struct Settings {
    pub pin_dir: PathBuf,
    pub node: Node,
    /// Log every dropped packet.
    pub log_packets: bool,
}

pub struct Dataplane {
    settings: Settings,
    pinned: Pinned,
    links: Links,
    numbering: Arc<RwLock<Numbering>>,
    replay: Replay,
    live: Option<Live>,
}

struct Live {
    generation: Generation,
    writer: Writer,
    plan: Plan,
}

impl Dataplane {
    /// Adopts what an earlier daemon pinned. Nothing changes for packets until [`Self::attach`].
    pub fn open(settings: Settings) -> Result<Self> {
        check_host()?;
        kernel::mount_bpf_file_system(&settings.pin_dir)?;
        let pinned = Pinned::open(&settings.pin_dir)?;
        let links = Links::adopt(pinned::folder(&settings.pin_dir), settings.node.xdp_mode)?;
        let numbering = Arc::new(RwLock::new(Numbering::default()));
        let replay = Replay::new(numbering.clone());
        Ok(Self { settings, pinned, links, numbering, replay, live: None })
    }

    /// Writes what differs from the last plan. After an error, packets follow a safe
    /// mixture of both plans; apply the last one again to return to it.
    pub fn apply(&mut self, plan: &Plan) -> Result<()> {
        let Some(live) = self.live.as_mut().filter(|live| live.generation.can_hold(plan)) else {
            return self.load_generation(plan);
        };
        match live.writer.write(plan, &mut self.numbering.write().expect("no writer panics")) {
            Ok(()) => live.plan.copy_from(plan),
            Err(error) if error.is::<OutOfRoom>() => live.generation.mark_full(),
            Err(error) => return Err(error),
        }
        if !live.generation.can_hold(plan) {
            return self.load_generation(plan);
        }
        self.replay.follow_host(&plan.host, live.writer.takes_hand_backs());
        self.links.follow(live.generation.program(), &plan.host)
    }

    /// Puts the program on the plan's interfaces, in place of an earlier daemon's.
    pub fn attach(&mut self) -> Result<()> {
        let live = self.live.as_mut().context("no plan was applied")?;
        self.pinned.migrate(&live.generation.maps, self.replay.now()?)?;
        self.links.attach(live.generation.program(), &live.plan.host)?;
        self.pinned.keep();
        self.pinned.finish_migration(&live.generation.maps, self.replay.now()?)
    }

    /// Changes the table sizes or timeouts, by way of a new generation.
    pub fn reconfigure(&mut self, node: &Node, plan: &Plan) -> Result<()> {
        links::check_mode(&pinned::folder(&self.settings.pin_dir), node.xdp_mode)?;
        self.links.set_mode(node.xdp_mode);
        let former = std::mem::replace(&mut self.settings.node, node.clone());
        self.load_generation(plan).inspect_err(|_| {
            self.links.set_mode(former.xdp_mode);
            self.settings.node = former;
        })
    }

    /// Notices an agent that has been set up on this host since the program was loaded.
    pub fn follow_local_agent(&mut self) {
        if let Some(live) = &mut self.live {
            live.generation.follow_local_agent(&self.settings);
        }
    }

    /// Whether, by what an earlier daemon pinned, a pool may hold a service's flows.
    pub fn inherited_uses(&self) -> Result<impl Fn(&str, &str) -> bool + use<>> {
        let uses = self.pinned.uses()?;
        Ok(move |service: &str, pool: &str| {
            uses.contains(&[service, pool].map(numbering::name_hash))
        })
    }

    pub fn is_attached(&self) -> bool {
        self.live.as_ref().is_some_and(|live| self.links.cover(&live.plan.host))
    }

    /// The kernel's id of the program that faces the wire.
    pub fn program_id(&self) -> Result<u32> {
        Ok(self.live.as_ref().context("no plan was applied")?.generation.program_id)
    }

    pub fn counters(&self) -> Counters {
        let maps = self.live.as_ref().map(|live| &*live.generation.maps);
        Counters::read(maps, &self.numbering.read().expect("no writer panics"))
    }

    /// Whether a sweep would settle slots, free numbers or correct counts.
    pub fn wants_sweep(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.writer.wants_sweep())
            || self.numbering.read().expect("no writer panics").has_retired()
    }

    pub fn sweep(&self) -> Sweep {
        let numbering = self.numbering.read().expect("no writer panics");
        Sweep::new(self.live.as_ref().map(|live| &live.writer), &numbering, self.replay.clone())
    }

    /// Acts on what a sweep found.
    pub fn settle(&mut self, census: &Census) {
        let Some(live) = &mut self.live else { return };
        let mut numbering = self.numbering.write().expect("no writer panics");
        // An earlier daemon's program may still write the numbers that this one retired.
        if !self.links.has_predecessor() {
            numbering.release(census.cleared(), &live.generation.maps);
        }
        live.writer.settle(census, &live.plan, &mut numbering);
    }

    pub fn replay(&self) -> Replay {
        self.replay.clone()
    }

    /// The frames that the program hands to the daemon. Needs a plan, and a tokio runtime.
    pub fn punts(&mut self) -> Result<Punts> {
        Punts::open(&self.pinned.path(pinned::PUNTS))
    }

    fn load_generation(&mut self, plan: &Plan) -> Result<()> {
        let mut numbering = self.numbering.write().expect("no writer panics");
        let adopted = self.pinned.backend_numbers_used()?;
        let capacity = Capacity::for_plan(plan, &self.settings.node, &numbering, adopted);
        let mut generation = Generation::load(&self.settings, capacity, Some(&mut self.pinned))?;
        if self.live.is_none() {
            numbering.adopt(&generation.maps);
        }
        let in_use = counters::InUse::of(&numbering);
        let mut writer = Writer::new(generation.maps.clone());
        writer.write(plan, &mut numbering)?;
        numbering.retire_unclaimed(&generation.maps);
        drop(numbering);

        generation.follow_local_agent(&self.settings);
        let mut runner = generation.runner(&self.pinned)?;
        let now = runner.now()?;
        // An earlier daemon's program writes the former tables until `attach`, which copies them.
        if !self.links.has_predecessor() {
            self.pinned.migrate(&generation.maps, now)?;
        }
        runner.follow_host(&plan.host, writer.takes_hand_backs());
        if self.links.is_wanted() {
            self.links.attach(generation.program(), &plan.host)?;
            self.pinned.finish_migration(&generation.maps, now)?;
        }
        if let Some(former) = &self.live {
            counters::carry_over(&former.generation.maps, &generation.maps, &in_use);
        }
        self.replay.switch_to(runner);
        self.live = Some(Live { generation, writer, plan: plan.clone() });
        Ok(())
    }
}

/// Checks that this binary could take over, and changes nothing: it can read what is
/// pinned, and the kernel accepts its program.
pub fn preflight(settings: &Settings) -> Result<()> {
    check_host()?;
    pinned::check_version(&settings.pin_dir)?;
    links::check_mode(&pinned::folder(&settings.pin_dir), settings.node.xdp_mode)?;
    Generation::load(settings, Capacity::SMALLEST, None).map(drop)
}

/// Takes the program off every interface and frees its maps. False if there was nothing.
pub fn detach(pin_dir: impl AsRef<Path>) -> Result<bool> {
    let folder = pinned::folder(pin_dir.as_ref());
    if !folder.try_exists().with_context(|| format!("cannot look into {}", folder.display()))? {
        return Ok(false);
    }
    links::detach_all(&folder)?;
    pinned::remove(pin_dir.as_ref())?;
    Ok(true)
}

/// Whether a program is forwarding, with or without a daemon.
pub fn is_pinned(pin_dir: impl AsRef<Path>) -> bool {
    links::pinned_in(&pinned::folder(pin_dir.as_ref())).is_ok_and(|links| !links.is_empty())
}
