//! A [`Network`] on a lab host, and the picture that its updates add up to.

use std::{collections::BTreeMap, fs, net::IpAddr, sync::Arc};

use lb_tests::{DEADLINE, Host};
use lodestone::{
    config::{self, Config},
    net::{Network, NoRoad, Update},
    plan::{self, NextHop, Road},
};
use tokio::{runtime::Runtime, time::timeout};

pub struct Follower {
    pub network: Network,
    pub host: Arc<plan::Host>,
    pub roads: BTreeMap<IpAddr, Result<Road, NoRoad>>,
    runtime: Runtime,
}

/// A config for eth0. `service` is further lines for its one service.
pub fn config(listen: &[&str], service: &str) -> Config {
    let text = format!(
        "[node]\ninterfaces = [\"eth0\"]\n[service.web]\nlisten = {listen:?}\npool = \"web\"\n\
         {service}\n[pool.web]\nbackends = [\"10.0.1.101\"]\ncheck = {{ type = \"none\" }}\n"
    );
    config::parse("test.toml", &text).unwrap()
}

pub fn usual_config() -> Config {
    config(&["203.0.113.10:80/tcp", "[2001:db8::10]:80/tcp"], "")
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

impl Follower {
    pub fn start(host: &Host, config: &Config, backends: &[IpAddr]) -> Self {
        fs::create_dir_all(host.state_dir()).unwrap();
        let network = host.run(|| Network::start(config, &host.state_dir()).unwrap());
        network.change_backends(backends.to_vec(), Vec::new());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut follower = Self { network, host: Arc::default(), roads: BTreeMap::new(), runtime };
        follower.settle();
        follower
    }

    /// Returns the backends that were reported.
    pub fn settle(&mut self) -> Vec<IpAddr> {
        let update = self.runtime.block_on(self.network.settled());
        let reported = update.roads.keys().copied().collect();
        self.absorb(update);
        reported
    }

    /// Waits for updates that come unasked.
    #[track_caller]
    pub fn until(&mut self, condition: impl Fn(&Self) -> bool) {
        while !condition(self) {
            match self.runtime.block_on(async { timeout(DEADLINE, self.network.next()).await }) {
                Ok(update) => self.absorb(update),
                Err(_) => panic!("still {:#?} {:#?}", self.host.interfaces, self.roads),
            }
        }
    }

    #[track_caller]
    pub fn until_hop(&mut self, backend: IpAddr, condition: impl Fn(&NextHop) -> bool) -> NextHop {
        self.until(
            |it| matches!(it.roads.get(&backend), Some(Ok(Road::Via(hop))) if condition(hop)),
        );
        let Ok(Road::Via(hop)) = self.roads[&backend] else { unreachable!() };
        hop
    }

    #[track_caller]
    pub fn hop(&mut self, backend: IpAddr) -> NextHop {
        self.until_hop(backend, |_| true)
    }

    #[track_caller]
    pub fn until_no_road(&mut self, backend: IpAddr, reason: NoRoad) {
        self.until(|it| it.roads.get(&backend) == Some(&Err(reason.clone())));
    }

    fn absorb(&mut self, update: Update) {
        self.host = update.host.unwrap_or(self.host.clone());
        self.roads.extend(update.roads);
    }
}
