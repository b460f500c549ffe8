//! Receives the frames that the program hands to the daemon.

use std::{os::fd::OwnedFd, path::Path};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use bytes::Bytes;
use lb_common::packet::{PuntHeader, PuntKind};
use tokio::io::unix::AsyncFd;

use crate::sys::readiness::readiness;

pub struct Punts {
    ring: RingBuf<MapData>,
    readiness: AsyncFd<OwnedFd>,
}

#[derive(Clone, Debug)]
pub struct Punt {
    pub kind: PuntKind,
    /// The index of the interface that it came by.
    pub ingress: u32,
    /// For [`PuntKind::Oversize`], the longest IP packet that fits.
    pub mtu: u32,
    pub frame: Bytes,
}

impl Punts {
    pub(super) fn open(pin: &Path) -> Result<Self> {
        let map = MapData::from_pin(pin).context("no plan was applied")?;
        let mut ring = RingBuf::try_from(Map::RingBuf(map))?;
        // What piled up while no daemon ran is stale.
        while ring.next().is_some() {}
        Ok(Self { readiness: readiness(&ring)?, ring })
    }

    pub fn try_next(&mut self) -> Option<Punt> {
        self.ring.next().map(|record| decode(&record))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Punt {
        loop {
            tokio::task::coop::consume_budget().await;
            if let Some(punt) = self.try_next() {
                return punt;
            }
            match self.readiness.readable().await {
                Ok(mut ready) => ready.clear_ready(),
                // Only a runtime that is shutting down fails here.
                Err(_) => std::future::pending().await,
            }
        }
    }
}

fn decode(record: &[u8]) -> Punt {
    let (header, frame) = record.split_at(size_of::<PuntHeader>());
    let header: PuntHeader = bytemuck::pod_read_unaligned(header);
    Punt {
        kind: PuntKind::ALL[header.kind as usize],
        ingress: header.receiver,
        mtu: header.mtu,
        frame: Bytes::copy_from_slice(frame),
    }
}
