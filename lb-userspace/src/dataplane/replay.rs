//! Runs frames through the real program, by the kernel's test run. The slow path, probes
//! and `explain` all do, so user space knows nothing of tunnels or NAT.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, RwLock},
};

use anyhow::{Context, Result};
use aya::programs::{TestRun, TestRunOptions, Xdp};
use bytemuck::Zeroable;
use lb_common::{
    flows::FlowEntry,
    hash,
    maps::{PortUse, Span},
    packet::{Packet, choice, order},
    reason::{Reason, Verdict},
    wire::{Forward, GUE_PORT, Try},
};

use super::{generation::Maps, numbering::Numbering};
use crate::{config::Endpoint, plan::Host};

/// Always runs the newest generation.
#[derive(Clone)]
pub struct Replay {
    state: Arc<Mutex<State>>,
    numbering: Arc<RwLock<Numbering>>,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub reason: Reason,
    /// Where to send `frame`, if the program would have sent it.
    pub device: Option<u32>,
    pub frame: Vec<u8>,
    /// The longest IP packet that the backend's road takes.
    pub mtu: u32,
    pub service: Option<String>,
    pub pool: Option<String>,
    pub slot: Option<u32>,
    /// Who owns the slot, and who gets this flow.
    pub owner: Option<Endpoint>,
    pub backend: Option<Endpoint>,
    pub choice: Choice,
    /// The flow table has an entry for this flow, usable or not.
    pub is_recorded: bool,
    pub entry: Option<Entry>,
    /// Where the packet stands in a hand-off.
    pub attempt: Try,
}

/// A flow's entry in the flow table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// An [`lb_common::flows::state`].
    pub state: u8,
    /// `None` once it has expired.
    pub seconds_left: Option<u32>,
    pub backend: Option<Endpoint>,
}

/// What picked a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Slot,
    FlowTable,
    Affinity,
    QuicId,
    Scheduler,
}

/// While it lives, a VIP's replies to one port of the host come to the daemon.
pub struct PortClaim {
    replay: Replay,
    port: u16,
    number: u64,
}

#[derive(Default)]
struct State {
    runner: Option<Runner>,
    /// By port: the latest claim's number, and its tag.
    claims: HashMap<u16, (u64, u16)>,
    claims_made: u64,
}

impl Replay {
    /// Treats `frame` as if it had come by the interface with the index `ingress`.
    pub fn run(&self, frame: &[u8], ingress: u32) -> Result<Outcome> {
        self.call(frame, Packet { order: order::RUN, receiver: ingress, ..Packet::zeroed() })
    }

    /// Decides about `frame`, and changes no flow, counter or turn.
    pub fn explain(&self, frame: &[u8]) -> Result<Outcome> {
        self.call(frame, Packet { order: order::EXPLAIN, ..Packet::zeroed() })
    }

    /// Wraps `frame` for one backend, whatever its state.
    pub fn send_to(
        &self,
        frame: &[u8],
        pool: &str,
        backend: Endpoint,
        forward: Forward,
    ) -> Result<Outcome> {
        let number =
            self.numbering.read().expect("no writer panics").backends.get(&(pool.into(), backend));
        let mut orders =
            Packet { order: order::SEND, backend: number.unwrap_or(0), ..Packet::zeroed() };
        orders.listen.forward = forward as u8;
        self.call(frame, orders)
    }

    /// `port` may also be an ICMP echo's identifier. A later claim of it replaces this one.
    pub fn claim_port(&self, port: u16, vip: IpAddr) -> PortClaim {
        let mut state = self.lock();
        state.claims_made += 1;
        let (number, tag) = (state.claims_made, PortUse::probe_tag(&hash::address(vip)));
        state.claims.insert(port, (number, tag));
        if let Some(runner) = &state.runner {
            runner.mark_port(port, PortUse::PROBE, tag);
        }
        PortClaim { replay: self.clone(), port, number }
    }

    pub(super) fn new(numbering: Arc<RwLock<Numbering>>) -> Self {
        Self { state: Arc::default(), numbering }
    }

    pub(super) fn switch_to(&self, runner: Runner) {
        let mut state = self.lock();
        for (&port, &(_, tag)) in &state.claims {
            runner.mark_port(port, PortUse::PROBE, tag);
        }
        state.runner = Some(runner);
    }

    pub(super) fn follow_host(&self, host: &Arc<Host>, takes_hand_backs: bool) {
        if let Some(runner) = &mut self.lock().runner {
            runner.follow_host(host, takes_hand_backs);
        }
    }

