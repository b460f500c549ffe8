//! Writes one backend's state and road.

use anyhow::{Result, bail};
use bytemuck::Zeroable;
use lb_common::{
    checksum, hash,
    maps::{BACKEND_CAPACITY, Backend, Counted, Link, Road},
    wire::{ETHERNET, Forward},
};

use super::{OutOfRoom, Pen};
use crate::{
    config::Endpoint,
    dataplane::{counters, grace::Mark, numbering::Member},
    plan::{self, BackendPlan},
};

pub struct WrittenBackend {
    pub number: u16,
    road: Option<plan::Road>,
    /// When packets last turned away from the spare road.
    flipped: Mark,
}

impl WrittenBackend {
    pub fn new(member: &Member, pen: &mut Pen) -> Result<Self> {
        let limit = pen.maps.capacity.backends as usize;
        let Some((number, is_new)) = pen.numbering.backend(member, limit, pen.maps) else {
            if limit < BACKEND_CAPACITY {
                bail!(OutOfRoom);
            }
            bail!(
                "all {BACKEND_CAPACITY} backend numbers are in use; wait for removed backends to finish"
            );
        };
        let (control, index) = (pen.maps.control(), usize::from(number));
        if is_new {
            counters::reset(pen.maps, Counted::Backend, number);
            control.connections[index].set(0);
            control.roads[control.backends[index].get().half()][index].set(Road::zeroed());
        }
        Ok(Self { number, road: None, flipped: Mark::default() })
    }

    pub fn write(
        &mut self,
        plan: &BackendPlan,
        pool: u16,
        load_weight: Option<u16>,
        pen: &Pen,
    ) -> Result<()> {
        let (control, index) = (pen.maps.control(), usize::from(self.number));
        let former = control.backends[index].get();
        let mut half = former.half();
        let is_flipping = self.road != plan.road || former.pool() == 0;
        if is_flipping {
            pen.maps.grace.wait(self.flipped)?;
            half ^= 1;
            control.roads[half][index].set(prepare(plan.endpoint, plan.road));
        }
        control.quic_ids[index].set(plan.quic_id.as_deref().map_or(0, quic_word));
        let flags = (u8::from(plan.takes_new) * Backend::TAKES_NEW)
            | (u8::from(plan.keeps_tcp) * Backend::KEEPS_TCP)
            | (u8::from(plan.keeps_udp) * Backend::KEEPS_UDP)
            | (u8::from(load_weight.is_some()) * Backend::COUNTED);
        let state = Backend::new(pool, load_weight.unwrap_or(0), flags, half);
        // Writing the same value would still take the cache line from every CPU.
        if state != former {
            control.backends[index].set(state);
        }
        if state.has(Backend::TAKES_NEW) && !former.has(Backend::TAKES_NEW) {
            control.pools[usize::from(pool)].favourite.set(self.number);
        }
        if is_flipping && former.pool() != 0 {
            self.flipped = pen.maps.grace.mark();
        }
        self.road = plan.road;
        Ok(())
    }

    /// Its flows lose it at once. Its road stays for packets that are under way.
    pub fn remove(self, pen: &mut Pen) {
        let state = &pen.maps.control().backends[usize::from(self.number)];
        state.set(Backend::new(0, 0, 0, state.get().half()));
        pen.numbering.retire(self.number, pen.maps);
    }
}

/// A server ID as the program reads it from a packet.
pub fn quic_word(id: &[u8]) -> u64 {
    id.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

fn prepare(endpoint: Endpoint, road: Option<plan::Road>) -> Road {
    let unreachable = Road {
        destination: hash::address(endpoint.ip),
        port: endpoint.port.unwrap_or(0).to_be(),
        ipv6: endpoint.ip.is_ipv6().into(),
        ..Road::zeroed()
    };
    let hop = match road {
        None => return unreachable,
        Some(plan::Road::Local) => return Road { flags: Road::LOCAL, ..unreachable },
        Some(plan::Road::Via(hop)) => hop,
    };
    let source = hash::address(hop.source);
    let mtu = hop.mtu.min(u16::MAX.into());
    let room = (mtu + ETHERNET).saturating_sub(Forward::Ipip.overhead(endpoint.ip.is_ipv6()));
    Road {
        link: Link {
            macs: bytemuck::cast([hop.destination_mac, hop.source_mac]),
            device: hop.device,
            mtu,
            vlan: hop.vlan.unwrap_or(0).into(),
        },
        source,
        fast_room: if hop.vlan.is_none() { room as u16 } else { 0 },
        address_sum: checksum::fold(
            checksum::of_address(&source) + checksum::of_address(&unreachable.destination),
        ),
        flags: if hop.on_link { Road::ON_LINK } else { 0 },
        ..unreachable
    }
}
