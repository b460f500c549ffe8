//! The connections that the programs follow through DNAT.

use std::{io, time::Duration};

use anyhow::Result;
use aya::maps::{HashMap, IterableMap, Map, MapData};
use lb_common::{agent::Translated, hash::Flow};
use nix::time::{ClockId, clock_gettime};

use super::{Settings, program};
use crate::sys::map_batch;

pub struct TranslatedFlows(HashMap<MapData, [u64; 5], [u64; 3]>);

impl TranslatedFlows {
    pub fn open(settings: &Settings) -> Result<Self> {
        Ok(Self(Map::HashMap(program::open_pinned(settings, "TRANSLATED")?).try_into()?))
    }

    /// Forgets those that have timed out, and visits the others, saying which are still open.
    pub fn sweep(&mut self, mut visit: impl FnMut(&Flow, bool)) -> io::Result<()> {
        let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let mut expired = Vec::new();
        map_batch::for_each(self.0.map(), |flow: &Flow, connection: &Translated| {
            if now > Duration::from_nanos(connection.seen) + lifetime(connection) {
                expired.push(*flow);
            } else {
                visit(flow, is_open(connection));
            }
        })?;
        for flow in expired {
            // The program may have removed it since.
            let _ = self.0.remove(&bytemuck::cast(flow));
        }
        Ok(())
    }
}

fn is_open(connection: &Translated) -> bool {
    connection.reset == 0 && connection.client_finished & connection.server_finished == 0
}

/// Conntrack's default timeouts, after which the translation itself has gone.
fn lifetime(connection: &Translated) -> Duration {
    Duration::from_secs(match connection {
        Translated { reset: 1, .. } => 10,
        Translated { client_finished: 0, server_finished: 0, .. } => 5 * 24 * 3600,
        _ => 120,
    })
}
