//! Turns the plan's services and interfaces into entries of the index.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use lb_common::{
    hash,
    index::{Entry, Interface, Key, LISTEN_POOLS, Listen, Root, Vip},
    maps::{Counted, Span},
    slot_cache::WORTHWHILE_SLOTS,
};

use super::{
    OutOfRoom, Pen, Pools,
    arena::sorted_pairs,
    index::Index,
    pool::{Shape, WrittenPool},
};
use crate::{
    config::{self, Affinity, Forward, Protocol, Service},
    dataplane::{counters, numbering::name_hash},
    plan::{Host, Plan},
    pool::{SPLIT_SLOTS, split_table},
};

type Services = BTreeMap<String, Service>;

#[derive(Default)]
pub struct Listens {
    index: Index,
    /// What the index was made from, unless it is stale.
    source: Option<(Arc<Services>, Arc<Host>)>,
    /// By service: pools that it no longer names, but that may hold its flows.
    former_pools: BTreeMap<String, Vec<Arc<str>>>,
    /// By service: the table that its flows go by on the fast path.
    hashed: HashMap<String, Span>,
    splits: HashMap<BTreeMap<String, u32>, Span>,
    ranges: HashMap<Vec<u16>, Span>,
    /// A VIP keeps its number while it exists. With it, the pools behind it.
    vips: BTreeMap<IpAddr, (u16, BTreeSet<u16>)>,
    is_serving_stale: bool,
    takes_hand_backs: bool,
}

impl Listens {
    pub fn write(&mut self, plan: &Plan, pools: &Pools, pen: &mut Pen) -> Result<()> {
        let is_current = self.source.as_ref().is_some_and(|(services, host)| {
            Arc::ptr_eq(services, &plan.services) && Arc::ptr_eq(host, &plan.host)
        });
        if !is_current {
            self.source = None;
            self.write_index(plan, pools, pen)?;
            self.source = Some((plan.services.clone(), plan.host.clone()));
        } else if self.is_serving_stale {
            self.write_serving(pools, pen);
        }
        Ok(())
    }

    pub fn note_pool_change(&mut self, before: Shape, after: Shape) {
        self.is_serving_stale |= before.can_serve != after.can_serve;
        if (Shape { can_serve: after.can_serve, ..before }) != after {
            self.mark_stale();
        }
    }

    pub fn mark_stale(&mut self) {
        self.source = None;
    }

    pub fn takes_hand_backs(&self) -> bool {
        self.takes_hand_backs
    }

    pub fn former_pools(&self) -> impl Iterator<Item = &Arc<str>> {
        self.former_pools.values().flatten()
    }

    /// Lets services forget the `idle` among their former pools.
    pub fn forget(&mut self, idle: &BTreeSet<Arc<str>>, pen: &Pen) {
        self.former_pools.values_mut().for_each(|pools| pools.retain(|pool| !idle.contains(pool)));
        if let Some((services, _)) = self.source.take() {
            self.store_uses(&services, pen);
        }
    }

    fn write_index(&mut self, plan: &Plan, pools: &Pools, pen: &mut Pen) -> Result<()> {
        self.find_former_pools(plan, pools, pen);
        self.store_uses(&plan.services, pen);
        let mut listens = BTreeMap::new();
        let tables = pools.values().filter_map(|pool| pool.table.as_ref());
        let slots: u64 = tables.map(|table| u64::from(table.span().len())).sum();
        let reads =
            if slots < WORTHWHILE_SLOTS { Listen::READS_TABLE } else { Listen::READS_CACHE };
        for (name, service) in plan.services.iter() {
            let mut listen = self.listen(name, service, pools, pen)?;
            if listen.has(Listen::FAST) && listen.has(Listen::HASHED) {
                listen.flags |= reads;
            }
            listens.insert(name.as_str(), listen);
        }
        let (mut entries, mut flags) = self.port_entries(plan, &listens, pen)?;
        self.write_serving(pools, pen);

        let interfaces = &plan.host.interfaces;
        for interface in interfaces {
            let value = Interface { device: interface.device.index, mtu: interface.mtu };
            let key = |&receiver| Key::interface(receiver, interface.vlan.unwrap_or(0));
            let keys: BTreeSet<Key> = interface.receivers.iter().map(key).collect();
            entries.extend(keys.into_iter().map(|key| Entry::new(key, &value)));
        }
        if interfaces.len() > 1 || interfaces.iter().any(|interface| interface.vlan.is_some()) {
            flags |= Root::CHECK_INGRESS;
        }
        let uses = |forward| plan.services.values().any(|service| service.forward == forward);
        if uses(Forward::Nat) {
            flags |= Root::NAT;
        }
        self.takes_hand_backs = uses(Forward::Gue);
        self.index.write(entries, flags, pen.maps)?;
        self.clear_up(plan, pen);
        Ok(())
    }

