//! What the daemon's work costs, at two sizes of config.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lb_tests::{DEADLINE, Host, Process, quantile};
use lodestone::api::{Client, proto::*};
use tokio::time::sleep;

use super::{
    calls, failures,
    farm::{self, Farm, POOL_SIZE, Usage},
};

const BACKENDS: [usize; 2] = [100, 10_000];
const STEADY: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

/// One column of the table.
#[derive(Default)]
pub struct Figures(Vec<(&'static str, String)>);

pub fn run(only: Option<usize>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut columns = Vec::new();
    for backends in only.map_or(BACKENDS.into(), |backends| vec![backends]) {
        columns.push(runtime.block_on(measure(backends / POOL_SIZE))?);
    }
    println!("\nTwo times are a median and a p99.");
    for (row, (name, _)) in columns[0].0.iter().enumerate() {
        let cells = columns.iter().map(|column| format!("{:>20}", column.0[row].1));
        println!("{name:52}{}", cells.collect::<String>());
    }
    Ok(())
}

impl Figures {
    pub fn note_times(&mut self, name: &'static str, times: &[Duration]) {
        let millis = || times.iter().map(|time| time.as_secs_f64() * 1e3).collect();
        let [median, p99] = [0.5, 0.99].map(|part| quantile(millis(), part));
        self.note(name, format!("{median:.1}, {p99:.1} ms"));
    }

    pub fn note_since(&mut self, name: &'static str, began: Instant) {
        self.note(name, format!("{:.2} s", began.elapsed().as_secs_f64()));
    }

    /// Makes `call` so many times, and gives it the number of the turn.
    pub async fn time<T>(
        &mut self,
        name: &'static str,
        turns: usize,
        mut call: impl AsyncFnMut(usize) -> Result<T>,
    ) -> Result<()> {
        let mut times = Vec::new();
        for turn in 0..turns {
            let began = Instant::now();
            call(turn).await?;
            times.push(began.elapsed());
            sleep(Duration::from_millis(5)).await;
        }
        self.note_times(name, &times);
        Ok(())
    }

    fn note(&mut self, name: &'static str, value: String) {
        eprintln!("{name}: {value}");
        self.0.push((name, value));
    }
}

async fn measure(pools: usize) -> Result<Figures> {
    let mut farm = Farm::new(pools, "");
    let balancer = farm.site.balancer().clone();
    // The disk's time is the machine's, not the daemon's.
    balancer.sh(&format!("mkdir {0}; mount -t tmpfs tmpfs {0}", balancer.state_dir().display()));
    let mut figures = Figures::default();
    figures.note("Backends, in pools of 10", (pools * POOL_SIZE).to_string());
    let (daemon, mut client) = start(&farm, pools, &mut figures).await?;
    let client = &mut client;

    sleep(STEADY / 2).await;
    let before = Usage::of(&daemon)?;
    sleep(STEADY).await;
    let after = Usage::of(&daemon)?;
    let busy = (after.cpu - before.cpu).div_duration_f64(STEADY);
    figures.note("Memory", format!("{:.0} MiB", after.mebibytes));
    figures.note("CPU", format!("{:.1}% of a core", busy * 100.0));

    calls::time_all(client, &farm.config, &mut figures).await?;
    figures.time("A metrics scrape by curl", 10, async |_| Ok(farm.scrape())).await?;
    figures.time("`lodestone status`", 10, async |_| Ok(balancer.lodestone("status"))).await?;
    figures.time("`lodestone top`, until it draws", 5, async |_| top(&balancer).await).await?;
    failures::one_at_a_time(&farm, client, &mut figures).await?;
    failures::one_in_each_pool(&mut farm, pools, client, &mut figures).await?;
    figures.note("Memory after all that", format!("{:.0} MiB", Usage::of(&daemon)?.mebibytes));

    let began = Instant::now();
    balancer.lodestone("upgrade");
    figures.note_since("`lodestone upgrade`", began);
    let (mut client, began) = (farm.connect().await?, Instant::now());
    client.detach(DetachRequest {}).await?;
    figures.note_since("Detach", began);
    Ok(figures)
}

async fn start(farm: &Farm, pools: usize, figures: &mut Figures) -> Result<(Process, Client)> {
    let balancer = farm.site.balancer();
    let path = balancer.write("lodestone.toml", &farm.config);
    let began = Instant::now();
    let mut daemon = balancer.spawn_lodestone(&format!("run --config {}", path.display()));
    daemon.wait_for_log("starting the balancer");
    let mut client = farm.connect().await?;
    let mut is_ready = async || {
        anyhow::Ok(client.get_readiness(GetReadinessRequest::default()).await?.get_ref().ready)
    };
    // The first answer comes once it is attached.
    is_ready().await?;
    figures.note_since("Start until attached", began);
    while !is_ready().await? {
        ensure!(began.elapsed() < DEADLINE, "the balancer did not get ready");
        sleep(POLL).await;
    }
    figures.note_since("Start until every service forwards", began);
    farm::wait_until_up(&mut client, pools * POOL_SIZE).await?;
    figures.note_since("Start until `status` shows every backend up", began);
    Ok((daemon, client))
}

async fn top(host: &Host) -> Result<()> {
    let in_terminal = "script -qfc 'stty cols 120 rows 40; exec lodestone top' /dev/null";
    let mut top = host.spawn_sh("top", in_terminal);
    let began = Instant::now();
    while !top.log().contains("Backends") {
        ensure!(top.is_running() && began.elapsed() < DEADLINE, "`top` printed: {}", top.log());
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}
