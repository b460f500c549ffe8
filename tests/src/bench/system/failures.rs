//! Times the way from a failed check to forwarding.
//!
//! It begins when the backend's kernel sends the reset that decides, as tcpdump stamps it. It ends
//! when `Watch` tells this program, which the daemon does only after it has written the maps.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, TcpListener},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use lb_tests::{DEADLINE, Host, Process, Signal};
use lodestone::api::{Client, proto::*};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic::Streaming;

use super::{
    calls,
    control::Figures,
    farm::{self, CHECK, Farm, POOL_SIZE, SPARE_PORT, VIPS},
};

/// Each pool's first backend is the one that fails.
const VICTIM: u8 = 1;

/// The first pool gets a quick check of a port that this program opens and closes.
pub async fn one_at_a_time(farm: &Farm, client: &mut Client, figures: &mut Figures) -> Result<()> {
    const TURNS: usize = 100;
    let quick =
        format!("{{ type = 'tcp', port = {SPARE_PORT}, interval = '25ms', rise = 1, fall = 1 }}");
    let listen = |backend| farm.host(0, backend).listen((Ipv4Addr::UNSPECIFIED, SPARE_PORT).into());
    let _others: Vec<TcpListener> = (VICTIM + 1..=POOL_SIZE as u8).map(listen).collect();
    let mut open = listen(VICTIM);
    let config = farm.config.replacen(CHECK, &quick, 1);
    client.apply(ApplyRequest { config, ..Default::default() }).await?;

    let (sniffer, mut watcher) = (sniff(farm.host(0, VICTIM)), Watcher::new(client, 0).await?);
    let mut failures = Vec::new();
    for _ in 0..TURNS {
        watcher.wait_until_usable(true).await?;
        let closed = SystemTime::now();
        drop(open);
        failures.push((closed, watcher.wait_until_usable(false).await?));
        open = listen(VICTIM);
    }
    client.apply(ApplyRequest { config: farm.config.clone(), ..Default::default() }).await?;
    watcher.wait_until_usable(true).await?;

    let resets = resets(sniffer).remove(&farm::vip(0)).unwrap_or_default();
    let delay = |(closed, told): (SystemTime, SystemTime)| {
        told.duration_since(*resets.iter().find(|&&reset| reset > closed)?).ok()
    };
    // A backend that failed by a timeout, on a busy machine, sent no reset in time.
    let delays: Vec<_> = failures.into_iter().filter_map(delay).collect();
    ensure!(delays.len() > TURNS * 9 / 10, "only {} failures had their reset", delays.len());
    figures.note_times("A failed check to forwarding", &delays);
    Ok(())
}

/// Two hosts' servers end at once, so every pool needs a new table. Drains go on meanwhile.
pub async fn one_in_each_pool(
    farm: &mut Farm,
    pools: usize,
    client: &mut Client,
    figures: &mut Figures,
) -> Result<()> {
    let mut watchers = JoinSet::new();
    for pool in 0..pools {
        let mut watcher = Watcher::new(client, pool).await?;
        watcher.wait_until_usable(true).await?;
        watchers.spawn(async move { anyhow::Ok((pool, watcher.wait_until_usable(false).await?)) });
    }
    let sniffers = [0, 1].map(|pool| sniff(farm.host(pool, VICTIM)));
    for pool in [1, 0] {
        drop(farm.servers.remove(farm::host_of(pool, VICTIM)));
    }

    let (mut told, mut drains) = (Vec::new(), Vec::new());
    while !watchers.is_empty() {
        let began = Instant::now();
        calls::toggle_drain(client, drains.len()).await?;
        drains.push((SystemTime::now(), began.elapsed()));
        sleep(Duration::from_millis(10)).await;
        while let Some(outcome) = watchers.try_join_next() {
            told.push(outcome??);
        }
    }
    ensure!(farm::count_in_state(client, "down").await? == pools, "the wrong number went down");

    let resets: BTreeMap<_, _> = sniffers.into_iter().flat_map(resets).collect();
    let delay = |&(pool, told): &(usize, SystemTime)| {
        resets
            .get(&farm::vip(pool))?
            .iter()
            .rev()
            .find_map(|&reset| told.duration_since(reset).ok())
    };
    let delays =
        told.iter().map(delay).collect::<Option<Vec<_>>>().context("a reset is missing")?;
    figures.note_times("The same, when a tenth of the backends fail", &delays);
    let first = told.iter().map(|&(_, told)| told).min().context("no pools")?;
    let meanwhile = drains.into_iter().filter(|&(ended, _)| ended >= first).map(|(_, time)| time);
    figures.note_times("DrainBackend, EnableBackend meanwhile", &meanwhile.collect::<Vec<_>>());
    Ok(())
}

/// Follows one pool's victim.
struct Watcher {
    views: Streaming<PoolView>,
    victim: String,
}

impl Watcher {
    async fn new(client: &mut Client, pool: usize) -> Result<Self> {
        let views = client.watch(WatchRequest { pool: format!("p{pool}") }).await?.into_inner();
        Ok(Self { views, victim: farm::backend(pool, VICTIM).to_string() })
    }

    /// Returns when the view came.
    async fn wait_until_usable(&mut self, wanted: bool) -> Result<SystemTime> {
        loop {
            let view = timeout(DEADLINE, self.views.message()).await??.context("no more views")?;
            if view.backends.iter().any(|backend| backend.address == self.victim) == wanted {
                return Ok(SystemTime::now());
            }
        }
    }
}

fn sniff(host: &Host) -> Process {
    let filter = format!("src net {VIPS} and tcp[tcpflags] & tcp-rst != 0");
    let command = format!("tcpdump -Z root -i eth0 -n -q -tt -s 96 --immediate-mode '{filter}'");
    let mut sniffer = host.spawn_sh("tcpdump", &command);
    sniffer.wait_for_log("listening on");
    sniffer
}

/// When each VIP sent its resets, from lines like `1700000000.000001 IP 198.18.0.1.80 > ...`.
fn resets(mut sniffer: Process) -> BTreeMap<Ipv4Addr, Vec<SystemTime>> {
    sniffer.stop(Signal::SIGINT);
    let read = |line: &str| {
        let mut words = line.split(' ');
        let time = UNIX_EPOCH + Duration::from_secs_f64(words.next()?.parse().ok()?);
        Some((words.nth(1)?.rsplit_once('.')?.0.parse().ok()?, time))
    };
    let mut resets = BTreeMap::<_, Vec<_>>::new();
    for (vip, time) in sniffer.log().lines().filter_map(read) {
        resets.entry(vip).or_default().push(time);
    }
    resets
}