    fn listen(
        &mut self,
        name: &str,
        service: &Service,
        pools: &Pools,
        pen: &mut Pen,
    ) -> Result<Listen> {
        let former = self.former_pools.get(name).into_iter().flatten().map(|pool| &**pool);
        let own: Vec<&WrittenPool> = (service.pools.keys().map(String::as_str).chain(former))
            .map(|pool| {
                pools.get(pool).with_context(|| format!("the plan lacks the pool {pool:?}"))
            })
            .collect::<Result<_>>()?;
        let first = own.first().context("a service has no pool")?;
        let mut listen = Listen {
            table: first.shape().table,
            service: service_number(name, pen)?,
            forward: service.forward as u8,
            flags: if service.flow_table { Listen::FLOW_TABLE } else { 0 },
            affinity_key: name_hash(name) as u32,
            ..Listen::zeroed()
        };
        listen.pools.iter_mut().zip(&own).for_each(|(cell, pool)| *cell = pool.number);
        match service.affinity {
            Affinity::Flow => {}
            Affinity::Source { timeout } => {
                listen.affinity_seconds = timeout.as_secs().max(1) as u16
            }
            Affinity::Quic => {
                listen.quic_id_length =
                    own.iter().map(|pool| pool.shape().quic_id_length).max().unwrap_or(0);
            }
        }
        if service.hands_off() {
            listen.flags |= Listen::HAND_OFF;
        }
        if service.pools.len() > 1 {
            listen.flags |= Listen::SPLIT;
            listen.table = match self.splits.get(&service.pools) {
                Some(&table) => table,
                None => pen.arena.store(&split_table(&service.pools))?,
            };
            self.splits.insert(service.pools.clone(), listen.table);
        }
        if service.affinity != Affinity::Quic && service.forward != Forward::Nat {
            listen.flags |= Listen::FAST;
        }
        if service.affinity == Affinity::Flow && service.pools.len() == 1 {
            listen.flags |= Listen::FLOW_SLOTS;
        }
        let is_hashed = listen.has(Listen::FLOW_SLOTS)
            && (own.len() == 1 || !service.flow_table)
            && first.shape().is_hashed;
        if !is_hashed {
            self.hashed.remove(name);
            return Ok(listen);
        }
        listen.flags |= Listen::HASHED;
        // Its flows may have been placed by other rules.
        if self.hashed.insert(name.into(), listen.table) != Some(listen.table)
            && let Some(table) = &first.table
        {
            table.unsettle(pen.maps);
        }
        Ok(listen)
    }

    /// An entry for each run of ports, and one for each VIP. With them, [`Root`]'s flags.
    fn port_entries(
        &mut self,
        plan: &Plan,
        listens: &BTreeMap<&str, Listen>,
        pen: &mut Pen,
    ) -> Result<(Vec<Entry>, u8)> {
        let port_map = config::port_map(&plan.services);
        self.number_vips(port_map.keys().map(|&(address, _)| address).collect());
        let mut former_ranges = std::mem::take(&mut self.ranges);
        let mut entries = Vec::new();
        let mut vips = BTreeMap::new();
        for (&(address, protocol), runs) in &port_map {
            let (number, pools) = self.vips.get_mut(&address).expect("numbered above");
            for run in runs {
                let listen = &listens[run.service];
                let key = Key::listen(
                    hash::address(address),
                    address.is_ipv6(),
                    protocol as u8,
                    run.first_port.to_be(),
                );
                entries.push(Entry::new(key, listen));
                pools.extend(&listen.pools[..plan.services[run.service].pools.len()]);
            }
            let vip = vips.entry(address).or_insert(Vip {
                number: *number,
                held: plan.host.addresses.contains(&address).into(),
                shared: plan.host.shared_vips.contains(&address).into(),
                ..Vip::zeroed()
            });
            let wide = runs.iter().filter(|run| run.first_port != run.last_port);
            let cells = sorted_pairs(wide.map(|run| (run.last_port, run.first_port)));
            let ranges =
                match self.ranges.get(&cells).copied().or_else(|| former_ranges.remove(&cells)) {
                    Some(ranges) => ranges,
                    None => pen.arena.store(&cells)?,
                };
            self.ranges.insert(cells, ranges);
            match protocol {
                Protocol::Tcp => vip.tcp_ranges = ranges,
                Protocol::Udp => vip.udp_ranges = ranges,
            }
        }
        former_ranges.into_values().for_each(|ranges| pen.arena.give_up(ranges));
        for (address, vip) in vips {
            entries.push(Entry::new(Key::vip(hash::address(address), address.is_ipv6()), &vip));
        }
        let has_ranges = self.ranges.values().any(|ranges| !ranges.is_empty());
        Ok((entries, if has_ranges { Root::PORT_RANGES } else { 0 }))
    }

