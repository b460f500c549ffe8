//! Swaps the tapped program in for a capture, and out again afterwards.

use std::sync::{Arc, RwLock, Weak};

use anyhow::{Context, Result};

use super::{
    Dataplane,
    numbering::Numbering,
    tap::{Filter, Tap},
};
use crate::config::Endpoint;

/// What the numbers in one generation's tapped frames mean.
pub struct Names {
    numbering: Arc<RwLock<Numbering>>,
    generation: Weak<()>,
}

impl Dataplane {
    /// Only one capture may run at a time.
    pub fn is_capturing(&self) -> bool {
        let capture = self.live.as_ref().and_then(|live| live.generation.capture.as_ref());
        capture.is_some_and(|capture| capture.strong_count() > 0)
    }

    pub fn service_number(&self, name: &str) -> Option<u16> {
        self.numbering.read().expect("no writer panics").services.get(name)
    }

    /// It has one in each of its pools. Without a port, it stands for every port of its address.
    pub fn backend_numbers(&self, backend: Endpoint) -> Vec<u16> {
        let is_meant = |it: Endpoint| it == backend || Endpoint { port: None, ..it } == backend;
        let numbering = self.numbering.read().expect("no writer panics");
        numbering.backends.iter().filter(|(member, _)| is_meant(member.1)).map(|it| it.1).collect()
    }

    /// Call [`Self::untap_if_over`] from time to time afterwards.
    pub fn tap(&mut self, filter: &Filter) -> Result<(Tap, Names)> {
        let live = self.live.as_mut().context("no plan was applied")?;
        let tap = live.generation.tap(filter)?;
        self.links.attach(live.generation.program(), &live.plan.host)?;
        let generation = Arc::downgrade(&live.generation.life);
        Ok((tap, Names { numbering: self.numbering.clone(), generation }))
    }

    /// Puts the plain program back once the [`Tap`] has been dropped.
    pub fn untap_if_over(&mut self) -> Result<()> {
        let Some(live) = &mut self.live else { return Ok(()) };
        let Some(over) = live.generation.capture.take_if(|it| it.strong_count() == 0) else {
            return Ok(());
        };
        let swapped = self.links.attach(live.generation.program(), &live.plan.host);
        swapped.inspect_err(|_| live.generation.capture = Some(over))
    }
}

impl Names {
    pub fn service(&self, number: u16) -> Option<String> {
        let numbering = self.numbering.read().expect("no writer panics");
        numbering.services.key(number).map(|name| name.to_string())
    }

    pub fn backend(&self, number: u16) -> Option<Endpoint> {
        self.numbering.read().expect("no writer panics").backends.key(number).map(|it| it.1)
    }

    /// Another generation has taken over, and it is not tapped.
    pub fn is_outdated(&self) -> bool {
        self.generation.strong_count() == 0
    }
}
