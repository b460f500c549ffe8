//! What the daemon's work costs, at two sizes of config.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lodestone::api::{Client, proto::*};

use super::farm::{self, Farm, POOL_SIZE, Usage};

const POOLS: [usize; 2] = [10, 1000];
const STEADY: Duration = Duration::from_secs(10);

type Figures = Vec<(String, String)>;

pub fn run() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let small = runtime.block_on(measure(POOLS[0]))?;
    let large = runtime.block_on(measure(POOLS[1]))?;
    println!(
        "\n{:44}{:>20}{:>20}",
        "Backends, in pools of 10",
        POOLS[0] * POOL_SIZE,
        POOLS[1] * POOL_SIZE
    );
    for ((name, small), (_, large)) in small.into_iter().zip(large) {
        println!("{name:44}{small:>20}{large:>20}");
    }
    Ok(())
}

async fn measure(pools: usize) -> Result<Figures> {
    let mut farm = Farm::new(pools);
    let balancer = farm.site.balancer().clone();
    // The disk's time is the machine's, not the daemon's.
    balancer.sh(&format!("mkdir {0}; mount -t tmpfs tmpfs {0}", balancer.state_dir().display()));
    let mut figures = Figures::new();
    let mut note = |name: &str, value: String| figures.push((name.into(), value));

    let began = Instant::now();
    let daemon = balancer.start_balancer(&farm.config);
    let client = &mut farm.connect().await?;
    farm::count_in_state(client, "up").await?;
    note("Start until attached", seconds(began));
    farm::wait_until_up(client, pools * POOL_SIZE).await?;
    note("Start until every backend is up", seconds(began));

    tokio::time::sleep(STEADY / 2).await;
    let before = Usage::of(&daemon)?;
    tokio::time::sleep(STEADY).await;
    let after = Usage::of(&daemon)?;
    note("Memory", format!("{:.0} MiB", after.mebibytes));
    note(
        "CPU",
        format!("{:.1}% of a core", (after.cpu - before.cpu).div_duration_f64(STEADY) * 100.0),
    );

    time_calls(client, &farm.config, &mut note).await?;
    let scrape = async |_| Ok(farm.scrape());
    note("A metrics scrape by curl", time(10, scrape).await?);
    note("`lodestone status`", time(10, async |_| Ok(balancer.lodestone("status"))).await?);

    // One host's server ends, and with it a twelfth of the backends.
    drop(farm.servers.remove(0));
    let (failing, began) = (pools.div_ceil(12) * POOL_SIZE, Instant::now());
    let mut times = Vec::new();
    while began.elapsed() < 2 * STEADY {
        times.push(timed(toggle_drain(client, times.len())).await?);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    ensure!(farm::count_in_state(client, "down").await? == failing, "the wrong number went down");
    note("DrainBackend while a twelfth fails", summary(times));

    let began = Instant::now();
    balancer.lodestone("upgrade");
    note("`lodestone upgrade`", seconds(began));
    Ok(figures)
}

async fn time_calls(
    client: &mut Client,
    config: &str,
    note: &mut impl FnMut(&str, String),
) -> Result<()> {
    let pool = || "p1".to_owned();
    let address = |number| farm::backend(1, number).to_string();
    note(
        "DrainBackend, EnableBackend (median, p99)",
        time(200, async |n| toggle_drain(client, n).await).await?,
    );
    let weigh = async |n: usize| {
        let weight = Some(2 - n as u32 % 2);
        Ok(client
            .set_weight(SetWeightRequest {
                pool: pool(),
                address: address(2),
                weight,
                all_pools: false,
            })
            .await?)
    };
    note("SetWeight", time(100, weigh).await?);
    let add_or_remove = async |n: usize| {
        let (pool, address) = (pool(), address(99));
        Ok(match n % 2 {
            0 => {
                client
                    .add_backend(AddBackendRequest { pool, address, ..Default::default() })
                    .await?
            }
            _ => {
                client
                    .remove_backend(RemoveBackendRequest {
                        pool,
                        address,
                        force: true,
                        all_pools: false,
                    })
                    .await?
            }
        })
    };
    note("AddBackend, RemoveBackend", time(100, add_or_remove).await?);
    let replace = async |n: usize| {
        let numbers = 1..=(POOL_SIZE + 1 - n % 2) as u8;
        let backends =
            numbers.map(|n| Backend { address: address(n), ..Default::default() }).collect();
        Ok(client
            .set_backends(SetBackendsRequest { pool: pool(), backends, allow_empty: false })
            .await?)
    };
    note("SetBackends", time(20, replace).await?);
    let pick =
        async |n: usize| Ok(client.pick(PickRequest { pool: pool(), key: n.to_string() }).await?);
    note("Pick", time(200, pick).await?);
    let explain = async |_| {
        let destination = format!("{}:80/tcp", farm::vip(1));
        Ok(client.explain(ExplainRequest { client: "198.51.100.2".into(), destination }).await?)
    };
    note("Explain", time(100, explain).await?);
    let ready = async |_| Ok(client.get_readiness(GetReadinessRequest::default()).await?);
    note("GetReadiness", time(100, ready).await?);
    let status = async |_| Ok(client.get_status(GetStatusRequest::default()).await?);
    note("GetStatus, which `top` calls", time(10, status).await?);
    let apply = async |n: usize| {
        let slow_start = format!("pool = 'p2'\n[pool.p2]\nslow_start = '{}s'", 1 - n % 2);
        let config = config.replace("pool = 'p2'\n[pool.p2]", &slow_start);
        Ok(client.apply(ApplyRequest { config, ..Default::default() }).await?)
    };
    note("Apply, one pool changed", time(10, apply).await?);
    Ok(())
}

async fn toggle_drain(client: &mut Client, turn: usize) -> Result<()> {
    let request = BackendRequest {
        pool: "p1".into(),
        address: farm::backend(1, 1).to_string(),
        all_pools: false,
    };
    match turn % 2 {
        0 => client.drain_backend(request).await?,
        _ => client.enable_backend(request).await?,
    };
    Ok(())
}

async fn time<T>(calls: usize, mut call: impl AsyncFnMut(usize) -> Result<T>) -> Result<String> {
    let mut times = Vec::new();
    for turn in 0..calls {
        times.push(timed(call(turn)).await?);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(summary(times))
}

async fn timed<T>(call: impl Future<Output = Result<T>>) -> Result<Duration> {
    let began = Instant::now();
    call.await.map(|_| began.elapsed())
}

fn summary(mut times: Vec<Duration>) -> String {
    times.sort();
    let [median, p99] =
        [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3);
    format!("{median:.1}, {p99:.1} ms")
}

fn seconds(began: Instant) -> String {
    format!("{:.2} s", began.elapsed().as_secs_f64())
}
