//! `lodestone explain`.

use anyhow::Result;

use super::{Options, output, remote};
use crate::api::proto::{ExplainRequest, Explanation};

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
        ("slot", explanation.slot.map(|slot| slot.to_string())),
        ("backend", explanation.backend.clone()),
        ("next hop", explanation.next_hop.clone()),
        ("why", Some(explanation.why.clone())),
    ];
    let details: String = details
        .into_iter()
        .filter_map(|(label, value)| Some(format!("\n  {label:<9} {}", value?)))
        .collect();
    match verdict == reason {
        true => format!("{client} to {destination}: {verdict}{details}"),
        false => format!("{client} to {destination}: {verdict} ({reason}){details}"),
    }
}
