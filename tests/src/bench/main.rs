//! `cargo xtask bench`: what a packet costs. docs/performance.md explains the method.

mod agent;
mod balancer;
mod checks;
mod cores;
mod driver;
mod memory;
mod opening;
mod rows;
mod system;
mod timing;
mod traffic;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lb_tests::{Host, Lab};

use crate::{
    balancer::Balancer,
    cores::SecondCore,
    driver::{Driver, find_program},
    rows::{
        CASES, Case, GUE, IPIP, ROWS, Row, STATELESS_GUE, STATELESS_IPIP, Setup, TWO_CORES, USUAL,
    },
    timing::Contender,
    traffic::{PEER_SET_UP, Target},
};

/// Times a packet through Lodestone's XDP program and its agent, and through any other XDP program.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", after_help = PEER_SET_UP)]
struct Options {
    #[command(subcommand)]
    whole: Option<system::Whole>,
    /// Only the rows whose names hold this text, in any letter case; may be repeated
    #[arg(long, value_name = "FILTER")]
    rows: Vec<String>,
    /// Turns that each program takes; the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// A loaded XDP program to time beside the default settings
    #[arg(long, value_name = "PROGRAM_ID")]
    peer: Option<u32>,
    /// One that tracks no flows, to time beside `flow_table = false`
    #[arg(long, value_name = "PROGRAM_ID")]
    peer_stateless: Option<u32>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.whole {
        Some(whole) => whole.run(),
        None => {
            let host = Lab::new().host("bench");
            host.run(|| {
                let spare_cpu = cores::keep_to_this_cpu()?;
                Bench { driver: Driver::load()?, options, host: host.clone(), spare_cpu }.run()
            })
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

struct Bench {
    driver: Driver,
    options: Options,
    host: Host,
    spare_cpu: Option<usize>,
}

impl Bench {
    fn run(mut self) -> Result<()> {
        let rows: Vec<_> = ROWS.iter().filter(|row| self.wants(row.name)).collect();
        let cases: Vec<_> = CASES.iter().filter(|case| self.wants(case.row.name)).collect();
        let two_cores: Vec<_> = TWO_CORES.iter().filter(|row| self.wants(row.name)).collect();
        let agents: Vec<_> = agent::ROWS.iter().filter(|row| self.wants(row.name)).collect();
        let all = ROWS.iter().chain(CASES.iter().map(|case| &case.row)).chain(&TWO_CORES);
        let names: Vec<_> =
            all.map(|row| row.name).chain(agent::ROWS.map(|row| row.name)).collect();
        ensure!(
            names.iter().any(|name| self.wants(name)),
            "--rows matches none of these:\n  {}",
            names.join("\n  ")
        );
        for id in self.options.peer.iter().chain(&self.options.peer_stateless) {
            self.driver.callee(&find_program(*id)?)?;
        }
        if !rows.is_empty() {
            self.show_rows(&rows)?;
        }
        if !cases.is_empty() {
            self.show_cases(&cases)?;
        }
        if !two_cores.is_empty() {
            self.show_two_cores(&two_cores)?;
        }
        if !agents.is_empty() {
            self.show_agent(&agents)?;
        }
        self.show_memory()
    }

    fn wants(&self, name: &str) -> bool {
        let matches = |filter: &String| name.to_lowercase().contains(&filter.to_lowercase());
        self.options.rows.is_empty() || self.options.rows.iter().any(matches)
    }

    fn show_rows(&mut self, rows: &[&Row]) -> Result<()> {
        let heading = |peer: Option<u32>| {
            let peer = if peer.is_some() { "    peer peer/IPIP" } else { "" };
            format!("{:>8}{:>8}{peer}", IPIP.name, GUE.name)
        };
        let (left, right) = (heading(self.options.peer), heading(self.options.peer_stateless));
        let width = left.len();
        println!("\nNanoseconds a packet, less the driver's; the median of the rounds.\n");
        println!("{:NAME_WIDTH$}{:>width$}  |  flow_table = false", "", "default settings");
        println!("{:NAME_WIDTH$}{left}  |{right}", "");

        let mut speedups = [Vec::new(), Vec::new()];
        for row in rows {
            let mut groups = vec![([IPIP, GUE], self.options.peer)];
            if !row.unsettled {
                groups.push(([STATELESS_IPIP, STATELESS_GUE], self.options.peer_stateless));
            }
            let setups: Vec<_> = groups.iter().flat_map(|(setups, _)| *setups).collect();
            let peers: Vec<_> = groups.iter().filter_map(|(_, peer)| *peer).collect();
            let times = self.measure(row, &setups, &peers).context(row.name)?;
            let (ours, theirs) = times.split_at(setups.len());
            let mut theirs = theirs.iter();

            let mut cells = Vec::new();
            for (((_, peer), ours), speedups) in
                groups.iter().zip(ours.chunks(2)).zip(&mut speedups)
            {
                let mut text = format!("{:8.1}{:8.1}", ours[0], ours[1]);
                if let Some(theirs) = peer.and_then(|_| theirs.next()) {
                    let speedup = theirs / ours[0].max(RESOLUTION_NS);
                    text += &format!("{theirs:8.1}{speedup:9.1}x");
                    if row.traffic.target != Target::NoVip && !row.unsettled {
                        speedups.push(speedup);
                    }
                }
                cells.push(text);
            }
            println!("{:NAME_WIDTH$}{}", row.name, cells.join("  |"));
        }

        for (speedups, name) in speedups.iter().zip(["default settings", "flow_table = false"]) {
            if !speedups.is_empty() {
                let (count, product) = (speedups.len(), speedups.iter().product::<f64>());
                let mean = product.powf(1.0 / count as f64);
                println!("Geometric mean, {count} settled forwarding rows, {name}: {mean:.1}x");
            }
        }
        Ok(())
    }

    fn show_cases(&mut self, cases: &[&Case]) -> Result<()> {
        let Self { driver, options, .. } = self;
        println!(
            "\n{:NAME_WIDTH$}{:>8}{:>10}",
            format!("Beside {}", USUAL.row.name),
            "ns",
            "ratio"
        );
        let mut usual = opening::open(driver, USUAL.setup, USUAL.row.traffic)?;
        let alike = |a: &&Case, b: &&Case| (a.setup, a.row.traffic) == (b.setup, b.row.traffic);
        for group in cases.chunk_by(alike) {
            let Case { row, setup } = group[0];
            let mut balancer = opening::open(driver, *setup, row.traffic).context(row.name)?;
            for Case { row, .. } in group {
                let mut measure = || {
                    let contenders = [
                        opening::enter(driver, &mut balancer, row)?,
                        opening::enter(driver, &mut usual, &USUAL.row)?,
                    ];
                    let times = timing::time(driver, &contenders, options.rounds);
                    balancer.check_counters(row.traffic.reason())?;
                    usual.check_counters(USUAL.row.traffic.reason())?;
                    times
                };
                let times = measure().context(row.name)?;
                println!("{:NAME_WIDTH$}{:8.1}{:9.1}x", row.name, times[0], times[0] / times[1]);
            }
        }
        Ok(())
    }

    fn show_two_cores(&mut self, rows: &[&Row]) -> Result<()> {
        let Self { driver, options, spare_cpu, .. } = self;
        let mut second = SecondCore::new(spare_cpu.context("two cores cannot be timed on one")?)?;
        println!("\n{:NAME_WIDTH$}   alone    each   packets   the driver's", "");
        for row in rows {
            let mut measure = || {
                let mut balancer = opening::open(driver, GUE, row.traffic)?;
                let contender = opening::enter(driver, &mut balancer, row)?;
                let costs = timing::time_two_cores(driver, &mut second, &contender, options.rounds);
                balancer.check_counters(row.traffic.reason())?;
                costs
            };
            let [alone, each] = measure().context(row.name)?;
            let [ours, drivers] =
                [alone.net / each.net, alone.driver / each.driver].map(|it| 2.0 * it);
            let (name, alone, each) = (row.name, alone.net, each.net);
            println!("{name:NAME_WIDTH$}{alone:8.1}{each:8.1}{ours:9.2}x{drivers:14.2}x");
        }
        Ok(())
    }

    fn show_agent(&self, rows: &[&agent::Row]) -> Result<()> {
        let backend = agent::Backend::start(self.host.lab())?;
        println!("\n{:NAME_WIDTH$}{:>8}", "", "ns");
        for row in rows {
            let time = backend.time(row, self.driver.empty_filter()?, self.options.rounds);
            println!("{:NAME_WIDTH$}{:8.1}", row.name, time.context(row.name)?);
        }
        Ok(())
    }

    fn show_memory(&self) -> Result<()> {
        let mebibytes = |id| -> Result<f64> {
            Ok(memory::kernel_bytes(&find_program(id)?)? as f64 / f64::from(1 << 20))
        };
        let balancer = Balancer::with_one_pool()?;
        println!(
            "\nKernel memory with default settings and one pool: {:.1} MiB; {:.1} bytes a flow",
            mebibytes(balancer.program_id()?)?,
            balancer.bytes_a_flow()?
        );
        if let Some(peer) = self.options.peer {
            println!("Kernel memory of the peer: {:.1} MiB", mebibytes(peer)?);
        }
        Ok(())
    }

    /// The times of `setups`, then those of `peers`.
    fn measure(&mut self, row: &Row, setups: &[Setup], peers: &[u32]) -> Result<Vec<f64>> {
        let Self { driver, options, .. } = self;
        let tracker = options.peer.filter(|id| peers.contains(id));
        let mut balancers = opening::open_beside(driver, setups, tracker, row.traffic)?;
        let mut contenders = Vec::new();
        for balancer in &mut balancers {
            contenders.push(opening::enter(driver, balancer, row)?);
        }
        for &id in peers {
            contenders.push(Contender::peer(driver, id, row.traffic)?);
        }
        let times = timing::time(driver, &contenders, options.rounds);
        // Our own counters name the cause of a failure, so they speak first.
        balancers.iter_mut().try_for_each(|it| it.check_counters(row.traffic.reason()))?;
        times
    }
}

const NAME_WIDTH: usize = 32;

/// A difference of two times below this is noise, and no basis for a ratio.
const RESOLUTION_NS: f64 = 1.0;
