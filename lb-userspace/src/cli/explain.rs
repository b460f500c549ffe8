//! `lodestone explain`.

use std::time::Duration;

use anyhow::Result;

use super::{Options, output, remote};
use crate::api::proto::{ExplainRequest, Explanation, FlowEntry};

#[derive(clap::Args)]
pub struct Arguments {
    /// The client's address. Its port matters too, unless the service has source affinity
    #[arg(value_name = "CLIENT[:PORT]")]
    client: String,
    /// Where it connects to, such as 192.0.2.10:80/tcp
    #[arg(value_name = "VIP:PORT/PROTOCOL")]
    destination: String,
}

pub async fn run(Arguments { client, destination }: Arguments, options: &Options) -> Result<()> {
    let mut daemon = remote::connect(options).await?;
    let explanation = remote::reply(daemon.explain(ExplainRequest { client, destination }).await)?;
    output::report(options, &explanation, describe)
}

fn describe(explanation: &Explanation) -> String {
    let Explanation { client, destination, verdict, reason, .. } = explanation;
    let details = [
        ("service", explanation.service.clone()),
        ("pool", explanation.pool.clone()),
        ("slot", slot(explanation)),
        ("flow", explanation.slot.map(|_| entry(explanation.entry.as_ref()))),
        ("backend", explanation.backend.clone()),
        ("holders", holders(explanation)),
        ("next hop", explanation.next_hop.clone()),
        ("why", Some(explanation.why.clone())),
    ];
    let details: String = details
        .into_iter()
        .filter_map(|(label, value)| Some(format!("\n  {label:<9} {}", value?)))
        .collect();
    format!("{client} to {destination}: {}{details}", output::verdict(verdict, reason))
}

fn slot(explanation: &Explanation) -> Option<String> {
    let owner = explanation.owner.as_deref().unwrap_or("nobody");
    explanation.slot.map(|slot| format!("{slot}, owned by {owner}"))
}

fn entry(entry: Option<&FlowEntry>) -> String {
    let Some(FlowEntry { state, seconds_left, backend }) = entry else {
        return "not in the flow table".into();
    };
    let backend = backend.as_deref().unwrap_or("a backend that has gone");
    let left = humantime::format_duration(Duration::from_secs((*seconds_left).into()));
    format!("{state}, with {backend}, {left} left")
}

fn holders(Explanation { holders, more_holders, .. }: &Explanation) -> Option<String> {
    let more = if *more_holders { " and more" } else { "" };
    let list = holders.join(", ");
    (!holders.is_empty()).then(|| format!("{list}{more}; tried in turn if it is handed back"))
}
