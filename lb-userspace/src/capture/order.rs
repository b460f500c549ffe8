//! Checks a request for a capture, and fills in its defaults.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lb_common::{
    agent,
    reason::{Reason, Verdict},
    tap::MAX_SNAP,
};

use crate::{
    api::proto::CaptureRequest,
    config::Endpoint,
    dataplane::tap::{Filter, Place},
};

#[derive(Debug)]
pub struct Order {
    /// Without `service` and `backends`, whose numbers only the dataplane knows.
    pub filter: Filter,
    pub service: Option<String>,
    pub backend: Option<Endpoint>,
    pub count: u32,
    pub duration: Duration,
}

/// One program's reasons, by number.
pub struct Reasons {
    all: Vec<(&'static str, Verdict)>,
    /// Those of the host's own traffic, which would drown the rest.
    routine: u32,
}

impl Reasons {
    pub fn of_balancer() -> Self {
        let routine = [Reason::NotForService, Reason::OtherInterface, Reason::ProbeReply];
        Self {
            all: Reason::ALL.iter().map(|it| (it.name(), it.verdict())).collect(),
            routine: routine.iter().map(|&it| 1 << it as u32).sum(),
        }
    }

    pub fn of_agent() -> Self {
        Self {
            all: agent::Reason::ALL.iter().map(|it| (it.name(), it.verdict())).collect(),
            routine: 1 << agent::Reason::NotTunnel as u32,
        }
    }

    pub fn get(&self, number: u64) -> Option<(&'static str, Verdict)> {
        self.all.get(number as usize).copied()
    }

    fn named(&self, word: &str) -> Result<u32> {
        let word = word.trim().to_ascii_lowercase().replace('-', "_");
        let is_meant =
            |(name, verdict): (&str, Verdict)| ["any", name, verdict.name()].contains(&&*word);
        match (0..).zip(&self.all).filter(|it| is_meant(*it.1)).map(|it| 1 << it.0).sum() {
            0 => bail!(
                "reason: there is no {word:?} here; give any, a verdict such as dropped, or one of: {}",
                self.all.iter().map(|it| it.0).collect::<Vec<_>>().join(", ")
            ),
            bits => Ok(bits),
        }
    }
}

impl Order {
    pub fn new(request: &CaptureRequest, reasons: &Reasons) -> Result<Self> {
        let client = place(&request.client).context("client")?;
        let destination = place(&request.destination).context("destination")?;
        let mut wanted = 0;
        for word in &request.reasons {
            wanted |= reasons.named(word)?;
        }
        if wanted == 0 {
            // Whoever names an address wants to see its packets even if no service does.
            let names_address = client.is_some() || destination.is_some();
            wanted = if names_address { u32::MAX } else { !reasons.routine };
        }
        let backend = given(&request.backend).map(str::parse::<Endpoint>).transpose();
        let longest = MAX_SNAP as u32;
        let filter = Filter {
            client,
            destination,
            reasons: wanted,
            service: None,
            backends: None,
            snap_length: bounded("snap length", request.snap_length, longest, 64..=longest)?,
            rate: bounded("rate", request.rate, 1000, 1..=100_000)?,
        };
        let milliseconds = bounded("duration in ms", request.duration_ms, 60_000, 1..=3_600_000)?;
        Ok(Self {
            filter,
            service: given(&request.service).map(String::from),
            backend: backend.map_err(|problem| anyhow!("backend: {problem}"))?,
            count: bounded("count", request.count, 1000, 1..=1_000_000)?,
            duration: Duration::from_millis(milliseconds.into()),
        })
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}

fn place(text: &str) -> Result<Option<Place>> {
    let Some(text) = given(text) else { return Ok(None) };
    match (text.parse(), text.parse()) {
        (Ok(addresses), _) => Ok(Some(Place { addresses, port: None })),
        (_, Ok(Endpoint { ip, port })) => Ok(Some(Place { addresses: ip.into(), port })),
        _ => bail!("cannot read {text:?}; give an address, an address and port, or a prefix"),
    }
}

fn bounded(what: &str, value: Option<u32>, usual: u32, range: RangeInclusive<u32>) -> Result<u32> {
    let value = value.unwrap_or(usual);
    let (least, most) = (range.start(), range.end());
    ensure!(range.contains(&value), "{what}: {value} is out of range; give {least} to {most}");
    Ok(value)
}
