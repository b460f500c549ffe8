//! The fleet's keys, read and written over one connection.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::select_ok;
use tokio::time::timeout;

use super::{
    Found, Member, Shared,
    etcd::{self, Changes, Client, PutRequest},
    record::{Keys, decode, encode},
};
use crate::config::{Etcd, Role, Server};

/// How long a member that has fallen silent is still listed.
const LEASE: Duration = Duration::from_secs(10);

pub struct Session {
    pub endpoint: Server,
    /// This member, as others see it: its host name and address.
    pub name: String,
    client: Client,
    keys: Keys,
    /// The lease, and what was last written under it.
    presence: Option<(i64, Member)>,
}

pub struct Reading {
    pub found: Arc<Found>,
    unchanged: [(String, i64); 2],
    revision: i64,
}

impl Session {
    /// Takes the first endpoint that answers a read, which only one with a quorum does.
    pub async fn open(settings: &Etcd, role: Role) -> Result<(Self, Reading)> {
        let attempts = settings.endpoints.iter().map(|endpoint| {
            let attempt = async move {
                let (client, source) = Client::connect(endpoint, settings.tls.as_ref()).await?;
                let name = format!("{}@{source}", nix::sys::utsname::uname()?.nodename().display());
                let keys = Keys::new(&settings.prefix, role);
                let session =
                    Self { endpoint: endpoint.clone(), name, client, keys, presence: None };
                let reading = session.read().await?;
                anyhow::Ok((session, reading))
            };
            Box::pin(async move {
                let outcome = timeout(etcd::PATIENCE, attempt).await.ok().context("no answer");
                outcome.flatten().with_context(|| endpoint.to_string())
            })
        });
        Ok(select_ok(attempts).await?.0)
    }

    pub async fn read(&self) -> Result<Reading> {
        let (entries, revision) = self.client.list(&self.keys.shared).await?;
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key.as_bytes());
        let Keys { config, head, .. } = &self.keys;
        let unchanged =
            [config, head].map(|key| (key.clone(), entry(key).map_or(0, |it| it.mod_revision)));
        let found = Found::new(&self.keys, entry(config), entry(head)).into();
        Ok(Reading { found, unchanged, revision })
    }

    /// Writes `shared` unless somebody else has written since `reading`, and says whether.
    pub async fn swap(&self, reading: &Reading, shared: &Shared) -> Result<bool> {
        let mut puts = vec![put(&self.keys.head, encode(&shared.head), 0)];
        if reading.found.shared().is_none_or(|old| old.config != shared.config) {
            puts.push(put(&self.keys.config, encode(&shared.config), 0));
        }
        self.client.write(&reading.unchanged, puts).await
    }

    pub async fn watch(&self, since: &Reading) -> Result<Changes> {
        self.client.watch(&self.keys.shared, since.revision).await
    }

    /// Keeps `own` listed, and returns the others. `instance` tells one machine's daemons apart.
    pub async fn meet_members(&mut self, instance: &str, own: &Member) -> Result<Vec<Member>> {
        if let Some((lease, _)) = &self.presence
            && !self.client.renew(*lease).await?
        {
            self.presence = None;
        }
        let key = format!("{}/{}/{instance}", self.keys.members, self.name);
        let (mut entries, _) = self.client.list(&self.keys.members).await?;
        let is_listed = entries.extract_if(.., |entry| entry.key == key.as_bytes()).count() > 0;
        if !is_listed || self.presence.as_ref().is_none_or(|(_, written)| written != own) {
            let lease = match &self.presence {
                Some((lease, _)) => *lease,
                None => self.client.grant(LEASE).await?,
            };
            self.client.write(&[], vec![put(&key, encode(own), lease)]).await?;
            self.presence = Some((lease, own.clone()));
        }
        let members = entries.iter().map(|entry| {
            decode(entry).unwrap_or_else(|error| Member {
                name: String::from_utf8_lossy(&entry.key[self.keys.members.len() + 1..]).into(),
                fault: Some(error.to_string()),
                ..Member::default()
            })
        });
        Ok(members.collect())
    }
}

fn put(key: &str, value: Vec<u8>, lease: i64) -> PutRequest {
    PutRequest { key: key.into(), value, lease }
}
