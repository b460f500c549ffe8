//! Reads the frames that a program copies for a capture. The agent has the same maps.

use std::{
    any::Any,
    net::IpAddr,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use aya::maps::{Map, MapData, PerCpuArray, RingBuf};
use bytemuck::Zeroable;
use ipnet::IpNet;
use lb_common::{
    hash,
    tap::{End, Miss, Orders, TappedHeader},
};
use nix::time::{ClockId, clock_gettime};
use tokio::io::unix::AsyncFd;

use super::mapped::Mapped;
use crate::sys::readiness::readiness;

/// Copying stops this long after the last [`Tap::renew`].
pub const LEASE: Duration = Duration::from_secs(3);

/// While it lives and is renewed, the program copies frames. A program takes one at a time.
pub struct Tap {
    orders: Mapped<Orders>,
    frames: RingBuf<MapData>,
    readiness: AsyncFd<OwnedFd>,
    misses: PerCpuArray<MapData, u64>,
    earlier_misses: [u64; 2],
    /// The monotonic clock's zero.
    epoch: SystemTime,
    _claim: Arc<dyn Any + Send + Sync>,
}

/// What to copy. A packet must match every part.
#[derive(Clone, Debug)]
pub struct Filter {
    pub client: Option<Place>,
    pub destination: Option<Place>,
    /// A bit for each reason's number.
    pub reasons: u32,
    /// The balancer's numbers.
    pub service: Option<u16>,
    pub backends: Option<Vec<u16>>,
    pub snap_length: u32,
    /// Packets a second.
    pub rate: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub addresses: IpNet,
    pub port: Option<u16>,
}

pub struct Frame {
    pub header: TappedHeader,
    pub time: SystemTime,
    pub bytes: Vec<u8>,
}

impl Tap {
    pub const MAPS: [&str; 3] = ["TAP_ORDERS", "TAP_FRAMES", "TAP_MISSES"];

    /// `claim` is whatever keeps other captures away. Needs a tokio runtime.
    pub(crate) fn open(
        map: impl Fn(&str) -> Result<MapData>,
        filter: &Filter,
        claim: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let [orders, frames, misses] = Self::MAPS.map(map);
        let mut frames = RingBuf::try_from(Map::RingBuf(frames?))?;
        let orders: Mapped<Orders> = Mapped::new(&Map::Array(orders?))?;
        // A reader that was killed may have left a lease, and frames.
        orders[0].until.set(0);
        while frames.next().is_some() {}
        write(filter, &orders[0]);
        let mut tap = Self {
            orders,
            readiness: readiness(&frames)?,
            frames,
            misses: Map::PerCpuArray(misses?).try_into()?,
            earlier_misses: [0; 2],
            epoch: SystemTime::now() - monotonic(),
            _claim: claim,
        };
        tap.earlier_misses = Miss::ALL.map(|miss| tap.missed(miss));
        tap.renew();
        Ok(tap)
    }

    /// False if the lease had run out, and packets went by unseen.
    pub fn renew(&self) -> bool {
        let until = &self.orders[0].until;
        let had_lasted = until.get() != 0;
        until.set((monotonic() + LEASE).as_nanos() as u64);
        had_lasted
    }

    /// Ends the copying. What was copied can still be read.
    pub fn stop(&self) {
        self.orders[0].until.set(0);
    }

    pub fn try_next(&mut self) -> Option<Frame> {
        let record = self.frames.next()?;
        let (header, bytes) = record.split_at(size_of::<TappedHeader>());
        let header: TappedHeader = bytemuck::pod_read_unaligned(header);
        let time = self.epoch + Duration::from_nanos(header.time);
        Some(Frame { header, time, bytes: bytes.to_vec() })
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Frame {
        loop {
            tokio::task::coop::consume_budget().await;
            if let Some(frame) = self.try_next() {
                return frame;
            }
            match self.readiness.readable().await {
                Ok(mut ready) => ready.clear_ready(),
                // Only a runtime that is shutting down fails here.
                Err(_) => std::future::pending().await,
            }
        }
    }

    pub fn missed(&self, miss: Miss) -> u64 {
        let total = self.misses.get(&(miss as u32), 0).map_or(0, |each| each.iter().sum::<u64>());
        total.saturating_sub(self.earlier_misses[miss as usize])
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.stop();
    }
}

fn write(filter: &Filter, orders: &Orders) {
    orders.paid_until.set(0);
    orders.interval.set((Duration::from_secs(1) / filter.rate).as_nanos() as u64);
    orders.snap_length.set(filter.snap_length);
    orders.reasons.set(filter.reasons);
    orders.client.set(filter.client.map_or(End::zeroed(), end));
    orders.destination.set(filter.destination.map_or(End::zeroed(), end));
    orders.service.set(filter.service.unwrap_or(0).into());
    orders.backends.iter().for_each(|wanted| wanted.set(filter.backends.is_none().into()));
    for &number in filter.backends.iter().flatten() {
        orders.backends[usize::from(number)].set(1);
    }
}

fn end(Place { addresses, port }: Place) -> End {
    let is_ipv6 = matches!(addresses.addr(), IpAddr::V6(_));
    End {
        address: hash::address(addresses.network()),
        mask: hash::address(addresses.netmask()),
        rest: End::rest(port.unwrap_or(0).to_be(), is_ipv6.into()),
        rest_mask: End::rest(if port.is_some() { u16::MAX } else { 0 }, u16::MAX),
    }
}

fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock").into()
}
