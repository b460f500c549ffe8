//! Follows the DNS names of backends.

mod lookup;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::timeout,
};

use self::lookup::{Found, Lookup};
use super::{Task, text::one_line};
use crate::config::{BackendAddress, Endpoint, Resolved};

const MIN_REFRESH: Duration = Duration::from_secs(1);
const MAX_REFRESH: Duration = Duration::from_secs(300);
const MAX_RETRY: Duration = Duration::from_secs(30);
const NAMES_AT_ONCE: usize = 32;

/// Keeps the last good answer for each name. Dropping it stops the look-ups.
pub struct Discovery {
    names: BTreeMap<String, Followed>,
    resolvers: watch::Sender<Vec<SocketAddr>>,
    turns: Arc<Semaphore>,
    sender: mpsc::Sender<Update>,
    updates: mpsc::Receiver<Update>,
}

struct Followed {
    _task: Task,
    found: Vec<Found>,
    problem: Option<String>,
}

struct Update {
    name: String,
    /// Empty if the look-up gave nothing to use.
    found: Vec<Found>,
    problem: Option<String>,
}

impl Discovery {
    /// With no `resolvers`, the system's are used.
    pub fn new(resolvers: &[SocketAddr]) -> Self {
        let (sender, updates) = mpsc::channel(NAMES_AT_ONCE);
        Self {
            names: BTreeMap::new(),
            resolvers: watch::Sender::new(resolvers.to_vec()),
            turns: Arc::new(Semaphore::new(NAMES_AT_ONCE)),
            sender,
            updates,
        }
    }

    /// A change has every name looked up again.
    pub fn set_resolvers(&mut self, resolvers: &[SocketAddr]) {
        if *self.resolvers.borrow() != resolvers {
            self.resolvers.send_replace(resolvers.to_vec());
        }
    }

    /// Replaces the names to follow. Those that stay keep their answers.
    pub fn set(&mut self, names: BTreeSet<String>) {
        self.names.retain(|name, _| names.contains(name));
        for name in names {
            self.names.entry(name).or_insert_with_key(|name| {
                let (resolvers, turns) = (self.resolvers.subscribe(), self.turns.clone());
                let task = Task::spawn(follow(name.clone(), resolvers, turns, self.sender.clone()));
                Followed { _task: task, found: Vec::new(), problem: None }
            });
        }
    }

    /// Waits until a name's answer or problem changes, and gives that name. Cancel-safe.
    pub async fn recv(&mut self) -> String {
        loop {
            let update = self.updates.recv().await.expect("discovery holds a sender");
            let Some(followed) = self.names.get_mut(&update.name) else { continue };
            let new_answer = !update.found.is_empty() && update.found != followed.found;
            if new_answer {
                followed.found = update.found;
            }
            if new_answer || update.problem != followed.problem {
                followed.problem = update.problem;
                return update.name;
            }
        }
    }

    /// The last good answer for a backend's name, if there has been one. A port written after
    /// the name wins over an SRV record's.
    pub fn answer(&self, address: &BackendAddress) -> Option<Vec<Resolved>> {
        let BackendAddress::Name { name, port } = address else { return None };
        let found = &self.names.get(name)?.found;
        let resolved = found.iter().map(|found| Resolved {
            endpoint: Endpoint { ip: found.ip, port: port.or(found.port) },
            weight: found.weight.map(u32::from),
            backup: found.backup,
        });
        (!found.is_empty()).then(|| resolved.collect())
    }

    /// What was wrong with the latest look-up.
    pub fn problem(&self, name: &str) -> Option<&str> {
        self.names.get(name)?.problem.as_deref()
    }

    /// The first look-up has neither succeeded nor failed yet.
    pub fn is_pending(&self, name: &str) -> bool {
        self.names.get(name).is_some_and(|name| name.found.is_empty() && name.problem.is_none())
    }
}

async fn follow(
    name: String,
    mut resolvers: watch::Receiver<Vec<SocketAddr>>,
    turns: Arc<Semaphore>,
    updates: mpsc::Sender<Update>,
) {
    let mut lookup = Lookup::default();
    let mut retry = MIN_REFRESH;
    loop {
        let turn = turns.acquire().await;
        let servers = resolvers.borrow_and_update().clone();
        let answer = Box::pin(lookup.run(&name, &servers)).await;
        drop(turn);

        let mut wait = answer.ttl.clamp(MIN_REFRESH, MAX_REFRESH);
        if answer.problem.is_some() {
            wait = wait.min(retry);
            retry = MAX_RETRY.min(retry * 2);
        } else {
            retry = MIN_REFRESH;
        }
        let problem = answer.problem.as_deref().map(one_line);
        if updates.send(Update { name: name.clone(), found: answer.found, problem }).await.is_err()
        {
            return;
        }
        if let Ok(Err(_closed)) = timeout(wait, resolvers.changed()).await {
            return;
        }
    }
}
