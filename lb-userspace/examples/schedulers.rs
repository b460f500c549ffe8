//! Prints the figures of docs/schedulers.md: `cargo run --release --example schedulers`.

use std::{
    hint::black_box,
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use lodestone::{
    config::{Endpoint, Scheduler},
    pool::{Entry, FULL_SHARE, Schedule, Tables},
};

const RING: Scheduler = Scheduler::Ring { virtual_nodes: 150 };

fn main() {
    print_balance();
    println!();
    print_times();
}

fn print_balance() {
    println!(
        "| Table, slots | Backends | Busiest | Busiest, 10% down | Moved: 10% down | Moved: one added |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, scheduler, size) in [
        ("maglev", Scheduler::Maglev, 65_537),
        ("maglev", Scheduler::Maglev, 655_373),
        ("ring", RING, 65_537),
    ] {
        for count in [10, 100, 1000] {
            let owners = |entries| Tables::default().owners(&schedule(scheduler, size, entries));
            let whole = owners(entries(count));
            let degraded = owners(with_down(entries(count), count / 10));
            let grown = owners(entries(count + 1));
            println!(
                "| {name}, {size} | {count} | +{:.1}% | +{:.1}% | {:.2}% | {:.2}% |",
                busiest_over_mean(&whole, count),
                busiest_over_mean(&degraded, count - count / 10),
                moved_needlessly(&whole, &degraded, |member| member < count / 10),
                moved_needlessly(&whole, &grown, |member| member == count),
            );
        }
    }
}

fn print_times() {
    println!("| 1,000 backends | 65537 slots | 655373 slots |");
    println!("|---|---|---|");
    let mut weighted = entries(1000);
    weighted.iter_mut().zip((1..=10).cycle()).for_each(|(entry, weight)| entry.weight = weight);
    for (name, scheduler, entries, cached) in [
        ("Build a Maglev table", Scheduler::Maglev, entries(1000), false),
        ("The same with weights from 1 to 10", Scheduler::Maglev, weighted, false),
        ("Build a ring", RING, entries(1000), false),
        ("Apply health, one down", Scheduler::Maglev, with_down(entries(1000), 1), true),
        ("Apply health, half down", Scheduler::Maglev, with_down(entries(1000), 500), true),
        ("Apply health, 97% down", Scheduler::Maglev, with_down(entries(1000), 970), true),
    ] {
        let [small, large] = [65_537, 655_373].map(|size| {
            let schedule = schedule(scheduler, size, entries.clone());
            let mut tables = Tables::default();
            best_milliseconds(|| {
                if !cached {
                    tables = Tables::default();
                }
                black_box(tables.owners(&schedule));
            })
        });
        println!("| {name} | {small:.2} ms | {large:.1} ms |");
    }

    let all = entries(10_000);
    let start = Instant::now();
    let mut tables = Tables::default();
    for pool in all.chunks(10) {
        black_box(tables.owners(&schedule(Scheduler::Maglev, 65_537, pool.to_vec())));
    }
    println!("\nTables for 1,000 pools of 10: {:.2} s", start.elapsed().as_secs_f64());
}

fn entries(count: u16) -> Vec<Entry> {
    let entry = |number| {
        let ip = IpAddr::V4(Ipv4Addr::from_bits(0x0a00_0001 + u32::from(number)));
        Entry { endpoint: Endpoint::from(ip), weight: 1, share: FULL_SHARE, backup: false }
    };
    (0..count).map(entry).collect()
}

fn with_down(mut entries: Vec<Entry>, count: u16) -> Vec<Entry> {
    entries.iter_mut().take(count.into()).for_each(|entry| entry.share = 0);
    entries
}

fn schedule(scheduler: Scheduler, size: u32, entries: Vec<Entry>) -> Schedule {
    Schedule::new(scheduler, size, entries).expect("the sizes are prime and the addresses differ")
}

fn busiest_over_mean(owners: &[u16], usable: u16) -> f64 {
    let mut slots = vec![0_usize; 1 << 16];
    owners.iter().for_each(|&owner| slots[usize::from(owner)] += 1);
    let busiest = slots.into_iter().max().unwrap_or(0);
    percent(busiest * usize::from(usable), owners.len()) - 100.0
}

/// The slots that moved between two backends of which neither changed.
fn moved_needlessly(before: &[u16], after: &[u16], changed: impl Fn(u16) -> bool) -> f64 {
    let moves = before.iter().zip(after).filter(|(from, to)| from != to);
    percent(moves.filter(|&(&from, &to)| !changed(from) && !changed(to)).count(), before.len())
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

/// The best of several runs is the one that other programs disturbed least.
fn best_milliseconds(mut job: impl FnMut()) -> f64 {
    let times = (0..15).map(|_| {
        let start = Instant::now();
        job();
        start.elapsed()
    });
    times.min().unwrap_or(Duration::ZERO).as_secs_f64() * 1000.0
}
