//! `lodestone print`.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    path::{self, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use super::{Options, output};
use crate::{
    config::{self, Config, Role},
    daemon::Installed,
    routing::{self, Bgp, Vrrp},
};

#[derive(Subcommand)]
pub enum Daemon {
    /// bird.conf: BGP with BFD, for the services with announce = "route"
    Bird(BgpArguments),
    /// frr.conf: BGP with BFD, for the services with announce = "route"
    Frr(BgpArguments),
    /// keepalived.conf: VRRP, for the services that announce nothing themselves
    Keepalived(VrrpArguments),
}

#[derive(Args)]
pub struct BgpArguments {
    /// The balancer's config file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// This balancer's AS number
    #[arg(long = "as", value_name = "NUMBER", value_parser = value_parser!(u32).range(1..))]
    local_as: u32,
    /// The routers' AS number
    #[arg(long, value_name = "NUMBER", value_parser = value_parser!(u32).range(1..))]
    peer_as: u32,
    /// A router on this host's link; repeatable. Each takes the VIPs of its address family
    #[arg(long, value_name = "ADDRESS", required = true)]
    #[arg(value_delimiter = ',', value_parser = peer)]
    peer: Vec<IpAddr>,
    /// Needed on a host with no IPv4 address [default: one of the host's]
    #[arg(long, value_name = "IPV4")]
    router_id: Option<Ipv4Addr>,
    /// Between BFD packets; three lost ones withdraw the VIPs
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = interval)]
    interval: Duration,
}

#[derive(Args)]
pub struct VrrpArguments {
    /// The balancer's config file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// From 1 to 255: the same on both balancers, and used by nobody else on their link
    #[arg(long, value_name = "NUMBER", value_parser = value_parser!(u8).range(1..))]
    vrid: u8,
    /// From 1 to 254; the higher takes the VIPs when nobody holds them
    #[arg(long, value_name = "NUMBER", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u8).range(1..255))]
    priority: u8,
    /// Where the VIPs are held [default: the first of node.interfaces]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The other balancer, on a link without multicast; repeatable
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = peer)]
    peer: Vec<IpAddr>,
    /// Between advertisements; three lost ones move the VIPs
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = interval)]
    interval: Duration,
    /// How long a balancer may be unready, as in a restart, and keep the VIPs
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = grace)]
    grace: Duration,
    /// The `lodestone` that keepalived runs; only root may be able to change it [default: this one]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
}

pub fn run(daemon: Daemon, options: &Options) -> Result<()> {
    let text = match daemon {
        Daemon::Bird(arguments) => routing::bird(&load(&arguments.config)?, &arguments.into()),
        Daemon::Frr(arguments) => routing::frr(&load(&arguments.config)?, &arguments.into()),
        Daemon::Keepalived(arguments) => {
            routing::keepalived(&load(&arguments.config)?, &arguments.settle(options)?)
        }
    }?;
    output::report(options, &json!({ "config": text }), |_| text.clone())
}

impl From<BgpArguments> for Bgp {
    fn from(arguments: BgpArguments) -> Self {
        let BgpArguments { local_as, peer_as, peer, router_id, interval, .. } = arguments;
        Self { local_as, peer_as, peers: BTreeSet::from_iter(peer), router_id, interval }
    }
}

impl VrrpArguments {
    fn settle(self, options: &Options) -> Result<Vrrp> {
        let Self { vrid: id, priority, interface, peer, interval, grace, program, .. } = self;
        let program = match program {
            Some(given) => path::absolute(given).context("--program")?,
            None => Installed::find().context("name this program with --program")?.path().into(),
        };
        let socket = path::absolute(&options.socket).context("--socket")?;
        let peers = BTreeSet::from_iter(peer);
        Ok(Vrrp { id, priority, interface, peers, interval, grace, program, socket })
    }
}

fn load(file: &path::Path) -> Result<Config> {
    Ok(config::load(file)?.part_for(Role::Balancer)?)
}

fn peer(text: &str) -> Result<IpAddr> {
    let ip = text.trim().parse::<IpAddr>()?.to_canonical();
    let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    ensure!(
        !(ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() || is_link_local),
        "name another host, by a unicast address that is not IPv6 link-local"
    );
    Ok(ip)
}

/// VRRP counts in hundredths of a second, in 12 bits.
fn interval(text: &str) -> Result<Duration> {
    let time = config::parse_duration(text)?;
    let is_whole = time.subsec_nanos() % 10_000_000 == 0;
    ensure!(
        is_whole && (10..=40_000).contains(&time.as_millis()),
        "write a multiple of 10ms, from 10ms to 40s"
    );
    Ok(time)
}

fn grace(text: &str) -> Result<Duration> {
    let time = config::parse_duration(text)?;
    ensure!(time <= Duration::from_secs(3600), "write a time of at most 1h");
    Ok(time)
}
