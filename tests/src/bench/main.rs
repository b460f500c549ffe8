//! `cargo xtask bench`: what a packet costs. docs/performance.md explains the method.

mod balancer;
mod driver;
mod memory;
mod rows;
mod system;
mod timing;
mod traffic;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lb_tests::Lab;
use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};

use crate::{
    balancer::Balancer,
    driver::{Driver, find_program},
    rows::{GUE, IPIP, ROWS, Row, STATELESS_GUE, STATELESS_IPIP, Setup, VARIANT_ROW, VARIANTS},
    timing::Contender,
    traffic::{PEER_SET_UP, Target},
};

/// Times a packet through Lodestone's XDP program, and through any other beside it.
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
        None => Lab::new().host("bench").run(|| {
            // Flow tables and budgets may belong to a CPU.
            let mut cpu = CpuSet::new();
            cpu.set(sched_getcpu()?)?;
            sched_setaffinity(Pid::from_raw(0), &cpu)?;
            Bench { driver: Driver::load()?, options }.run()
        }),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

struct Bench {
    driver: Driver,
    options: Options,
}

impl Bench {
    fn run(mut self) -> Result<()> {
        let rows: Vec<_> = ROWS.iter().filter(|row| self.wants(row.name)).collect();
        let variants: Vec<_> = VARIANTS.iter().filter(|setup| self.wants(setup.name)).collect();
        let names = ROWS.iter().map(|row| row.name).chain(VARIANTS.iter().map(|setup| setup.name));
        ensure!(
            !rows.is_empty() || !variants.is_empty(),
            "--rows matches none of these:\n  {}",
            names.collect::<Vec<_>>().join("\n  ")
        );
        for id in self.options.peer.iter().chain(&self.options.peer_stateless) {
            self.driver.callee(&find_program(*id)?)?;
        }
        if !rows.is_empty() {
            self.show_rows(&rows)?;
        }
        if !variants.is_empty() {
            self.show_variants(&variants)?;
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

    fn show_variants(&mut self, variants: &[&Setup]) -> Result<()> {
        println!("\n{:NAME_WIDTH$}{:>8}{:>10}", VARIANT_ROW.name, "ns", "/default");
        for &&setup in variants {
            let times = self.measure(VARIANT_ROW, &[setup, GUE], &[]).context(setup.name)?;
            println!("{:NAME_WIDTH$}{:8.1}{:9.1}x", setup.name, times[0], times[0] / times[1]);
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
        let Self { driver, options } = self;
        let balancers = setups.iter().map(|setup| Balancer::new(*setup, row.traffic.target));
        let mut balancers = balancers.collect::<Result<Vec<_>>>()?;
        let ours = |driver: &mut Driver, balancer: &Balancer| {
            Contender::new(driver, balancer.name(), balancer.program_id()?)
        };
        let theirs = |driver: &mut Driver, id| Contender::new(driver, &format!("peer {id}"), id);

        if row.traffic.is_established() {
            let mut trackers = Vec::new();
            for balancer in balancers.iter().filter(|balancer| balancer.tracks_flows()) {
                trackers.push(ours(driver, balancer)?);
            }
            for &id in peers.iter().filter(|&&id| options.peer == Some(id)) {
                trackers.push(theirs(driver, id)?);
            }
            let opened = timing::open_flows(driver, &trackers, row.traffic);
            // Our own counters name the cause, so they speak first.
            balancers.iter().try_for_each(|balancer| balancer.check_counters(row.traffic))?;
            opened?;
        }
        let mut contenders = Vec::new();
        for balancer in &mut balancers {
            if row.unsettled {
                balancer.replace_backends()?;
            }
            balancer.settle(row.traffic)?;
            contenders.push(ours(driver, balancer)?);
        }
        for &id in peers {
            contenders.push(theirs(driver, id)?);
        }
        let times = timing::time(driver, &contenders, row.traffic, options.rounds)?;
        balancers.iter().try_for_each(|balancer| balancer.check_counters(row.traffic))?;
        Ok(times)
    }
}

const NAME_WIDTH: usize = 32;

/// A difference of two times below this is noise, and no basis for a ratio.
const RESOLUTION_NS: f64 = 1.0;
