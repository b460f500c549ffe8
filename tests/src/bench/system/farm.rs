//! A balancer with many checked backends, and what its process uses.

use std::{
    fs,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_tests::{DEADLINE, Host, Nginx, Process, Site};
use lodestone::api::{self, Client, proto::GetStatusRequest};

/// A pool has one backend on each of ten hosts, and half of the pools use the other ten.
/// That keeps an agent under its limit on subscribers.
const HOSTS: usize = 2 * POOL_SIZE;
const SPARE_POOLS: usize = 10;
pub const POOL_SIZE: usize = 10;
pub const SPARE_PORT: u16 = 81;
pub const VIPS: &str = "198.18.0.0/16";
pub const CHECK: &str = "{ type = 'tcp', interval = '5s' }";
const METRICS: &str = "127.0.0.1:9464";

pub struct Farm {
    pub site: Site,
    pub config: String,
    pub servers: Vec<Nginx>,
    _agents: Vec<Process>,
}

impl Farm {
    /// Pools of ten with default settings, each with a VIP, and a TCP check each 5 s.
    /// `settings` are further lines for each.
    pub fn new(pools: usize, settings: &str) -> Self {
        let site = Site::builder().backends(HOSTS as u8).build();
        let mut config =
            site.config_head().replace("max_flows = 100000", &format!("metrics = '{METRICS}'"));
        for pool in 0..pools {
            let backends: Vec<_> =
                (1..=POOL_SIZE).map(|n| backend(pool, n as u8).to_string()).collect();
            // Agents take only what is for a service, so the spare port is one of the first's.
            let ports = [80].into_iter().chain((pool == 0).then_some(SPARE_PORT));
            let listen: String = ports.map(|port| format!("'{}:{port}/tcp',", vip(pool))).collect();
            config += &format!(
                "[service.s{pool}]\nlisten = [{listen}]\npool = 'p{pool}'\n\
                 [pool.p{pool}]\nbackends = {backends:?}\ncheck = {CHECK}\n{settings}"
            );
        }
        for (number, host) in site.backends.iter().enumerate() {
            let block = format!("10.{}.0.0/16", 64 + number);
            // The first pools have spare addresses, for backends that are added.
            let numbers = |pool| 1..=if pool < SPARE_POOLS { u8::MAX } else { POOL_SIZE as u8 };
            let all = (0..pools).flat_map(|pool| numbers(pool).map(move |n| (pool, n)));
            let own = all.filter(|&(pool, n)| host_of(pool, n) == number);
            let own = own.map(|(pool, n)| backend(pool, n));
            host.write(
                "addresses",
                own.map(|ip| format!("address add {ip} dev lo\n")).collect::<String>(),
            );
            host.sh("ip -batch addresses");
            site.balancer().sh(&format!("ip route add {block} via {}", host.ip.v4));
        }
        site.router.sh(&format!("ip route add {VIPS} via {}", site.balancer().ip.v4));
        let servers = site.backends.iter().map(|host| Nginx::start(host)).collect();
        let mut agents: Vec<_> =
            site.backends.iter().map(|host| host.start_agent(&config)).collect();
        agents.iter_mut().for_each(|agent| drop(agent.wait_for_log("this host is a backend")));
        Self { site, config, servers, _agents: agents }
    }

    pub fn host(&self, pool: usize, backend: u8) -> &Host {
        &self.site.backends[host_of(pool, backend)]
    }

    pub fn scrape(&self) -> String {
        self.site.balancer().sh(&format!("curl -fsS --noproxy '*' http://{METRICS}/metrics"))
    }

    pub async fn connect(&self) -> Result<Client> {
        Ok(api::connect(&self.site.balancer().socket()).await?)
    }
}

pub fn vip(pool: usize) -> Ipv4Addr {
    [198, 18, (pool / 250) as u8, (pool % 250 + 1) as u8].into()
}

/// `number` counts from 1.
pub fn backend(pool: usize, number: u8) -> Ipv4Addr {
    let in_each_pool = usize::from(u8::MAX).div_ceil(POOL_SIZE);
    let place = pool / 2 * in_each_pool + usize::from(number - 1) / POOL_SIZE + 1;
    let [high, low] = (place as u16).to_be_bytes();
    [10, (64 + host_of(pool, number)) as u8, high, low].into()
}

pub fn host_of(pool: usize, number: u8) -> usize {
    pool % 2 * POOL_SIZE + usize::from(number - 1) % POOL_SIZE
}

pub async fn count_in_state(client: &mut Client, state: &str) -> Result<usize> {
    let status = client.get_status(GetStatusRequest::default()).await?.into_inner();
    Ok(status.pools.iter().flat_map(|pool| &pool.backends).filter(|it| it.state == state).count())
}

pub async fn wait_until_up(client: &mut Client, backends: usize) -> Result<()> {
    let began = Instant::now();
    loop {
        let up = count_in_state(client, "up").await?;
        if up == backends {
            return Ok(());
        }
        ensure!(began.elapsed() < DEADLINE, "only {up} of {backends} backends came up");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Without the maps, which count as the kernel's.
    pub mebibytes: f64,
    pub descriptors: usize,
    pub cpu: Duration,
}

impl Usage {
    pub fn of(process: &Process) -> Result<Self> {
        let folder = format!("/proc/{}", process.id());
        let status = fs::read_to_string(format!("{folder}/status"))?;
        let anonymous = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        let kibibytes: f64 =
            anonymous.context("no RssAnon")?.trim_end_matches("kB").trim().parse()?;
        let clock =
            nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(process.id() as i32))?;
        Ok(Self {
            mebibytes: kibibytes / 1024.0,
            descriptors: fs::read_dir(format!("{folder}/fd"))?.count(),
            cpu: clock.now()?.into(),
        })
    }
}
