//! `cargo xtask chaos`: one script, played with hand-off and then without.

use std::{process::ExitCode, time::Instant};

use clap::Parser;
use lb_tests::chaos::Chaos;

/// Fails if hand-off lets a connection break, or if none breaks without it.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Options {
    #[command(flatten)]
    chaos: Chaos,
    /// Leave out the run without hand-off
    #[arg(long)]
    no_control: bool,
}

fn main() -> ExitCode {
    let Options { chaos, no_control } = Options::parse();
    let run = |title: &str, hand_off| {
        println!("\n== {title}, seed {}", chaos.seed);
        let start = Instant::now();
        let tell = |action| println!("{:6.1} s  {action}", start.elapsed().as_secs_f64());
        let outcome = chaos.run(hand_off, tell);
        println!("\n{outcome}");
        outcome
    };
    let broken = run("With hand-off", true).broken();
    let control = (!no_control).then(|| run("Control: hand_off = false", false).long.resets.len());
    println!("\nWith hand-off, {broken} connections broke.");
    control.inspect(|resets| println!("Without it, {resets} long connections were reset."));
    if broken == 0 && control != Some(0) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
