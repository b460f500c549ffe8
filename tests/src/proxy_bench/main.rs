//! Times the proxy beside nginx and HAProxy, each on one core. docs/proxy.md has the method.

mod contenders;
mod load;

use std::{path::PathBuf, time::Duration};

use clap::Parser;
use contenders::Contender;
use lb_tests::Lab;
use load::{Measure, ROWS};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench proxy")]
struct Options {
    /// The release build to measure
    #[arg(long, hide = true)]
    binary: PathBuf,
    /// Only the rows whose names hold this text
    #[arg(long, default_value = "")]
    rows: String,
    /// How many turns each proxy gets at each row; the medians are shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of a turn. In a shorter one, opening the connections decides the p99
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=30))]
    seconds: u8,
}

fn main() {
    let options = Options::parse();
    let host = Lab::new().host("bench");
    let _backend = contenders::backend(&host);
    let contenders = Contender::start_all(&host, &options.binary);
    let turn = Duration::from_secs(options.seconds.into());

    println!(
        "| Row | Proxy | Requests/s | CPU us/request | p99 ms | Load core busy | Against the best peer: rate, CPU |"
    );
    println!("|---|---|---|---|---|---|---|");
    for row in ROWS.iter().filter(|row| row.name.contains(&options.rows)) {
        let mut turns = vec![Vec::new(); contenders.len()];
        for round in 0..usize::from(options.rounds) {
            // Nobody always goes first.
            for position in (0..contenders.len()).map(|it| (it + round) % contenders.len()) {
                turns[position].push(row.run(&host, &contenders[position], turn));
            }
        }
        let medians: Vec<_> = turns.iter().map(|turns| Measure::median(turns)).collect();
        let (ours, peers) = medians.split_first().expect("Lodestone comes first");
        let rate = peers.iter().map(|peer| ours.rate / peer.rate).fold(f64::MAX, f64::min);
        let cpu = peers.iter().map(|peer| peer.cpu / ours.cpu).fold(f64::MAX, f64::min);
        let mut lead = (row.name, format!("{rate:.2}x, {cpu:.2}x"));
        for (Contender { name, .. }, Measure { rate, cpu, p99, load }) in
            contenders.iter().zip(&medians)
        {
            let (row, ratios) = std::mem::take(&mut lead);
            println!(
                "| {row} | {name} | {rate:.0} | {cpu:.1} | {p99:.2} | {load:.0}% | {ratios} |"
            );
        }
    }
    let peaks = contenders.iter().map(|it| format!("{} {} MiB", it.name, it.peak_memory() >> 20));
    println!("\nPeak memory: {}", peaks.collect::<Vec<_>>().join(", "));
}
