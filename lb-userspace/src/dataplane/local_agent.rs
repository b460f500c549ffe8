//! Lends the program the maps of an agent on the same host, so that it can judge that
//! backend's packets as the agent would.

use std::path::Path;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{ArrayOfMaps, MapData},
};

use crate::agent;

/// The agent's name for each, and the program's. The program looks for the last one first.
const MAPS: [(&str, &str); 2] =
    [("PROMISES", "AGENT_PROMISES"), ("TRANSLATED", "AGENT_TRANSLATED")];

/// The kernel's ids of the maps that one generation has been given.
#[derive(Default)]
pub struct LocalAgent([Option<u32>; MAPS.len()]);

impl LocalAgent {
    /// Changes nothing unless an agent has been set up afresh.
    pub fn follow(&mut self, pin_dir: &Path, ebpf: &mut Ebpf) -> Result<()> {
        for (lent, (pinned, holder)) in self.0.iter_mut().zip(MAPS) {
            let path = agent::pin_path(pin_dir, pinned);
            if !path.exists() {
                break;
            }
            let map = MapData::from_pin(&path)?;
            let id = Some(map.info()?.id());
            if std::mem::replace(lent, id) != id {
                let holder = ebpf.map_mut(holder).expect("the object declares it");
                (ArrayOfMaps::<_, MapData>::try_from(holder)?.set(0, &map, 0))
                    .with_context(|| format!("cannot use {}", path.display()))?;
            }
        }
        Ok(())
    }
}
