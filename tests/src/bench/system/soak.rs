//! Load and churn for a long time, to show that nothing in the daemon grows.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_common::flows::Register;
use lb_tests::{Host, http};
use lodestone::{
    api::{Client, proto::*},
    config::Pool,
    dataplane::Mapped,
};

use super::farm::{self, Farm, POOL_SIZE, Usage};

const POOLS: usize = 10;
const PARTS: u32 = 10;
const PAUSE: Duration = Duration::from_millis(200);

pub fn run(length: Duration) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(soak(length))
}

async fn soak(length: Duration) -> Result<()> {
    // A removed backend keeps its number and its agent's connection for the drain timeout. So all
    // rises for that long, which must be well within the first half.
    let drain_timeout = Pool::default().drain_timeout.min(length / 6);
    let farm = Farm::new(POOLS, &format!("drain_timeout = '{}s'\n", drain_timeout.as_secs()));
    let balancer = farm.site.balancer();
    let daemon = balancer.start_balancer(&farm.config);
    let client = &mut farm.connect().await?;
    farm::wait_until_up(client, POOLS * POOL_SIZE).await?;

    println!(
        "{:>8}{:>10}{:>10}{:>8}{:>13}{:>9}",
        "seconds", "changes", "requests", "MiB", "descriptors", "numbers"
    );
    let (began, mut random, mut changes) = (Instant::now(), fastrand::Rng::with_seed(1), 0);
    let mut samples = Vec::new();
    for part in 1..=PARTS {
        while began.elapsed() < length / PARTS * part {
            let pool = random.usize(..POOLS);
            churn(client, pool, changes, &farm.config, &mut random).await?;
            changes += 1;
            http::spread(&farm.site.client, SocketAddr::from((farm::vip(pool), 80)), 10);
            if changes % 25 == 0 {
                farm.scrape();
            }
            tokio::time::sleep(PAUSE).await;
        }
        let (usage, numbers) = (Usage::of(&daemon)?, highest_backend_number(balancer)?);
        let (seconds, Usage { mebibytes, descriptors, .. }) = (began.elapsed().as_secs(), usage);
        println!(
            "{seconds:8}{changes:10}{:10}{mebibytes:8.1}{descriptors:13}{numbers:9}",
            changes * 10
        );
        samples.push([mebibytes, descriptors as f64, numbers as f64]);
    }
    let (early, late) = samples.split_at(samples.len() / 2);
    for (column, name) in ["memory", "descriptors", "backend numbers"].into_iter().enumerate() {
        let peak = |samples: &[[f64; 3]]| samples.iter().map(|it| it[column]).fold(0.0, f64::max);
        ensure!(
            peak(late) <= peak(early) * 1.25,
            "{name} grew from {} to {}",
            peak(early),
            peak(late)
        );
    }
    Ok(())
}

/// One change. The file's first backend is left alone, so every request must succeed.
async fn churn(
    client: &mut Client,
    number: usize,
    turn: usize,
    config: &str,
    random: &mut fastrand::Rng,
) -> Result<()> {
    let pool = format!("p{number}");
    let address = farm::backend(number, random.u8(2..=POOL_SIZE as u8)).to_string();
    let all_pools = false;
    match turn % 5 {
        0 => client.drain_backend(BackendRequest { pool, address, all_pools }).await?,
        1 => client.enable_backend(BackendRequest { pool, address, all_pools }).await?,
        2 => {
            let weight = Some(random.u32(1..5));
            client.set_weight(SetWeightRequest { pool, address, weight, all_pools }).await?
        }
        3 => {
            let numbers = (1..=POOL_SIZE as u8).chain([random.u8(20..130), random.u8(130..250)]);
            let address =
                |n| Backend { address: farm::backend(number, n).to_string(), ..Default::default() };
            let backends = numbers.map(address).collect();
            client.set_backends(SetBackendsRequest { pool, backends, allow_empty: false }).await?
        }
        _ => {
            // A service comes and goes.
            let extra =
                format!("[service.extra{turn}]\nlisten = ['198.18.9.9:80/tcp']\npool = '{pool}'\n");
            client
                .apply(ApplyRequest { config: config.to_owned() + &extra, ..Default::default() })
                .await?
        }
    };
    Ok(())
}

fn highest_backend_number(balancer: &Host) -> Result<usize> {
    let pin = balancer.pin_dir().join("balancer/v1/REGISTER");
    balancer.run(|| {
        let register = Mapped::<Register>::from_pin(&pin)?;
        register[0].backends.iter().rposition(|it| it.get().family != 0).context("no backends")
    })
}
