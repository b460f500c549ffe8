//! One balancer's part in a run, and the router that spreads flows over two of them.

use std::{
    fs,
    sync::{
        Mutex,
        mpsc::{Receiver, Sender},
    },
    thread,
    time::Duration,
};

use super::script::FIRST_ROUTED;
use crate::{Machine, Process, Signal, Site, wait_until};

pub enum Order {
    /// A `lodestone` command.
    Run(String),
    Upgrade,
    /// Kill the daemon, and start it again after this long.
    Crash(Duration),
    /// Send the stored overrides, which are all that a fleet shares.
    ShareState(Sender<Vec<u8>>),
    /// Start, and take another's traffic at the first moment of being ready.
    Replace {
        former: usize,
        state: Receiver<Vec<u8>>,
        done: Sender<()>,
    },
    /// Once replaced, die and forget everything.
    Retire(Receiver<()>),
}

pub struct Balancer<'a> {
    router: &'a Router<'a>,
    number: usize,
    config: &'a str,
    daemon: Option<Process>,
}

pub struct Router<'a> {
    site: &'a Site,
    next_hops: Mutex<[usize; 2]>,
}

impl<'a> Balancer<'a> {
    pub fn new(router: &'a Router<'a>, number: usize, config: &'a str) -> Self {
        Self { router, number, config, daemon: None }
    }

    pub fn start_if_routed(&mut self) {
        if FIRST_ROUTED.contains(&self.number) {
            self.start();
            self.host().wait_until_all_up();
        }
    }

    pub fn obey(&mut self, order: Order) {
        let host = self.host();
        let state_file = host.state_dir().join("state.json");
        match order {
            Order::Run(command) => drop(host.lodestone(&command)),
            // On an overloaded machine the new binary's checks may time out, which changes nothing.
            Order::Upgrade => {
                wait_until("it upgrades", || host.try_lodestone("upgrade").succeeded())
            }
            Order::Crash(pause) => {
                self.kill();
                thread::sleep(pause);
                self.start();
            }
            Order::ShareState(share) => {
                share.send(fs::read(state_file).expect("stored state")).expect("a newcomer");
            }
            Order::Replace { former, state, done } => {
                fs::create_dir_all(host.state_dir()).expect("a folder");
                fs::write(state_file, state.recv().expect("a peer")).expect("a file");
                self.start();
                wait_until("the newcomer is ready", || host.try_lodestone("ready").succeeded());
                self.router
                    .change(|hops| hops.map(|it| if it == former { self.number } else { it }));
                done.send(()).expect("the former balancer waits");
            }
            Order::Retire(replaced) => {
                replaced.recv().expect("a newcomer");
                self.kill();
                host.lodestone("detach");
                fs::remove_dir_all(host.state_dir()).expect("a state folder");
            }
        }
    }

    fn host(&self) -> &'a Machine {
        &self.router.site.balancers[self.number]
    }

    fn start(&mut self) {
        self.daemon = Some(self.host().start_balancer(self.config));
    }

    fn kill(&mut self) {
        self.daemon.take().expect("a daemon").stop(Signal::SIGKILL);
    }
}

impl<'a> Router<'a> {
    pub fn new(site: &'a Site) -> Self {
        let router = Self { site, next_hops: FIRST_ROUTED.into() };
        router.change(|hops| hops);
        router
    }

    pub fn rehash(&self) {
        self.change(|[first, second]| [second, first]);
    }

    fn change(&self, change: impl FnOnce([usize; 2]) -> [usize; 2]) {
        let mut next_hops = self.next_hops.lock().expect("no panic");
        *next_hops = change(*next_hops);
        self.site.route_vips(&next_hops.map(|number| &self.site.balancers[number]));
    }
}