    /// The program's clock, in seconds.
    pub(super) fn now(&self) -> Result<u32> {
        self.lock().runner.as_ref().context("no plan was applied")?.now()
    }

    fn call(&self, frame: &[u8], orders: Packet) -> Result<Outcome> {
        let state = self.lock();
        let runner = state.runner.as_ref().context("no plan was applied")?;
        let (packet, frame) = runner.run(frame, orders)?;
        // With one device, the program has no need to name it.
        let only_device = runner.host.interfaces.first().map(|interface| interface.device.index);
        drop(state);

        let reason = Reason::ALL[usize::from(packet.reason)];
        let is_sent = matches!(reason.verdict(), Verdict::Forwarded | Verdict::Answered);
        let numbering = self.numbering.read().expect("no writer panics");
        let backend = numbering.backends.key(packet.backend);
        let pool = backend.map(|(pool, _)| pool).or(numbering.pools.key(packet.pool));
        Ok(Outcome {
            reason,
            device: Some(packet.egress).filter(|&it| it != 0).or(only_device).filter(|_| is_sent),
            frame,
            mtu: packet.mtu,
            service: numbering.services.key(packet.listen.service).map(|name| name.to_string()),
            pool: pool.map(|name| name.to_string()),
            slot: (packet.pool != 0).then_some(packet.slot),
            owner: numbering.backends.key(packet.owner).map(|&(_, endpoint)| endpoint),
            backend: backend.map(|&(_, endpoint)| endpoint),
            choice: match packet.choice {
                choice::FLOW_TABLE => Choice::FlowTable,
                choice::AFFINITY => Choice::Affinity,
                choice::QUIC_ID => Choice::QuicId,
                choice::SCHEDULER => Choice::Scheduler,
                _ => Choice::Slot,
            },
            is_recorded: packet.entry != 0,
            entry: (packet.entry != 0).then_some(FlowEntry(packet.entry)).map(|entry| Entry {
                state: entry.state(),
                seconds_left: entry.seconds_left(packet.now),
                backend: numbering.backends.key(entry.backend()).map(|&(_, endpoint)| endpoint),
            }),
            attempt: Try::from_port(packet.tunnel_port),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no replay panics")
    }
}

impl Drop for PortClaim {
    fn drop(&mut self) {
        let mut state = self.replay.lock();
        if state.claims.get(&self.port).is_some_and(|&(number, _)| number == self.number) {
            state.claims.remove(&self.port);
            if let Some(runner) = &state.runner {
                runner.mark_port(self.port, PortUse::PROBE, 0);
            }
        }
    }
}

/// One generation's replay program. As probes claim ports through it, it alone writes
/// the table of the host's ports.
pub(super) struct Runner {
    program: Xdp,
    maps: Arc<Maps>,
    host: Arc<Host>,
}

impl Runner {
    pub fn new(program: Xdp, maps: Arc<Maps>) -> Self {
        Self { program, maps, host: Arc::default() }
    }

    pub fn now(&self) -> Result<u32> {
        Ok(self.run(&[0; 14], Packet { order: order::EXPLAIN, ..Packet::zeroed() })?.0.now)
    }

    pub fn follow_host(&mut self, host: &Arc<Host>, takes_hand_backs: bool) {
        self.mark_port(GUE_PORT, PortUse::HAND_BACK, if takes_hand_backs { u16::MAX } else { 0 });
        if Arc::ptr_eq(&self.host, host) {
            return;
        }
        for &port in self.host.nat_ports.symmetric_difference(&host.nat_ports) {
            let is_allowed = host.nat_ports.contains(&port);
            self.mark_port(port, PortUse::NAT, if is_allowed { u16::MAX } else { 0 });
        }
        if let Some(range) = &host.nat_range {
            self.maps
                .control()
                .nat_ports
                .set(Span::new((*range.start()).into(), range.len() as u32));
        }
        self.host = host.clone();
    }

    fn mark_port(&self, port: u16, mask: u16, bits: u16) {
        let cell = &self.maps.control().ports[usize::from(port.to_be())];
        cell.set(PortUse(cell.get().0 & !mask | bits & mask));
    }

    fn run(&self, frame: &[u8], orders: Packet) -> Result<(Packet, Vec<u8>)> {
        const LONGEST_HEADERS: usize = 64;
        let packet = &self.maps.cpus[self.maps.constants.replay_cpu as usize].packet;
        packet.set(orders);
        let mut output = vec![0; frame.len() + LONGEST_HEADERS];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ..Default::default()
        };
        let result = self.program.test_run(options).context("cannot replay a frame")?;
        output.truncate(result.data_size_out as usize);
        Ok((packet.get(), output))
    }
}
