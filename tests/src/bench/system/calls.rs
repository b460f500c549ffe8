//! Times each call of the API that leaves the daemon running.

use std::time::Instant;

use anyhow::Result;
use lodestone::api::{Client, proto::*};
use tonic::{Response, Streaming};

use super::{
    control::Figures,
    farm::{self, POOL_SIZE},
};

/// The pool that the calls are about.
const POOL: usize = 1;

pub async fn time_all(client: &mut Client, config: &str, figures: &mut Figures) -> Result<()> {
    changes(client, figures).await?;
    questions(client, figures).await?;
    let apply = async |turn: usize| {
        let slow_start = format!("[pool.p2]\nslow_start = '{}s'", 1 - turn % 2);
        let config = config.replace("[pool.p2]", &slow_start);
        Ok(client.apply(ApplyRequest { config, ..Default::default() }).await?)
    };
    figures.time("Apply, one pool changed", 10, apply).await
}

pub async fn toggle_drain(client: &mut Client, turn: usize) -> Result<()> {
    match turn % 2 {
        0 => client.drain_backend(about(2)).await?,
        _ => client.enable_backend(about(2)).await?,
    };
    Ok(())
}

async fn changes(client: &mut Client, figures: &mut Figures) -> Result<()> {
    let toggle = async |turn| toggle_drain(client, turn).await;
    figures.time("DrainBackend, EnableBackend", 400, toggle).await?;

    let weigh_or_reset = async |turn: usize| {
        let BackendRequest { pool, address, all_pools } = about(3);
        let weigh = SetWeightRequest { pool, address, all_pools, weight: Some(2) };
        Ok(match turn % 2 {
            0 => client.set_weight(weigh).await?,
            _ => client.reset_backend(about(3)).await?,
        })
    };
    figures.time("SetWeight, ResetBackend", 100, weigh_or_reset).await?;

    let add_or_remove = async |turn: usize| {
        let BackendRequest { pool, address, all_pools } = about(99);
        Ok(match turn % 2 {
            0 => client.add_backend(AddBackendRequest { pool, address, ..<_>::default() }).await?,
            _ => {
                let remove = RemoveBackendRequest { pool, address, all_pools, force: true };
                client.remove_backend(remove).await?
            }
        })
    };
    figures.time("AddBackend, RemoveBackend", 100, add_or_remove).await?;

    let replace = async |turn: usize| {
        let numbers = 1..=(POOL_SIZE + 1 - turn % 2) as u8;
        let backends = numbers.map(|n| Backend { address: about(n).address, ..<_>::default() });
        let (pool, backends) = (pool(), backends.collect());
        Ok(client.set_backends(SetBackendsRequest { pool, backends, allow_empty: false }).await?)
    };
    figures.time("SetBackends", 20, replace).await?;

    let withdraw_or_announce = async |turn: usize| {
        Ok(match turn % 2 {
            0 => client.withdraw(WithdrawRequest {}).await?,
            _ => client.announce(AnnounceRequest {}).await?,
        })
    };
    figures.time("Withdraw, Announce", 10, withdraw_or_announce).await?;

    let (BackendRequest { pool, address, all_pools }, began) = (about(2), Instant::now());
    toggle_drain(client, 0).await?;
    let wait = WaitIdleRequest { pool, address, all_pools, timeout_ms: None };
    read_to_end(client.wait_idle(wait).await?).await?;
    figures.note_since("WaitIdle, after a drain with no flows", began);
    toggle_drain(client, 1).await
}

async fn questions(client: &mut Client, figures: &mut Figures) -> Result<()> {
    let pick = async |turn: usize| {
        Ok(client.pick(PickRequest { pool: pool(), key: turn.to_string() }).await?)
    };
    figures.time("Pick", 100, pick).await?;
    let watch = async |_| {
        Ok(client.watch(WatchRequest { pool: pool() }).await?.into_inner().message().await?)
    };
    figures.time("Watch, until the first view", 50, watch).await?;
    let explain = async |_| {
        let destination = format!("{}:80/tcp", farm::vip(POOL));
        Ok(client.explain(ExplainRequest { client: "198.51.100.2".into(), destination }).await?)
    };
    figures.time("Explain", 50, explain).await?;
    let ready = async |_| Ok(client.get_readiness(GetReadinessRequest::default()).await?);
    figures.time("GetReadiness", 50, ready).await?;
    let events = async |_| {
        read_to_end(client.events(EventsRequest { last: Some(100), ..<_>::default() }).await?).await
    };
    figures.time("Events, the last 100", 20, events).await?;
    let examine = async |_| Ok(client.examine(ExamineRequest { pool: pool() }).await?);
    figures.time("Examine, one pool", 3, examine).await?;

    let capture = CaptureRequest { duration_ms: Some(1), ..Default::default() };
    let began = Instant::now();
    read_to_end(client.capture(futures_util::stream::iter([capture])).await?).await?;
    figures.note_since("Capture, which first loads its program", began);

    let status = async |_| Ok(client.get_status(GetStatusRequest { pool: pool() }).await?);
    figures.time("GetStatus, one pool", 50, status).await?;
    let status = async |_| Ok(client.get_status(GetStatusRequest::default()).await?);
    figures.time("GetStatus", 10, status).await
}

async fn read_to_end<T>(response: Response<Streaming<T>>) -> Result<()> {
    let mut stream = response.into_inner();
    while stream.message().await?.is_some() {}
    Ok(())
}

fn pool() -> String {
    format!("p{POOL}")
}

fn about(backend: u8) -> BackendRequest {
    let address = farm::backend(POOL, backend).to_string();
    BackendRequest { pool: pool(), address, all_pools: false }
}