    fn number_vips(&mut self, addresses: BTreeSet<IpAddr>) {
        let taken: BTreeSet<u16> = self.vips.values().map(|(number, _)| *number).collect();
        let mut free = (0..=u16::MAX).filter(|number| !taken.contains(number));
        let numbered = addresses.into_iter().map(|address| {
            let number = self.vips.get(&address).map(|(number, _)| *number).or_else(|| free.next());
            (address, (number.expect("there are fewer listens than numbers"), BTreeSet::new()))
        });
        self.vips = numbered.collect();
    }

    fn write_serving(&mut self, pools: &Pools, pen: &Pen) {
        let serving = pools.values().filter(|pool| pool.shape().can_serve);
        let serving: BTreeSet<u16> = serving.map(|pool| pool.number).collect();
        for (number, pools) in self.vips.values() {
            let can_serve = pools.iter().any(|pool| serving.contains(pool));
            pen.maps.control().serving[usize::from(*number)].set(can_serve.into());
        }
        self.is_serving_stale = false;
    }

    /// From the pinned register, so that a restart forgets none.
    fn find_former_pools(&mut self, plan: &Plan, pools: &Pools, pen: &Pen) {
        let services: HashMap<_, _> =
            plan.services.iter().map(|it| (name_hash(it.0), it)).collect();
        let planned = pools.keys().filter(|name| plan.pools.contains_key(&***name));
        let pools: HashMap<_, _> = planned.map(|name| (name_hash(name), name)).collect();
        self.former_pools.clear();
        for [service, pool] in pen.maps.register().uses() {
            if let (Some((name, service)), Some(&pool)) = (services.get(&service), pools.get(&pool))
                && !service.pools.contains_key(&**pool)
            {
                let former = self.former_pools.entry(name.to_string()).or_default();
                if service.pools.len() + former.len() < LISTEN_POOLS && !former.contains(pool) {
                    former.push(pool.clone());
                }
            }
        }
    }

    fn store_uses(&self, services: &Services, pen: &Pen) {
        let uses = services.iter().flat_map(|(name, service)| {
            let former = self.former_pools.get(name).into_iter().flatten().map(|pool| &**pool);
            let pools = service.pools.keys().map(String::as_str).chain(former);
            pools.map(move |pool| [name_hash(name), name_hash(pool)])
        });
        let cells = pen.maps.register().uses.iter();
        cells.zip(uses.chain([[0, 0]])).for_each(|(cell, pair)| cell.set(pair));
    }

    /// Frees what only services that are gone were using.
    fn clear_up(&mut self, plan: &Plan, pen: &mut Pen) {
        let splits: BTreeSet<_> = plan.services.values().map(|service| &service.pools).collect();
        for (_, table) in self.splits.extract_if(|parts, _| !splits.contains(parts)) {
            pen.arena.give_up(table);
        }
        self.hashed.retain(|name, _| plan.services.contains_key(name));
        let numbers = &mut pen.numbering.services;
        let gone = numbers.iter().filter(|(name, _)| !plan.services.contains_key(&***name));
        let gone: Vec<u16> = gone.map(|(_, number)| number).collect();
        gone.into_iter().for_each(|number| numbers.remove(number));
    }
}

pub fn cells_needed(plan: &Plan) -> usize {
    let splits: BTreeSet<_> =
        plan.services.values().map(|it| &it.pools).filter(|it| it.len() > 1).collect();
    let ranges = plan.services.values().map(|it| it.listen.len() * (2 + it.except_ports.len()));
    splits.len() * SPLIT_SLOTS as usize + 2 * ranges.sum::<usize>()
}

fn service_number(name: &str, pen: &mut Pen) -> Result<u16> {
    if let Some(number) = pen.numbering.services.get(name) {
        return Ok(number);
    }
    let limit = pen.maps.capacity.services as usize;
    let number = pen.numbering.services.insert(name.into(), limit).ok_or(OutOfRoom)?;
    counters::reset(pen.maps, Counted::Service, number);
    Ok(number)
}
